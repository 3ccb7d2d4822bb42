//! Tensors in ONNX's `.pb` files.

use std::fs;
use std::path::Path;

use tachylite_ir::{Result, Tensor, error};

/// Reads a `TensorProto`: its name, which may be empty, and its elements.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<(String, Tensor)> {
    tachylite_onnx::read_tensor(path.as_ref())
}

/// Writes a `TensorProto`.
pub fn write_tensor(path: impl AsRef<Path>, name: &str, tensor: &Tensor) -> Result<()> {
    let path = path.as_ref();
    fs::write(path, tachylite_onnx::encode_tensor(name, tensor))
        .map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))
}
