//! Tensors that share memory with NumPy's arrays, and the conversion of sequences, maps and optionals.

use std::ffi::c_int;
use std::ptr;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use tachylite::{DType, Map, Value, compat};
use twox_hash::XxHash3_128;

use crate::errors::{InvalidArgument, raise};

/// The memory of a contiguous array.
struct BorrowedArray(PyUntypedBuffer);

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
    /// Whether this is a result on the host. Python may then write to its bytes, as a buffer.
    is_writable: bool,
}

impl Tensor {
    pub fn input(value: impl Into<Value>) -> Self {
        Self {
            value: value.into(),
            is_writable: false,
        }
    }

    /// A result that is also an input, a weight or another result is copied, and no other.
    pub fn result(value: Value) -> tachylite::Result<Self> {
        Ok(match value {
            Value::Tensor(tensor) if tensor.dtype() != DType::String => Self {
                value: tensor.into_exclusive()?.into(),
                is_writable: true,
            },
            other => Self::input(other),
        })
    }

    fn dtype_and_shape(&self) -> PyResult<(DType, &[usize])> {
        if let Value::Buffer(buffer) = &self.value {
            return Ok((buffer.dtype(), buffer.shape()));
        }
        let tensor = self.value.as_tensor().map_err(raise)?;
        Ok((tensor.dtype(), tensor.shape()))
    }
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(dtype: &str, shape: Vec<usize>, data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let data = PyUntypedBuffer::get(data)?;
        if !data.is_c_contiguous() {
            return Err(InvalidArgument::new_err("the array has gaps"));
        }
        dtype
            .parse::<DType>()
            .and_then(|dtype| tachylite::Tensor::from_owner(dtype, shape, BorrowedArray(data)))
            .map(Self::input)
            .map_err(raise)
    }

    #[staticmethod]
    fn from_strings(shape: Vec<usize>, strings: Vec<PyBackedStr>) -> PyResult<Self> {
        tachylite::Tensor::from_strings(shape, strings)
            .map(Self::input)
            .map_err(raise)
    }

    #[getter]
    fn dtype(&self) -> PyResult<&'static str> {
        Ok(self.dtype_and_shape()?.0.name())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.dtype_and_shape()?.1)
    }

    #[getter]
    fn is_on_device(&self) -> bool {
        matches!(self.value, Value::Buffer(_))
    }

    fn strings(&self) -> PyResult<Vec<&str>> {
        let tensor = self.value.as_tensor();
        tensor.and_then(|tensor| tensor.to_strings()).map_err(raise)
    }

    /// A hash of the bytes of a tensor on the host.
    fn digest(&self, py: Python<'_>) -> PyResult<u128> {
        let bytes = self.value.as_tensor().map_err(raise)?.as_bytes();
        Ok(py.detach(|| XxHash3_128::oneshot(bytes)))
    }

    fn download(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| Self::result(self.value.to_tensor()?.into()))
            .map_err(raise)
    }

    /// A copy on the GPU that a provider with this `device_id` would use.
    fn upload(&self, py: Python<'_>, device_id: usize) -> PyResult<Self> {
        py.detach(|| compat::upload(device_id, &self.value.to_tensor()?))
            .map(Self::input)
            .map_err(raise)
    }

    #[allow(unsafe_code)]
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = this.get().value.as_tensor().map_err(raise)?.as_bytes();
        let (start, length) = (bytes.as_ptr().cast_mut().cast(), bytes.len().cast_signed());
        let is_read_only = c_int::from(!this.get().is_writable);
        // SAFETY: Python gives a valid view, which keeps this frozen object and so its bytes alive. They
        // are writable only if no other tensor refers to them.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, is_read_only, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// The value for `port`. Python does not tell an optional that has a value from that value.
pub fn from_python(object: &Bound<'_, PyAny>, port: &tachylite::Port) -> PyResult<Value> {
    if object.is_none() {
        return Ok(Value::Optional(None));
    }
    let value = present_value(object)?;
    Ok(match port.is_optional() {
        true => Value::Optional(Some(Box::new(value))),
        false => value,
    })
}

/// A tensor, a list of values, or a map as a pair of its keys and its values.
fn present_value(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    if let Ok(tensor) = object.cast::<Tensor>() {
        return Ok(tensor.get().value.clone());
    }
    if let Ok(items) = object.cast::<PyList>() {
        let items = items.iter().map(|item| present_value(&item));
        return items.collect::<PyResult<_>>().map(Value::Sequence);
    }
    let (keys, values): (PyRef<'_, Tensor>, PyRef<'_, Tensor>) = object.extract()?;
    let map = || Map::new(keys.value.to_tensor()?, values.value.to_tensor()?);
    map().map(Value::Map).map_err(raise)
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
        Value::Sequence(items) => all_to_python(py, items)?.into_py_any(py),
        Value::Map(map) => to_dict(py, &elements(py, map.keys())?, &map),
        _ => Tensor::result(value).map_err(raise)?.into_py_any(py),
    }
}

/// Neighbouring maps that share their keys, as a `ZipMap`'s rows do, share Python's objects for them.
pub fn all_to_python(py: Python<'_>, values: Vec<Value>) -> PyResult<Vec<Py<PyAny>>> {
    let mut shared: Option<(Map, Vec<Py<PyAny>>)> = None;
    let convert = |value| {
        let Value::Map(map) = value else {
            return to_python(py, value);
        };
        let keys = match shared.take() {
            Some((earlier, keys)) if ptr::eq(earlier.keys(), map.keys()) => keys,
            _ => elements(py, map.keys())?,
        };
        let (map, keys) = shared.insert((map, keys));
        to_dict(py, keys, map)
    };
    values.into_iter().map(convert).collect()
}

fn to_dict(py: Python<'_>, keys: &[Py<PyAny>], map: &Map) -> PyResult<Py<PyAny>> {
    let dict = PyDict::new(py);
    for (key, value) in keys.iter().zip(elements(py, map.values())?) {
        dict.set_item(key, value)?;
    }
    dict.into_py_any(py)
}

/// Python's strings, integers or floats, which are all that a map may hold.
fn elements(py: Python<'_>, tensor: &tachylite::Tensor) -> PyResult<Vec<Py<PyAny>>> {
    fn objects<'py>(
        py: Python<'py>,
        items: &[impl IntoPyObject<'py> + Copy],
    ) -> PyResult<Vec<Py<PyAny>>> {
        items.iter().map(|&item| item.into_py_any(py)).collect()
    }
    match tensor.dtype() {
        DType::String => objects(py, &tensor.to_strings().map_err(raise)?),
        DType::I64 => objects(py, tensor.as_slice::<i64>().map_err(raise)?),
        DType::F32 => objects(py, tensor.as_slice::<f32>().map_err(raise)?),
        _ => objects(py, &tensor.to_f64_vec()),
    }
}
