//! What goes into and comes out of a session.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use tachylite_ir::{Argument, DType, Element, Result, Tensor, bail};
use tachylite_target::DeviceBuffer;

use crate::{Map, Port};

/// A row-major tensor in a GPU's memory. Clones refer to the same memory.
///
/// Any session on the same device takes it, and it may outlive the session that made it.
///
/// ```
/// use tachylite::{DType, Model, Options, Session, Target, Tensor};
///
/// # if tachylite::gpus().is_ok_and(|gpus| gpus[0].unusable.is_none()) {
/// let options = Options::new().targets([Target::gpu()]);
/// let session = Session::new(Model::load("examples/dense.onnx")?, &options)?;
/// let input = session.upload(0, &Tensor::new([1, 2], [5.0_f32, 2.0])?)?;
/// let output = session.allocate(0, DType::F32, &[1, 1])?;
/// session.run_into(&[input.into()], &[output.clone()])?;
/// assert_eq!(output.download()?.as_slice::<f32>()?, [3.0]);
/// # }
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer {
    pub(crate) inner: DeviceBuffer,
}

impl Buffer {
    /// The element type.
    pub fn dtype(&self) -> DType {
        self.inner.dtype()
    }

    /// The sizes of the axes, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.inner.shape()
    }

    /// Copies the elements to the host.
    pub fn download(&self) -> Result<Tensor> {
        self.inner.contents()
    }

    /// Overwrites the elements with those of a tensor of the same type and shape.
    pub fn upload(&self, tensor: &Tensor) -> Result<()> {
        self.inner.write(tensor)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(formatter)
    }
}

/// An input or output of a model. Cheap to clone.
///
/// ```
/// use tachylite::{Tensor, Value};
///
/// let value = Value::from(Tensor::vector([1_i64, 2]));
/// assert_eq!(value.as_slice::<i64>()?, [1, 2]);
/// let sequence = Value::Sequence(vec![value.clone(), value]);
/// assert!(sequence.as_tensor().is_err());
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// A tensor on the host.
    Tensor(Tensor),
    /// A tensor on a GPU.
    Buffer(Buffer),
    /// A list of values.
    Sequence(Vec<Value>),
    /// A value or nothing.
    Optional(Option<Box<Value>>),
    /// Keys, each with one element.
    Map(Map),
}

impl Value {
    /// The tensor, if this is one on the host.
    pub fn as_tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => bail!(
                InvalidInput,
                "the value is {}, not a host tensor",
                other.kind()
            ),
        }
    }

    /// The buffer, if this is one.
    pub fn as_buffer(&self) -> Result<&Buffer> {
        match self {
            Self::Buffer(buffer) => Ok(buffer),
            other => bail!(
                InvalidInput,
                "the value is {}, not a device buffer",
                other.kind()
            ),
        }
    }

    /// The map, if this is one.
    pub fn as_map(&self) -> Result<&Map> {
        match self {
            Self::Map(map) => Ok(map),
            other => bail!(InvalidInput, "the value is {}, not a map", other.kind()),
        }
    }

    /// The elements, if this is a host tensor of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.as_tensor()?.as_slice()
    }

    /// The tensor, downloaded if it is on a GPU.
    pub fn to_tensor(&self) -> Result<Tensor> {
        match self {
            Self::Buffer(buffer) => buffer.download(),
            other => other.as_tensor().cloned(),
        }
    }

    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Tensor(_) => "a host tensor",
            Self::Buffer(_) => "a device buffer",
            Self::Sequence(_) => "a sequence",
            Self::Optional(_) => "an optional",
            Self::Map(_) => "a map",
        }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl From<Buffer> for Value {
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<&Buffer> for Value {
    fn from(buffer: &Buffer) -> Self {
        Self::Buffer(buffer.clone())
    }
}

impl From<Map> for Value {
    fn from(map: Map) -> Self {
        Self::Map(map)
    }
}

impl From<&Value> for Value {
    fn from(value: &Value) -> Self {
        value.clone()
    }
}

/// The results of a run: a slice of values in the model's order, which can also be read by name.
///
/// ```
/// # use tachylite::{Session, Tensor, Value};
/// # let session = Session::load("examples/dense.onnx")?;
/// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
/// let outputs = session.run_ordered(&inputs)?;
/// assert!(outputs.names().eq(["y"]));
/// assert_eq!(outputs.get("y").unwrap().as_tensor()?, outputs[0].as_tensor()?);
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Outputs {
    pub(crate) ports: Arc<[Port]>,
    pub(crate) values: Vec<Value>,
}

impl Outputs {
    /// The names in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.ports.iter().map(Port::name)
    }

    /// The output of this name.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values
            .get(self.names().position(|other| other == name)?)
    }

    /// Every output as a host tensor.
    pub fn to_tensors(&self) -> Result<Vec<Tensor>> {
        self.values.iter().map(Value::to_tensor).collect()
    }
}

impl Deref for Outputs {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.values
    }
}

impl IntoIterator for Outputs {
    type Item = Value;
    type IntoIter = std::vec::IntoIter<Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.into_iter()
    }
}

impl<'a> IntoIterator for &'a Outputs {
    type Item = &'a Value;
    type IntoIter = std::slice::Iter<'a, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.iter()
    }
}
