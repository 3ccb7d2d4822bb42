//! A constant read as a matrix of depth by output channels, with as little of its recipe evaluated
//! as possible.

use std::ops::Range;

use tachylite_ir::{Constant, Contents, DType, Layout, Op, Result, ScalarOp, Shape, Sizes};

use super::row_major::RowMajor;
use crate::base::matrix::{Block, MatrixPtr};
use crate::base::view::{Access, Grouping, Place, View};
use crate::elements::{self, ComputeType};
use crate::microkernels::{Microkernels, VectorOp};

/// A matrix whose elements `f32` holds exactly.
pub struct Source<'a> {
    /// Side by side.
    parts: Vec<(RowMajor, View)>,
    pub microkernels: &'a dyn Microkernels,
}

/// The constant beneath the views and exact casts at the top of a recipe, and the layout that the
/// views add up to.
pub fn beneath_views(constant: &Constant) -> (&Constant, Layout) {
    let mut views = Vec::new();
    let mut base = constant;
    while let Contents::Lazy { op, inputs } = base.contents() {
        match op {
            Op::Elementwise(ScalarOp::Cast(DType::F32)) if inputs[0].dtype().bits() <= 16 => {}
            _ if op.is_view() => views.push(op),
            _ => break,
        }
        base = &inputs[0];
    }
    let whole = |constant: &Constant| Layout::contiguous(&constant.ty().shape);
    let mut views = views.into_iter().rev();
    match views.try_fold(whole(base), |layout, op| layout.view(op)) {
        Some(layout) => (base, layout),
        None => (constant, whole(constant)),
    }
}

/// The matrices that lie side by side in a constant, as the weights of merged products do.
pub fn side_by_side(constant: &Constant) -> &[Constant] {
    match constant.contents() {
        Contents::Lazy {
            op: Op::Concat { axis: 1 },
            inputs,
        } if constant.shape().len() == 2 => inputs,
        _ => std::slice::from_ref(constant),
    }
}

impl<'a> Source<'a> {
    /// The right side of a matmul.
    pub fn matrix(
        constant: &Constant,
        shape: &[usize],
        microkernels: &'a dyn Microkernels,
    ) -> Result<Self> {
        let part = |part: &Constant, shape| Self::part(part, shape, &Grouping::by_last_axis(2));
        let parts = match constant.shape() == shape {
            true => side_by_side(constant)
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
        let (base, layout) = beneath_views(constant);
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

    /// Whether the rows come in runs of `len` that are one row repeated.
    pub fn repeats(&self, len: usize) -> bool {
        self.parts.iter().all(|(_, view)| {
            let inner = view.rows.digits().last();
            inner.is_some_and(|digit| digit.stride == 0 && digit.size.is_multiple_of(len))
        })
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
