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

pub(crate) fn read(
    _: Bytes,
    _: BTreeMap<String, Bytes>,
    _: bool,
    _: &CustomOperators,
) -> Result<Arc<dyn Definition>> {
    Err(left_out())
}

fn left_out() -> Error {
    error!(
        Unsupported,
        "reading ONNX needs Tachylite's cargo feature `onnx`"
    )
}
