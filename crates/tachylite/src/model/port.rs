//! The inputs and outputs that a model declares.

use std::fmt;

use tachylite_ir::DType;

/// The declared size of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Extent {
    /// Always this size.
    Fixed(usize),
    /// Any size, under a name.
    Named(String),
    /// Any size.
    Unknown,
}

impl From<usize> for Extent {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Extent {
    fn from(name: &str) -> Self {
        Self::Named(name.to_owned())
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(formatter, "{size}"),
            Self::Named(name) => write!(formatter, "{}", name.escape_debug()),
            Self::Unknown => formatter.write_str("?"),
        }
    }
}

/// A value that holds others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Container {
    /// Any number of values.
    Sequence,
    /// One value or none.
    Optional,
    /// A [`Map`](crate::Map) with keys of this type.
    Map(DType),
}

/// An input or output of a model, as it is declared.
///
/// ```
/// use tachylite::{DType, Extent, Model};
///
/// let model = Model::load("examples/dense.onnx")?;
/// let input = &model.inputs()[0];
/// assert_eq!(input.to_string(), "x: f32[batch, 2]");
/// assert_eq!(input.dtype(), Some(DType::F32));
/// assert_eq!(input.shape(), Some(&[Extent::from("batch"), Extent::from(2)][..]));
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(crate) name: String,
    pub(crate) dtype: Option<DType>,
    pub(crate) shape: Option<Vec<Extent>>,
    pub(crate) containers: Vec<Container>,
}

impl Port {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type, if the model declares it.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The axes, if the model declares them.
    pub fn shape(&self) -> Option<&[Extent]> {
        self.shape.as_deref()
    }

    /// What the tensors are wrapped in, outermost first. The element type and the axes are those of
    /// the innermost tensors, or of a map's values.
    pub fn containers(&self) -> &[Container] {
        &self.containers
    }

    /// Whether the value is a [sequence](crate::Value::Sequence), whose members have the type and shape.
    pub fn is_sequence(&self) -> bool {
        self.containers.contains(&Container::Sequence)
    }

    /// Whether the value is an [optional](crate::Value::Optional).
    pub fn is_optional(&self) -> bool {
        self.containers.first() == Some(&Container::Optional)
    }

    /// The type alone, such as `f32[batch, 3]`.
    pub(crate) fn type_text(&self) -> String {
        let axes = |shape: &[Extent]| shape.iter().map(Extent::to_string).collect::<Vec<_>>();
        let axes = self
            .shape()
            .map_or("..".into(), |shape| axes(shape).join(", "));
        let mut text = self.dtype.map_or("?", DType::name).to_owned();
        if !matches!(self.containers.last(), Some(Container::Map(_))) {
            text += &format!("[{axes}]");
        }
        let wrap = |inner, container: &_| match container {
            Container::Sequence => format!("sequence of {inner}"),
            Container::Optional => format!("optional {inner}"),
            Container::Map(key) => format!("map from {key} to {inner}"),
        };
        self.containers.iter().rfold(text, wrap)
    }
}

/// Writes `name: f32[batch, 3]`, with any control characters escaped.
impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}: {}",
            self.name.escape_debug(),
            self.type_text()
        )
    }
}
