//! A user's program: runs the model in a folder of ONNX's test layout, and checks its first output.

use std::error::Error;
use std::path::PathBuf;

use tachylite::compare::deviation;
use tachylite::{Session, Value, onnx};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("give a folder")?);
    let read = |name: String| onnx::read_tensor(folder.join("test_data_set_0").join(name));
    let session = Session::load(folder.join("model.onnx"))?;
    let mut inputs = Vec::new();
    for position in 0..session.model().inputs().len() {
        inputs.push(Value::from(read(format!("input_{position}.pb"))?.1));
    }
    let (_, expected) = read("output_0.pb".to_owned())?;
    let error = deviation(session.run_ordered(&inputs)?[0].as_tensor()?, &expected)?.largest;
    assert!(error <= 1e-4, "off by {error:e}");
    println!("the output is right to {error:.1e}");
    Ok(())
}
