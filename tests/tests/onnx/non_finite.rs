//! An infinity or NaN, the usual mark for no data, changes only the outputs that depend on it.

use tachylite::compare::{Tolerance, ordered};
use tachylite::{Model, Options, Session, Target, Tensor};
use tachylite_tests::onnx_file::{FLOAT, Message, graph, integers, model, node, tensor};
use tachylite_tests::{assert_gives, gpu, only, oracle, run, targets};

const MARKS: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
const TOLERANCE: Tolerance = Tolerance::new(1e-5, 1e-5);

fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

fn floats(shape: &[usize], values: &[f32]) -> Message {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes());
    tensor(FLOAT, &signed(shape), Vec::from_iter(bytes))
}

fn noise(shape: &[usize], random: &mut fastrand::Rng) -> Vec<f32> {
    let count = shape.iter().product();
    Vec::from_iter((0..count).map(|_| 2.0 * random.f32() - 1.0))
}

fn session(graph: &Message, options: &Options) -> Session {
    Session::new(
        Model::from_bytes(model(graph.clone(), 21)).unwrap(),
        options,
    )
    .unwrap()
}

/// The coordinates of a row-major position.
fn coordinates(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut coordinates = shape.to_vec();
    for size in coordinates.iter_mut().rev() {
        (*size, position) = (position % *size, position / *size);
    }
    coordinates
}

/// A `ConvTranspose` along one axis.
#[derive(Clone, Copy, Debug)]
struct Axis {
    size: usize,
    kernel: usize,
    stride: usize,
    dilation: usize,
    pads: [usize; 2],
    extra: usize,
}

impl Axis {
    fn outputs(&self) -> usize {
        let reach = (self.size - 1) * self.stride + (self.kernel - 1) * self.dilation + 1;
        (reach + self.extra).saturating_sub(self.pads[0] + self.pads[1])
    }
}

#[derive(Debug)]
struct Transposed {
    groups: usize,
    /// The channels of a group.
    inputs: usize,
    outputs: usize,
    axes: Vec<Axis>,
}

impl Transposed {
    fn each(&self, setting: impl Fn(&Axis) -> usize) -> Vec<usize> {
        self.axes.iter().map(setting).collect()
    }

    /// The definition, for one image: each input adds its multiple of the kernel to the output.
    fn scatter(&self, x: &[f32], weights: &[f32]) -> Tensor {
        let (sizes, kernel) = (self.each(|axis| axis.size), self.each(|axis| axis.kernel));
        let shape = [
            vec![1, self.groups * self.outputs],
            self.each(Axis::outputs),
        ]
        .concat();
        let input = [&[self.groups, self.inputs], &sizes[..]].concat();
        let filter = [&[self.outputs], &kernel[..]].concat();
        let filters = Vec::from_iter(weights.chunks(filter.iter().product()));
        let mut y = vec![0.0_f32; shape.iter().product()];
        for (position, value) in x.iter().enumerate() {
            let from = coordinates(position, &input);
            for (position, weight) in filters[from[0] * self.inputs + from[1]].iter().enumerate() {
                let tap = coordinates(position, &filter);
                let mut axes = self.axes.iter().zip(&from[2..]).zip(&tap[1..]);
                let channel = from[0] * self.outputs + tap[0];
                let place = axes.try_fold(channel, |outer, ((axis, from), tap)| {
                    let to =
                        (from * axis.stride + tap * axis.dilation).checked_sub(axis.pads[0])?;
                    (to < axis.outputs()).then(|| outer * axis.outputs() + to)
                });
                if let Some(place) = place {
                    y[place] += value * weight;
                }
            }
        }
        Tensor::new(shape, y).unwrap()
    }

