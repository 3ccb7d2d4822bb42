//! Tensors that share memory with NumPy's arrays, and the conversion of sequences and optionals.

use pyo3::IntoPyObjectExt;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use tachylite::{DType, Value};

use crate::{InvalidInput, raise};

/// The memory of a contiguous array.
struct BorrowedArray(PyBuffer<u8>);

impl AsRef<[u8]> for BorrowedArray {
    #[allow(unsafe_code)]
    fn as_ref(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: an exporter keeps its bytes in place until the buffer is released, and the
            // package documents that an input must not be written while a run reads it.
            length => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), length) },
        }
    }
}

/// A tensor on the host or on a device.
#[pyclass(frozen, module = "tachylite._native")]
pub struct Tensor {
    pub value: Value,
    #[pyo3(get)]
    dtype: &'static str,
    #[pyo3(get)]
    shape: Vec<usize>,
    /// The address and the length of bytes that Python may write to, if this is a result on the host.
    #[pyo3(get)]
    memory: Option<(usize, usize)>,
}

impl Tensor {
    fn input(tensor: tachylite::Tensor) -> Self {
        Self {
            dtype: tensor.dtype().name(),
            shape: tensor.shape().to_vec(),
            value: tensor.into(),
            memory: None,
        }
    }

    /// A result that is also an input, a weight or another result is copied, and no other.
    pub fn result(value: Value) -> tachylite::Result<Self> {
        if let Value::Buffer(buffer) = &value {
            return Ok(Self {
                dtype: buffer.dtype().name(),
                shape: buffer.shape().to_vec(),
                value,
                memory: None,
            });
        }
        let tensor = value.to_tensor()?;
        drop(value);
        let tensor = tensor.into_exclusive()?;
        let bytes = tensor.as_bytes();
        Ok(Self {
            memory: Some((bytes.as_ptr().expose_provenance(), bytes.len())),
            ..Self::input(tensor)
        })
    }
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(dtype: &str, shape: Vec<usize>, data: PyBuffer<u8>) -> PyResult<Self> {
        if !data.is_c_contiguous() {
            return Err(InvalidInput::new_err("the array has gaps"));
        }
        dtype
            .parse::<DType>()
            .and_then(|dtype| tachylite::Tensor::from_owner(dtype, shape, BorrowedArray(data)))
            .map(Self::input)
            .map_err(raise)
    }

    #[staticmethod]
    fn from_strings(shape: Vec<usize>, strings: Vec<String>) -> PyResult<Self> {
        tachylite::Tensor::from_strings(shape, strings)
            .map(Self::input)
            .map_err(raise)
    }

    fn strings(&self) -> PyResult<Vec<&str>> {
        let tensor = self.value.as_tensor();
        tensor.and_then(|tensor| tensor.to_strings()).map_err(raise)
    }

    fn download(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| Self::result(self.value.to_tensor()?.into()))
            .map_err(raise)
    }
}

/// The value for `port`. Python does not tell an optional that has a value from that value.
pub fn from_python(object: &Bound<'_, PyAny>, port: &tachylite::Port) -> PyResult<Value> {
    if object.is_none() {
        return Ok(Value::Optional(None));
    }
    let leaf = |object: &Bound<'_, PyAny>| Ok(object.cast::<Tensor>()?.get().value.clone());
    let value = match object.extract::<Vec<Bound<'_, PyAny>>>() {
        Ok(items) => Value::Sequence(items.iter().map(leaf).collect::<PyResult<_>>()?),
        Err(_) => leaf(object)?,
    };
    Ok(match port.is_optional() {
        true => Value::Optional(Some(Box::new(value))),
        false => value,
    })
}

/// The value in memory that Python cannot write to.
pub fn copied(value: Value) -> tachylite::Result<Value> {
    Ok(match value {
        Value::Tensor(tensor) => tensor.into_exclusive()?.into(),
        Value::Optional(Some(inner)) => Value::Optional(Some(Box::new(copied(*inner)?))),
        Value::Sequence(items) => {
            Value::Sequence(items.into_iter().map(copied).collect::<Result<_, _>>()?)
        }
        other => other,
    })
}

pub fn to_python(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::Optional(None) => Ok(py.None()),
        Value::Optional(Some(inner)) => to_python(py, *inner),
        Value::Sequence(items) => {
            let items = items.into_iter().map(|item| to_python(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        }
        _ => Tensor::result(value).map_err(raise)?.into_py_any(py),
    }
}
