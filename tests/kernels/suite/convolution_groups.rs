//! Grouped convolutions in one, two and three dimensions, with work fused into loads and stores.
//!
//! `cargo xtask large` runs the tests of tensors past 4 GiB. They need up to 18 GB on the GPU, which
//! a software device refuses, so without a real one they check the CPU alone.

use std::sync::Mutex;

use fastrand::Rng;
use itertools::iproduct;
use tachylite_graphs::small_numbers;
use tachylite_ir::{DType, Sizes, Tensor};
use tachylite_kernel_tests::{Case, Runner, Tolerance, module, on_every_target, operator};

use crate::SAME;
use crate::convolution::{in_both_precisions, layer};

on_every_target!(
    groups_of_any_size,
    strided_and_dilated,
    of_f32_in_every_rank,
    of_f16_in_every_rank_with_one_driver,
    of_bf16_in_every_rank_with_one_driver,
    of_i8_in_every_rank_with_one_driver,
    #[ignore = "is slow on a software device"]
    with_the_whole_batch_on_hardware,
    several_inputs_filters_and_residuals,
    a_stride_that_passes_over_most_of_the_input,
    #[ignore = "takes 4.9 GB"]
    a_batch_past_4_gib_on_hardware,
    #[ignore = "takes 17 GB"]
    an_image_past_4_gib_on_hardware,
    #[ignore = "takes 5.4 GB"]
    a_volume_past_4_gib_on_hardware,
);

fn groups_of_any_size(on: &Runner) {
    let narrow = format!("channels_last {SAME} groups=16");
    for case in in_both_precisions(&narrow, "[1, 6, 6, 64]", "[64, 3, 3, 4]") {
        case.with_other_tilings().check(on);
    }
    for case in in_both_precisions("channels_last size=[2] groups=3", "[2, 9, 3]", "[6, 2, 1]") {
        case.check(on);
    }

    let square = [
        (5, 2, 2),
        (9, 4, 4),
        (5, 8, 8),
        (3, 16, 16),
        (2, 24, 24),
        (2, 32, 32),
    ];
    let others = [(4, 3, 5), (7, 1, 2), (21, 1, 3), (6, 2, 1)];
    for ((groups, inputs, outputs), stride) in iproduct!(square.into_iter().chain(others), [1, 2]) {
        let attributes =
            format!("size=[3, 3] stride=[{stride}, {stride}] padding=[1:1, 1:1] groups={groups}");
        let input = format!("s0, {}, s1, 14", groups * inputs);
        layer(
            "f32",
            &input,
            &[groups * outputs, inputs, 3, 3],
            &attributes,
        )
        .at(&[[1, 15], [2, 3]])
        .sweep(on);
    }
}

fn strided_and_dilated(on: &Runner) {
    let line = "channels_first size=[3] stride=[2] dilation=[2] padding=[3:0] groups=2";
    for case in in_both_precisions(line, "[2, 10, 17]", "[6, 5, 3]") {
        case.check(on);
    }
    let volume = "channels_last size=[2, 3, 2] stride=[1, 2, 1] padding=[1:0, 0:0, 0:1] groups=2";
    for case in in_both_precisions(volume, "[1, 3, 7, 4, 48]", "[80, 2, 3, 2, 24]") {
        case.check(on);
    }
}

/// A convolution that is alike along every spatial axis.
#[derive(Clone, Copy, Debug)]
struct Problem {
    groups: usize,
    batch: usize,
    /// The output and input channels of each group.
    channels: (usize, usize),
    filter: usize,
    stride: usize,
    dilation: usize,
    padding: (usize, usize),
    channels_last: bool,
}

impl Problem {
    /// A filter of 3 that keeps the size.
    const fn new(groups: usize, batch: usize, outputs: usize, inputs: usize) -> Self {
        Self {
            groups,
            batch,
            channels: (outputs, inputs),
            filter: 3,
            stride: 1,
            dilation: 1,
            padding: (1, 1),
            channels_last: true,
        }
    }

    fn shape(&self, outer: usize, channels: usize, spatial: &[usize]) -> Vec<usize> {
        match self.channels_last {
            true => [&[outer], spatial, &[channels]].concat(),
            false => [&[outer, channels], spatial].concat(),
        }
    }

    fn input_shape(&self, spatial: &[usize]) -> Vec<usize> {
        self.shape(self.batch, self.groups * self.channels.1, spatial)
    }

    fn weights_shape(&self, rank: usize) -> Vec<usize> {
        let (outputs, inputs) = self.channels;
        self.shape(self.groups * outputs, inputs, &vec![self.filter; rank])
    }

