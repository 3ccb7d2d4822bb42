//! The kernels in which threads work together, at lengths from 0 to 2^24 and along every axis.
//!
//! Inputs are small multiples of an eighth, so a sum is exact in any order and ties are everywhere.

use fastrand::Rng;
use tachylite::compare::Tolerance;
use tachylite::{DType, Options, Target, Tensor};
use tachylite_tests::{
    assert_agree, assert_gives, compile, expected, gpu, only, small_numbers, targets,
};

/// Around a tile of lanes, a subgroup, a workgroup, and what one workgroup takes of a grid.
const LENGTHS: [usize; 12] = [0, 1, 2, 7, 31, 32, 33, 255, 257, 1024, 4099, 70_001];

const LONGEST: usize = 1 << 24;

/// A mean rounds once or twice, and a softmax or a norm a few times.
const ROUNDING: Tolerance = Tolerance::new(2e-5, 2e-6);

fn numbers(dtype: DType, shape: &[usize]) -> Tensor {
    small_numbers(&mut Rng::with_seed(shape.len() as u64), dtype, shape)
}

fn program(ty: &str, instructions: &str) -> String {
    format!(r#"module main {{ %x = parameter "x" : {ty} {instructions} }}"#)
}

/// Checks instructions on `%x`, three rows of each length from `shortest` on.
#[track_caller]
fn check_rows(dtype: DType, shortest: usize, instructions: &str, tolerance: Tolerance) {
    let lengths = LENGTHS.into_iter().filter(|&length| length >= shortest);
    let cases: Vec<_> = lengths
        .map(|length| vec![numbers(dtype, &[3, length])])
        .collect();
    assert_agree(
        &program(&format!("{dtype}[3, s0]"), instructions),
        &cases,
        tolerance,
    );
}

#[test]
fn reductions_of_every_length() {
    let exact =
        "%sum = reduce sum axes=[1] %x  %max = reduce max axes=[0, 1] %x  return %sum, %max";
    check_rows(DType::F32, 0, exact, Tolerance::EXACT);
    let odd = "%one = literal i32[1, 1] {1}  %ones = broadcast [3, s0] %one  %odd = or %x, %ones
               %y = reduce product axes=[1] %odd  return %y";
    check_rows(DType::I32, 0, odd, Tolerance::EXACT);
    let mean = "%y = reduce mean axes=[1] %x  return %y";
    check_rows(DType::F16, 0, mean, Tolerance::new(1e-3, 1e-7));
}

#[test]
fn softmax_and_norms_of_every_length() {
    let instructions = "%soft = softmax %x
                        %layer = normalize layer epsilon=1e-3 %x
                        %rms = normalize rms epsilon=1e-3 %x
                        return %soft, %layer, %rms";
    check_rows(DType::F32, 0, instructions, ROUNDING);
}

#[test]
fn running_values_of_every_length() {
    check_rows(
        DType::F32,
        0,
        "%y = scan sum %x  return %y",
        Tolerance::EXACT,
    );
    let instructions = "%sum = scan sum %x  %peak = scan max %sum  return %peak";
    check_rows(DType::I64, 0, instructions, Tolerance::EXACT);
}

#[test]
fn the_first_of_equal_numbers_wins_at_every_length() {
    let best = "%y = top_k largest count=1 %x  return %y";
    check_rows(DType::F32, 1, best, Tolerance::EXACT);
    let few = "%y = top_k smallest count=min(s0, 20) %x  return %y";
    check_rows(DType::I32, 0, few, Tolerance::EXACT);
}

#[test]
fn a_whole_row_is_sorted() {
    let cases = [2, 33, 1500].map(|length| vec![numbers(DType::F32, &[2, length])]);
    let text = program("f32[2, s0]", "%y = top_k largest count=s0 %x  return %y");
    assert_agree(&text, &cases, Tolerance::EXACT);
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

fn check_compaction(lengths: &[usize]) {
    let text = program("f32[s0]", COMPACTION);
    for target in targets() {
        let session = compile(&text, &only(&target)).unwrap();
        for &length in lengths {
            let input = numbers(DType::F32, &[length]);
            let mut kept = input.as_slice::<f32>().unwrap().to_vec();
            kept.retain(|&element| element > 0.0);
            let count = Tensor::scalar(kept.len() as i32);
            kept.resize(length, 0.0);
            assert_gives(
                &session,
                &[input],
                &[Tensor::vector(kept), count],
                Tolerance::EXACT,
            );
        }
    }
}

#[test]
fn a_stream_is_compacted_at_every_length() {
    check_compaction(&LENGTHS);
}

#[test]
#[ignore = "is slow on a software device"]
fn the_longest_stream_is_compacted_and_normalized_on_hardware() {
    check_compaction(&[LONGEST]);
    let instructions = "%layer = normalize layer epsilon=1e-3 %x
                        %rms = normalize rms epsilon=1e-3 %x
                        return %layer, %rms";
    let cases = [vec![numbers(DType::F32, &[LONGEST])]];
    assert_agree(&program("f32[s0]", instructions), &cases, ROUNDING);
}

#[test]
fn along_every_axis() {
    let shape = [5, 67, 3, 36];
    let cases = [vec![numbers(DType::F32, &shape)]];
    for axis in 0..shape.len() {
        let mut to_last: Vec<_> = (0..shape.len()).collect();
        to_last.swap(axis, shape.len() - 1);
        let instructions = format!(
            "%sum = reduce sum axes=[{axis}] %x
             %rows = transpose {to_last:?} %x
             %best = top_k largest count=2 %rows
             %s = scan sum %rows  %running = transpose {to_last:?} %s
             %p = softmax %rows  %soft = transpose {to_last:?} %p
             %n = normalize layer epsilon=1e-3 %rows  %normal = transpose {to_last:?} %n
             return %sum, %best, %running, %soft, %normal"
        );
        assert_agree(
            &program(&format!("f32{shape:?}"), &instructions),
            &cases,
            ROUNDING,
        );
    }
    let instructions = "%a = reduce sum axes=[0, 2] %x  %b = reduce min axes=[1, 3] %x
                        %c = reduce sum axes=[1, 2] %x  %d = reduce max axes=[0, 3] %x
                        return %a, %b, %c, %d";
    assert_agree(
        &program(&format!("f32{shape:?}"), instructions),
        &cases,
        Tolerance::EXACT,
    );
}

#[test]
fn nan_and_infinity_reach_the_result_from_anywhere() {
    let instructions = "%sum = reduce sum axes=[0] %x  %min = reduce min axes=[0] %x
                        %best = top_k largest count=2 %x  %peak = scan max %x
                        return %sum, %min, %best, %peak";
    let cases = [
        (0, f32::NAN),
        (40_000, f32::NAN),
        (70_000, f32::NEG_INFINITY),
    ]
    .map(|(at, odd)| {
        let mut elements = numbers(DType::F32, &[70_001])
            .as_slice::<f32>()
            .unwrap()
            .to_vec();
        elements[at] = odd;
        vec![Tensor::vector(elements)]
    });
    assert_agree(
        &program("f32[70001]", instructions),
        &cases,
        Tolerance::EXACT,
    );
}

/// The input is one random block repeated, with a peak near its end. What is expected follows from
/// that, without the reference.
#[test]
fn sixteen_million_elements_with_one_driver() {
    const BLOCK: usize = 4096;
    const PEAK: usize = LONGEST - 5;
    let block = numbers(DType::I32, &[BLOCK]);
    let mut elements = block.as_slice::<i32>().unwrap().repeat(LONGEST / BLOCK);
    elements[PEAK] = 9;
    let running = elements.iter().scan(0, |sum, element| {
        *sum += element;
        Some(*sum)
    });
    let running: Vec<i32> = running.collect();
    let runner_up = elements.iter().position(|&element| element == 4).unwrap();
    let weight = |element: &i32| f64::from(element - 9).exp();
    let peak_share = elements.iter().map(weight).sum::<f64>().recip();
    let wanted = [
        Tensor::scalar(running[LONGEST - 1]),
        Tensor::vector(running),
        Tensor::vector([PEAK as i64]),
        Tensor::vector([PEAK as i64, runner_up as i64]),
        Tensor::scalar(peak_share as f32),
    ];

    let instructions = "%sum = reduce sum axes=[0] %x  %running = scan sum %x
                        %best = top_k largest count=1 %x  %two = top_k largest count=2 %x
                        %floats = cast f32 %x  %soft = softmax %floats
                        %share = reduce max axes=[0] %soft
                        return %sum, %running, %best, %two, %share";
    let (text, inputs) = (
        program(&format!("i32[{LONGEST}]"), instructions),
        [Tensor::vector(elements)],
    );
    for target in targets() {
        let session = compile(&text, &only(&target)).unwrap();
        assert_gives(&session, &inputs, &wanted, Tolerance::new(1e-3, 0.0));
    }
}

/// Each device reduces its share, and the first adds up their results.
#[test]
fn a_reduction_across_devices() {
    const SHARE: usize = 5000;
    let Some(gpu) = gpu() else { return };
    for count in [2, 8] {
        let share = format!(
            r#"module share {{ %x = parameter "x" : f32[{SHARE}]  %y = reduce sum axes=[0] %x  return %y }}"#
        );
        let mut instructions = "%total0 = literal f32[] {0.0}".to_owned();
        for device in 0..count {
            instructions += &format!(
                " %part{device} = slice axis=0 start={} length={SHARE} %x
                  %tuple{device} = run_on_target {device} @share %part{device}
                  %sum{device} = get_tuple_elem 0 %tuple{device}
                  %total{} = add %total{device}, %sum{device}",
                device * SHARE,
                device + 1
            );
        }
        let ty = format!("f32[{}]", count * SHARE);
        let text = share + &program(&ty, &format!("{instructions} return %total{count}"));
        let inputs = [numbers(DType::F32, &[count * SHARE])];
        let whole = program(&ty, "%y = reduce sum axes=[0] %x  return %y");
        let devices: Vec<Target> = vec![gpu.clone(); count];
        let session = compile(&text, &Options::new().targets(devices)).unwrap();
        assert_gives(
            &session,
            &inputs,
            &expected(&whole, &inputs),
            Tolerance::EXACT,
        );
        let plan = session.plans().remove(0);
        assert!((0..count).all(|id| plan.regions().iter().any(|region| region.target_id == id)));
    }
}
