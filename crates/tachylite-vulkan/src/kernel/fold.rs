//! Kernels that fold many terms into each element: reductions, pooling, and the products that
//! accumulate in a type other than `f32`.

use tachylite_ir::{DType, Dim, Reduction, Result, ScalarOp, Window};

use super::{Contraction, DEFAULT_THREADS, Job, floor_power_of_two, is_adjacent_along, regroup};
use crate::link::{Emitter, Epilogue, Form, Id, Index, Linked, Point, Template, lanes_dividing};

/// The size of `Accumulator` in `reduce.comp`, in bits.
const ACCUMULATOR_BITS: usize = 8 * 32;
/// Enough loads in flight to cover a pooling window, without much code.
const MAX_UNROLL: usize = 9;
/// A team's tree costs about as much as this many steps, so each member gets at least as many.
const STEPS_PER_MEMBER: usize = 4;

struct Fold {
    reduction: Reduction,
    accumulator: DType,
    /// The results that one item stands for.
    lanes: usize,
    steps: Dim,
    /// The terms of each result, which a mean divides by.
    terms: Dim,
    adjacent_steps: bool,
}

impl Fold {
    /// Links `reduce.comp`. `terms(emitter, first result, step)` gives a term for each lane or, if
    /// there is one lane, any number of terms. `store(emitter, first result, values)` stores them.
    fn link(
        &self,
        job: Job,
        emitter: Emitter,
        terms: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Linked> {
        let (dtype, lanes) = (self.accumulator, self.lanes);
        // Narrow integers take a whole word each, as they do in registers.
        let carrier = if dtype.bits() < 32 { DType::U32 } else { dtype };
        let unpack = |words: &[Id]| emitter.unpack(carrier, words, lanes);
        let combine = |words: &[Id], terms: &[Id]| {
            let mut sums = unpack(words);
            for (position, &term) in terms.iter().enumerate() {
                let sum = &mut sums[position % lanes];
                *sum = emitter.apply(self.reduction.combiner(), dtype, &[*sum, term]);
            }
            emitter.pack(carrier, &sums)
        };

        let items = job.fused.shape.count().div_floor(lanes);
        emitter.size_hook("hook_items", &items);
        emitter.size_hook("hook_steps", &self.steps);
        emitter.hook("hook_identity", |_, []| {
            let identity = emitter.constant(self.reduction.identity(dtype));
            emitter.pack(carrier, &vec![identity; lanes])
        });
        emitter.hook("hook_fold", |words, [item, step]| {
            combine(words, &terms(&emitter, item * lanes, step))
        });
        emitter.hook("hook_combine", |words, []| {
            let (first, second) = words.split_at(words.len() / 2);
            combine(first, &unpack(second))
        });
        emitter.hook("hook_store", |words, [item]| {
            let mut values = unpack(words);
            if self.reduction == Reduction::Mean {
                let count = emitter.cast(emitter.index(&self.terms).id(), DType::I32, dtype);
                for value in &mut values {
                    *value = emitter.apply(ScalarOp::Div, dtype, &[*value, count]);
                }
            }
            store(&emitter, item * lanes, &values);
            Vec::new()
        });

        let (threads, team) = self.teams(job, job.estimate(&items));
        let unroll = job.estimate(&self.steps).div_ceil(team).min(MAX_UNROLL);
        emitter.specialize("TEAM", team);
        emitter.specialize("ADJACENT_STEPS", self.adjacent_steps);
        emitter.specialize("WORDS", lanes * carrier.bits() / 32);
        emitter.specialize("UNROLL", unroll);
        let algorithm = format!("{lanes} lanes, teams of {team}");
        emitter.finish(algorithm, threads, items.div_ceil(threads / team))
    }

    /// The threads of a workgroup and of a team. Teams grow until the device is full, and along
    /// memory until their loads coalesce.
    fn teams(&self, job: Job, items: usize) -> (usize, usize) {
        let mut wanted = job.saturating_threads() / items;
        if self.adjacent_steps {
            wanted = wanted.max(job.hardware.subgroup_size as usize);
        }
        let team = floor_power_of_two(wanted.min(job.estimate(&self.steps) / STEPS_PER_MEMBER));
        // Keep a few items side by side, if it is they that are neighbours in memory.
        let side_by_side = if self.adjacent_steps { 1 } else { 4 };
        let most_threads = (job.hardware.workgroup_threads as usize)
            .min(job.hardware.shared_bytes as usize / (ACCUMULATOR_BITS / 8));
        let threads =
            (team * side_by_side).clamp(DEFAULT_THREADS, floor_power_of_two(most_threads));
        (threads, team.min(threads / side_by_side))
    }

    /// Links a fold of the kernel's one operand.
    fn link_flat(
        &self,
        job: Job,
        terms: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>,
    ) -> Result<Linked> {
        let epilogue = Epilogue::flat(job.fused);
        self.link(
            job,
            job.emitter(Template::reduce()),
            terms,
            |emitter, first, values| {
                emitter.write(&epilogue, &Point::new([first], self.lanes), values);
            },
        )
    }
}

fn most_lanes(job: Job, accumulator: DType) -> usize {
    job.widest_lanes()
        .min(ACCUMULATOR_BITS / accumulator.bits().max(32))
}

pub(super) fn reduce(job: Job, reduction: Reduction, axes: &[usize]) -> Result<Linked> {
    let input = &job.fused.operands[0];
    let accumulator = input.dtype().accumulator();
    let kept: Vec<usize> = (0..input.shape.len())
        .filter(|axis| !axes.contains(axis))
        .collect();
    let terms: Dim = axes.iter().map(|&axis| &input.shape[axis]).product();
    let along_terms = regroup(input, &[kept.clone(), axes.to_vec()]);
    let mut fold = Fold {
        reduction,
        accumulator,
        lanes: 1,
        steps: terms.clone(),
        terms,
        adjacent_steps: is_adjacent_along(&along_terms, 1),
    };

    if fold.adjacent_steps {
        let width = lanes_dividing(&fold.terms, job.widest_lanes());
        fold.steps = fold.terms.div_floor(width);
        return fold.link_flat(job, |emitter, result, step| {
            emitter.read(&along_terms, &Point::new([result, step * width], width))
        });
    }
    let along_results = regroup(input, &[axes.to_vec(), kept]);
    fold.lanes = lanes_dividing(&job.fused.shape.count(), most_lanes(job, accumulator));
    fold.link_flat(job, |emitter, first, step| {
        emitter.read(&along_results, &Point::new([step, first], fold.lanes))
    })
}

pub(super) fn pool(job: Job, reduction: Reduction, windows: &[Window]) -> Result<Linked> {
    let input = &job.fused.operands[0];
    let accumulator = input.dtype().accumulator();
    let sizes: Vec<Dim> = windows.iter().map(|window| window.size.into()).collect();
    let terms: Dim = sizes.iter().product();
    let lanes = match (windows.last(), input.shape.last()) {
        (Some(window), Some(channels)) if *window == Window::UNIT => {
            lanes_dividing(channels, most_lanes(job, accumulator))
        }
        _ => 1,
    };
    let fold = Fold {
        reduction,
        accumulator,
        lanes,
        steps: terms.clone(),
        terms,
        adjacent_steps: false,
    };
    fold.link_flat(job, |emitter, first, step| {
        let mut point = Point::new(first.split(job.fused.shape.iter()), lanes);
        for (axis, tap) in step.split(&sizes).into_iter().enumerate() {
            point.slide(axis, &windows[axis], tap, &input.shape[axis]);
        }
        emitter.read_or(&input.expr, &point, reduction.identity(input.dtype()))
    })
}

pub(super) fn contract(job: Job, product: &Contraction, accumulator: DType) -> Result<Linked> {
    let fold = Fold {
        reduction: Reduction::Sum,
        accumulator,
        lanes: 1,
        steps: product.depth.clone(),
        terms: product.depth.clone(),
        adjacent_steps: false,
    };
    let shape = [&product.batches, &product.rows, &product.columns];
    let emitter = job
        .emitter(Template::reduce())
        .with_weight(product.weight.clone());
    fold.link(
        job,
        emitter,
        |emitter, result, depth| {
            let at = result.split(shape);
            let mut right_at = [at[0], depth, at[2]];
            if product.right_along_depth {
                right_at.swap(1, 2);
            }
            let factors = [
                product.left(
                    emitter,
                    Point::new([at[0], at[1], depth], 1),
                    1,
                    Form::Registers,
                ),
                product.right(emitter, Point::new(right_at, 1), [1, 1], Form::Registers),
            ];
            let factors = (factors.iter().zip(&job.fused.operands))
                .map(|(factor, operand)| emitter.cast(factor[0], operand.dtype(), accumulator));
            vec![emitter.apply(ScalarOp::Mul, accumulator, &factors.collect::<Vec<_>>())]
        },
        |emitter, result, values| {
            let runs = product.results(Point::new(result.split(shape), 1), 1);
            emitter.write_runs(&product.epilogue, &runs, values);
        },
    )
}
