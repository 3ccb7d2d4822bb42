//! The arguments that GEMM, GEMV and convolution microkernels share.

use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// A filled indirection buffer: where the rows of the input are.
#[derive(Clone, Copy)]
pub struct Indirection {
    /// One line per tap, holding an address per output row.
    pub table: MatrixPtr<*const f32>,
    pub count: usize,
    /// Added to every address, in elements.
    pub offset: usize,
}

/// Post-ops: what happens to sums while they are in registers: `clamp(initial + sum + residual)`.
#[derive(Clone, Copy)]
pub struct PostOps {
    /// A bias, or the sums so far.
    pub initial: Option<MatrixPtr>,
    pub residual: Option<MatrixPtr>,
    pub clamp: Option<(f32, f32)>,
    pub output: MatrixPtr,
    /// Only for a GEMM microkernel of `bf16`: one more residual, and where the results go instead.
    /// `output` is then for the sums between blocks of K.
    pub bf16_residual: Option<MatrixPtr<u16>>,
    pub bf16_output: Option<MatrixPtr<u16>>,
}

impl PostOps {
    /// Stores the sums as they are.
    pub fn plain(output: MatrixPtr) -> Self {
        Self {
            initial: None,
            residual: None,
            clamp: None,
            output,
            bf16_residual: None,
            bf16_output: None,
        }
    }

    /// The same work for the part of the output that starts at an element.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        Self {
            initial: self.initial.map(|initial| initial.from(row, column)),
            residual: self.residual.map(|residual| residual.from(row, column)),
            clamp: self.clamp,
            output: self.output.from(row, column),
            bf16_residual: self.bf16_residual.map(|matrix| matrix.from(row, column)),
            bf16_output: self.bf16_output.map(|matrix| matrix.from(row, column)),
        }
    }

    /// Applies the post-ops to the first lanes of one vector of sums, and stores them.
    ///
    /// # Safety
    /// The matrices must have those elements.
    #[inline(always)]
    pub(super) unsafe fn write<S: Simd>(
        &self,
        simd: S,
        sum: S::Vector,
        (row, column): (usize, usize),
        lanes: usize,
    ) {
        // SAFETY: the contract is the same.
        unsafe {
            let result = self.apply(simd, sum, (row, column), lanes);
            simd.store_first(self.output.at(row, column), lanes, result);
        }
    }

    /// Likewise, but without the store.
    ///
    /// # Safety
    /// The matrices must have those elements.
    #[inline(always)]
    pub(super) unsafe fn apply<S: Simd>(
        &self,
        simd: S,
        mut sum: S::Vector,
        (row, column): (usize, usize),
        lanes: usize,
    ) -> S::Vector {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if let Some(initial) = self.initial {
                sum = sum + simd.load_first(initial.at(row, column), lanes);
            }
            if let Some(residual) = self.residual {
                sum = sum + simd.load_first(residual.at(row, column), lanes);
            }
            if let Some((low, high)) = self.clamp {
                sum = sum.clamp_min(simd.splat(low)).clamp_max(simd.splat(high));
            }
        }
        sum
    }
}

/// Weights that will be needed next, to be fetched from memory while the tiles compute.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub start: *const f32,
    pub len: usize,
}

impl Prefetch {
    pub const NONE: Self = Self {
        start: std::ptr::dangling(),
        len: 0,
    };
}

/// A block of output, and all that is needed to compute it.
pub struct TileArgs {
    pub extent: Extent,
    pub taps: Indirection,
    /// The rows of weights per tap.
    pub depth: usize,
    /// `depth` rows for each tap, padded to whole vectors.
    pub weights: MatrixPtr,
    pub prefetch: Prefetch,
    pub post_ops: PostOps,
}