    fn operator(&self, rank: usize) -> String {
        let layout = if self.channels_last { "last" } else { "first" };
        let each = |setting: usize| vec![setting; rank];
        format!(
            "conv channels_{layout} size={:?} stride={:?} dilation={:?} padding=[{}] groups={}",
            each(self.filter),
            each(self.stride),
            each(self.dilation),
            vec![format!("{}:{}", self.padding.0, self.padding.1); rank].join(", "),
            self.groups
        )
    }

    /// The convolution of an input with seeded weights.
    fn case(&self, dtype: DType, spatial: &[usize]) -> Case {
        let accumulator = if dtype == DType::I8 { "i32" } else { "f32" };
        let conv = format!("{} accumulator={accumulator}", self.operator(spatial.len()));
        let input = format!("{dtype}{:?}", self.input_shape(spatial));
        let weights = format!(
            "literal {dtype}{:?} seed=1",
            self.weights_shape(spatial.len())
        );
        let case = operator(&conv, &[input, weights]).within(tolerance(dtype));
        match dtype.is_float() {
            true => case.of_small_numbers(),
            false => case,
        }
    }
}

const WIDE: Problem = Problem::new(2, 32, 128, 256);

const PROBLEMS: [Problem; 8] = [
    Problem {
        filter: 1,
        stride: 2,
        padding: (0, 0),
        ..WIDE
    },
    WIDE,
    Problem::new(1, 1, 1, 32),
    Problem::new(1, 1, 64, 3),
    Problem::new(1, 1, 1, 1),
    Problem::new(96, 1, 1, 1),
    Problem {
        stride: 2,
        dilation: 2,
        padding: (3, 1),
        ..Problem::new(3, 2, 5, 4)
    },
    Problem {
        filter: 2,
        stride: 3,
        padding: (0, 2),
        ..Problem::new(6, 2, 2, 1)
    },
];

/// The result is rounded once to its type. Before that, sums of `f32` differ by far less.
fn tolerance(dtype: DType) -> Tolerance {
    match dtype {
        DType::F16 => Tolerance::within(2_f64.powi(-10), 1e-3),
        DType::BF16 => Tolerance::within(2_f64.powi(-7), 1e-3),
        _ => Tolerance::within(1e-5, 1e-3),
    }
}

#[track_caller]
fn check_problems(on: &Runner, dtype: DType, spatial: &[usize], most_batch: usize) {
    for (position, mut problem) in PROBLEMS.into_iter().enumerate() {
        // Each problem meets each layout in some number of dimensions.
        problem.channels_last = (position + spatial.len()).is_multiple_of(2);
        problem.batch = problem.batch.min(most_batch);
        problem.case(dtype, spatial).check(on);
    }
}

fn in_every_rank(on: &Runner, dtype: DType) {
    check_problems(on, dtype, &[7], WIDE.batch);
    // A software device would take minutes over the whole batch of these.
    check_problems(on, dtype, &[6, 5], 2);
    check_problems(on, dtype, &[2, 3, 4], 2);
}

fn of_f32_in_every_rank(on: &Runner) {
    in_every_rank(on, DType::F32);
}

fn of_f16_in_every_rank_with_one_driver(on: &Runner) {
    in_every_rank(on, DType::F16);
}

fn of_bf16_in_every_rank_with_one_driver(on: &Runner) {
    in_every_rank(on, DType::BF16);
}

fn of_i8_in_every_rank_with_one_driver(on: &Runner) {
    in_every_rank(on, DType::I8);
}

fn with_the_whole_batch_on_hardware(on: &Runner) {
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::I8] {
        check_problems(on, dtype, &[6, 5], WIDE.batch);
    }
}

/// `scale * x0 + x1` convolved with `scale * w0 + w1`, then a bias, two residuals and a ReLU.
fn several_of_each(dtype: DType, spatial: &[usize]) -> Case {
    let (problem, rank) = (Problem::new(2, 2, 8, 16), spatial.len());
    let (input, weights) = (problem.input_shape(spatial), problem.weights_shape(rank));
    let (output, ones) = (problem.shape(2, 16, spatial), vec![1; rank + 2]);
    let bias = problem.shape(1, 16, &vec![1; rank]);
    let shapes = [&input, &input, &weights, &weights, &bias, &output, &output];
    let names = ["x0", "x1", "w0", "w1", "b", "r0", "r1"];
    let declare = |(name, shape)| format!("%{name} = parameter {name:?} : {dtype}{shape:?}\n");
    module(&format!(
        "{}
           %scale = literal {dtype}{ones:?} {{0.5}}
           %sx = broadcast {input:?} %scale  %hx = mul %sx, %x0  %x = add %hx, %x1
           %sw = broadcast {weights:?} %scale  %hw = mul %sw, %w0  %w = add %hw, %w1
           %conv = {} %x, %w
           %bias = broadcast {output:?} %b  %biased = add %conv, %bias
           %once = add %biased, %r0  %twice = add %once, %r1
           %z = literal {dtype}{ones:?} {{0.0}}  %zero = broadcast {output:?} %z
           %y = max %twice, %zero
           return %y",
        names.iter().zip(shapes).map(declare).collect::<String>(),
        problem.operator(rank)
    ))
    .of_small_numbers()
}

