//! What a GEMM microkernel states about itself.
//!
//! The drivers count K in 32-bit *words* of the operands: one `f32`, two `bf16` or `i16`, or four
//! bytes.

use tachylite_ir::DType;

/// A microkernel's tile shape, operand types and packed layouts. Blocking, weight packing and
/// scratch memory all follow from it.
///
/// A packed *panel* holds `mr` rows of the LHS or `nr` columns of the RHS. It is a series of groups
/// along K. In a group, each row or column in turn has as many consecutive elements as the
/// operand's *interleave*. Zeros fill up K to a multiple of `k_step`, and anything the rows or
/// columns to the panel's width.
///
/// | instructions | `k_step` | `lhs_interleave` | `rhs_interleave` |
/// |---|---|---|---|
/// | FMA | 1 | in place | 1 |
/// | VNNI | 4 | in place | 4 |
/// | AVX-512 BF16 | 2 | in place | 2 |
/// | Arm's `sdot` | 8 | 8 | 4 |
/// | Arm's i8mm | 8 | 8 | 8 |
/// | AMX, `bf16` | 32 | 32 | 2 |
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct GemmSpec {
    /// The element types of the operands, which are equally wide, and of the sums: `f32` or `i32`.
    pub lhs: DType,
    pub rhs: DType,
    pub accumulator: DType,
    /// The rows and columns of a full tile.
    pub mr: usize,
    pub nr: usize,
    /// The last RHS panel is narrowed to a multiple of this, which is whole vectors and divides
    /// `nr`.
    pub n_step: usize,
    /// The elements along K that one step consumes: a power of two, and at least a word.
    pub k_step: usize,
    /// `None` if the LHS is read in place, through the indirection buffer. A step is then one word
    /// of the input, and the RHS is rows of such words.
    pub lhs_interleave: Option<usize>,
    pub rhs_interleave: usize,
    /// Whether two neighbouring products of bytes are summed in 16 bits, so that the driver must
    /// [undo saturation](crate::microkernels::saturation).
    pub saturates: bool,
    /// About how many multiply-adds it does while the `f32` microkernel does 100.
    pub rate: u16,
}

impl GemmSpec {
    /// The elements in a word of the input.
    pub fn per_word(&self) -> usize {
        4 >> self.lhs.bytes_for(1).ilog2()
    }

    /// Whether the operands have other layouts than rows of words.
    pub fn needs_packing(&self) -> bool {
        self.lhs_interleave.is_some()
    }

    /// The words of the input that one step consumes.
    pub fn words_per_step(&self) -> usize {
        self.k_step >> self.per_word().ilog2()
    }

    /// `k` words, filled up to whole steps: what a row or a column takes in a panel.
    pub fn padded_k(&self, k: usize) -> usize {
        let mask = self.words_per_step() - 1;
        (k + mask) & !mask
    }

    /// Whether the fields keep the rules that they state.
    pub(super) fn is_valid(&self, lanes: usize) -> bool {
        let per_word = self.per_word();
        let is_interleave = |len: usize| len >= per_word && self.k_step.is_multiple_of(len);
        let has_valid_layouts = match self.lhs_interleave {
            Some(interleave) => is_interleave(interleave) && !self.saturates,
            None => self.k_step == per_word,
        };
        has_valid_layouts
            && is_interleave(self.rhs_interleave)
            && self.lhs.bits() == self.rhs.bits()
            && self.k_step.is_power_of_two()
            && self.n_step.is_multiple_of(lanes)
            && self.nr.is_multiple_of(self.n_step)
    }
}
