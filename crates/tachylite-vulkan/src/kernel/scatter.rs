//! Scatter as a gather: each element of the result looks up the updates to its row.
//!
//! So every element is written once, through the epilogue, and repeated indices take effect in
//! their order. Only a scatter in place goes over the updates instead.

use itertools::concat;
use tachylite_ir::{DType, Dim, Expr, Fused, Reduction, Result, Scalar, ScalarOp};

use super::cooperative_group::{Arithmetic, Monoid};
use super::elementwise::{for_each, link_points};
use super::movement::wrap_negative;
use super::sort::Sort;
use super::{Anchor, DEFAULT_THREADS, KernelContext, flatten, groups, regroup};
use crate::link::{
    Emitter, Epilogue, Id, Index, Linked, Point, share_scratch, template, width_dividing,
};

/// So few updates that each element can look at them all.
const FEW_UPDATES: i64 = 4;

/// The operands as matrices, and the indices as they are.
pub(super) struct ScatterOperands {
    data: Expr,
    indices: Expr,
    updates: Expr,
    dtype: DType,
    index_dtype: DType,
    rows: Dim,
    columns: Dim,
    update_count: Dim,
}

pub(super) struct Scatter {
    pub combine: Option<Reduction>,
}

impl Anchor for Scatter {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { combine } = *self;
        let scatter = ScatterOperands::new(context.fused);
        match (scatter.update_count.as_constant(), combine) {
            (Some(count @ ..=FEW_UPDATES), _) => scatter.link_few(context, count as usize, combine),
            (_, None) => scatter.link_replacing(context),
            (_, Some(reduction)) => scatter.link_combining(context, reduction),
        }
    }
}

pub(super) struct ScatterInPlace;

impl Anchor for ScatterInPlace {
    fn fuses_epilogue(&self) -> bool {
        false
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let scatter = ScatterOperands::new(context.fused);
        let matrix = groups([0..1, 1..context.fused.shape.len()]);
        let width = width_dividing(&scatter.columns, context.preferred_vector_width());
        let vectors = [
            scatter.update_count.clone(),
            scatter.columns.div_floor(width),
        ];
        let (name, count) = (format!("width {width}"), vectors.iter().product());
        for_each(context, &name, &count, |emitter, vector| {
            let at = vector.delinearize(&vectors);
            let source = Point::new([at[0], at[1] * width], width);
            let row = scatter.row_of(emitter, &Point::new([at[0]], 1));
            let values = emitter.read(&scatter.updates, &source);
            let mut target = source.at([row, source.coordinates[1]]);
            target.require_below(row, &scatter.rows);
            emitter.write(&Epilogue::new(context.fused, &matrix), &target, &values);
        })
    }
}

impl ScatterOperands {
    pub fn new(fused: &Fused) -> Self {
        let (operands, shape) = (&fused.operands, &fused.shape);
        let matrix = groups([0..1, 1..shape.len()]);
        Self {
            data: regroup(&operands[0], &matrix),
            indices: operands[1].expr.clone(),
            updates: regroup(&operands[2], &matrix),
            dtype: operands[0].dtype(),
            index_dtype: operands[1].dtype(),
            rows: shape[0].clone(),
            columns: shape[1..].iter().product(),
            update_count: operands[1].shape[0].clone(),
        }
    }

