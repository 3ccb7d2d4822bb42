//! Weights and other constants.
//!
//! A large constant that derives from others, such as a transposed weight, is kept as a recipe and
//! evaluated only when a target packs it. Constants compare by what they are made of, so two plans
//! that derive the same weight share one packed copy.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;

use crate::tensor::check_byte_length;
use crate::{
    DType, Op, Result, Scalar, Tensor, TensorType, Type, bail, element_count, ensure, error,
};

/// The most operators between a constant and its stored parts. Walking a recipe recurses, and a saved
/// file can chain them without nesting its text. Passes stay far below this.
const MAX_DEPTH: usize = 256;

/// A tensor that is known at compile time. Cheap to clone, compare and hash.
#[derive(Clone)]
pub struct Constant(Arc<Inner>);

struct Inner {
    ty: TensorType,
    shape: Vec<usize>,
    contents: Contents,
    fingerprint: u64,
    depth: usize,
}

/// Where a [`Constant`]'s elements come from.
pub enum Contents {
    /// Little-endian elements at any alignment, often in a mapped file.
    Stored(Bytes),
    /// The result of an operator on other constants.
    Lazy {
        /// The operator.
        op: Op,
        /// Its inputs.
        inputs: Vec<Constant>,
    },
}

impl Constant {
    /// A constant that shares the given little-endian bytes, whatever their alignment.
    pub fn from_shared(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        check_byte_length(dtype, &shape, bytes.len())?;
        Ok(Self::new(dtype, shape, Contents::Stored(bytes)))
    }

    /// The result of `op` on `inputs`, not yet evaluated.
    pub fn lazy(op: Op, inputs: Vec<Constant>) -> Result<Self> {
        let types: Vec<_> = inputs.iter().map(Constant::ty).collect();
        let Type::Tensor(ty) = op.infer(&types)? else {
            bail!(InvalidModel, "a constant cannot be a tuple");
        };
        let shape = (ty.shape.as_constant())
            .ok_or_else(|| error!(InvalidModel, "a constant cannot have the type {ty}"))?;
        let recipe = Self::new(ty.dtype, shape, Contents::Lazy { op, inputs });
        ensure!(
            recipe.0.depth <= MAX_DEPTH,
            Unsupported,
            "a constant is derived in more than {MAX_DEPTH} steps"
        );
        Ok(recipe)
    }

    fn new(dtype: DType, shape: Vec<usize>, contents: Contents) -> Self {
        /// Enough to tell weights apart without paging them in.
        const SAMPLED_BYTES: usize = 128;
        let mut hasher = DefaultHasher::new();
        (dtype, &shape).hash(&mut hasher);
        match &contents {
            Contents::Stored(bytes) => bytes[..bytes.len().min(SAMPLED_BYTES)].hash(&mut hasher),
            Contents::Lazy { op, inputs } => (op, inputs).hash(&mut hasher),
        }
        let depth = match &contents {
            Contents::Stored(_) => None,
            Contents::Lazy { inputs, .. } => inputs.iter().map(|input| input.0.depth + 1).max(),
        };
        Self(Arc::new(Inner {
            depth: depth.unwrap_or(0),
            ty: TensorType::new(dtype, shape.iter().copied()),
            shape,
            contents,
            fingerprint: hasher.finish(),
        }))
    }

    /// The type, whose dims are all constant.
    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.ty.dtype
    }

    /// The sizes of the axes.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        element_count(self.shape())
    }

    /// The stored bytes or the recipe.
    pub fn contents(&self) -> &Contents {
        &self.0.contents
    }

    /// The elements, unless they are a recipe, which takes an evaluator. Stored bytes are copied
    /// only if they are misaligned.
    pub fn stored(&self) -> Result<Option<Tensor>> {
        let Contents::Stored(bytes) = self.contents() else {
            return Ok(None);
        };
        Tensor::from_stored(self.dtype(), self.shape().to_vec(), bytes.clone()).map(Some)
    }

    /// Lets go of the pages of mapped files that the constant is made from. A target calls this once
    /// it has its own copy.
    pub fn release_pages(&self) {
        match self.contents() {
            Contents::Stored(bytes) => crate::release_pages(bytes),
            Contents::Lazy { inputs, .. } => inputs.iter().for_each(Self::release_pages),
        }
    }

    /// The element, if exactly one is stored.
    pub fn as_scalar(&self) -> Option<Scalar> {
        match self.contents() {
            Contents::Stored(bytes) if self.count() == 1 => {
                Some(Scalar::from_le_bytes(self.dtype(), bytes))
            }
            _ => None,
        }
    }
}

impl From<Tensor> for Constant {
    fn from(tensor: Tensor) -> Self {
        let contents = Contents::Stored(tensor.shared_bytes());
        Self::new(tensor.dtype(), tensor.shape().to_vec(), contents)
    }
}

impl From<Scalar> for Constant {
    fn from(scalar: Scalar) -> Self {
        let bytes = &scalar.bits().to_le_bytes()[..scalar.dtype().bytes_for(1)];
        let contents = Contents::Stored(Bytes::copy_from_slice(bytes));
        Self::new(scalar.dtype(), Vec::new(), contents)
    }
}

impl PartialEq for Contents {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stored(left), Self::Stored(right)) => {
                std::ptr::eq(&left[..], &right[..]) || left == right
            }
            (
                Self::Lazy { op, inputs },
                Self::Lazy {
                    op: other_op,
                    inputs: other_inputs,
                },
            ) => op == other_op && inputs == other_inputs,
            _ => false,
        }
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        let (left, right) = (&self.0, &other.0);
        Arc::ptr_eq(left, right)
            || (left.fingerprint == right.fingerprint
                && left.ty == right.ty
                && left.contents == right.contents)
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.0.fingerprint);
    }
}

impl fmt::Debug for Constant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.contents() {
            Contents::Stored(_) => write!(formatter, "{}", self.ty()),
            Contents::Lazy { op, inputs } => write!(formatter, "{}{inputs:?}", op.name()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ScalarOp;

    #[test]
    fn a_chain_of_recipes_has_a_limit() {
        let negate = |constant, _| Constant::lazy(ScalarOp::Neg.into(), vec![constant]);
        let longest = (0..MAX_DEPTH).try_fold(Scalar::from(1.0_f32).into(), negate);
        let error = negate(longest.unwrap(), 0).unwrap_err();
        assert!(error.to_string().contains("more than 256 steps"));
    }
}
