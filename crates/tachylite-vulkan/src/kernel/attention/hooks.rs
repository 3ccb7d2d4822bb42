//! The hooks of the flash attention shaders.

use tachylite_ir::{DType, Dim, Expr, Layout, Mode, Scalar, ScalarOp};

use super::forwarding::Forwarded;
use super::operands::AttentionOperands;
use super::tiling::{AttentionTiling, AttentionVariant};
use crate::kernel::coopmat::WIDTH;
use crate::link::{Emitter, Form, Id, Index, Point};

/// What it takes to fill a shader's hooks. The shader sees each part of a head's values as a head.
pub(super) struct Hooks<'e> {
    pub emitter: &'e Emitter<'e>,
    pub operands: &'e AttentionOperands<'e>,
    pub tiling: AttentionTiling,
    /// How the shader takes vectors, and their width.
    pub form: Form,
    pub width: usize,
}

impl<'e> Hooks<'e> {
    fn whole_head(&self, head: Index<'e>) -> Index<'e> {
        head / self.tiling.value_parts
    }

    fn whole_column(&self, head: Index<'e>, column: Index<'e>) -> Index<'e> {
        head % self.tiling.value_parts * self.tiling.v_head_size + column
    }

    fn query_point(&self, [head, query, last]: [Index<'e>; 3], width: usize) -> Point<'e> {
        Point::new(
            self.operands.of_query([self.whole_head(head), query, last]),
            width,
        )
    }

    /// A vector of a key.
    fn key_runs(&self, [head, slot, depth]: [Index<'e>; 3], guard: Option<Id>) -> Vec<Point<'e>> {
        self.qk_runs(&self.key_point([head, slot, depth], guard))
    }

    /// A vector of a value.
    fn value_runs(
        &self,
        [head, slot, column]: [Index<'e>; 3],
        guard: Option<Id>,
    ) -> Vec<Point<'e>> {
        self.v_runs(&self.key_point([head, slot, self.whole_column(head, column)], guard))
    }

    fn key_point(&self, [head, slot, last]: [Index<'e>; 3], guard: Option<Id>) -> Point<'e> {
        let at = self.operands.of_key([self.whole_head(head), slot, last]);
        Point {
            guard,
            ..Point::new(at, self.width)
        }
    }

    fn qk_runs(&self, point: &Point<'e>) -> Vec<Point<'e>> {
        let size = &self.operands.qk_head_size;
        point.runs(size, size, self.tiling.qk_head_size)
    }

    fn v_runs(&self, point: &Point<'e>) -> Vec<Point<'e>> {
        let size = &self.operands.v_head_size;
        point.runs(size, size, self.tiling.v_head_size)
    }

    fn read(&self, expr: &Expr, runs: &[Point<'e>]) -> Vec<Id> {
        self.emitter.read_runs(expr, runs, runs[0].width, self.form)
    }

    /// Which keys a query sees, and how their scores are weighed.
    pub fn fill_scores(&self) {
        let Self {
            emitter, operands, ..
        } = *self;
        operands.specialize(emitter);
        emitter.size_hook("hook_queries", &operands.queries);
        emitter.hook("hook_keys", |_, [head]| {
            vec![operands.key_count(emitter, self.whole_head(head)).id()]
        });
        emitter.hook("hook_sink", |_, [head, query]| match &operands.sinks {
            Some(sinks) => emitter.read(sinks, &self.query_point([head, query, head.zero()], 1)),
            None => vec![emitter.constant(Scalar::from(f32::NEG_INFINITY))],
        });
    }

    pub fn fill_loads_and_store(&self) {
        let (emitter, operands) = (self.emitter, self.operands);
        emitter.hook("hook_slot", |_, [head, key]| {
            vec![operands.slot(emitter, self.whole_head(head), key).id()]
        });
        emitter.hook("hook_load_query", |_, at| {
            self.read(
                &operands.query,
                &self.qk_runs(&self.query_point(at, self.width)),
            )
        });
        emitter.hook("hook_load_key", |is_wanted, at| {
            self.read(&operands.key, &self.key_runs(at, Some(is_wanted[0])))
        });
        emitter.hook("hook_load_value", |is_wanted, at| {
            self.read(&operands.value, &self.value_runs(at, Some(is_wanted[0])))
        });
        emitter.hook("hook_store", |values, [head, query, column]| {
            let at = [head, query, self.whole_column(head, column)];
            let runs = self.v_runs(&self.query_point(at, self.width));
            emitter.write_runs(&operands.epilogue, &runs, values);
            Vec::new()
        });
    }

    pub fn fill_forwarding(&self, forwarded: &Forwarded) {
        let emitter = self.emitter;
        let [key, value] = forwarded.writes.each_ref().map(Option::as_ref);
        for (name, write) in [("key", key), ("value", value)] {
            emitter.hook(&format!("hook_forwards_{name}"), |_, [slot]| {
                let Some(write) = write else {
                    return Vec::new();
                };
                let written = write.scatter.row_of(emitter, &Point::new([slot.zero()], 1));
                vec![emitter.apply(ScalarOp::Equal, DType::U32, &[slot.id(), written.id()])]
            });
            emitter.hook(&format!("hook_forwarded_{name}"), |_, [head, last]| {
                let Some(write) = write else {
                    return Vec::new();
                };
                let runs = match name {
                    "key" => self.key_runs([head, head.zero(), last], None),
                    _ => self.value_runs([head, head.zero(), last], None),
                };
                let (read, dtype) = (
                    self.read(&write.row, &runs),
                    write.row.dtype(write.row.last()),
                );
                match self.form {
                    Form::Packed => read,
                    // A register may hold more bits than the pool does.
                    Form::Registers => read.into_iter().map(|x| emitter.round(dtype, x)).collect(),
                }
            });
        }
    }

    pub fn fill_masks(&self) {
        let Self {
            emitter,
            operands,
            form,
            width,
            ..
        } = *self;
        let (mask, keys) = (operands.mask.as_ref(), &operands.keys);
        let mask_hook = |name, mask: Option<&Expr>, keys: &Dim, width, form| {
            emitter.hook(name, |_, at| {
                let runs = self
                    .query_point(at, width)
                    .runs(keys, keys, self.tiling.keys);
                let read = |mask| emitter.read_runs(mask, &runs, runs[0].width, form);
                mask.map(read).unwrap_or_default()
            });
        };
        match self.tiling.variant {
            AttentionVariant::Registers(..) => {
                let mut assumed = AssumeAligned::default();
                let aligned = mask.map(|mask| mask.map_layouts(|layout| assumed.layout(layout)));
                let aligned_keys = mask.map_or_else(|| keys.clone(), |_| assumed.dim(keys));
                mask_hook("hook_load_mask", mask, keys, width, form);
                mask_hook(
                    "hook_load_aligned_mask",
                    aligned.as_ref(),
                    &aligned_keys,
                    width,
                    form,
                );
                emitter.size_hook("hook_mask_misalignment", &assumed.misalignment.iter().sum());
            }
            AttentionVariant::Simt(_) => mask_hook("hook_load_mask", mask, keys, 1, form),
            AttentionVariant::Coopmat(_) => {
                mask_hook("hook_load_mask", mask, keys, width, Form::Registers)
            }
        }
    }
}

/// Specialises a layout for symbolic sizes that are whole vectors, as sequence lengths often are.
/// The shader takes that fast path when their remainders are zero.
#[derive(Default)]
struct AssumeAligned {
    misalignment: Vec<Dim>,
}

impl AssumeAligned {
    fn dim(&mut self, dim: &Dim) -> Dim {
        if dim.as_constant().is_some() {
            return dim.clone();
        }
        let aligned = dim.div_floor(WIDTH) * WIDTH;
        self.misalignment.push(dim - &aligned);
        aligned
    }

    /// The layout with aligned distances, and an aligned length along the keys.
    fn layout(&mut self, layout: &Layout) -> Layout {
        let mut aligned = layout.clone();
        aligned.offset = self.dim(&layout.offset);
        for Mode { stride, .. } in aligned.axes.iter_mut().flatten() {
            *stride = self.dim(stride);
        }
        if let Some(Mode { size, .. }) = aligned.axes.last_mut().and_then(|modes| modes.last_mut())
        {
            *size = self.dim(size);
        }
        aligned
    }
}
