//! Writing a constant in a packed [`Format`].

use rayon::prelude::*;
use tachylite_ir::{Constant, Contents, Layout, Result, Shape, Sizes};

use super::{Format, Panels, Request, Storage};
use crate::eval;
use crate::routines::{Routines, Tiling};
use crate::strip::{Block, Strip};
use crate::view::{Access, Grouping, Place, View};

/// The fewest elements worth giving to another thread.
const LEAST_JOB: usize = 1 << 16;

/// A constant as a matrix of depth by output channels.
struct Source<'a> {
    storage: Storage,
    view: View,
    routines: &'a dyn Routines,
}

/// The constant that the views at the top of a recipe look at, and the layout they add up to.
fn beneath_views(constant: &Constant) -> (&Constant, Layout) {
    let mut views = Vec::new();
    let mut base = constant;
    while let Contents::Recipe { op, inputs } = base.contents()
        && op.is_view()
    {
        views.push(op);
        base = &inputs[0];
    }
    let whole = |constant: &Constant| Layout::contiguous(&constant.ty().shape);
    match views
        .into_iter()
        .rev()
        .try_fold(whole(base), |layout, op| layout.view(op))
    {
        Some(layout) => (base, layout),
        None => (constant, whole(constant)),
    }
}

impl<'a> Source<'a> {
    fn new(request: &Request, routines: &'a dyn Routines) -> Result<Self> {
        let shape = Shape::new(request.shape.iter().copied());
        let (base, layout) = beneath_views(&request.constant);
        let (base, layout) = match layout.reshape(&shape) {
            Some(layout) => (base, layout),
            None => (&request.constant, Layout::contiguous(&shape)),
        };
        let grouping = match request.format {
            Format::Matrix => Grouping::by_last_axis(2),
            _ => Grouping {
                rows: (1..shape.len()).collect(),
                columns: vec![0],
            },
        };
        let access = Access::new(
            Place::Nowhere,
            base.dtype(),
            &layout.evaluate(&Sizes::default())?,
        );
        Ok(Self {
            storage: Storage::unaligned(base)?,
            view: access.view(&grouping),
            routines,
        })
    }

    /// Copies the given columns to `panel`, whose rows are as long as the depth allows.
    fn read(&self, first: usize, columns: usize, panel: &mut [f32]) {
        let depth = self.view.rows.len();
        let width = panel.len() / depth;
        assert!(columns <= width && first + columns <= self.view.columns.len());
        let block = Block::new(0..depth, first..first + columns);
        let panel = Strip::dense(panel.as_mut_ptr().cast(), width);
        // SAFETY: the view is of this storage, and the block was just checked against both sides.
        unsafe {
            eval::load(
                self.routines,
                &self.view,
                self.storage.start(),
                &block,
                panel,
            )
        };
    }
}

/// Fills `packed`, which is zeros of the format's length.
pub(super) fn pack(request: &Request, routines: &dyn Routines, packed: &mut [f32]) -> Result<()> {
    let source = Source::new(request, routines)?;
    let (count, panels) = request.format.matrices(&request.shape, routines);
    let channels = request.shape[request.shape.len() - 1];
    match request.format {
        Format::Channelwise => pack_channelwise(&source, channels, panels, packed),
        Format::Winograd(tiling) => pack_winograd(&source, tiling, channels, panels, packed),
        _ => {
            let (width, columns) = (routines.panel_width(), source.view.columns.len() / count);
            let panel_len = width * panels.depth;
            packed
                .par_chunks_mut(panels.offset(1, 0))
                .enumerate()
                .for_each(|(matrix, packed)| {
                    let jobs = packed
                        .par_chunks_mut(panel_len)
                        .with_min_len(LEAST_JOB.div_ceil(panel_len));
                    jobs.enumerate().for_each(|(index, panel)| {
                        let first = index * width;
                        source.read(matrix * columns + first, width.min(columns - first), panel);
                    });
                });
        }
    }
    Ok(())
}

fn pack_channelwise(source: &Source<'_>, group: usize, panels: Panels, packed: &mut [f32]) {
    let (width, mut plain) = (panels.padded_columns, vec![0.0; packed.len()]);
    source.read(0, source.view.columns.len(), &mut plain);
    for (row, packed) in packed.chunks_mut(width).enumerate() {
        for (channel, weight) in packed.iter_mut().enumerate() {
            *weight = plain[(row ^ (channel % group)) * width + channel];
        }
    }
}

fn pack_winograd(
    source: &Source<'_>,
    tiling: Tiling,
    channels: usize,
    panels: Panels,
    packed: &mut [f32],
) {
    // A job transforms one panel's filters, and writes that panel of every position.
    let (width, columns) = (source.routines.panel_width(), source.view.columns.len());
    let mut jobs: Vec<Vec<&mut [f32]>> = (0..columns.div_ceil(width)).map(|_| Vec::new()).collect();
    for matrix in packed.chunks_mut(panels.offset(1, 0)) {
        for (job, panel) in jobs.iter_mut().zip(matrix.chunks_mut(width * panels.depth)) {
            job.push(panel);
        }
    }
    let factors = tiling.weight_factors();
    jobs.into_par_iter()
        .enumerate()
        .for_each(|(index, mut positions)| {
            let mut plain = vec![0.0; 9 * positions[0].len()];
            source.read(
                index * width,
                width.min(columns - index * width),
                &mut plain,
            );
            let tap_len = positions[0].len() / panels.depth * channels;
            let mut line = vec![0.0; 3 * tap_len];
            for (outer_tap, filters) in plain.chunks(9 * tap_len).enumerate() {
                for (vertical, positions) in factors.iter().zip(positions.chunks_mut(tiling.side()))
                {
                    combine(vertical, filters, &mut line);
                    for (horizontal, panel) in factors.iter().zip(positions) {
                        combine(
                            horizontal,
                            &line,
                            &mut panel[outer_tap * tap_len..][..tap_len],
                        );
                    }
                }
            }
        });
}

/// Sums the thirds of `parts`, each times its factor.
fn combine(factors: &[f32; 3], parts: &[f32], sums: &mut [f32]) {
    let [first, second, third] = [0, 1, 2].map(|part| &parts[part * sums.len()..][..sums.len()]);
    for (((sum, first), second), third) in sums.iter_mut().zip(first).zip(second).zip(third) {
        *sum = factors[0] * first + factors[1] * second + factors[2] * third;
    }
}