    /// Runs a clean input, and then one with each mark.
    fn check(&self, options: &[Options], is_dynamic: bool) {
        eprintln!("{self:?}");
        let (mut random, channels) = (fastrand::Rng::with_seed(1), self.groups * self.inputs);
        let shape = [vec![1, channels], self.each(|axis| axis.size)].concat();
        let filters = [vec![channels, self.outputs], self.each(|axis| axis.kernel)].concat();
        let (clean, weights) = (noise(&shape, &mut random), noise(&filters, &mut random));
        let pads = [0, 1].map(|end| self.each(|axis| axis.pads[end])).concat();
        let transposed = node("ConvTranspose", "x,w", "y")
            .int("group", self.groups as i64)
            .ints("strides", &signed(&self.each(|axis| axis.stride)))
            .ints("dilations", &signed(&self.each(|axis| axis.dilation)))
            .ints("output_padding", &signed(&self.each(|axis| axis.extra)))
            .ints("pads", &signed(&pads));
        let mut declared = signed(&shape);
        if is_dynamic {
            declared[2..].fill(-1);
        }
        let graph = graph([transposed], "y")
            .input("x", FLOAT, &declared)
            .constant("w", floats(&filters, &weights));
        let sessions = Vec::from_iter(options.iter().map(|options| session(&graph, options)));
        for mark in [0.5].into_iter().chain(MARKS) {
            let mut x = clean.clone();
            x[random.usize(..clean.len())] = mark;
            let wanted = [self.scatter(&x, &weights)];
            let inputs = [Tensor::new(shape.clone(), x).unwrap()];
            for session in &sessions {
                assert_gives(session, &inputs, &wanted, TOLERANCE);
            }
        }
    }
}

#[test]
fn transposed_convolutions_of_any_geometry_on_cpu() {
    let mut random = fastrand::Rng::with_seed(2);
    let options = [oracle(), only(&Target::cpu())];
    for _ in 0..150 {
        let rank = [1, 1, 2, 2, 3][random.usize(..5)];
        let axes = std::iter::repeat_with(|| {
            let stride = random.usize(1..=[6, 4, 2][rank - 1]);
            Axis {
                size: random.usize(1..6),
                kernel: random.usize(1..=[9, 5, 3][rank - 1]),
                stride,
                dilation: [1, 1, 1, 2, 3, 4][random.usize(..6)],
                pads: [random.usize(..5), random.usize(..5)],
                extra: random.usize(..stride),
            }
        });
        let axes = axes.filter(|axis| axis.outputs() > 0).take(rank).collect();
        let transposed = Transposed {
            axes,
            groups: [1, 1, 2, 3][random.usize(..4)],
            inputs: random.usize(1..4),
            outputs: [1, 2, 3, 9][random.usize(..4)],
        };
        transposed.check(&options, random.bool());
    }
}

#[test]
fn the_usual_transposed_convolutions() {
    let options = Vec::from_iter(targets().iter().map(only));
    for (kernel, dilation, extra, groups, outputs) in [
        (3, 1, 1, 1, 12),
        (3, 1, 0, 1, 3),
        (4, 1, 0, 2, 8),
        (2, 2, 0, 1, 8),
    ] {
        let axis = Axis {
            size: 6,
            kernel,
            stride: 2,
            dilation,
            pads: [1, 1],
            extra,
        };
        let transposed = Transposed {
            groups,
            inputs: 8,
            outputs,
            axes: vec![axis; 2],
        };
        transposed.check(&options, false);
    }
}

/// Checks a graph whose output is a weighted sum of its input `x`, with a mark in each place in turn.
///
/// The response to an impulse there tells the weights. An output with none must stay as it is, and
/// any other must be the mark times its weight.
#[track_caller]
fn check_weighted_sums(graph: Message, shape: &[usize], options: &[Options]) {
    let graph = graph.input("x", FLOAT, &signed(shape));
    let clean = noise(shape, &mut fastrand::Rng::with_seed(4));
    for options in options {
        let session = session(&graph, options);
        let output = |x: Vec<f32>| {
            let outputs = run(&session, &[Tensor::new(shape.to_vec(), x).unwrap()]);
            outputs.unwrap().remove(0)
        };
        let (before, mut reached) = (output(clean.clone()), 0);
        for (place, &mark) in MARKS.iter().cycle().take(clean.len()).enumerate() {
            let (mut impulse, mut marked) = (vec![0.0; clean.len()], clean.clone());
            (impulse[place], marked[place]) = (1.0, mark);
            let weights = output(impulse);
            let pairs = (weights.as_slice::<f32>().unwrap().iter()).zip(before.as_slice().unwrap());
            let wanted = pairs.map(|(&weight, &y)| if weight == 0.0 { y } else { mark * weight });
            let wanted = Vec::<f32>::from_iter(wanted);
            reached += wanted.iter().filter(|y| !y.is_finite()).count();
            let wanted = Tensor::new(before.shape().to_vec(), wanted).unwrap();
            if let Err(mismatch) = ordered(&output(marked), &wanted, TOLERANCE) {
                let target = &session.targets()[0].name;
                panic!("{target}: with {mark} at {place}, {mismatch}");
            }
        }
        assert!(reached > 0);
    }
}

