//! Reading ONNX files. Nothing in them is trusted.

mod data;
mod order;
mod proto;
mod resolve;
mod storage;
mod tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;
use tachylite_ir::{Error, Result, bail, map_file};

use crate::program::Program;
pub use data::{decode_datum, encode_datum, encode_tensor, read_datum, read_tensor};
use storage::Storage;
pub(crate) use tensor::{element_code, element_type};

/// The contents of all the files that a model consists of.
#[derive(Clone, Default)]
pub struct Files {
    /// The `ModelProto`.
    pub model: Bytes,
    /// Its external data, by the location that it gives.
    pub external: BTreeMap<String, Bytes>,
}

pub(crate) fn load(path: &Path) -> Result<Program> {
    let files = Files {
        model: map_file(path)?,
        ..Files::default()
    };
    parse(files, Some(path)).map_err(in_file(path))
}

/// Reads a model. External data that is not among the files is looked for beside `path`.
pub(crate) fn parse(Files { model, external }: Files, path: Option<&Path>) -> Result<Program> {
    let mut storage = Storage::beside(path);
    storage.files = external;
    let mut program = resolve::resolve(&decode(model.clone(), "model")?, storage)?;
    program.files.model = model;
    Ok(program)
}

/// The distinct files that a model keeps its external data in, relative to its folder and never
/// outside it. They are not opened.
pub fn external_files(path: &Path) -> Result<Vec<String>> {
    let model: proto::Model = decode(map_file(path)?, "model").map_err(in_file(path))?;
    let tensors = model.all_tensors().into_iter();
    let locations = (tensors.filter(|tensor| tensor.is_external())).map(storage::location);
    let distinct: Result<BTreeSet<_>> = locations.collect();
    let distinct = distinct.map_err(in_file(path))?;
    Ok(distinct.into_iter().map(String::from).collect())
}

fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(path.display())
}

/// What a download often leaves in place of a file. These starts are too long for data to have them
/// by chance.
fn failed_download(bytes: &[u8]) -> Option<&'static str> {
    let starts_with = |text: &str| {
        (bytes.get(..text.len())).is_some_and(|start| start.eq_ignore_ascii_case(text.as_bytes()))
    };
    if starts_with("version https://git-lfs") {
        Some("a Git LFS pointer; fetch the file with `git lfs pull`")
    } else {
        starts_with("<!doctype html").then_some("an HTML page")
    }
}

/// Decodes a message, naming the things that often turn up in place of one.
fn decode<M: Message + Default>(bytes: Bytes, what: &str) -> Result<M> {
    require!(!bytes.is_empty(), "not an ONNX {what}: the file is empty");
    if let Some(found) = failed_download(&bytes) {
        bail!(InvalidModel, "not an ONNX {what} but {found}");
    }
    let cause = match M::decode(bytes.clone()) {
        Ok(message) => return Ok(message),
        Err(cause) => cause.to_string(),
    };
    if cause.contains("recursion limit") {
        bail!(Unsupported, "subgraphs are nested too deeply");
    }
    let start = bytes.trim_ascii_start();
    let found = match start {
        [b'<', ..] | [0xef, 0xbb, 0xbf, b'<', ..] => "an HTML or XML page",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [b'{', ..] => "JSON text",
        [b'P', b'K', 3, 4, ..] => "a ZIP archive, such as a PyTorch checkpoint",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy array",
        _ => bail!(
            InvalidModel,
            "not an ONNX {what}, or one that is cut short or damaged ({cause})"
        ),
    };
    bail!(InvalidModel, "not an ONNX {what} but {found}")
}
