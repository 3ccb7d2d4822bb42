//! Constant weights that stand for bytes, with one scale and zero point for each output channel.

use tachylite_ir::ScalarOp::{Cast, Mul};
use tachylite_ir::{Constant, Contents, DType, Dim, Layout, Op, Result, Slice, Tensor};

use super::codes::SHIFT;
use crate::Factors;
use crate::lazy::{LazyOps, axes_but};
use crate::rewrite::need;

/// `(codes - zero) * scale`, where the last two are vectors.
pub(super) struct Weights {
    pub codes: Constant,
    /// As `i32`, for codes that are moved into `i8`. There is none if it would be 0 throughout.
    pub zero: Option<Constant>,
    pub scale: Constant,
}

impl Weights {
    /// `outputs` is the axis of the output channels.
    pub fn find(constant: &Constant, outputs: usize) -> Result<Option<Self>> {
        need!(let Some(Factors { codes, zero, scale }) = Factors::of(constant));
        need!(let (Some(zero), Some(scale)) = (along(&zero, outputs)?, along(&scale, outputs)?));
        let shift = if codes.dtype() == DType::U8 {
            SHIFT
        } else {
            0.0
        };
        let signed = |zero: f64| {
            let code = (zero - shift) as i8;
            (f64::from(code) == zero - shift).then_some(i32::from(code))
        };
        let zeros = tachylite_ref::materialize(&zero)?.to_f64_vec();
        need!(let Some(zeros) = zeros.into_iter().map(signed).collect::<Option<Vec<_>>>());
        let zero = (zeros.iter().any(|&zero| zero != 0)).then(|| Tensor::vector(zeros).into());
        Ok(Some(Self { codes, zero, scale }))
    }
}

/// The elements of a constant along one axis, if its recipe shows that it repeats along the others.
fn along(constant: &Constant, axis: usize) -> Result<Option<Constant>> {
    if let Contents::Lazy { op, inputs } = constant.contents() {
        let on_vectors = match op {
            Op::Concat { axis: joined } if *joined == axis => Some(Op::Concat { axis: 0 }),
            Op::Elementwise(Cast(_) | Mul) => Some(op.clone()),
            _ => None,
        };
        if let Some(op) = on_vectors {
            let vectors = inputs.iter().map(|input| along(input, axis));
            need!(let Some(vectors) = vectors.collect::<Result<Option<_>>>()?);
            return Constant::lazy(op, vectors).map(Some);
        }
    }
    let others = axes_but(axis, constant.shape().len());
    need!(let Some(layout) = layout_of(constant));
    need!((others.iter()).all(|&other| layout.stride(other) == Some(Dim::ZERO)));
    let first_along = |line: Constant, &axis| {
        line.then(Op::Slice(Slice {
            axis,
            start: Dim::ZERO,
            length: Dim::ONE,
            step: 1,
        }))
    };
    let line = others.iter().try_fold(constant.clone(), first_along)?;
    line.reshape(&[line.count()]).map(Some)
}

/// Where each element of a constant lies in the one beneath its views and casts.
fn layout_of(mut constant: &Constant) -> Option<Layout> {
    let mut views = Vec::new();
    while let Contents::Lazy { op, inputs } = constant.contents()
        && (op.is_view() || matches!(op, Op::Elementwise(Cast(_))))
    {
        views.extend(op.is_view().then_some(op));
        constant = &inputs[0];
    }
    let whole = Layout::contiguous(&constant.ty().shape);
    (views.into_iter().rev()).try_fold(whole, |layout, view| layout.view(view))
}
