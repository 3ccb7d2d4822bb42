//! A loaded model.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tachylite_ir::{Origin, Result, Source};

use crate::program::{Port, Program};
use crate::{file, import};

/// An ONNX model that has been read and checked. Cheap to clone.
#[derive(Clone)]
pub struct Graph(Arc<Program>);

impl Graph {
    /// Maps a model and its external data into memory. The files must not change while the graph,
    /// or anything compiled from it, is alive.
    ///
    /// Fails with one error that lists every unsupported operator in the model.
    pub fn load(path: &Path) -> Result<Self> {
        file::load(path).map(|program| Self(Arc::new(program)))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        file::parse(bytes.into(), None).map(|program| Self(Arc::new(program)))
    }

    /// The inputs that have no initializer, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// The outputs in order.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The operator and name of every node, those of subgraphs and functions included.
    pub fn nodes(&self) -> impl Iterator<Item = &Origin> {
        let steps = self.0.bodies.iter().flat_map(|body| &body.steps);
        steps.map(|step| &step.origin)
    }

    /// The graph as a source of modules. Dims whose names are in `pinned` are compiled in.
    pub fn source(&self, pinned: BTreeSet<String>) -> Arc<dyn Source> {
        import::source(self.0.clone(), pinned)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Graph"))
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
