//! Contractions: the one form to which matmul and convolution are brought, a batch of indirect
//! GEMMs.

use crate::base::axis::Axis;
use crate::base::matrix::Block;
use crate::base::view::{Place, View};
use crate::base::window::Windowed;
use crate::microkernels::GemmConfig;

/// The second operand of a contraction.
pub enum Weights {
    /// Panels, packed when the plan was compiled.
    Packed(Place),
    /// A matrix of depth by columns, with each matrix of a batch after the last as in the result.
    Unpacked(View),
}

/// A batch of GEMMs, each of rows of taps by a matrix of weights.
pub struct Contraction {
    pub input: Windowed,
    /// How far each item's input is from the first's.
    pub batch: Axis,
    /// Whether the items are the groups of a convolution, whose results lie side by side. Else they
    /// lie one below another.
    pub grouped: bool,
    /// The elements read through each tap.
    pub depth: usize,
    /// The columns of each item.
    pub columns: usize,
    pub weights: Weights,
    /// The first axis of the result that counts towards its columns.
    pub first_column: usize,
    /// The microkernel, if there is one for these types. The input is then counted in its words.
    pub config: Option<GemmConfig>,
}

impl Contraction {
    /// Where a block of one item lies among them all, if each is `height` rows high.
    pub fn locate(&self, item: usize, block: &Block, height: usize) -> Block {
        match self.grouped {
            true => block.shifted(0, item * self.columns),
            false => block.shifted(item * height, 0),
        }
    }
}
