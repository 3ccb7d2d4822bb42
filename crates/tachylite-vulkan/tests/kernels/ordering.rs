//! Scans, sorts, scatters and suppression, and folds that take the whole device.

use tachylite_ir::{DType, Scalar, Tensor};

use crate::check::{is_hardware, module, operator, tensor};

/// Around the sizes of a team, a tile and a group of runs.
const LENGTHS: [[i64; 1]; 6] = [[2], [7], [129], [1024], [1025], [9001]];

fn integers(shape: &[usize], range: std::ops::Range<i64>) -> Tensor {
    let mut random = fastrand::Rng::with_seed(7);
    let elements = (0..shape.iter().product()).map(|_| Scalar::from(random.i64(range.clone())));
    tensor(DType::I64, shape, elements)
}

#[test]
fn scans_of_each_length_and_type() {
    operator("scan sum", &["i32[3, s0]"]).at(&LENGTHS).run();
    operator("scan sum", &["f32[70001]"]).run();
    operator("scan max", &["f16[130, 5]"]).run();
    operator("scan min", &["i64[2, 5000]"]).run();
    operator("scan product", &["i8[2, 3, 33]"]).run();
    operator("scan sum", &["f64[1]"]).run();
    module(
        r#"%x = parameter "x" : u8[600, 3]  %t = transpose [1, 0] %x  %s = scan sum %t
           %w = cast i32 %s  %y = transpose [1, 0] %w  return %y"#,
    )
    .run();
}

#[test]
fn long_folds_are_cut_into_parts() {
    let length = if is_hardware() { 1 << 24 } else { 300_001 };
    let kernels = operator("reduce sum axes=[0]", &["i32[s0]"])
        .at(&[[length], [length - 1], [2]])
        .run();
    assert_eq!(kernels.len(), 5, "{kernels:?}");
    operator(
        "reduce mean axes=[0]",
        &[&format!("f32[{}, 4]", length / 4)],
    )
    .run();
    operator("top_k largest count=1", &[&format!("u8[{length}]")]).run();
    operator("scan sum", &[&format!("i32[{length}]")]).run();
}

#[test]
fn top_k_of_each_length_and_type() {
    operator("top_k largest count=2", &["f32[3, s0]"])
        .at(&LENGTHS)
        .run();
    operator("top_k smallest count=s0", &["i8[2, s0]"])
        .at(&LENGTHS)
        .run();
    operator("top_k largest count=1500", &["f64[9001]"]).run();
    operator("top_k smallest count=3", &["u64[200, 5]"]).run();
    for dtype in ["bf16", "i64", "u32"] {
        operator("top_k smallest count=1", &[&format!("{dtype}[5, 300]")]).run();
    }
}

#[test]
fn zeros_tie_and_nan_is_largest() {
    let numbers = [
        0.0,
        -0.0,
        f64::NAN,
        f64::INFINITY,
        -1.5,
        0.0,
        -f64::NAN,
        f64::NEG_INFINITY,
        1.5,
    ];
    for dtype in [DType::F32, DType::F64] {
        let input = tensor(
            dtype,
            &[9],
            numbers
                .iter()
                .map(|&number| Scalar::from_f64(dtype, number)),
        );
        for order in ["largest count=9", "smallest count=9", "largest count=1"] {
            operator(&format!("top_k {order}"), &[&format!("{dtype}[9]")])
                .given(0, input.clone())
                .run();
        }
    }
}

#[test]
fn scatters_take_repeated_indices_in_order_and_skip_stray_ones() {
    let cases = [
        ("replace", "f32", 8),
        ("replace", "bool", 1),
        ("sum", "f32", 3),
        ("max", "i64", 1),
        ("product", "u8", 2),
    ];
    for (combine, dtype, columns) in cases {
        for count in [0, 3, 1500] {
            let types = [
                format!("{dtype}[5, {columns}]"),
                format!("i64[{count}]"),
                format!("{dtype}[{count}, {columns}]"),
            ];
            let check = operator(
                &format!("scatter {combine}"),
                &types.each_ref().map(String::as_str),
            );
            check.given(1, integers(&[count], -7..7)).run();
        }
    }
    // Random indices of 32 and 64 bits are all far out of range.
    operator("scatter replace", &["i16[s0]", "i64[s1]", "i16[s1]"])
        .at(&[[9, 20], [2, 2]])
        .run();
    operator("scatter sum", &["f16[s0]", "i32[s1]", "f16[s1]"])
        .at(&[[9, 20], [2, 2]])
        .run();
}

#[test]
fn suppression_keeps_what_the_reference_keeps() {
    for (boxes, limit, overlap, threshold) in [
        (1, 5, 0.5, -2.0),
        (700, i64::MAX, 0.3, -0.9),
        (700, 9, 0.0, 0.0),
        (700, -1, 0.5, 0.0),
    ] {
        let types = [format!("f32[2, {boxes}, 4]"), format!("f32[2, 3, {boxes}]")];
        operator(
            "non_max_suppression",
            &[&types[0], &types[1], "i64[]", "f32[]", "f32[]"],
        )
        .given(2, Tensor::scalar(limit))
        .given(3, Tensor::scalar::<f32>(overlap))
        .given(4, Tensor::scalar::<f32>(threshold))
        .run();
    }
}

#[test]
fn bits_are_read_as_other_types() {
    for (source, target) in [("f32", "u32"), ("i8", "u8"), ("f16", "i16"), ("f64", "i64")] {
        operator(&format!("bit_cast {target}"), &[&format!("{source}[3, 8]")]).run();
    }
}

#[test]
fn the_padding_after_suppression_passes_through_the_epilogue() {
    for result in ["%used", "%wide"] {
        module(&format!(
            r#"%boxes = parameter "boxes" : f32[1, 20, 4]  %scores = parameter "scores" : f32[1, 1, 20]
               %limit = literal i64[] {{4}}  %half = literal f32[] {{0.5}}
               %chosen = non_max_suppression %boxes, %scores, %limit, %half, %half
               %zero = literal i64[1, 1, 1] {{0}}  %zeros = broadcast [1, 1, 20] %zero
               %used = less_equal %zeros, %chosen  %wide = cast i32 %used
               return %chosen, {result}"#
        ))
        .run();
    }
}
