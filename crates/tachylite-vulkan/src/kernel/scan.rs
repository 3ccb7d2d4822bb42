//! Inclusive scans. Long rows use reduce-then-scan: one pass totals their parts, and a second scans
//! each part from the total before it.

use tachylite_ir::{Dim, Reduction, Result};

use super::cooperative_group::{self, Arithmetic, Monoid};
use super::reduce::{Step, TreeReduce};
use super::{Anchor, DEFAULT_THREADS, KernelContext, groups, regroup};
use crate::link::{Epilogue, Index, Linked, Point, share_scratch, template};

/// The elements that a thread scans by itself between scans of its group.
const RUN: usize = 4;
/// A second pass costs about as much as this many chunks.
const CHUNKS_PER_PASS: usize = 8;
/// As for the steps of a reduction.
const MAX_CHUNKS: usize = 1024;

pub(super) struct Scan {
    pub reduction: Reduction,
}

impl Anchor for Scan {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { reduction } = *self;
        let (shape, dtype) = (&context.fused.shape, context.fused.operands[0].dtype());
        let last = shape.len() - 1;
        let (rows, columns): (Dim, _) = (shape[..last].iter().product(), &shape[last]);
        let groups = groups([0..last, last..last + 1]);
        let input = regroup(&context.fused.operands[0], &groups);
        let epilogue = Epilogue::new(context.fused, &groups);

        let group_size =
            (context.estimate(columns).div_ceil(RUN).next_power_of_two()).min(DEFAULT_THREADS);
        let chunks = context.estimate(columns).div_ceil(group_size * RUN);
        let to_fill = (context.saturating_threads() / (context.estimate(&rows) * group_size))
            .clamp(1, chunks);
        let parts =
            if chunks > CHUNKS_PER_PASS { to_fill } else { 1 }.max(chunks.div_ceil(MAX_CHUNKS));

        let arithmetic = Arithmetic::of(reduction, dtype);
        let totals = TreeReduce {
            monoid: &arithmetic,
            items: rows.clone(),
            steps: columns.clone(),
            adjacent_steps: true,
            step: Step::Element,
            weights: &[],
        };
        let length = totals.part_length(parts);
        let mut passes = Vec::new();
        if parts > 1 {
            passes.push(totals.total_parts(context, parts, |emitter, row, column| {
                arithmetic.pack(
                    emitter,
                    &emitter.read(&input, &Point::new([row, column], 1)),
                )
            })?);
        }

        let emitter = context.emitter(template!("scan"));
        cooperative_group::fill(&emitter, context.hardware, &arithmetic);
        emitter.specialize("GROUP_SIZE", group_size);
        emitter.specialize("PARTS", parts);
        emitter.specialize("RUN", RUN);
        emitter.size_hook("hook_rows", &rows);
        emitter.size_hook("hook_part_length", &length);
        emitter.hook("hook_identity", |_, []| arithmetic.identity(&emitter));
        emitter.hook("hook_part_total", |_, [row, part]| match parts {
            1 => Vec::new(),
            _ => totals.load_total(&emitter, row, part),
        });
        emitter.hook("hook_load", |_, at| {
            let point = element(at, [&rows, columns, &length]);
            arithmetic.pack(
                &emitter,
                &emitter.read_or(&input, &point, reduction.identity(dtype)),
            )
        });
        emitter.hook("hook_store", |words, at| {
            let value = arithmetic.total(&emitter, words, dtype);
            emitter.write(&epilogue, &element(at, [&rows, columns, &length]), &[value]);
            Vec::new()
        });
        let workgroups = (&rows * parts).div_ceil(DEFAULT_THREADS / group_size);
        passes.push(emitter.finish(
            format!("{parts} parts, groups of {group_size}"),
            DEFAULT_THREADS,
            workgroups,
        )?);
        Ok(share_scratch(passes, &totals.scratch_words(parts)))
    }
}

/// The element at a position in a part of a row, guarded against the ends of all three.
fn element<'e>(
    [row, part, position]: [Index<'e>; 3],
    [rows, columns, length]: [&Dim; 3],
) -> Point<'e> {
    let column = part * length + position;
    let mut point = Point::new([row, column], 1);
    for (index, limit) in [(row, rows), (column, columns), (position, length)] {
        point.require_below(index, limit);
    }
    point
}
