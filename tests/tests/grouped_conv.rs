//! Grouped convolutions in one, two and three dimensions, with work fused into loads and stores.
//!
//! `cargo xtask large` runs the tests of tensors past 4 GiB. They need up to 18 GB on the GPU, which
//! a software device refuses, so without a real one they check the CPU alone.

use std::sync::Mutex;

use fastrand::Rng;
use tachylite::compare::{Tolerance, deviation};
use tachylite::{DType, Target, Tensor, gpus};
use tachylite_tests::{assert_gives, compile, expected, only, run, small_numbers, targets, values};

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
    fn text(&self, dtype: DType, spatial: &[usize]) -> String {
        let accumulator = if dtype == DType::I8 { "i32" } else { "f32" };
        format!(
            r#"module main {{
                 %x = parameter "x" : {dtype}{:?}
                 %w = literal {dtype}{:?} seed=1
                 %y = {} accumulator={accumulator} %x, %w
                 return %y
               }}"#,
            self.input_shape(spatial),
            self.weights_shape(spatial.len()),
            self.operator(spatial.len())
        )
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
        DType::F16 => Tolerance::new(2_f64.powi(-10), 1e-3),
        DType::BF16 => Tolerance::new(2_f64.powi(-7), 1e-3),
        _ => Tolerance::new(1e-5, 1e-3),
    }
}

/// A software device would take minutes over the whole batch of more than a line.
const SHORT_BATCH: usize = 2;

fn check_problems(dtype: DType, spatial: &[usize], most_batch: usize) {
    let random = &mut Rng::with_seed(0);
    for (position, mut problem) in PROBLEMS.into_iter().enumerate() {
        // Each problem meets each layout in some number of dimensions.
        problem.channels_last = (position + spatial.len()).is_multiple_of(2);
        problem.batch = problem.batch.min(most_batch);
        println!("{problem:?}");
        let shape = problem.input_shape(spatial);
        let inputs = [match dtype {
            DType::I8 => {
                let whole_range = (0..shape.iter().product()).map(|_| random.i8(..));
                Tensor::new(&shape[..], whole_range.collect::<Vec<_>>()).unwrap()
            }
            _ => small_numbers(random, dtype, &shape),
        }];
        let text = problem.text(dtype, spatial);
        let wanted = expected(&text, &inputs);
        for target in targets() {
            let session = compile(&text, &only(&target)).unwrap();
            assert_gives(&session, &inputs, &wanted, tolerance(dtype));
        }
    }
}

macro_rules! in_every_rank {
    ($($module:ident: $dtype:ident),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn in_one_dimension() {
                check_problems(DType::$dtype, &[7], WIDE.batch);
            }

            #[test]
            fn in_two_dimensions() {
                check_problems(DType::$dtype, &[6, 5], SHORT_BATCH);
            }

            #[test]
            fn in_three_dimensions() {
                check_problems(DType::$dtype, &[2, 3, 4], SHORT_BATCH);
            }

            #[test]
            #[ignore = "is slow on a software device"]
            fn with_the_whole_batch_on_hardware() {
                check_problems(DType::$dtype, &[6, 5], WIDE.batch);
            }
        }
    )*};
}

in_every_rank!(of_f32: F32);
in_every_rank!(of_f16_with_one_driver: F16);
in_every_rank!(of_bf16_with_one_driver: BF16, of_i8_with_one_driver: I8);

