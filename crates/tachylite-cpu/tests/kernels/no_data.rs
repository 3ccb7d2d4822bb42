//! A no-data mark in the input changes only the results that depend on it, as the reference has it.

use tachylite_ir::{Scalar, Sizes, Tensor};

use crate::convolution::SAME;
use crate::harness::{Scale, check_cases, kernel_names, literal, parse, random_inputs, tensor};

const NOT_FINITE: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
const LARGE: [f64; 4] = [3e38, -3.4e38, 1e12, -9999.0];

fn changed(input: &Tensor, change: impl Fn(usize, f64) -> f64) -> Tensor {
    let (dtype, elements) = (input.dtype(), input.to_f64_vec());
    tensor(dtype, input.shape(), |index| {
        Scalar::from_f64(dtype, change(index, elements[index]))
    })
}

/// Puts each mark in turn in a few places of the first input. A result that does not depend on it
/// may be no further off than it would be without.
#[track_caller]
fn check_marks(body: &str, kernel: &str, marks: &[f64], places: usize) {
    let names = kernel_names(body).concat();
    assert!(names.contains(kernel), "{names}");
    let (module, sizes) = (parse(body), Sizes::default());
    let clean = random_inputs(&module, &sizes);
    let results = tachylite_ref::run(&module, &clean, &sizes).unwrap();
    let magnitudes = results[0].to_f64_vec().into_iter().map(f64::abs);
    let (mut random, mut cases) = (fastrand::Rng::with_seed(3), Vec::new());
    for &mark in marks.iter().cycle().take(marks.len() * places) {
        let place = random.usize(..clean[0].shape().iter().product::<usize>());
        let mut inputs = clean.clone();
        inputs[0] = changed(&clean[0], |index, x| if index == place { mark } else { x });
        cases.push((sizes.clone(), inputs));
    }
    check_cases(&module, &cases, Scale::Sum(magnitudes.fold(0.0, f64::max)));
}

fn convolution(input: &str, filters: &str, attributes: &str) -> String {
    format!(
        r#"%x = parameter "x" : f32[{input}]
        %w = literal {filters}
        %y = conv channels_last {attributes} %x, %w
        return %y"#
    )
}

#[test]
fn winograd_tiles() {
    let marks = [&NOT_FINITE[..], &LARGE].concat();
    let cube = "size=[3, 3, 3] padding=[1:1, 1:1, 1:1]";
    for (input, filters, attributes, kernel, places) in [
        ("1, 22, 23, 19", "70, 3, 3, 19", SAME, "winograd 4x4", 3),
        ("1, 8, 7, 64", "48, 3, 3, 64", SAME, "winograd 2x2", 3),
        ("1, 3, 14, 14, 16", "24, 3, 3, 3, 16", cube, "winograd", 2),
        ("1, 1, 12, 12, 150", "70, 3, 3, 3, 150", cube, "plain", 1),
    ] {
        let body = convolution(input, &format!("f32[{filters}] seed=1"), attributes);
        check_marks(&body, kernel, &marks, places);
    }
}

#[test]
fn every_pixel_of_a_winograd_tile() {
    for (side, attributes, kernel) in [(8, SAME, "2x2"), (18, "size=[3, 3]", "4x4")] {
        let input = format!("1, {side}, {side}, 64");
        let body = convolution(&input, "f32[48, 3, 3, 64] seed=1", attributes);
        let names = kernel_names(&body).concat();
        assert!(names.contains(kernel), "{names}");
        let (module, sizes) = (parse(&body), Sizes::default());
        let clean = random_inputs(&module, &sizes).remove(0);
        let case = |pixel: usize| {
            let place = (pixel / 6 * side + pixel % 6) * 64 + pixel;
            let marked = changed(&clean, |index, x| if index == place { -9999.0 } else { x });
            (sizes.clone(), vec![marked])
        };
        check_cases(
            &module,
            &Vec::from_iter((0..36).map(case)),
            Scale::Sum(30.0),
        );
    }
}

