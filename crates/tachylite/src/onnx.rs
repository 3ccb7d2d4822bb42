//! The supported operators, and values in ONNX's `.pb` files.

use std::path::Path;

use tachylite_ir::{Result, Tensor};

use crate::atomic_file::AtomicFile;
use crate::{Container, Port, Value};

/// Reads a `TensorProto`: its name, which may be empty, and its elements.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<(String, Tensor)> {
    tachylite_onnx::read_tensor(path.as_ref())
}

/// Writes a `TensorProto`.
///
/// ```
/// use tachylite::{Tensor, onnx};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("input_0.pb");
/// let tensor = Tensor::vector([1_i64, 2]);
/// onnx::write_tensor(&path, "ids", &tensor)?;
/// assert_eq!(onnx::read_tensor(&path)?, ("ids".to_owned(), tensor));
/// # Ok::<(), tachylite::Error>(())
/// ```
pub fn write_tensor(path: impl AsRef<Path>, name: &str, tensor: &Tensor) -> Result<()> {
    write_value(path, name, &tensor.into())
}

/// Reads the `TensorProto`, `SequenceProto`, `OptionalProto` or `MapProto` that a port calls for.
/// The file itself cannot tell which it is.
pub fn read_value(path: impl AsRef<Path>, port: &Port) -> Result<Value> {
    let container = port.containers().first().map(|container| match container {
        Container::Sequence => tachylite_onnx::Container::Sequence,
        Container::Optional => tachylite_onnx::Container::Optional,
        Container::Map(key) => tachylite_onnx::Container::Map(*key),
    });
    tachylite_onnx::read_value(path.as_ref(), container, port.dtype()).and_then(Value::from_onnx)
}

/// Writes a value as the message that [`read_value`] reads. A failure leaves an earlier file whole.
pub fn write_value(path: impl AsRef<Path>, name: &str, value: &Value) -> Result<()> {
    AtomicFile::write(path.as_ref(), &encode_value(name, value)?)?.commit()
}

/// The contents of the file that [`write_value`] writes.
#[doc(hidden)]
pub fn encode_value(name: &str, value: &Value) -> Result<Vec<u8>> {
    Ok(tachylite_onnx::encode_value(name, &value.to_onnx()?))
}

/// The name of every supported operator, after its domain unless that is the default one.
///
/// ```
/// assert!(tachylite::onnx::operators().any(|name| name == "Conv"));
/// # Ok::<(), tachylite::Error>(())
/// ```
pub fn operators() -> impl Iterator<Item = &'static str> {
    tachylite_onnx::operator_names()
}
