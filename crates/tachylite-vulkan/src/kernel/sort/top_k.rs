//! Top-k by sorting, and arg-max and arg-min by a reduction.

use tachylite_ir::{DType, Dim, Result, ScalarOp};

use super::keys::{Rows, key_words};
use crate::kernel::cooperative_group::Monoid;
use crate::kernel::coopmat::VECTOR_BYTES;
use crate::kernel::elementwise::link_points;
use crate::kernel::reduce::{Step, TreeReduce};
use crate::kernel::{Anchor, KernelContext, is_adjacent_along};
use crate::link::{Emitter, Epilogue, Id, Linked, Point, share_scratch, width_dividing};

/// An arg-max takes two passes from this length on, and cuts rows into parts of about this length.
const LONG_ROW: usize = 1 << 15;
const PART_LENGTH: usize = 1024;

/// Keeps the lesser of two accumulators, whose words are a key and then a position.
struct ArgMin {
    words: usize,
}

impl Monoid for ArgMin {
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

pub(crate) struct TopK {
    pub largest: bool,
}

impl Anchor for TopK {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { largest } = *self;
        let rows = Rows::new(&context.fused.operands[0], largest);
        let wanted = &context.fused.shape[context.fused.shape.len() - 1];
        if *wanted == 1 {
            return link_arg_min(context, &rows);
        }
        let (mut passes, sorted) = rows.sort(context, wanted)?;
        passes.extend(link_points(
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
}

/// The position of the least key of each row.
fn link_arg_min(context: KernelContext, rows: &Rows) -> Result<Vec<Linked>> {
    let position_word = key_words(rows.dtype);
    let length = context.estimate(&rows.length);
    let adjacent_steps = is_adjacent_along(&rows.expr, 1);
    // Long rows, such as a vocabulary's logits, are read in vectors by many small groups.
    let is_long = adjacent_steps && length >= LONG_ROW;
    let width = match is_long {
        true => width_dividing(&rows.length, VECTOR_BYTES / rows.dtype.bytes_for(1).max(2)),
        false => 1,
    };
    let tree = TreeReduce {
        monoid: &ArgMin {
            words: position_word + 1,
        },
        items: rows.count.clone(),
        steps: rows.length.div_floor(width),
        adjacent_steps,
        step: Step::of(width),
        weights: &[],
    };
    let parts = match is_long {
        true => length / PART_LENGTH,
        false => tree.parts(context),
    };
    tree.link_in_parts(
        context,
        parts,
        |emitter, row, step| {
            let keys = rows.key(emitter, &Point::new([row, step * width], width));
            let terms = keys.chunks(position_word).enumerate();
            let terms = terms.flat_map(|(at, key)| [key, &[(step * width + at).id()]].concat());
            terms.collect()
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
