//! Tensors and device buffers, and their passage as lists and `None`.

use pyo3::IntoPyObjectExt;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use tachylite::{DType, Value};

use crate::raise;

/// Numbers that tensors hold but programs do not, so that `DType` does not parse their names.
const STORED: [DType; 12] = {
    use DType::*;
    [
        I2, U2, I4, U4, F4E2M1, F6E2M3, F6E3M2, F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F8E8M0,
    ]
};

fn element_type(name: &str) -> tachylite::Result<DType> {
    let stored = STORED.into_iter().find(|dtype| dtype.name() == name);
    stored.map_or_else(|| name.parse(), Ok)
}

#[pyclass(frozen, module = "tachylite._native")]
pub struct Tensor(pub tachylite::Tensor);

#[pymethods]
impl Tensor {
    #[new]
    fn new(py: Python<'_>, dtype: &str, shape: Vec<usize>, data: PyBuffer<u8>) -> PyResult<Self> {
        let (dtype, bytes) = (element_type(dtype).map_err(raise)?, data.to_vec(py)?);
        tachylite::Tensor::from_bytes(dtype, shape, &bytes)
            .map(Self)
            .map_err(raise)
    }

    #[staticmethod]
    fn from_strings(shape: Vec<usize>, strings: Vec<String>) -> PyResult<Self> {
        tachylite::Tensor::from_strings(shape, strings)
            .map(Self)
            .map_err(raise)
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// A copy, since callers write to the arrays that they get and a tensor may be a weight.
    fn bytes<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        PyByteArray::new(py, self.0.as_bytes())
    }

    fn strings(&self) -> PyResult<Vec<&str>> {
        self.0.to_strings().map_err(raise)
    }
}

#[pyclass(frozen, module = "tachylite._native")]
pub struct Buffer(pub tachylite::Buffer);

#[pymethods]
impl Buffer {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn download(&self, py: Python<'_>) -> PyResult<Tensor> {
        py.detach(|| self.0.download()).map(Tensor).map_err(raise)
    }
}

/// The value for `port`. Python does not tell an optional that has a value from that value.
pub fn from_python(object: &Bound<'_, PyAny>, port: &tachylite::Port) -> PyResult<Value> {
    if object.is_none() {
        return Ok(Value::Optional(None));
    }
    let value = match object.extract::<Vec<Bound<'_, PyAny>>>() {
        Ok(items) => Value::Sequence(items.iter().map(leaf).collect::<PyResult<_>>()?),
        Err(_) => leaf(object)?,
    };
    Ok(match port.is_optional() {
        true => Value::Optional(Some(Box::new(value))),
        false => value,
    })
}

fn leaf(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    Ok(match object.cast::<Buffer>() {
        Ok(buffer) => Value::from(&buffer.get().0),
        Err(_) => Value::from(&object.cast::<Tensor>()?.get().0),
    })
}

pub fn to_python(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::Buffer(buffer) => Buffer(buffer).into_py_any(py),
        Value::Optional(None) => Ok(py.None()),
        Value::Optional(Some(inner)) => to_python(py, *inner),
        Value::Sequence(items) => {
            let items = items.into_iter().map(|item| to_python(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        }
        _ => Tensor(value.to_tensor().map_err(raise)?).into_py_any(py),
    }
}
