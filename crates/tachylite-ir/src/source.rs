//! Sources: models that have not yet been specialised for their inputs.

use std::sync::Arc;

use crate::{Argument, Module, Result, Signature, Sizes};

/// Something that becomes a module once the inputs are known: an ONNX graph, or a program built
/// in Rust.
pub trait Source: Send + Sync {
    /// Builds a module that serves these inputs and, where it can, others like them.
    fn specialize(&self, arguments: &[&dyn Argument]) -> Result<Stage>;
}

/// As much of a source as could be built before some shape depended on computed data.
pub struct Stage {
    /// The instructions, with one parameter for each argument.
    pub module: Module,
    /// The inputs that the module serves.
    pub signature: Signature,
    /// The sizes that it was specialised for.
    pub hints: Sizes,
    /// What is left, if anything. The module's outputs are its inputs.
    pub rest: Option<Arc<dyn Source>>,
}