fn on_the_host() -> Vec<Options> {
    vec![oracle(), only(&Target::cpu())]
}

fn everywhere() -> Vec<Options> {
    let on_gpu = gpu().map(|gpu| only(&gpu));
    on_the_host().into_iter().chain(on_gpu).collect()
}

#[test]
fn resizing() {
    let resize = |coordinates: &str, scale: f32, antialias: i64| {
        let resize = node("Resize", "x,,scales", "y")
            .text("mode", "linear")
            .text("coordinate_transformation_mode", coordinates)
            .int("antialias", antialias);
        graph([resize], "y").constant("scales", floats(&[4], &[1.0, 1.0, scale, scale]))
    };
    check_weighted_sums(resize("asymmetric", 2.0, 0), &[1, 1, 4, 5], &everywhere());
    for (coordinates, scale, antialias) in [
        ("half_pixel", 2.0, 0),
        ("half_pixel", 3.0, 0),
        ("align_corners", 1.8, 0),
        ("half_pixel", 0.4, 1),
    ] {
        let graph = resize(coordinates, scale, antialias);
        check_weighted_sums(graph, &[1, 1, 5, 10], &on_the_host());
    }
}

#[test]
fn sampling_at_and_beyond_the_edge() {
    let points = [-1.5, -1.0, -0.5, 0.25, 1.0, 1.25, 3.0];
    let grid = Vec::from_iter((0..49).flat_map(|at| [points[at % 7], points[at / 7]]));
    for (mode, options) in [("linear", everywhere()), ("nearest", on_the_host())] {
        let sample = node("GridSample", "x,grid", "y")
            .text("mode", mode)
            .int("align_corners", 1);
        let graph = graph([sample], "y").constant("grid", floats(&[1, 7, 7, 2], &grid));
        check_weighted_sums(graph, &[1, 2, 5, 5], &options);
    }

    let weights = noise(&[2, 1, 3, 3], &mut fastrand::Rng::with_seed(5));
    let deform = node("DeformConv", "x,w,offsets", "y").ints("pads", &[1; 4]);
    let deform = graph([deform], "y")
        .constant("w", floats(&[2, 1, 3, 3], &weights))
        .constant("offsets", floats(&[1, 18, 4, 4], &[0.0; 288]));
    check_weighted_sums(deform, &[1, 1, 4, 4], &on_the_host());

    let align = node("RoiAlign", "x,regions,images", "y")
        .int("output_height", 3)
        .int("output_width", 3)
        .int("sampling_ratio", 1);
    let align = graph([align], "y")
        .constant("regions", floats(&[1, 4], &[0.0, 0.0, 9.0, 3.0]))
        .constant("images", integers(&[1], &[0]));
    check_weighted_sums(align, &[1, 1, 4, 5], &on_the_host());
}

#[test]
fn other_sums_on_cpu() {
    let pool = node("AveragePool", "x", "y")
        .ints("kernel_shape", &[3, 2])
        .ints("strides", &[2, 2])
        .ints("pads", &[1, 0, 1, 0])
        .int("ceil_mode", 1);
    for operator in [
        pool,
        node("Col2Im", "columns,image,block", "y"),
        node("CumSum", "x,axis", "y").int("exclusive", 1),
        node("Trilu", "x", "y"),
        node("Einsum", "x", "y").text("equation", "abii->ab"),
    ] {
        let graph = graph([node("Reshape", "x,shape", "columns"), operator], "y")
            .constant("shape", integers(&[3], &[2, 5, 5]))
            .constant("image", integers(&[2], &[5, 5]))
            .constant("block", integers(&[2], &[1, 5]))
            .constant("axis", integers(&[], &[3]));
        check_weighted_sums(graph, &[1, 2, 5, 5], &on_the_host());
    }
}
