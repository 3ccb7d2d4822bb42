//! A constant read as a matrix of K by output channels, through its lazy views and widening casts.

use std::ops::Range;

use tachylite_ir::{Constant, Layout, Result, Shape, Sizes};

use super::row_major::RowMajor;
use crate::base::matrix::{Block, MatrixPtr};
use crate::base::view::{Access, Grouping, Place, View};
use crate::elements::{self, ComputeType};
use crate::microkernels::{Microkernels, VectorOp};

/// A matrix whose elements `f32` holds exactly.
pub struct WeightMatrix<'a> {
    /// Side by side.
    parts: Vec<(RowMajor, View)>,
    pub microkernels: &'a dyn Microkernels,
}

impl<'a> WeightMatrix<'a> {
    /// The right side of a matmul.
    pub fn matmul(
        constant: &Constant,
        shape: &[usize],
        microkernels: &'a dyn Microkernels,
    ) -> Result<Self> {
        let part = |part: &Constant, shape| Self::part(part, shape, &Grouping::by_last_axis(2));
        let parts = match constant.shape() == shape {
            true => constant
                .side_by_side()
                .iter()
                .map(|each| part(each, each.shape()))
                .collect::<Result<_>>()?,
            false => vec![part(constant, shape)?],
        };
        Ok(Self {
            parts,
            microkernels,
        })
    }

    /// A convolution's filters, whose first axis is the output channels.
    pub fn filters(
        constant: &Constant,
        shape: &[usize],
        microkernels: &'a dyn Microkernels,
    ) -> Result<Self> {
        let grouping = Grouping {
            rows: (1..shape.len()).collect(),
            columns: vec![0],
        };
        Ok(Self {
            parts: vec![Self::part(constant, shape, &grouping)?],
            microkernels,
        })
    }

    fn part(constant: &Constant, shape: &[usize], grouping: &Grouping) -> Result<(RowMajor, View)> {
        let shape = Shape::new(shape.iter().copied());
        let (base, layout) = constant.beneath_views();
        let (base, layout) = match layout.reshape(&shape) {
            Some(layout) => (base, layout),
            None => (constant, Layout::contiguous(&shape)),
        };
        let access = Access::new(
            Place::Nowhere,
            base.dtype(),
            &layout.evaluate(&Sizes::default())?,
        );
        Ok((RowMajor::new(base)?, access.view(grouping)))
    }

    pub fn depth(&self) -> usize {
        self.parts[0].1.rows.len()
    }

    pub fn columns(&self) -> usize {
        self.parts.iter().map(|(_, view)| view.columns.len()).sum()
    }

    /// Copies a block to the start of each row of `panel`, which has as many rows.
    pub fn read(&self, rows: Range<usize>, columns: Range<usize>, panel: &mut [f32]) {
        let width = panel.len() / rows.len();
        assert!(columns.len() <= width && rows.end <= self.depth());
        let (panel, mut left) = (MatrixPtr::dense(panel.as_mut_ptr(), width), 0);
        for (storage, view) in &self.parts {
            let right = left + view.columns.len();
            let (start, end) = (columns.start.max(left), columns.end.min(right));
            if start < end {
                let block = Block::new(rows.clone(), start - left..end - left);
                let lanes = panel.from(0, start - columns.start).cast();
                // SAFETY: the view is of this storage, and the block lies within it and the panel.
                // Integers have at most 16 bits, so their lanes are as wide as floats.
                unsafe {
                    elements::load(self.microkernels, view, storage.start(), &block, lanes);
                    if ComputeType::of(view.dtype) == ComputeType::I32 {
                        self.microkernels.map(
                            VectorOp::FromI32,
                            [lanes.cast(); 3],
                            lanes.cast(),
                            block.extent(),
                        );
                    }
                }
            }
            left = right;
        }
    }
}
