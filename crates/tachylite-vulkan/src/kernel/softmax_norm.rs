//! Softmax and the norms.

use itertools::Itertools;
use tachylite_ir::{Dim, Norm, Result, Scalar};

use super::cooperative_group::{self, Arithmetic};
use super::{DEFAULT_THREADS, Job, floor_power_of_two, groups, regroup};
use crate::link::{Epilogue, Form, Index, Linked, Point, Template};

/// The values of `PROGRAM` in `softmax_norm.comp`.
#[derive(Clone, Copy)]
enum Program {
    Softmax,
    LayerNorm,
    RmsNorm,
}

const LANES: usize = 8;
/// Octets per thread when there are rows enough to fill the device: a few loads in flight each.
const PREFERRED_OCTETS: usize = 4;
/// More than this in registers would leave room for too few threads.
const MAX_KEPT: usize = 8;
/// A larger team spends longer combining its members than it saves in loads.
const MAX_TEAM: usize = 512;

pub(super) fn softmax(job: Job) -> Result<Linked> {
    link(job, Program::Softmax, 0.0_f32.into())
}

pub(super) fn normalize(job: Job, norm: Norm, epsilon: Scalar) -> Result<Linked> {
    match norm {
        Norm::Layer => link(job, Program::LayerNorm, epsilon),
        Norm::Rms => link(job, Program::RmsNorm, epsilon),
    }
}

fn link(job: Job, program: Program, epsilon: Scalar) -> Result<Linked> {
    let shape = &job.fused.shape;
    let last = shape.len() - 1;
    let (rows, columns) = (shape[..last].iter().product(), &shape[last]);
    let groups = groups([0..last, last..last + 1]);
    let input = regroup(&job.fused.operands[0], &groups);
    let epilogue = Epilogue::new(job.fused, &groups);

    let octets = job.estimate(columns).div_ceil(LANES);
    let team = (job.saturating_threads() / job.estimate(&rows))
        .max(octets.div_ceil(PREFERRED_OCTETS))
        .min(octets)
        .next_power_of_two();
    let largest = MAX_TEAM.min(floor_power_of_two(job.hardware.workgroup_threads as usize));
    let teams = [team, team / 2, team / 4, team * 2, team * 4];
    let team = job.choose(
        teams
            .map(|team| team.clamp(1, largest))
            .into_iter()
            .unique(),
    )?;
    let threads = team.max(DEFAULT_THREADS);
    let kept = match octets.div_ceil(team) {
        kept @ ..=MAX_KEPT => kept,
        _ => 1,
    };
    let spacing = if columns.is_multiple_of(2) { 1 } else { team };

    let emitter = job.emitter(Template::softmax_norm());
    emitter.specialize("PROGRAM", program as u32);
    emitter.specialize("TEAM", team);
    cooperative_group::fill(&emitter, job.hardware, &Arithmetic::WORD_SUM);
    emitter.specialize("KEPT", kept);
    emitter.size_hook("hook_rows", &rows);
    emitter.size_hook("hook_columns", columns);
    emitter.constant_hook("hook_epsilon", epsilon);
    emitter.specialize("SPACING", spacing);
    let runs = |at| octet_at(at, columns, spacing, LANES * team * kept);
    emitter.hook("hook_load", |_, at| {
        let runs = runs(at);
        emitter.read_runs(&input, &runs, runs[0].lanes, Form::Registers)
    });
    emitter.hook("hook_load_addends", |_, at| {
        emitter.load_addends(&epilogue, &runs(at))
    });
    emitter.hook("hook_store", |values, at| {
        let (values, addends) = values.split_at(LANES);
        emitter.write_with(&epilogue, &runs(at), values, addends);
        Vec::new()
    });
    emitter.finish(
        format!("teams of {team}"),
        threads,
        rows.div_ceil(threads / team),
    )
}

/// The runs of an octet whose lanes are `spacing` apart, in a row that is covered in steps of `tile`.
fn octet_at<'e>(at: [Index<'e>; 2], columns: &Dim, spacing: usize, tile: usize) -> Vec<Point<'e>> {
    if spacing == 1 {
        return Point::new(at, LANES).runs(columns, columns, tile);
    }
    let lane = |lane| Point::new([at[0], at[1] + lane * spacing], 1).runs(columns, columns, tile);
    (0..LANES).flat_map(lane).collect()
}
