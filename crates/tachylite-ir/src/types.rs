//! Shapes and the types of values.

use std::fmt;
use std::ops::Deref;

use crate::{Argument, DType, Dim, Result, Sizes};

/// The sizes of a tensor's axes, outermost first.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Shape(pub Vec<Dim>);

impl Shape {
    /// A shape from anything that converts to dims.
    pub fn new(dims: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        dims.into_iter().map(Into::into).collect()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        self.iter().product()
    }

    /// The sizes, if none is symbolic.
    pub fn as_constant(&self) -> Option<Vec<usize>> {
        let length = |dim: &Dim| usize::try_from(dim.as_constant()?).ok();
        self.iter().map(length).collect()
    }

    /// The lengths of the axes for the given sizes.
    pub fn evaluate(&self, sizes: &Sizes) -> Result<Vec<usize>> {
        self.iter().map(|dim| dim.length(sizes)).collect()
    }

    /// Whether some sizes could make the two shapes equal.
    pub fn may_equal(&self, other: &Self) -> bool {
        let may_equal = |(own, other): (&Dim, &Dim)| (own - other).as_constant().unwrap_or(0) == 0;
        self.len() == other.len() && self.iter().zip(other.iter()).all(may_equal)
    }

    /// This shape with one axis resized.
    #[must_use]
    pub fn with(&self, axis: usize, size: impl Into<Dim>) -> Self {
        let mut shape = self.clone();
        shape.0[axis] = size.into();
        shape
    }

    /// This shape with every dim replaced.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        self.iter().map(map).collect()
    }
}

impl Deref for Shape {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl FromIterator<Dim> for Shape {
    fn from_iter<I: IntoIterator<Item = Dim>>(dims: I) -> Self {
        Self(dims.into_iter().collect())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.0)
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// The number of elements of an actual shape, saturating.
pub fn element_count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}

/// The items in a new order: position `i` of the result holds `items[permutation[i]]`.
pub fn permuted<T: Clone>(items: &[T], permutation: &[usize]) -> Vec<T> {
    let item = |&position: &usize| items[position].clone();
    permutation.iter().map(item).collect()
}

/// The permutation that undoes the given one.
pub fn inverse_permutation(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    for (position, &source) in permutation.iter().enumerate() {
        inverse[source] = position;
    }
    inverse
}

/// The element type and shape of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The sizes of the axes.
    pub shape: Shape,
}

impl TensorType {
    /// A tensor type from anything that converts to dims.
    pub fn new(dtype: DType, dims: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        let shape = Shape::new(dims);
        Self { dtype, shape }
    }

    /// The type of an actual tensor.
    pub fn of(tensor: &dyn Argument) -> Self {
        Self::new(tensor.dtype(), tensor.shape().iter().copied())
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The bytes that a tensor of this type takes at the given sizes, saturating.
    pub fn bytes(&self, sizes: &Sizes) -> Result<usize> {
        let mut count = 1_usize;
        for dim in self.shape.iter() {
            count = count.saturating_mul(dim.length(sizes)?);
        }
        Ok(self.dtype.bytes_for(count))
    }

    /// This type with every dim replaced.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        Self::new(self.dtype, self.shape.iter().map(map))
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.dtype, self.shape)
    }
}

/// The type of an instruction's result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// One tensor.
    Tensor(TensorType),
    /// Several tensors, which only [`Op::GetTupleElem`](crate::Op::GetTupleElem) can use.
    Tuple(Vec<TensorType>),
}

impl Type {
    /// The tensor, or the members of the tuple.
    pub fn tensors(&self) -> &[TensorType] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Tuple(members) => members,
        }
    }

    /// This type with every dim replaced.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        match self {
            Self::Tensor(tensor) => Self::Tensor(tensor.map_dims(map)),
            Self::Tuple(members) => {
                Self::Tuple(members.iter().map(|member| member.map_dims(map)).collect())
            }
        }
    }
}

impl From<TensorType> for Type {
    fn from(tensor: TensorType) -> Self {
        Self::Tensor(tensor)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => write!(formatter, "{tensor}"),
            Self::Tuple(members) => {
                let members: Vec<_> = members.iter().map(ToString::to_string).collect();
                write!(formatter, "({})", members.join(", "))
            }
        }
    }
}
