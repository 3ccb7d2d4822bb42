//! The `ort` crate on the small models, and fastembed on MiniLM. `ORT_DYLIB_PATH` names the library.
//!
//! Usage: client FOLDER MINILM

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use fastembed::{
    InitOptionsUserDefined, Pooling, TextEmbedding, TokenizerFiles, UserDefinedEmbeddingModel,
};
use ort::environment::Environment;
use ort::memory::Allocator;
use ort::session::{RunOptions, Session};
use ort::value::{DynValueTypeMarker, Tensor, TensorRef};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn show(title: impl Display, items: impl IntoIterator<Item = impl ToString>) {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    println!("{title}: {}", items.join(" "));
}

fn with_ort(environment: &Environment, folder: &Path) -> Result {
    let open = |name: &str| {
        Session::builder(environment)?.commit_from_file(folder.join(format!("{name}.onnx")))
    };
    let mut dense = open("dense")?;
    for port in dense.inputs().iter().chain(dense.outputs()) {
        println!("{} {:?}", port.name(), port.dtype());
    }
    println!("{:?}", dense.metadata()?.custom("labels"));
    let x = [1.0_f32, 2.0, 3.0, -4.0, 5.0, 6.0];
    let view = || TensorRef::from_array_view(([2, 3], &x[..]));
    let outputs = dense.run(ort::inputs![view()?])?;
    show("y", outputs["y"].try_extract_tensor::<f32>()?.1);
    show("best", outputs["best"].try_extract_tensor::<i64>()?.1);
    drop(outputs);

    let mut binding = dense.create_binding()?;
    binding.bind_input("x", &Tensor::from_array(([2, 3], x.to_vec()))?)?;
    binding.bind_output(
        "y",
        Tensor::<f32>::new(&Allocator::default(), [2_usize, 2])?,
    )?;
    show(
        "bound",
        dense.run_binding(&binding)?["y"]
            .try_extract_tensor::<f32>()?
            .1,
    );

    let options = RunOptions::new()?;
    options.terminate()?;
    println!(
        "{}",
        dense
            .run_with_options(ort::inputs![view()?], &options)
            .is_err()
    );

    let words = Tensor::from_string_array(([2], &["größe", ""][..]))?;
    show(
        "strings",
        open("strings")?.run(ort::inputs![words])?[0]
            .try_extract_strings()?
            .1,
    );

    let mut zip = open("zip")?;
    let outputs = zip.run(ort::inputs![view()?])?;
    for map in outputs[0].try_extract_sequence::<DynValueTypeMarker>()? {
        let pairs = map.try_extract_key_values::<String, f32>()?;
        println!("{:?}", BTreeMap::from_iter(pairs));
    }
    Ok(())
}

fn with_fastembed(environment: Environment, folder: &Path) -> Result {
    let read = |name| fs::read(folder.join(name));
    let tokenizer = TokenizerFiles {
        tokenizer_file: read("tokenizer.json")?,
        config_file: read("config.json")?,
        special_tokens_map_file: read("special_tokens_map.json")?,
        tokenizer_config_file: read("tokenizer_config.json")?,
    };
    let model = UserDefinedEmbeddingModel::new(read("onnx/model.onnx")?, tokenizer);
    let model = model.with_pooling(Pooling::Mean);
    let options = InitOptionsUserDefined::new().with_environment(environment);
    let mut embedder = TextEmbedding::try_new_from_user_defined(model, options)?;
    let texts =
        Vec::from_iter((1..=16).map(|count| "Basalt cools into glass. ".repeat(count / 2 + 1)));
    for embedding in embedder.embed(&texts, None)? {
        show("embedding", embedding);
    }
    let (start, rounds) = (Instant::now(), 10);
    for _ in 0..rounds {
        embedder.embed(&texts, None)?;
    }
    println!(
        "time {} fastembed, 16 texts",
        (start.elapsed() / rounds).as_secs_f64()
    );
    Ok(())
}

fn main() -> Result {
    let arguments = Vec::from_iter(env::args());
    let environment = ort::init().build()?;
    with_ort(&environment, arguments[1].as_ref())?;
    with_fastembed(environment, arguments[2].as_ref())
}
