//! Reading ONNX files. Nothing in them is trusted.

mod external_data;
mod metadata;
mod path_traversal;
mod proto;
mod resolve;
mod sniff;
mod tensor;
mod topological_sort;
mod value_files;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;
use tachylite_ir::{Error, Loader, Result, Tensor, bail, error, read_start};

use crate::CustomOperators;
use crate::model::Model;
use crate::operators::nchwc;
use external_data::ExternalData;
pub use metadata::ModelMetadata;
use sniff::OtherFormat;
pub(crate) use tensor::{element_code, element_type};
pub use value_files::{decode_value, encode_tensor, encode_value, read_tensor, read_value};

/// The contents of all the files that a model consists of.
#[derive(Clone, Default)]
pub struct Files {
    /// The `ModelProto`.
    pub model: Bytes,
    /// Its external data, by the location that it gives.
    pub external: BTreeMap<String, Bytes>,
    /// Whether an input or an attribute that is not known is passed over with a warning, and not
    /// refused. Once the files have been read, whether there was any.
    pub is_lenient: bool,
    /// The channels in a block of `com.microsoft.nchwc`, if not this processor's. Once the files have
    /// been read, those that the model is taken to have, if it has such blocks.
    pub nchwc_block: Option<usize>,
}

pub(crate) fn load(path: &Path, loader: &mut Loader, custom: &CustomOperators) -> Result<Model> {
    check_start(path)?;
    let model = loader.load(path)?;
    let files = Files {
        model,
        ..Files::default()
    };
    parse(files, Some((path, loader)), custom).map_err(in_file(path))
}

/// External data that is not among the files is loaded from beside the `origin`.
pub(crate) fn parse(
    files: Files,
    origin: Option<(&Path, &mut Loader)>,
    custom: &CustomOperators,
) -> Result<Model> {
    let model = decode_model(files.model.clone())?;
    let external_data = ExternalData {
        origin,
        files: files.external,
    };
    let mut resolved = resolve::resolve(&model, external_data, files.is_lenient, custom)?;
    resolved.files.model = files.model;
    if (model.all_nodes().iter()).any(|node| node.domain == nchwc::DOMAIN) {
        resolved.files.nchwc_block = files.nchwc_block.or_else(|| {
            tracing::warn!(
                "the model was optimised for one kind of processor, and is taken to be for this kind"
            );
            nchwc::block_of_this_processor()
        });
    }
    Ok(resolved)
}

pub(crate) fn metadata(model: Bytes) -> Result<ModelMetadata> {
    decode(model, "model")
}

/// A model's file with some initializers replaced. Protobuf merges messages that follow each other, and of
/// two initializers with one name the last counts.
pub fn with_initializers(model: Bytes, initializers: &[(String, Tensor)]) -> Bytes {
    if initializers.is_empty() {
        return model;
    }
    let messages = (initializers.iter()).map(|(name, tensor)| tensor::message(name, tensor));
    let addition = proto::Model {
        graph: Some(proto::Graph {
            initializer: messages.collect(),
            ..Default::default()
        }),
        ..Default::default()
    };
    [&model, &addition.encode_to_vec()[..]].concat().into()
}

/// A file of another kind can have many gigabytes, so it is refused by its start if it can be.
fn check_start(path: &Path) -> Result<()> {
    let start = read_start(path)?;
    if let Err(cause) = proto::Model::decode(start.clone())
        && !may_be_cut_short(&cause.to_string())
    {
        decode_model(start).map_err(in_file(path))?;
    }
    Ok(())
}

/// Whether decoding may have failed only for want of more bytes.
fn may_be_cut_short(cause: &str) -> bool {
    cause.contains("buffer underflow") || cause.contains("invalid varint")
}

/// The distinct files that a model keeps its external data in, relative to its folder and never
/// outside it. They are not opened.
pub fn external_files(path: &Path) -> Result<Vec<String>> {
    check_start(path)?;
    // A file that holds its own weights is large, and not worth a copy for this.
    if external_data::may_name_a_file(path).is_ok_and(|may| !may) {
        return Ok(Vec::new());
    }
    let model = decode_model(Loader::default().load(path)?).map_err(in_file(path))?;
    let tensors = model.all_tensors().into_iter();
    let locations = (tensors.filter(|tensor| tensor.is_external())).map(external_data::location);
    let distinct: Result<BTreeSet<_>> = locations.collect();
    let distinct = distinct.map_err(in_file(path))?;
    Ok(distinct.into_iter().map(String::from).collect())
}

fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(path.display())
}

/// Decodes a model, naming the things that often turn up in place of one.
fn decode_model(bytes: Bytes) -> Result<proto::Model> {
    let decoded = decode(bytes.clone(), "model");
    // Other bytes can pass for a message by chance, but hardly for one with a graph.
    if !matches!(decoded, Ok(proto::Model { graph: Some(_), .. }))
        && let Some(OtherFormat { kind, remedy }) = sniff::identify(&bytes)
    {
        bail!(InvalidModel, "not an ONNX model but {kind}; {remedy}");
    }
    decoded
}

fn decode<M: Message + Default>(bytes: Bytes, what: &str) -> Result<M> {
    require!(!bytes.is_empty(), "not an ONNX {what}: the file is empty");
    M::decode(bytes.clone()).map_err(|cause| {
        if cause.to_string().contains("recursion limit") {
            error!(Unsupported, "subgraphs are nested too deeply")
        } else if let Some(OtherFormat { kind, remedy }) = sniff::failed_download(&bytes) {
            error!(InvalidModel, "not an ONNX {what} but {kind}; {remedy}")
        } else if let Some(OtherFormat { kind, .. }) = sniff::identify(&bytes) {
            error!(InvalidModel, "not an ONNX {what} but {kind}")
        } else {
            error!(
                InvalidModel,
                "not an ONNX {what}, or one that is cut short or damaged ({cause})"
            )
        }
    })
}
