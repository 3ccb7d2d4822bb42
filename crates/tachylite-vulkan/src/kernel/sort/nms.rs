//! Non-max suppression: boxes are sorted by score, and then a workgroup takes each image and class.

use tachylite_ir::{DType, Operand, Result, Scalar, ScalarOp};

use super::keys::Rows;
use crate::kernel::cooperative_group::{self, Arithmetic};
use crate::kernel::{Anchor, DEFAULT_THREADS, KernelContext, groups, is_short};
use crate::link::{Argument, Epilogue, Linked, Point, share_scratch, template};

pub(crate) struct Nms;

impl Anchor for Nms {
    fn fuses_prologue(&self, _: usize, operand: &Operand) -> bool {
        is_short(operand)
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let operands = &context.fused.operands;
        let (boxes, scores) = (&operands[0], Rows::new(&operands[1], true));
        let (classes, count) = (&context.fused.shape[1], &scores.length);
        let (mut passes, sorted) = scores.sort(context, count)?;
        let epilogue = Epilogue::new(context.fused, &groups([0..2, 2..3]));

        let emitter = context.emitter(template!("nms"));
        let setting = |position: usize| emitter.read(&operands[position].expr, &Point::new([], 1));
        cooperative_group::fill(&emitter, context.hardware, &Arithmetic::WORD_SUM);
        emitter.address_hook("hook_scratch", Some(Argument::Scratch));
        emitter.hook("hook_kept_list", |_, [row]| {
            vec![(row * count + &sorted.scratch_words).id()]
        });
        emitter.size_hook("hook_boxes", count);
        emitter.hook("hook_max_boxes", |_, []| {
            let bound = |op, limit, bound: i64| {
                emitter.apply(
                    op,
                    DType::I64,
                    &[limit, emitter.constant(Scalar::from(bound))],
                )
            };
            let limit = bound(
                ScalarOp::Min,
                bound(ScalarOp::Max, setting(2)[0], 0),
                i32::MAX.into(),
            );
            vec![emitter.cast(limit, DType::I64, DType::U32)]
        });
        emitter.hook("hook_iou_threshold", |_, []| setting(3));
        emitter.hook("hook_score_threshold", |_, []| setting(4));
        emitter.hook("hook_sorted", |_, [row, place]| {
            vec![sorted.position(&emitter, row, place)]
        });
        emitter.hook("hook_score", |_, at @ [_, _]| {
            emitter.read(&scores.expr, &Point::new(at, 1))
        });
        emitter.hook("hook_corners", |_, [row, number]| {
            emitter.read(
                &boxes.expr,
                &Point::new([row / classes, number, row.zero()], 4),
            )
        });
        emitter.hook("hook_store", |number, at @ [_, _]| {
            let number = emitter.cast(number[0], DType::I32, DType::I64);
            emitter.write(&epilogue, &Point::new(at, 1), &[number]);
            Vec::new()
        });
        passes.push(emitter.finish(
            "a workgroup for each class".to_owned(),
            DEFAULT_THREADS,
            scores.count.clone(),
        )?);
        Ok(share_scratch(
            passes,
            &(&sorted.scratch_words + &scores.count * count),
        ))
    }
}
