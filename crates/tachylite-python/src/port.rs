//! The declarations of inputs and outputs.

use pyo3::prelude::*;
use tachylite::{Container, DType, Extent};

#[derive(IntoPyObject)]
enum Size {
    Fixed(usize),
    Named(String),
}

#[pyclass(frozen, module = "tachylite._native")]
pub struct Port(pub tachylite::Port);

#[pymethods]
impl Port {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn dtype(&self) -> Option<&'static str> {
        self.0.dtype().map(DType::name)
    }

    #[getter]
    fn shape(&self) -> Vec<Option<Size>> {
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) => Some(Size::Fixed(*size)),
            Extent::Named(name) => Some(Size::Named(name.clone())),
            _ => None,
        };
        Vec::from_iter(self.0.shape().unwrap_or_default().iter().map(size))
    }

    /// What the tensors are wrapped in, outermost first: ONNX's word for it, and the type of a map's keys.
    #[getter]
    fn containers(&self) -> Vec<(&'static str, Option<&'static str>)> {
        let describe = |container: &_| match *container {
            Container::Map(keys) => ("map", Some(keys.name())),
            Container::Sequence => ("seq", None),
            _ => ("optional", None),
        };
        self.0.containers().iter().map(describe).collect()
    }

    #[getter]
    fn is_optional(&self) -> bool {
        self.0.is_optional()
    }
}
