//! Weights and other constants.
//!
//! A large constant that derives from others, such as a transposed weight, is kept lazy: it is
//! evaluated only when a target packs it. Constants compare by what they are made of, so two plans
//! that derive the same weight share one packed copy.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;

use crate::tensor::{END_OF_STRING, check_byte_length};
use crate::{
    DType, Layout, Op, Quantized, Result, Scalar, ScalarOp, StorageFormat, Tensor, TensorType,
    Type, bail, element_count, ensure, error,
};

/// The most steps between a constant and its stored parts. Walking a constant recurses, and a saved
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
#[derive(PartialEq, Eq)]
pub enum Contents {
    /// Little-endian elements at any alignment, often in a mapped file.
    Stored(Bytes),
    /// Integers of fewer than 8 bits, end to end in row-major order, the lowest bits of a byte first.
    Packed {
        /// The width of each: 1, 2 or 4.
        bits: u32,
        /// `u8`s, in any shape.
        bytes: Constant,
    },
    /// Codes, scales and zero points.
    Quantized(Quantized),
    /// The result of an operator on other constants.
    Lazy {
        /// The operator.
        op: Op,
        /// Its inputs.
        inputs: Vec<Constant>,
    },
}

impl Contents {
    /// The constants that these are made from directly.
    pub fn parts(&self) -> Vec<&Constant> {
        match self {
            Self::Stored(_) => Vec::new(),
            Self::Packed { bytes, .. } => vec![bytes],
            Self::Quantized(quantized) => vec![
                quantized.codes(),
                &quantized.scales().values,
                &quantized.zero_points().values,
            ],
            Self::Lazy { inputs, .. } => inputs.iter().collect(),
        }
    }
}

impl Constant {
    /// A constant that shares the given little-endian bytes, whatever their alignment.
    pub fn from_shared(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        check_byte_length(dtype, &shape, bytes.len())?;
        Ok(Self::new(dtype, shape, Contents::Stored(bytes)))
    }

    /// Integers of `bits` bits that stay [packed](Contents::Packed) in `bytes`. `dtype` is `i8`,
    /// `u8`, or the storage type of that width.
    pub fn packed(dtype: DType, shape: Vec<usize>, bits: u32, mut bytes: Self) -> Result<Self> {
        let is_integer = match StorageFormat::of(dtype) {
            Some(StorageFormat::Integer { bits: own, .. }) => own == bits,
            _ => matches!(dtype, DType::I8 | DType::U8),
        };
        ensure!(
            is_integer
                && [1, 2, 4].contains(&bits)
                && bytes.dtype() == DType::U8
                && element_count(&shape).div_ceil(8 / bits as usize) == bytes.count(),
            InvalidModel,
            "{} does not hold {dtype}{shape:?} at {bits} bits each",
            bytes.ty()
        );
        while let Contents::Lazy { op, inputs } = bytes.contents()
            && matches!(op, Op::Reshape(_))
        {
            bytes = inputs[0].clone();
        }
        Self::derived(dtype, shape, Contents::Packed { bits, bytes })
    }

    /// The values that some codes stand for.
    pub fn quantized(quantized: Quantized) -> Result<Self> {
        let (dtype, shape) = (quantized.dtype(), quantized.codes().shape().to_vec());
        Self::derived(dtype, shape, Contents::Quantized(quantized))
    }

    /// The result of `op` on `inputs`, not yet evaluated.
    pub fn lazy(op: Op, inputs: Vec<Constant>) -> Result<Self> {
        let types: Vec<_> = inputs.iter().map(Constant::ty).collect();
        let Type::Tensor(ty) = op.infer(&types)? else {
            bail!(InvalidModel, "a constant cannot be a tuple");
        };
        let shape = (ty.shape.as_constant())
            .ok_or_else(|| error!(InvalidModel, "a constant cannot have the type {ty}"))?;
        Self::derived(ty.dtype, shape, Contents::Lazy { op, inputs })
    }

    /// One element, under `rank` axes of size 1. A scalar holds no text, so it is the empty string.
    pub fn unit(scalar: Scalar, rank: usize) -> Self {
        let bytes = match scalar.dtype() {
            DType::String => &[END_OF_STRING],
            dtype => &scalar.bits().to_le_bytes()[..dtype.bytes_for(1)],
        };
        let contents = Contents::Stored(Bytes::copy_from_slice(bytes));
        Self::new(scalar.dtype(), vec![1; rank], contents)
    }

