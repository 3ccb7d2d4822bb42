//! Depthwise convolution, computed directly: a thread takes a strip of pixels for four channels.

use std::iter::once;

use itertools::Itertools;
use tachylite_ir::{Conv, Dim, Op, Result};

use super::multiply_add::{self, WIDTH};
use super::{DEFAULT_THREADS, KernelContext, groups, regroup};
use crate::link::{Epilogue, Form, Linked, Point, template};

/// The last axis of the window is unrolled, which beyond this takes too long to compile.
const MAX_TAPS: usize = 32;
/// A window is unrolled whole, so that all its loads are in flight together, if it has at most this
/// many taps; or twice as many, if the device is too empty to cover the waits between its rows.
const MAX_UNROLLED_TAPS: usize = 25;
/// Four pixels already share most of a small window's loads; more only cost registers.
const MAX_PIXELS: usize = 4;

pub(super) fn suits(context: KernelContext, conv: &Conv) -> bool {
    let weights = &context.fused.operands[1].shape;
    context.fits_32_bits(conv.accumulator)
        && conv.groups > 1
        && weights[0] == Dim::from(conv.groups)
        && weights[weights.len() - 1] == 1
        && conv
            .windows
            .last()
            .is_some_and(|last| last.size <= MAX_TAPS)
}

pub(super) fn link(context: KernelContext, conv: &Conv) -> Result<Linked> {
    let (input, weights) = (&context.fused.operands[0], &context.fused.operands[1]);
    let shape = &context.fused.shape;
    // The last spatial axis.
    let along = shape.len() - 2;
    let (length, channels) = (&shape[along], &shape[along + 1]);
    let lines: Dim = shape[..along].iter().product();
    let window = &conv.windows[along - 1];
    let outer_sizes = &weights.shape[1..along];
    let outer_taps = context.estimate(&outer_sizes.iter().product());

    let around_channels = groups([0..along + 1, along + 1..along + 2]);
    let epilogue = Epilogue::new(context.fused, &around_channels);
    let channels_last = Op::Transpose((1..along + 2).chain(once(0)).collect());
    let (weight, weights) = match context.weight(weights) {
        Some(weight) => {
            let (weight, operand) = context.rearrange(weight, channels_last)?;
            (Some(weight), regroup(&operand, &around_channels))
        }
        None => (None, regroup(weights, &groups([1..along + 2, 0..1]))),
    };

    let strips = |pixels: usize| &lines * length.div_ceil(pixels) * channels.div_ceil(WIDTH);
    let fills_device = |&pixels: &usize| {
        pixels <= context.estimate(length)
            && context.estimate(&strips(pixels)) >= context.saturating_threads() * 3 / 4
    };
    let likely = [MAX_PIXELS, 2].into_iter().find(fills_device).unwrap_or(1);
    let pixels = context.choose([likely, 1, 2, 4, 7, 8].into_iter().unique())?;
    let is_small = outer_taps * window.size <= MAX_UNROLLED_TAPS * if likely == 1 { 2 } else { 1 };

    let emitter = context
        .emitter(template!("depthwise_conv"))
        .with_weights(weight.map(Into::into).as_slice());
    let dtypes = context.operand_types();
    multiply_add::fill(&emitter, dtypes, false);
    emitter.specialize("PIXELS", pixels);
    emitter.specialize("TAPS", window.size);
    emitter.specialize("STRIDE", window.stride);
    emitter.specialize("DILATION", window.dilation);
    emitter.specialize("OUTER_TAPS", outer_taps);
    emitter.specialize("UNROLL", if is_small { outer_taps } else { 1 });
    emitter.size_hook("hook_lines", &lines);
    emitter.size_hook("hook_line_length", length);
    emitter.size_hook("hook_channels", channels);
    emitter.hook(
        "hook_load_input",
        |_, [line, outer_tap, position, channel]| {
            let position = position - &window.padding.before;
            let mut point = Point::new(
                [line.delinearize(&shape[..along]), vec![position, channel]].concat(),
                WIDTH,
            );
            for (axis, tap) in (1..).zip(outer_tap.delinearize(outer_sizes)) {
                point.apply_window(axis, &conv.windows[axis - 1], tap, &input.shape[axis]);
            }
            // Even without padding, the last strip of a line may reach past the input.
            point.require_below(position, &input.shape[along]);
            let runs = point.runs(channels, channels, WIDTH);
            let components = emitter.read_runs(&input.expr, &runs, runs[0].width, Form::Registers);
            emitter.registers_to_words(dtypes[0], &components)
        },
    );
    emitter.hook("hook_load_weight", |_, at @ [_, _]| {
        let runs = Point::new(at, WIDTH).runs(channels, channels, WIDTH);
        let components = emitter.read_runs(&weights, &runs, runs[0].width, Form::Registers);
        emitter.registers_to_words(dtypes[1], &components)
    });
    emitter.hook("hook_store", |values, at @ [_, _]| {
        let runs = Point::new(at, WIDTH).runs(channels, channels, WIDTH);
        emitter.write_runs(
            &epilogue,
            &runs,
            &emitter.registers_from_words(conv.accumulator, values),
        );
        Vec::new()
    });
    let algorithm = format!("depthwise, {pixels} pixels");
    emitter.finish(
        algorithm,
        DEFAULT_THREADS,
        strips(pixels).div_ceil(DEFAULT_THREADS),
    )
}
