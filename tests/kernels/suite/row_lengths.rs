//! The kernels in which threads share a row, at lengths from 0 to 2^24 and along every axis.
//!
//! Inputs are small multiples of an eighth, so a sum is exact in any order and ties are everywhere.

use tachylite_ir::{Sizes, Tensor};
use tachylite_kernel_tests::{Case, Runner, Tolerance, module, on_every_target};

on_every_target!(
    reductions,
    softmax_and_norms,
    scans,
    the_first_of_equal_numbers_wins,
    a_whole_row_is_sorted,
    stream_compaction,
    along_every_axis,
    nan_and_infinity_reach_the_result_from_anywhere,
    sixteen_million_elements_with_one_driver,
    #[ignore = "is slow on a software device"]
    sixteen_million_elements_are_compacted_and_normalized_on_hardware,
);

/// Around a vector, a subgroup, a workgroup, and what one workgroup takes of a grid.
const LENGTHS: [i64; 10] = [2, 7, 31, 32, 33, 255, 257, 1024, 4099, 70_001];

const LONGEST: usize = 1 << 24;

/// A mean rounds once or twice, and a softmax or a norm a few times.
const ROUNDING: Tolerance = Tolerance::within(2e-5, 2e-6);

fn of(ty: &str, instructions: &str) -> Case {
    module(&format!(r#"%x = parameter "x" : {ty} {instructions}"#))
        .of_small_numbers()
        .within(Tolerance::EXACT)
}

/// Checks instructions on `%x` at each length `s0` from `shortest` on. Sessions compile 0 and 1 as
/// constants, so this does too.
#[track_caller]
fn check_lengths(on: &Runner, ty: &str, shortest: usize, instructions: &str, tolerance: Tolerance) {
    let lengths = LENGTHS.map(|length| [length]);
    of(ty, instructions)
        .at(&lengths)
        .within(tolerance)
        .check(on);
    for length in shortest..2 {
        let fixed = |text: &str| text.replace("s0", &length.to_string());
        of(&fixed(ty), &fixed(instructions))
            .within(tolerance)
            .check(on);
    }
}

fn reductions(on: &Runner) {
    let exact =
        "%sum = reduce sum axes=[1] %x  %max = reduce max axes=[0, 1] %x  return %sum, %max";
    check_lengths(on, "f32[3, s0]", 0, exact, Tolerance::EXACT);
    let odd = "%one = literal i32[1, 1] {1}  %ones = broadcast [3, s0] %one  %odd = or %x, %ones
        %y = reduce product axes=[1] %odd  return %y";
    check_lengths(on, "i32[3, s0]", 0, odd, Tolerance::EXACT);
    let mean = "%y = reduce mean axes=[1] %x  return %y";
    check_lengths(on, "f16[3, s0]", 0, mean, Tolerance::within(1e-3, 1e-7));
}

const NORMS: &str =
    "%layer = normalize layer epsilon=1e-3 %x  %rms = normalize rms epsilon=1e-3 %x";

fn softmax_and_norms(on: &Runner) {
    let instructions = format!("%soft = softmax %x  {NORMS}  return %soft, %layer, %rms");
    check_lengths(on, "f32[3, s0]", 0, &instructions, ROUNDING);
}

fn scans(on: &Runner) {
    let sums = "%y = scan sum %x  return %y";
    check_lengths(on, "f32[3, s0]", 0, sums, Tolerance::EXACT);
    let peaks = "%sum = scan sum %x  %peak = scan max %sum  return %peak";
    check_lengths(on, "i64[3, s0]", 0, peaks, Tolerance::EXACT);
}

fn the_first_of_equal_numbers_wins(on: &Runner) {
    let best = "%y = top_k largest count=1 %x  return %y";
    check_lengths(on, "f32[3, s0]", 1, best, Tolerance::EXACT);
    let few = "%y = top_k smallest count=min(s0, 20) %x  return %y";
    check_lengths(on, "i32[3, s0]", 0, few, Tolerance::EXACT);
}

fn a_whole_row_is_sorted(on: &Runner) {
    of("f32[2, s0]", "%y = top_k largest count=s0 %x  return %y")
        .at(&[[2], [33], [1500]])
        .check(on);
}

/// Moves the positive elements of `%x` to the front, and counts them. The others are sent past the
/// end, where a scatter skips them.
const COMPACTION: &str = "
    %z = literal f32[1] {0.0}  %zeros = broadcast [s0] %z
    %keep = less %zeros, %x  %flags = cast i32 %keep
    %ends = scan sum %flags  %starts = sub %ends, %flags
    %n = dim_value s0  %n32 = cast i32 %n  %n1 = reshape [1] %n32  %outside = broadcast [s0] %n1
    %places = select %keep, %starts, %outside
    %kept = scatter replace %zeros, %places, %x
    %count = reduce sum axes=[0] %flags
    return %kept, %count";

/// Compaction at one length, against a result that is worked out without the reference.
fn compaction(length: usize) -> Case {
    let sizes = [length as i64];
    let case = of("f32[s0]", COMPACTION).at(&[sizes]);
    let input = case.inputs(&Sizes(sizes.into())).remove(0);
    let mut kept = input.as_slice::<f32>().unwrap().to_vec();
    kept.retain(|&element| element > 0.0);
    let count = Tensor::scalar(kept.len() as i32);
    kept.resize(length, 0.0);
    case.given(0, input).giving([Tensor::vector(kept), count])
}

fn stream_compaction(on: &Runner) {
    check_lengths(on, "f32[s0]", 0, COMPACTION, Tolerance::EXACT);
    compaction(257).sweep(on);
}

fn along_every_axis(on: &Runner) {
    let ty = "f32[5, 67, 3, 36]";
    for axis in 0..4 {
        let mut to_last = [0, 1, 2, 3];
        to_last.swap(axis, 3);
        let instructions = format!(
            "%sum = reduce sum axes=[{axis}] %x
            %rows = transpose {to_last:?} %x
            %best = top_k largest count=2 %rows
            %s = scan sum %rows  %running = transpose {to_last:?} %s
            %p = softmax %rows  %soft = transpose {to_last:?} %p
            %n = normalize layer epsilon=1e-3 %rows  %normal = transpose {to_last:?} %n
            return %sum, %best, %running, %soft, %normal"
        );
        of(ty, &instructions).within(ROUNDING).check(on);
    }
    let instructions = "%a = reduce sum axes=[0, 2] %x  %b = reduce min axes=[1, 3] %x
        %c = reduce sum axes=[1, 2] %x  %d = reduce max axes=[0, 3] %x
        return %a, %b, %c, %d";
    of(ty, instructions).check(on);
}

fn nan_and_infinity_reach_the_result_from_anywhere(on: &Runner) {
    let case = of(
        "f32[70001]",
        "%sum = reduce sum axes=[0] %x  %min = reduce min axes=[0] %x
        %best = top_k largest count=2 %x  %peak = scan max %x
        return %sum, %min, %best, %peak",
    );
    let clean = case.inputs(&Sizes::default()).remove(0);
    let marks = [
        (0, f32::NAN),
        (40_000, f32::NAN),
        (70_000, f32::NEG_INFINITY),
    ];
    case.given_each(marks.map(|(position, mark)| {
        let mut elements = clean.as_slice::<f32>().unwrap().to_vec();
        elements[position] = mark;
        Tensor::vector(elements)
    }))
    .check(on);
}

/// The input is one random block repeated, with a peak near its end. What is expected follows from
/// that, without the reference.
fn sixteen_million_elements_with_one_driver(on: &Runner) {
    const BLOCK: usize = 4096;
    const PEAK: usize = LONGEST - 5;
    let mut random = fastrand::Rng::with_seed(1);
    let block = Vec::from_iter((0..BLOCK).map(|_| random.i32(-4..=4)));
    let mut elements = block.repeat(LONGEST / BLOCK);
    elements[PEAK] = 9;
    let mut running = elements.clone();
    for position in 1..LONGEST {
        running[position] += running[position - 1];
    }
    let runner_up = block.iter().position(|&element| element == 4).unwrap();
    let weight = |element: &i32| f64::from(element - 9).exp();
    let blocks = block.iter().map(weight).sum::<f64>() * (LONGEST / BLOCK) as f64;
    let peak_share = (blocks - weight(&block[PEAK % BLOCK]) + 1.0).recip();
    of(
        &format!("i32[{LONGEST}]"),
        "%sum = reduce sum axes=[0] %x  %running = scan sum %x
        %best = top_k largest count=1 %x  %two = top_k largest count=2 %x
        %floats = cast f32 %x  %soft = softmax %floats
        %share = reduce max axes=[0] %soft
        return %sum, %running, %best, %two, %share",
    )
    .given(0, Tensor::vector(elements))
    .giving([
        Tensor::scalar(running[LONGEST - 1]),
        Tensor::vector(running),
        Tensor::vector([PEAK as i64]),
        Tensor::vector([PEAK as i64, runner_up as i64]),
        Tensor::scalar(peak_share as f32),
    ])
    .within(Tolerance::within(1e-3, 0.0))
    .once()
    .check(on);
}

fn sixteen_million_elements_are_compacted_and_normalized_on_hardware(on: &Runner) {
    compaction(LONGEST).once().check(on);
    of("f32[s0]", &format!("{NORMS} return %layer, %rms"))
        .at(&[[LONGEST as i64]])
        .within(ROUNDING)
        .once()
        .check(on);
}