    fn derived(dtype: DType, shape: Vec<usize>, contents: Contents) -> Result<Self> {
        let constant = Self::new(dtype, shape, contents);
        ensure!(
            constant.0.depth <= MAX_DEPTH,
            Unsupported,
            "a constant is derived in more than {MAX_DEPTH} steps"
        );
        Ok(constant)
    }

    fn new(dtype: DType, shape: Vec<usize>, contents: Contents) -> Self {
        /// Enough to tell weights apart without paging them in.
        const SAMPLED_BYTES: usize = 128;
        let mut hasher = DefaultHasher::new();
        (dtype, &shape).hash(&mut hasher);
        match &contents {
            Contents::Stored(bytes) => bytes[..bytes.len().min(SAMPLED_BYTES)].hash(&mut hasher),
            Contents::Packed { bits, bytes } => (bits, bytes).hash(&mut hasher),
            Contents::Quantized(quantized) => quantized.hash(&mut hasher),
            Contents::Lazy { op, inputs } => (op, inputs).hash(&mut hasher),
        }
        let depths = contents.parts().into_iter().map(|part| part.0.depth + 1);
        Self(Arc::new(Inner {
            depth: depths.max().unwrap_or(0),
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

    /// Where the elements come from.
    pub fn contents(&self) -> &Contents {
        &self.0.contents
    }

    /// The codes, scales and zero points, if the constant is [quantised](Contents::Quantized).
    pub fn as_quantized(&self) -> Option<&Quantized> {
        match self.contents() {
            Contents::Quantized(quantized) => Some(quantized),
            _ => None,
        }
    }

    /// The constant beneath any lazy views and casts that widen to `f32`, and where each element
    /// lies in it. Targets read that in place, and so evaluate neither.
    pub fn beneath_views(&self) -> (&Self, Layout) {
        let (mut base, mut views) = (self, Vec::new());
        while let Contents::Lazy { op, inputs } = base.contents() {
            match op {
                Op::Elementwise(ScalarOp::Cast(DType::F32)) if inputs[0].dtype().bits() <= 16 => {}
                _ if op.is_view() => views.push(op),
                _ => break,
            }
            base = &inputs[0];
        }
        let whole = |constant: &Self| Layout::contiguous(&constant.ty().shape);
        match (views.into_iter().rev()).try_fold(whole(base), |layout, op| layout.view(op)) {
            Some(layout) => (base, layout),
            None => (self, whole(self)),
        }
    }

    /// The matrices that a lazy constant joins along their columns, as the weights of merged
    /// matmuls are. Any other constant is its own only part.
    pub fn side_by_side(&self) -> &[Self] {
        match self.contents() {
            Contents::Lazy {
                op: Op::Concat { axis: 1 },
                inputs,
            } if self.shape().len() == 2 => inputs,
            _ => std::slice::from_ref(self),
        }
    }

    /// The elements, if they are [stored](Contents::Stored); others take an evaluator. They are
    /// copied only if they are misaligned.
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
            derived => derived.parts().into_iter().for_each(Self::release_pages),
        }
    }

    /// The element, if exactly one number is stored.
    pub fn as_scalar(&self) -> Option<Scalar> {
        match self.contents() {
            Contents::Stored(bytes) if self.count() == 1 && self.dtype() != DType::String => {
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
        Self::unit(scalar, 0)
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        let (left, right) = (&self.0, &other.0);
        let has_same_contents = || match (&left.contents, &right.contents) {
            (Contents::Stored(left), Contents::Stored(right)) => {
                std::ptr::eq(&left[..], &right[..]) || left == right
            }
            (left, right) => left == right,
        };
        Arc::ptr_eq(left, right)
            || (left.fingerprint == right.fingerprint && left.ty == right.ty && has_same_contents())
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
            Contents::Packed { bits, .. } => write!(formatter, "{} of {bits} bits", self.ty()),
            Contents::Quantized(quantized) => quantized.fmt(formatter),
            Contents::Lazy { op, inputs } => write!(formatter, "{}{inputs:?}", op.name()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_lazy_constants_has_a_limit() {
        let negate = |constant, _| Constant::lazy(ScalarOp::Neg.into(), vec![constant]);
        let longest = (0..MAX_DEPTH).try_fold(Scalar::from(1.0_f32).into(), negate);
        let error = negate(longest.unwrap(), 0).unwrap_err();
        assert!(error.to_string().contains("more than 256 steps"));
    }
}