fn several_inputs_filters_and_residuals(on: &Runner) {
    let sizes = [&[9][..], &[5, 6], &[3, 4, 3]];
    for ((dtype, limit), spatial) in iproduct!([(DType::F32, 1e-6), (DType::F16, 2e-3)], sizes) {
        let case = several_of_each(dtype, spatial);
        let tolerance = Tolerance::within(0.0, limit * case.largest_result());
        case.within(tolerance).fuses_into(1).check(on);
    }
}

/// A convolution whose stride passes over nearly all of a huge input. Only what it reads is
/// filled in, and the same numbers side by side, with a stride of one filter, give the same result.
fn sparse(problem: Problem, spatial: &[usize]) -> Case {
    let Problem {
        filter,
        stride,
        dilation,
        padding,
        ..
    } = problem;
    let windows =
        |size: &usize| (size + padding.0 + padding.1 - (filter - 1) * dilation - 1) / stride + 1;
    let compact_spatial: Vec<_> = spatial.iter().map(|size| windows(size) * filter).collect();
    let compact = Problem {
        stride: filter,
        dilation: 1,
        padding: (0, 0),
        ..problem
    };
    let compact_shape = compact.input_shape(&compact_spatial);
    let taps = small_numbers(&mut Rng::with_seed(0), DType::F32, &compact_shape);
    let mut taps = taps.as_slice::<f32>().unwrap().to_vec();

    let shape = problem.input_shape(spatial);
    let mut elements = vec![0.0_f32; shape.iter().product()];
    let channels = shape[shape.len() - 1];
    for (index, pixel) in taps.chunks_mut(channels).enumerate() {
        let (mut rest, mut offset, mut step) = (index, Some(0), channels);
        for (&size, &compact_size) in spatial.iter().zip(&compact_spatial).rev() {
            let tap = rest % compact_size;
            let position = (tap / filter * stride + tap % filter * dilation).checked_sub(padding.0);
            let inside = position.filter(|&position| position < size);
            offset = offset
                .zip(inside)
                .map(|(offset, position)| offset + position * step);
            (rest, step) = (rest / compact_size, step * size);
        }
        match offset {
            Some(offset) => elements[rest * step + offset..][..channels].copy_from_slice(pixel),
            None => pixel.fill(0.0),
        }
    }
    let taps = Tensor::new(compact_shape, taps).unwrap();
    let compact = compact.case(DType::F32, &compact_spatial).module;
    (problem.case(DType::F32, spatial))
        .given(0, Tensor::new(shape, elements).unwrap())
        .giving(tachylite_ref::run(&compact, &[taps], &Sizes::default()).unwrap())
}

fn check_past_4_gib(on: &Runner, problem: Problem, spatial: &[usize]) {
    // Together they would not fit a machine that has room for each.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    if !on.is_software_gpu() {
        sparse(problem, spatial).once().check(on);
    }
}

const SPARSE: Problem = Problem {
    stride: 300,
    dilation: 3,
    ..Problem::new(2, 2, 128, 128)
};

fn a_stride_that_passes_over_most_of_the_input(on: &Runner) {
    let channels = (8, 4);
    sparse(Problem { channels, ..SPARSE }, &[605, 302]).check(on);
}

fn a_batch_past_4_gib_on_hardware(on: &Runner) {
    let problem = Problem {
        filter: 2,
        stride: 224,
        padding: (0, 0),
        ..Problem::new(1, 128, 4, 192)
    };
    check_past_4_gib(on, problem, &[224, 224]);
}

fn an_image_past_4_gib_on_hardware(on: &Runner) {
    check_past_4_gib(on, SPARSE, &[4096, 2048]);
}

fn a_volume_past_4_gib_on_hardware(on: &Runner) {
    let problem = Problem {
        stride: 100,
        ..Problem::new(2, 1, 16, 16)
    };
    check_past_4_gib(on, problem, &[256, 512, 320]);
}