    /// The row that an update names. If there is no such row, it is all ones.
    pub fn row_of<'e>(&self, emitter: &'e Emitter<'e>, update: &Point<'e>) -> Index<'e> {
        let dtype = self.index_dtype;
        let apply = |op, left, right| emitter.apply(op, dtype, &[left, right]);
        let number = |value| emitter.constant(Scalar::from_i64(dtype, value));
        let select =
            |condition, chosen, otherwise| emitter.select(dtype, condition, chosen, otherwise);
        let index = emitter.read(&self.indices, update)[0];
        let [index, rows] = wrap_negative(emitter, index, dtype, &self.rows);
        let index = select(
            apply(ScalarOp::Less, index, rows),
            apply(ScalarOp::Max, index, number(-1)),
            number(-1),
        );
        Index::new(emitter, emitter.cast(index, dtype, DType::I32))
    }

    /// The last pass, in which `update(emitter, point, data)` gives the result at a point.
    fn write(
        &self,
        context: KernelContext,
        update: impl for<'e> FnOnce(&'e Emitter<'e>, &Point<'e>, Vec<Id>) -> Vec<Id>,
    ) -> Result<Vec<Linked>> {
        let shape = [self.rows.clone(), self.columns.clone()];
        link_points(context, &shape, &[], |emitter, point| {
            update(emitter, &point, emitter.read(&self.data, &point))
        })
    }

    fn link_few(
        &self,
        context: KernelContext,
        count: usize,
        combine: Option<Reduction>,
    ) -> Result<Vec<Linked>> {
        self.write(context, |emitter, point, mut values| {
            for update in (0..count).map(|update| emitter.index(&update.into())) {
                let row = self.row_of(emitter, &Point::new([update], 1));
                let applies = emitter.apply(
                    ScalarOp::Equal,
                    DType::U32,
                    &[row.id(), point.coordinates[0].id()],
                );
                let mut source = point.at([update, point.coordinates[1]]);
                source.guard = Some(applies);
                for (value, new) in values.iter_mut().zip(emitter.read(&self.updates, &source)) {
                    let combined = |reduction: Reduction| {
                        emitter.apply(reduction.combiner(), self.dtype, &[*value, new])
                    };
                    *value =
                        emitter.select(self.dtype, applies, combine.map_or(new, combined), *value);
                }
            }
            values
        })
    }

    /// A word for each row comes to hold the number of the last update to it, counted from 1.
    fn link_replacing(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let clear = for_each(context, "clearing", &self.rows, |emitter, row| {
            emitter.store_scratch(row, &[row.zero().id()], None);
        })?;
        let claim = for_each(
            context,
            "claiming rows",
            &self.update_count,
            |emitter, update| {
                let row = self.row_of(emitter, &Point::new([update], 1));
                emitter.atomic_max_scratch(row, (update + 1).id(), row.is_below(&self.rows));
            },
        )?;
        let write = self.write(context, |emitter, point, values| {
            let update = Index::new(emitter, emitter.load_scratch(point.coordinates[0], 1)[0]) - 1;
            let applies = update.is_below(&self.update_count);
            let mut source = point.at([update, point.coordinates[1]]);
            source.guard = Some(applies);
            let pairs = emitter.read(&self.updates, &source).into_iter().zip(values);
            pairs
                .map(|(new, old)| emitter.select(self.dtype, applies, new, old))
                .collect()
        })?;
        Ok(share_scratch(concat([clear, claim, write]), &self.rows))
    }

    fn link_combining(&self, context: KernelContext, reduction: Reduction) -> Result<Vec<Linked>> {
        let sort = Sort {
            rows: Dim::ONE,
            length: self.update_count.clone(),
            wanted: self.update_count.clone(),
            key_words: 1,
        };
        let (mut passes, sorted) = sort.link(context, |emitter, point| {
            vec![self.row_of(emitter, &point.at([point.coordinates[1]])).id()]
        })?;

        let arithmetic = Arithmetic::of(reduction, self.dtype);
        let (elements, data) = (context.fused.shape.count(), &context.fused.operands[0]);
        let data = flatten(data);
        let emitter = context.emitter(template!("scatter"));
        emitter.size_hook("hook_elements", &elements);
        emitter.size_hook("hook_columns", &self.columns);
        emitter.size_hook("hook_updates", &self.update_count);
        emitter.hook("hook_sorted", |_, [place]| {
            sorted.entry(&emitter, place.zero(), place)
        });
        emitter.hook("hook_load", |_, at @ [_]| {
            arithmetic.pack(&emitter, &emitter.read(&data, &Point::new(at, 1)))
        });
        emitter.hook("hook_update", |words, at @ [_, _]| {
            let update =
                arithmetic.pack(&emitter, &emitter.read(&self.updates, &Point::new(at, 1)));
            arithmetic.combine(&emitter, words, &update)
        });
        emitter.hook("hook_store", |words, at @ [_]| {
            let value = arithmetic.total(&emitter, words, self.dtype);
            emitter.write(&Epilogue::flat(context.fused), &Point::new(at, 1), &[value]);
            Vec::new()
        });
        passes.push(emitter.finish(
            "reducing sorted updates".to_owned(),
            DEFAULT_THREADS,
            elements.div_ceil(DEFAULT_THREADS),
        )?);
        Ok(share_scratch(passes, &sorted.scratch_words))
    }
}
