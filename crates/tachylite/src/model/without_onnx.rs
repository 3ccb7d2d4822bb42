//! What stands for `onnx.rs` in a build that leaves the importer out.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tachylite_ir::{Error, Loader, Result, error};

use super::Definition;

pub(crate) type CustomOperators = BTreeMap<(), ()>;

pub(crate) const FINGERPRINTS: [&str; 0] = [];

pub(crate) fn load(
    path: &Path,
    _: &mut Loader,
    _: &CustomOperators,
) -> Result<Arc<dyn Definition>> {
    Err(left_out().context(path.display()))
}

#[derive(Default)]
#[expect(dead_code, reason = "only the importer reads them")]
pub(crate) struct Files {
    pub model: Bytes,
    pub external: BTreeMap<String, Bytes>,
    pub is_lenient: bool,
    pub nchwc_block: Option<usize>,
}

pub(crate) fn read(_: Files, _: &CustomOperators) -> Result<Arc<dyn Definition>> {
    Err(left_out())
}

fn left_out() -> Error {
    error!(
        Unsupported,
        "reading ONNX needs Tachylite's cargo feature `onnx`"
    )
}
