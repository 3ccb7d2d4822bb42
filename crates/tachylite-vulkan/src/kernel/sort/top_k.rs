//! The operators that choose positions by the order of their elements.

use tachylite_ir::{DType, Dim, Expr, Operand, Result, Scalar, ScalarOp};

use super::{Sort, Sorted, key_of, key_words};
use crate::kernel::cooperative_group::{self, Arithmetic, Monoid};
use crate::kernel::reduce::{Step, TreeReduce};
use crate::kernel::{
    DEFAULT_THREADS, KernelContext, elementwise, groups, is_adjacent_along, regroup,
};
use crate::link::{Argument, Emitter, Epilogue, Id, Linked, Point, Template, share_scratch};

/// An operand as rows along its last axis, to be put in order.
struct Rows {
    expr: Expr,
    dtype: DType,
    count: Dim,
    length: Dim,
    largest_first: bool,
}

impl Rows {
    fn new(operand: &Operand, largest_first: bool) -> Self {
        let last = operand.shape.len() - 1;
        Self {
            expr: regroup(operand, &groups([0..last, last..last + 1])),
            dtype: operand.dtype(),
            count: operand.shape[..last].iter().product(),
            length: operand.shape[last].clone(),
            largest_first,
        }
    }

    fn key<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>) -> Vec<Id> {
        let value = emitter.read(&self.expr, point)[0];
        key_of(emitter, self.dtype, value, !self.largest_first)
    }

    fn sort(&self, context: KernelContext, wanted: &Dim) -> Result<(Vec<Linked>, Sorted)> {
        let sort = Sort {
            rows: self.count.clone(),
            length: self.length.clone(),
            wanted: wanted.clone(),
            key_words: key_words(self.dtype),
        };
        sort.link(context, |emitter, point| self.key(emitter, point))
    }
}

/// Keeps the first of two accumulators in the order of their words: a key and then a position.
struct Earliest {
    words: usize,
}

impl Monoid for Earliest {
    fn words(&self) -> usize {
        self.words
    }

    fn identity(&self, emitter: &Emitter) -> Vec<Id> {
        vec![emitter.constant(u32::MAX.into()); self.words]
    }

    fn combine(&self, emitter: &Emitter, first: &[Id], second: &[Id]) -> Vec<Id> {
        let pairs = first
            .iter()
            .zip(second)
            .take(self.words)
            .map(|(&first, &second)| [first, second]);
        let keeps_first =
            pairs
                .clone()
                .rev()
                .fold(emitter.constant(true.into()), |if_tied, pair| {
                    let [is_tied, is_less] = [ScalarOp::Equal, ScalarOp::Less]
                        .map(|op| emitter.apply(op, DType::U32, &pair));
                    emitter.select(DType::Bool, is_tied, if_tied, is_less)
                });
        pairs
            .map(|[first, second]| emitter.select(DType::U32, keeps_first, first, second))
            .collect()
    }
}

pub(crate) fn top_k(context: KernelContext, largest: bool) -> Result<Vec<Linked>> {
    let rows = Rows::new(&context.fused.operands[0], largest);
    let wanted = &context.fused.shape[context.fused.shape.len() - 1];
    if *wanted == 1 {
        return best_of_each(context, &rows);
    }
    let (mut passes, sorted) = rows.sort(context, wanted)?;
    passes.push(elementwise::link(
        context,
        &[rows.count, wanted.clone()],
        &[&Dim::ONE],
        |emitter, point| {
            let position = sorted.position(emitter, point.coordinates[0], point.coordinates[1]);
            vec![emitter.cast(position, DType::U32, DType::I64)]
        },
    )?);
    Ok(share_scratch(passes, &sorted.scratch_words))
}

/// Arg-max and arg-min, which are folds.
fn best_of_each(context: KernelContext, rows: &Rows) -> Result<Vec<Linked>> {
    let position_word = key_words(rows.dtype);
    let tree = TreeReduce {
        monoid: &Earliest {
            words: position_word + 1,
        },
        items: rows.count.clone(),
        steps: rows.length.clone(),
        adjacent_steps: is_adjacent_along(&rows.expr, 1),
        step: Step::Element,
        weights: &[],
    };
    tree.link(
        context,
        |emitter, row, position| {
            [
                rows.key(emitter, &Point::new([row, position], 1)),
                vec![position.id()],
            ]
            .concat()
        },
        |emitter, row, words| {
            let position = emitter.cast(words[position_word], DType::U32, DType::I64);
            emitter.write(
                &Epilogue::flat(context.fused),
                &Point::new([row], 1),
                &[position],
            );
        },
    )
}

/// Non-max suppression.
pub(crate) fn suppress(context: KernelContext) -> Result<Vec<Linked>> {
    let operands = &context.fused.operands;
    let (boxes, scores) = (&operands[0], Rows::new(&operands[1], true));
    let (classes, count) = (&context.fused.shape[1], &scores.length);
    let (mut passes, sorted) = scores.sort(context, count)?;
    let epilogue = Epilogue::new(context.fused, &groups([0..2, 2..3]));

    let emitter = context.emitter(Template::nms());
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
