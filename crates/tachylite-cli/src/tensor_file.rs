//! Tensors in files. What a file is follows from its first bytes, whatever it is called.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;
use tachylite::{Tensor, onnx};
use zip::ZipArchive;

use crate::npy;

const ZIP_MAGIC: &[u8] = b"PK";

pub enum Contents {
    /// A `.npy` or `.pb` file.
    Tensor(Tensor),
    /// A `.npz` file, in the order it was written.
    Archive(Vec<(String, Tensor)>),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// NumPy's
    Npy,
    /// ONNX's TensorProto
    Pb,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Npy => "npy",
            Self::Pb => "pb",
        }
    }
}

pub fn read(path: &Path) -> Result<Contents> {
    let reading = || format!("reading {}", path.display());
    let mut file = File::open(path).with_context(reading)?;
    let mut bytes = Vec::new();
    let mut start = Read::by_ref(&mut file).take(npy::MAGIC.len() as u64);
    start.read_to_end(&mut bytes).with_context(reading)?;

    // A damaged file is best described by the reader of the format that it claims to be in.
    let is_called = |extension: &str| path.extension().is_some_and(|found| found == extension);
    if bytes.starts_with(ZIP_MAGIC) {
        unpack(file).map(Contents::Archive).with_context(reading)
    } else if bytes == npy::MAGIC || is_called("npy") || is_called("npz") {
        file.read_to_end(&mut bytes).with_context(reading)?;
        npy::decode(&bytes)
            .map(Contents::Tensor)
            .with_context(reading)
    } else {
        let (_, tensor) = onnx::read_tensor(path)?;
        Ok(Contents::Tensor(tensor))
    }
}

fn unpack(file: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(file).context("not a valid .npz file")?;
    (0..archive.len())
        .map(|index| {
            let mut entry = archive.by_index(index)?;
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            let mut bytes = Vec::new();
            entry
                .read_to_end(&mut bytes)
                .with_context(|| format!("{name:?}"))?;
            let tensor = npy::decode(&bytes).with_context(|| format!("{name:?}"))?;
            Ok((
                name.strip_suffix(".npy").unwrap_or(&name).to_owned(),
                tensor,
            ))
        })
        .collect()
}

pub fn write(path: &Path, format: Format, name: &str, tensor: &Tensor) -> Result<()> {
    match format {
        Format::Npy => npy::encode(tensor)
            .and_then(|bytes| Ok(fs::write(path, bytes)?))
            .with_context(|| format!("writing {}", path.display())),
        Format::Pb => Ok(onnx::write_tensor(path, name, tensor)?),
    }
}