#[test]
fn an_infinity_gives_nan_just_where_its_weight_is_zero() {
    let filters = "cast f32 (i8[32, 3, 3, 32] seed=1)";
    let body = convolution("1, 16, 16, 32", filters, SAME);
    check_marks(&body, "winograd", &NOT_FINITE[1..], 2);
}

#[test]
fn a_winograd_layer_with_bands_a_spent_residual_and_a_clamp() {
    let body = format!(
        r#"%x = parameter "x" : f32[1, 18, 21, 40]
        %other = parameter "other" : f32[1, 18, 21, 40]
        %w = literal f32[40, 3, 3, 40] seed=1
        %mix = literal f32[40, 3, 3, 1] seed=2
        %bound = literal f32[1, 1, 1, 1] {{6}}
        %high = broadcast [1, 18, 21, 40] %bound
        %low = neg %high
        %skip = softmax %other
        %scaled = mul %x, %other
        %sums = conv channels_last {SAME} %scaled, %w
        %joined = add %sums, %skip
        %raised = max %joined, %low
        %clamped = min %raised, %high
        %y = conv channels_last {SAME} groups=40 %clamped, %mix
        return %y"#
    );
    assert!(kernel_names(&body).concat().contains("winograd"));
    check_marks(
        &body,
        "input in bands",
        &[&NOT_FINITE[..], &LARGE[..2]].concat(),
        2,
    );
}

#[test]
fn a_region_of_marks() {
    let body = convolution("2, 30, 30, 16", "f32[70, 3, 3, 16] seed=1", SAME);
    assert!(kernel_names(&body).concat().contains("winograd"));
    let (module, sizes) = (parse(&body), Sizes::default());
    let clean = random_inputs(&module, &sizes).remove(0);
    let is_sea = |pixel: usize| pixel < 400 || pixel % 30 < pixel / 90;
    let marked = changed(
        &clean,
        |index, x| if is_sea(index / 16) { f64::NAN } else { x },
    );
    check_cases(&module, &[(sizes, vec![marked])], Scale::Largest);
}

#[test]
fn groups_that_share_a_vector() {
    for (groups, inputs, outputs) in [(21, 1, 1), (7, 1, 3), (5, 2, 2), (9, 4, 4), (4, 3, 5)] {
        for dilation in [1, 2] {
            let body = convolution(
                &format!("1, 6, 9, {}", groups * inputs),
                &format!("f32[{}, 3, 3, {inputs}] seed=1", groups * outputs),
                &format!(
                    "size=[3, 3] dilation=[{dilation}, {dilation}] padding=[1:1, 1:1] groups={groups}"
                ),
            );
            check_marks(&body, "conv", &NOT_FINITE, 1);
        }
    }
}

#[test]
fn taps_that_are_read_as_one() {
    let attributes = "size=[3, 3] stride=[2, 2] padding=[1:1, 1:1]";
    let body = convolution("1, 7, 6, 3", "f32[5, 3, 3, 3] seed=1", attributes);
    check_marks(&body, "conv", &NOT_FINITE, 8);
}

#[test]
fn quantised_weights_with_zero_points() {
    let bytes = [literal("u8", &[150, 12, 32]), literal("u8", &[150, 12, 1])];
    let nibbles = ["u8[150, 12, 32] seed=1", "u8[150, 12, 1] seed=3"].map(String::from);
    for ([codes, zeros], kernel) in [(bytes, "8-bit weights"), (nibbles, "4-bit weights")] {
        let body = format!(
            r#"%x = parameter "x" : f32[2, 384]
            %w = literal transpose [1, 0] (reshape [150, 384] (mul (
                sub (cast f32 ({codes}), broadcast [150, 12, 32] (cast f32 ({zeros}))),
                broadcast [150, 12, 32] (f32[150, 12, 1] seed=2))))
            %y = matmul %x, %w
            return %y"#
        );
        check_marks(&body, kernel, &NOT_FINITE, 2);
    }
}
