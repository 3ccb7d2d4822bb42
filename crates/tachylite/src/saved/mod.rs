//! Saved models, whose format docs/internals/file-format.md lays down.
//!
//! Every later release has to open what this one writes. So a file rests on things that are stable
//! already: ONNX, the calls of the [`Program`] builder, and the names of the public options. The
//! types here are the format, and a field of theirs may be added but never changed. The IR
//! appears only in [`plans`], which any release may ignore.

mod container;
mod options;
mod plans;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tachylite_ir::{Result, Stage, error};
use twox_hash::XxHash3_128;

pub(crate) use self::container::{PIECE_BYTES, Reader, Span, Writer, is_saved};
use self::options::SavedOptions;
pub(crate) use self::plans::Plans;
use crate::model::onnx;
use crate::program::SavedCall;
use crate::{Model, Options, Program};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    /// The [`build`] that wrote the file.
    release: String,
    model: SavedModel,
    options: SavedOptions,
    /// What only that build can read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cache: Option<Span>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum SavedModel {
    Onnx {
        file: Span,
        external: BTreeMap<String, Span>,
        /// The defaults that have become inputs, in order.
        without_defaults: Vec<String>,
        seed: Option<u32>,
        /// Whether it has inputs or attributes that are ignored, as they were when it was first saved.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        lenient: bool,
        /// The channels in a block of its weights, if onnxruntime has laid them out for a processor.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        nchwc_block: Option<usize>,
    },
    Program(Vec<SavedCall>),
}

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The release, with a hash of the source of every crate that affects a plan before placement.
fn build() -> String {
    let sources = [
        tachylite_ir::FINGERPRINT,
        tachylite_target::FINGERPRINT,
        tachylite_ref::FINGERPRINT,
        tachylite_passes::FINGERPRINT,
        tachylite_frontend::FINGERPRINT,
        &onnx::FINGERPRINTS.concat(),
        env!("SOURCE_FINGERPRINT"),
    ];
    let fingerprint = XxHash3_128::oneshot(sources.concat().as_bytes());
    format!("{RELEASE}+{fingerprint:032x}")
}

/// Writes a model, its options, and those of its optimised stages that are worth their size.
pub(crate) fn save(
    model: &Model,
    options: &Options,
    stages: &[Arc<Stage>],
    path: &Path,
) -> Result<()> {
    model.check_destination(path)?;
    // The same name may stand for other code when the file is opened.
    let stages = if model.definition.has_custom_operators() {
        &[]
    } else {
        stages
    };
    let mut writer = Writer::default();
    let manifest = Manifest {
        release: build(),
        model: model.definition.save(&mut writer)?,
        options: SavedOptions::new(options, model),
        cache: plans::save(stages, &mut writer)?,
    };
    writer.finish(&to_json(&manifest)?, path)
}

pub(crate) fn open(file: Bytes, custom: &onnx::CustomOperators) -> Result<Model> {
    let reader = Reader::new(file)?;
    let manifest: Manifest = serde_json::from_slice(reader.manifest()).map_err(unknown)?;
    let mut model = match manifest.model {
        SavedModel::Onnx {
            file,
            external,
            without_defaults,
            seed,
            lenient,
            nchwc_block,
        } => {
            // Builds without a fingerprint ignored whatever they did not know, and did not say so.
            let is_lenient = lenient || !manifest.release.contains('+');
            let external = (external.into_iter())
                .map(|(location, span)| Ok((location, reader.get(span)?)))
                .collect::<Result<_>>()?;
            let files = onnx::Files {
                model: reader.get(file)?,
                external,
                is_lenient,
                nchwc_block,
            };
            let model = Model::new(onnx::read(files, custom)?);
            let model = seed
                .iter()
                .fold(model, |model, &seed| model.with_seed(seed));
            (without_defaults.iter()).try_fold(model, |model, name| model.without_default(name))?
        }
        SavedModel::Program(calls) => Program::replay(calls, &reader)?.into(),
    };
    model.options = manifest.options.restore().map_err(unknown)?.into();
    let cache = manifest.cache.filter(|_| manifest.release == build());
    model.plans = cache.map(|span| Plans::new(reader, span));
    Ok(model)
}

/// The stages that were saved with a model, if they suit these options.
pub(crate) fn stages(model: &Model, options: &Options) -> Vec<Arc<Stage>> {
    let settings = SavedOptions::before_placement;
    match &model.plans {
        _ if model.definition.has_custom_operators() => Vec::new(),
        Some(plans) if settings(options) == settings(&model.options) => plans.stages(),
        _ => Vec::new(),
    }
}

fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|cause| error!(Internal, "cannot save the model: {cause}"))
}

/// The error for a file that passes its checksum but uses something that this release lacks.
pub(crate) fn unknown(cause: impl std::fmt::Display) -> tachylite_ir::Error {
    error!(
        Unsupported,
        "the saved model needs a newer Tachylite than {RELEASE}: {}",
        cause.to_string().escape_debug()
    )
}
