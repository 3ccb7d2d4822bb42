//! Pooling: a reduction over the taps of a sliding window.

use tachylite_ir::{Dim, Operand, Reduction, Result, Window};

use super::{ArithmeticReduce, Step, max_accumulator_width};
use crate::kernel::{Anchor, KernelContext, is_short};
use crate::link::{Linked, Point, width_dividing};

pub(crate) struct Pooling<'a> {
    pub reduction: Reduction,
    pub windows: &'a [Window],
}

impl Anchor for Pooling<'_> {
    /// Windows that overlap would compute a prologue several times for each element.
    fn fuses_prologue(&self, _: usize, operand: &Operand) -> bool {
        is_short(operand) || (self.windows.iter()).all(|window| window.size <= window.stride)
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { reduction, windows } = *self;
        let input = &context.fused.operands[0];
        let accumulator = input.dtype().accumulator();
        let sizes: Vec<Dim> = windows.iter().map(|window| window.size.into()).collect();
        let terms: Dim = sizes.iter().product();
        let width = match (windows.last(), input.shape.last()) {
            (Some(window), Some(channels)) if *window == Window::UNIT => {
                width_dividing(channels, max_accumulator_width(context, accumulator))
            }
            _ => 1,
        };
        let reduce = ArithmeticReduce {
            reduction,
            accumulator,
            width,
            steps: terms.clone(),
            terms,
            adjacent_steps: false,
            step: Step::of(width),
        };
        reduce.link_flat(context, |emitter, first, step| {
            let mut point = Point::new(first.delinearize(context.fused.shape.iter()), width);
            for (axis, tap) in step.delinearize(&sizes).into_iter().enumerate() {
                point.apply_window(axis, &windows[axis], tap, &input.shape[axis]);
            }
            emitter.read_or(&input.expr, &point, reduction.identity(input.dtype()))
        })
    }
}
