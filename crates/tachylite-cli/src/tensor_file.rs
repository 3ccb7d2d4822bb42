//! Tensors in files. What a file is follows from its first bytes, whatever it is called.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use tachylite::atomic_file::AtomicFile;
use tachylite::{Model, Outputs, Port, Tensor, Value, onnx};

use crate::model::check_destination;
use crate::npy;
use crate::values::leaves;

pub enum Contents {
    Single(Stored),
    /// A `.npz` file, in the order it was written.
    Archive(Vec<(String, Tensor)>),
}

#[derive(Clone)]
pub enum Stored {
    Array(Tensor),
    /// A `.pb` file, which does not tell whether it holds a tensor or a container.
    Message(PathBuf),
}

impl Stored {
    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Array(tensor) => Ok(tensor),
            Self::Message(path) => Ok(onnx::read_tensor(path)?.1),
        }
    }

    pub fn value_for(self, port: &Port) -> Result<Value> {
        match self {
            Self::Array(tensor) => Ok(tensor.into()),
            Self::Message(path) => Ok(onnx::read_value(path, port)?),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// NumPy's .npy
    Npy,
    /// ONNX's TensorProto
    Pb,
}

pub fn read(path: &Path) -> Result<Contents> {
    let reading = || format!("reading {}", path.display());
    let mut file = File::open(path).with_context(reading)?;
    let mut bytes = Vec::new();
    let mut start = Read::by_ref(&mut file).take(npy::MAGIC.len() as u64);
    start.read_to_end(&mut bytes).with_context(reading)?;

    // A damaged file is best described by the reader of the format that it claims to be in.
    let is_called = |extension: &str| path.extension().is_some_and(|found| found == extension);
    if bytes.starts_with(npy::ARCHIVE_MAGIC) {
        let arrays = npy::decode_archive(file).with_context(reading)?;
        Ok(Contents::Archive(arrays))
    } else if bytes == npy::MAGIC || is_called("npy") || is_called("npz") {
        file.read_to_end(&mut bytes).with_context(reading)?;
        let tensor = npy::decode(&bytes).with_context(reading)?;
        Ok(Contents::Single(Stored::Array(tensor)))
    } else {
        Ok(Contents::Single(Stored::Message(path.to_owned())))
    }
}

/// Writes the outputs into `folder`. No earlier file is replaced until all are written, so a failure
/// leaves no mixture of two runs. NumPy's files hold one tensor each.
pub fn write(folder: &Path, format: Format, outputs: &Outputs, model: &Model) -> Result<()> {
    let write = |path: &Path, bytes: &[u8]| -> Result<_> {
        check_destination(model, path)?;
        Ok(AtomicFile::write(path, bytes)?)
    };
    let mut files = Vec::new();
    for (index, (name, value)) in outputs.names().zip(outputs.iter()).enumerate() {
        match format {
            Format::Npy => {
                for (indices, tensor) in leaves(value)? {
                    let path = folder.join(format!("output_{index}{indices}.npy"));
                    let writing = || format!("writing {}", path.display());
                    let bytes = npy::encode(&tensor).with_context(writing)?;
                    files.push(write(&path, &bytes)?);
                }
            }
            Format::Pb => {
                let path = folder.join(format!("output_{index}.pb"));
                files.push(write(&path, &onnx::encode_value(name, value)?)?);
            }
        }
    }
    Ok(files.into_iter().try_for_each(AtomicFile::commit)?)
}