/// `scale * x0 + x1` convolved with `scale * w0 + w1`, then a bias, two residuals and a ReLU.
fn several_of_each(dtype: DType, spatial: &[usize]) -> (String, Vec<Tensor>) {
    let (problem, rank) = (Problem::new(2, 2, 8, 16), spatial.len());
    let (input, weights) = (problem.input_shape(spatial), problem.weights_shape(rank));
    let (output, ones) = (problem.shape(2, 16, spatial), vec![1; rank + 2]);
    let bias = problem.shape(1, 16, &vec![1; rank]);
    let shapes = [&input, &input, &weights, &weights, &bias, &output, &output];
    let names = ["x0", "x1", "w0", "w1", "b", "r0", "r1"];
    let declare = |(name, shape)| format!("%{name} = parameter {name:?} : {dtype}{shape:?}\n");
    let text = format!(
        "module main {{
           {}
           %scale = literal {dtype}{ones:?} {{0.5}}
           %sx = broadcast {input:?} %scale  %hx = mul %sx, %x0  %x = add %hx, %x1
           %sw = broadcast {weights:?} %scale  %hw = mul %sw, %w0  %w = add %hw, %w1
           %conv = {} %x, %w
           %bias = broadcast {output:?} %b  %biased = add %conv, %bias
           %once = add %biased, %r0  %twice = add %once, %r1
           %z = literal {dtype}{ones:?} {{0.0}}  %zero = broadcast {output:?} %z
           %y = max %twice, %zero
           return %y
         }}",
        names.iter().zip(shapes).map(declare).collect::<String>(),
        problem.operator(rank)
    );
    let random = &mut Rng::with_seed(0);
    (
        text,
        shapes
            .map(|shape| small_numbers(random, dtype, shape))
            .into(),
    )
}

#[test]
fn several_inputs_weights_and_residuals_are_one_kernel() {
    for (dtype, limit) in [(DType::F32, 1e-6), (DType::F16, 2e-3)] {
        for spatial in [&[9][..], &[5, 6], &[3, 4, 3]] {
            let (text, inputs) = several_of_each(dtype, spatial);
            let wanted = expected(&text, &inputs);
            for target in targets() {
                let session = compile(&text, &only(&target)).unwrap();
                let actual = run(&session, &inputs).unwrap();
                assert!(deviation(&actual[0], &wanted[0]).unwrap().largest < limit);
                let plan = session.prepare(&values(&inputs)).unwrap()[0].to_string();
                assert_eq!(plan.matches(" = fused ").count(), 1, "{plan}");
                if (dtype, spatial.len()) == (DType::F32, 2) {
                    let kernel = plan.lines().skip_while(|line| !line.contains(" = fused "));
                    let kernel = kernel.take_while(|line| !line.contains("return"));
                    let kernel: Vec<_> = kernel.collect();
                    insta::assert_snapshot!("several_of_each", kernel.join("\n"), "one kernel");
                }
            }
        }
    }
}

/// Checks a convolution whose stride passes over nearly all of a huge input. Only what it reads is
/// filled in, and the same numbers side by side, with a stride of one filter, give the same result.
fn check_sparse(problem: Problem, spatial: &[usize], targets: &[Target]) {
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
    let wanted = expected(&compact.text(DType::F32, &compact_spatial), &[taps]);
    let inputs = [Tensor::new(shape, elements).unwrap()];
    for target in targets {
        let session = compile(&problem.text(DType::F32, spatial), &only(target)).unwrap();
        assert_gives(&session, &inputs, &wanted, tolerance(DType::F32));
    }
}

fn check_large(problem: Problem, spatial: &[usize]) {
    // Together they would not fit a machine that has room for each.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let mut targets = targets();
    targets.retain(|target| !target.is_gpu() || !gpus().unwrap()[0].is_software);
    check_sparse(problem, spatial, &targets);
}

const SPARSE: Problem = Problem {
    stride: 300,
    dilation: 3,
    ..Problem::new(2, 2, 128, 128)
};

#[test]
fn a_stride_that_passes_over_most_of_the_input() {
    let channels = (8, 4);
    check_sparse(Problem { channels, ..SPARSE }, &[605, 302], &targets());
}

#[test]
#[ignore = "takes 4.9 GB"]
fn large_batch_on_hardware() {
    let problem = Problem::new(1, 128, 4, 192);
    check_large(
        Problem {
            filter: 2,
            stride: 224,
            padding: (0, 0),
            ..problem
        },
        &[224, 224],
    );
}

#[test]
#[ignore = "takes 17 GB"]
fn large_picture_on_hardware() {
    check_large(SPARSE, &[4096, 2048]);
}

#[test]
#[ignore = "takes 5.4 GB"]
fn large_volume_on_hardware() {
    check_large(
        Problem {
            stride: 100,
            ..Problem::new(2, 1, 16, 16)
        },
        &[256, 512, 320],
    );
}
