//! The weights of a GEMM, in the form that `gemm_packed.glsl` multiplies by.

use tachylite_ir::{Constant, DType, Expr, Layout, Reduction, Result, ScalarOp, Shape};
use tachylite_passes::LazyOps;

use super::GemmOperands;
use crate::kernel::{FragmentLayout, KernelContext, Weight};
use crate::link::{Argument, Emitter, Form, Id, Point};

/// The top bit of each byte of a word.
const SIGN_BITS: u32 = 0x8080_8080;

pub(super) struct Packing<'a> {
    pub fragment_layout: &'a FragmentLayout,
    /// `None` for codes, which are the GEMM's own weights.
    pub weight: Option<Weight>,
    /// Fragments hold signed bytes, so the shader takes 128 from unsigned ones. This is what that
    /// takes from the sums, at (batch, row, column).
    correction: Option<(Constant, Expr)>,
}

impl<'a> Packing<'a> {
    /// `None` if the right operand is no weight, or the device cannot multiply by it so.
    pub fn of(context: KernelContext<'a>, gemm: &GemmOperands) -> Result<Option<Self>> {
        // `gemm_packed.glsl` has only 32-bit offsets. A norm means the GEMV, which has either.
        let has_offsets = !context.needs_64_bit_offsets || gemm.norm.is_some();
        let fragment_layout = context.fragment_layout.filter(|_| has_offsets);
        let Some(fragment_layout) = fragment_layout else {
            return Ok(None);
        };
        let Some((constant, mut view)) = gemm.right_weight(context) else {
            let takes_codes = gemm.quantized.is_some() && fragment_layout.unit_order.is_some();
            return Ok(takes_codes.then_some(Self {
                fragment_layout,
                weight: None,
                correction: None,
            }));
        };
        let mut correction = None;
        if constant.dtype() == DType::I8 {
            let shape = view.shape().evaluate(context.sizes)?;
            let (batches, columns, depth) = (shape[0], shape[1], shape[2]);
            let left = context.operand_types()[0];
            let is_whole = view.is_contiguous() && constant.count() == batches * columns * depth;
            if !(is_whole && depth.is_multiple_of(2) && left.bits() == 8) {
                return Ok(None);
            }
            view = Layout::contiguous(&Shape::new([batches, columns, depth / 2]));
            if left == DType::U8 {
                let wide = constant.reshape(&shape)?.cast(DType::I32)?;
                let totals = wide.reduce_keep_dims(Reduction::Sum, &[2])?;
                let layout = Layout::contiguous(&Shape::new([batches, 1, columns]));
                let mut expr = Expr::default();
                expr.load(
                    context.kernel.inputs.len() + gemm.weights.len(),
                    layout,
                    DType::I32,
                );
                correction = Some((totals.with_scalar(ScalarOp::Mul, 128.0)?, expr));
            }
        }
        let weight = Weight::Fragments(constant, view, fragment_layout.clone());
        Ok(Some(Self {
            fragment_layout,
            weight: Some(weight),
            correction,
        }))
    }

    /// What is to follow the GEMM's own in [`Emitter::with_weights`].
    pub fn weights(&self) -> Option<Weight> {
        self.correction
            .as_ref()
            .map(|(totals, _)| totals.clone().into())
    }

    pub fn fill<'e>(&self, emitter: &'e Emitter<'e>, gemm: &GemmOperands) {
        self.fragment_layout.specialize(emitter);
        emitter.specialize(
            "SIGN_FLIP",
            self.correction.as_ref().map_or(0, |_| SIGN_BITS),
        );
        emitter.address_hook("hook_weights", self.weight.clone().map(Argument::Weight));
        emitter.specialize("QUANTIZED", gemm.quantized.is_some());
        match &gemm.quantized {
            Some(quantized) => quantized.fill_fragment_hooks(emitter, self.fragment_layout),
            None => {
                emitter.hook("hook_load_unit", |_, []| Vec::new());
                emitter.hook("hook_dequantize", |_, []| Vec::new());
            }
        }
    }

    /// The true sums, given the shader's for some runs at (batch, row, column).
    pub fn correct<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        runs: &[Point<'e>],
        sums: &[Id],
    ) -> Vec<Id> {
        let Some((_, expr)) = &self.correction else {
            return sums.to_vec();
        };
        let corrections = emitter.read_runs(expr, runs, runs[0].width, Form::Registers);
        let add = |(&sum, correction)| emitter.apply(ScalarOp::Add, DType::I32, &[sum, correction]);
        sums.iter().zip(corrections).map(add).collect()
    }
}
