//! The tiles that Winograd's algorithm does not suit, and the direct convolution that takes them.
//!
//! The transforms mix all the inputs of a tile, and rely on cancellation to part them again. An
//! infinity or NaN does not cancel, and a no-data mark such as -9999 or -3.4e38 leaves a rounding
//! error that drowns the results whose windows never reach it.

use tachylite_ir::{DType, Result};

use crate::base::matrix::{Block, Extent};
use crate::base::view::Place;
use crate::base::window::Windowed;
use crate::kernels::binder::Binder;
use crate::kernels::gemm::{Driver, PackedRhs, Rhs};
use crate::kernels::indirection::IndirectionBuffer;
use crate::kernels::worker::Worker;
use crate::microkernels::{Indirection, MAX_SIDE, Microkernels, PostOps, WinogradTile};
use crate::weights::{Packing, Panels};

/// How many times the sum of squares under a window that of its whole tile may be. The window's
/// rounding error grows with the root of this.
const MAX_CONTRAST: f32 = 1024.0;

/// Whether a tile has an input that is not finite, or that dwarfs the others of some window.
/// `outputs` is the part of the tile that lies within the image.
///
/// # Safety
/// The first row of `taps` must be the tile's, with `channels` elements at each address.
pub unsafe fn has_outlier(
    microkernels: &dyn Microkernels,
    tile_size: WinogradTile,
    taps: Indirection,
    channels: usize,
    outputs: Extent,
) -> bool {
    let (side, mut pixels) = (tile_size.side(), [[0.0; MAX_SIDE]; MAX_SIDE]);
    for tap in 0..taps.count {
        // SAFETY: the caller vouches for each tap.
        let squares = unsafe { microkernels.sum_of_squares(*taps.table.at(tap, 0), channels) };
        pixels[tap / side % side][tap % side] += squares;
    }
    let total: f32 = pixels.as_flattened().iter().sum();
    let is_dwarfed = |output: usize| {
        let (top, left) = (output / outputs.columns, output % outputs.columns);
        let window = pixels[top..][..3]
            .iter()
            .flat_map(|line| &line[left..][..3]);
        // The window's greatest pixel may be the outlier itself, under a weight of 0.
        let greatest = window.clone().copied().fold(0.0, f32::max);
        MAX_CONTRAST * (window.sum::<f32>() - greatest) < total
    };
    !total.is_finite() || (0..outputs.len()).any(is_dwarfed)
}

/// A direct convolution by the weights of a Winograd one.
pub struct Direct {
    input: Windowed,
    weights: Place,
    panels: Panels,
    indirection: IndirectionBuffer,
    driver: Driver,
}

impl Direct {
    /// `most` is the pixels that are computed at a time, by the channels of the input.
    pub fn new(binder: &mut Binder<'_>, input: Windowed, weights: Place, most: Extent) -> Self {
        let (taps, outputs) = (input.window.taps(), binder.shape[binder.shape.len() - 1]);
        let config = binder.microkernels.gemms().for_floats(DType::F32);
        Self {
            weights,
            panels: Panels::row_major(config.spec, taps * most.columns, outputs)
                .packed(config.spec),
            indirection: IndirectionBuffer::new(binder, &input, most, 0.0),
            driver: Driver::new(binder, config, most.rows, (taps, most.columns)),
            input,
        }
    }

    /// Computes a block of pixels by output channels.
    ///
    /// # Safety
    /// The block must start on a panel and have no more pixels than this was made for, and the
    /// matrices of `post_ops` must cover it.
    pub unsafe fn compute(
        &self,
        worker: &Worker<'_>,
        block: &Block,
        post_ops: &PostOps,
    ) -> Result<()> {
        let Packing::Winograd(filters) = worker.packing(self.weights) else {
            unreachable!("the weights were packed for Winograd's algorithm");
        };
        let rhs = PackedRhs::new(
            filters.start(worker.microkernels, worker.frame.guard_pages())?,
            self.panels,
            (0, block.columns.start),
            None,
        );
        // SAFETY: the indirection buffer has room for the pixels, and the panels have every
        // channel.
        unsafe {
            let taps = self
                .indirection
                .fill(worker, &self.input, 0, block.rows.clone());
            (self.driver.activate(worker)).multiply(
                taps,
                &Rhs::Packed(rhs),
                block.extent(),
                post_ops,
            );
        }
        Ok(())
    }
}
