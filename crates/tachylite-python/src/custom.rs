//! Custom operators: Python functions, and libraries that were written for onnxruntime.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use tachylite::custom::{Attribute, Kernel, Node, Operators, Type};
use tachylite::{DType, Error, ErrorKind};

use crate::raise;
use crate::value::Tensor;

/// The operators of a shared library.
#[pyclass(frozen, module = "tachylite._native")]
pub struct Library {
    path: PathBuf,
    pub operators: Operators,
}

#[pymethods]
impl Library {
    #[new]
    #[allow(unsafe_code)]
    fn new(path: PathBuf) -> PyResult<Self> {
        // SAFETY: the program names the library in order to run it, as it would with `ctypes`.
        let operators = unsafe { onnxruntime::load_operators(&path) }.map_err(raise)?;
        Ok(Self { path, operators })
    }

    fn __reduce__(this: &Bound<'_, Self>) -> (Py<PyAny>, (PathBuf,)) {
        (
            this.get_type().into_any().unbind(),
            (this.get().path.clone(),),
        )
    }
}

/// The operators of the package's `Function`s.
pub fn functions(functions: Vec<Bound<'_, PyAny>>) -> PyResult<Operators> {
    (functions.into_iter()).try_fold(Operators::new(), |operators, function| {
        let (domain, name): (String, String) = function.getattr("key")?.extract()?;
        let dtypes: Option<Vec<String>> = function.getattr("output_types")?.extract()?;
        let function = Arc::new(function.unbind());
        Ok(operators.kernel(&domain, &name, move |node| {
            let dtypes =
                (dtypes.as_ref()).map(|names| names.iter().map(|name| name.parse()).collect());
            Ok(Call {
                function: function.clone(),
                dtypes: dtypes.transpose()?,
                node: node.clone(),
            })
        }))
    })
}

struct Call {
    function: Arc<Py<PyAny>>,
    /// By default, an output has the type that the model declares, or else that of the first input.
    dtypes: Option<Vec<DType>>,
    node: Node,
}

impl Call {
    fn dtypes(&self, first_input: Option<DType>) -> tachylite::Result<Vec<DType>> {
        if let Some(dtypes) = &self.dtypes {
            return Ok(dtypes.clone());
        }
        let declared = self.node.output_types.iter();
        let dtypes: Option<_> = declared.map(|dtype| dtype.or(first_input)).collect();
        dtypes.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the operator needs output_types"))
    }

    fn call(
        &self,
        py: Python<'_>,
        inputs: &[tachylite::Tensor],
        dtypes: &[DType],
    ) -> PyResult<Vec<tachylite::Tensor>> {
        let inputs = self.node.spread(inputs.iter().map(Tensor::input));
        let attributes = PyDict::new(py);
        for (name, attribute) in &self.node.attributes {
            attributes.set_item(name, to_python(py, attribute)?)?;
        }
        let dtypes = Vec::from_iter(dtypes.iter().map(|dtype| dtype.name()));
        let outputs = self.function.bind(py).call1((inputs, attributes, dtypes))?;
        // The function may keep the arrays that it returns, and write to them.
        let copy = |output: &PyRef<'_, Tensor>| output.value.to_tensor()?.into_exclusive();
        let copies: tachylite::Result<_> = outputs.extract::<Vec<_>>()?.iter().map(copy).collect();
        copies.map_err(raise)
    }
}

impl Kernel for Call {
    fn infer(&self, inputs: &[Type]) -> tachylite::Result<Vec<Type>> {
        let dtypes = self.dtypes(inputs.first().map(|first| first.dtype))?;
        Ok(dtypes.into_iter().map(Type::of_any_shape).collect())
    }

    fn run(&self, inputs: &[tachylite::Tensor]) -> tachylite::Result<Vec<tachylite::Tensor>> {
        let dtypes = self.dtypes(inputs.first().map(tachylite::Tensor::dtype))?;
        Python::attach(|py| {
            self.call(py, inputs, &dtypes).map_err(|cause| {
                let error = Error::new(ErrorKind::CustomOperator, &cause);
                RAISED.set(Some(cause));
                error
            })
        })
    }
}

thread_local! {
    /// The last exception of a function that ran on this thread.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// A run's error, with the exception of the function that caused it as its cause. Ctrl-C stays what it is.
pub fn with_cause(error: PyErr) -> PyErr {
    let Some(cause) = RAISED.take() else {
        return error;
    };
    Python::attach(|py| {
        if cause.is_instance_of::<PyKeyboardInterrupt>(py) {
            return cause;
        }
        error.set_cause(py, Some(cause));
        error
    })
}

fn to_python(py: Python<'_>, attribute: &Attribute) -> PyResult<Py<PyAny>> {
    match attribute {
        Attribute::Int(number) => number.into_py_any(py),
        Attribute::Float(number) => number.into_py_any(py),
        Attribute::String(bytes) => match str::from_utf8(bytes) {
            Ok(text) => text.into_py_any(py),
            Err(_) => PyBytes::new(py, bytes).into_py_any(py),
        },
        Attribute::Ints(numbers) => numbers.into_py_any(py),
        Attribute::Floats(numbers) => numbers.into_py_any(py),
        Attribute::Strings(texts) => texts.into_py_any(py),
        Attribute::Tensor(tensor) => Tensor::input(tensor).into_py_any(py),
        _ => Ok(py.None()),
    }
}
