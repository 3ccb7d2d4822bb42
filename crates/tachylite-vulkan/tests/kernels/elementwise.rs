//! Scalar operators, casts, views and vector widths.

use itertools::{Itertools, iproduct};
use tachylite_ir::{DType, Scalar, Tensor};
use tachylite_vulkan::VulkanOptions;

use crate::check::{module, on_one_unit, operator, options, target, tensor};

fn special_values(dtype: DType) -> Vec<Scalar> {
    let mut values = vec![Scalar::lowest(dtype), Scalar::highest(dtype)];
    if dtype.is_float() {
        let numbers = [
            0.0, -0.0, 0.5, 1.0, -1.0, 1.5, -2.5, 3.0, 6.0, 0.001, -0.3, 20.0, -70.0,
        ];
        let numbers = numbers.into_iter().chain([300.0, f64::NAN]);
        values.extend(numbers.map(|number| Scalar::from_f64(dtype, number)));
    } else {
        let numbers = [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, 100];
        values.extend(numbers.map(|number| Scalar::from_i64(dtype, number)));
    }
    values
}

fn vector(values: Vec<Scalar>) -> Tensor {
    tensor(values[0].dtype(), &[values.len()], values.into_iter())
}

/// Applies each operator to the special values, or to every pair of them.
#[track_caller]
fn check_operators(dtype: DType, unary: &[String], binary: &[&str]) {
    let values = special_values(dtype);
    let (left, right): (Vec<_>, Vec<_>) = iproduct!(values.clone(), values).unzip();
    let unary = unary.iter().map(|op| format!("{op} %x"));
    let results = Vec::from_iter(unary.chain(binary.iter().map(|op| format!("{op} %x, %y"))));
    let lines = (results.iter().zip(0..)).map(|(result, name)| format!("%{name} = {result}\n"));
    module(&format!(
        "%x = parameter \"x\" : {dtype}[s0] %y = parameter \"y\" : {dtype}[s0] {} return {}",
        String::from_iter(lines),
        (0..results.len()).map(|name| format!("%{name}")).join(", ")
    ))
    .at(&[[left.len() as i64]])
    .given(0, vector(left))
    .given(1, vector(right))
    .elementwise()
    .run();
}

fn words(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

const ARITHMETIC: [&str; 9] = [
    "add",
    "sub",
    "mul",
    "div",
    "min",
    "max",
    "equal",
    "less",
    "less_equal",
];

#[test]
fn float_operators() {
    let exact = "neg abs sign floor ceil round sqrt rsqrt";
    let transcendental = "exp log sin cos atan tanh erf sigmoid gelu gelu_tanh";
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        check_operators(dtype, &words(exact), &ARITHMETIC);
        check_operators(dtype, &words(transcendental), &["rem", "pow"]);
    }
    check_operators(DType::F64, &words("neg abs floor ceil round"), &ARITHMETIC);
}

#[test]
fn integer_operators() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_integer()) {
        check_operators(dtype, &words("neg abs sign not"), &ARITHMETIC);
        let binary = [
            "rem",
            "pow",
            "and",
            "or",
            "xor",
            "shift_left",
            "shift_right",
        ];
        check_operators(dtype, &[], &binary);
    }
    check_operators(DType::Bool, &words("not"), &["and", "or", "xor", "equal"]);
}

/// NVIDIA's own 64-bit division has been seen to go wrong where it knew something of the operands.
#[test]
fn wide_integers_divide_at_every_magnitude() {
    const COUNT: usize = 4096;
    for dtype in [DType::I64, DType::U64] {
        let of_any_length = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let number = |_| Scalar::from_i64(dtype, random.i64(..) >> random.u32(..64));
            vector((0..COUNT).map(number).collect())
        };
        let mut body = format!(
            r#"%x = parameter "x" : {dtype}[{COUNT}]  %y = parameter "y" : {dtype}[{COUNT}]
               %short = cast u32 %y  %widened = cast {dtype} %short  %count = iota {dtype} {COUNT}"#
        );
        let mut divisors = words("%y %widened %count");
        for constant in [6, 35, 224, 1 << 20, 4_294_967_297_i64] {
            body += &format!(
                " %c{constant} = literal {dtype}[1] {{{constant}}}
                  %all{constant} = broadcast [{COUNT}] %c{constant}"
            );
            divisors.push(format!("%all{constant}"));
        }
        let mut results = Vec::new();
        for (op, dividend, divisor) in iproduct!(["div", "rem"], ["%x", "%widened"], &divisors) {
            body += &format!(" %{} = {op} {dividend}, {divisor}", results.len());
            results.push(format!("%{}", results.len()));
        }
        module(&format!("{body} return {}", results.join(", ")))
            .given(0, of_any_length(1))
            .given(1, of_any_length(2))
            .run();
    }
}

#[test]
fn gelu_in_f16_is_as_good_as_its_type_allows() {
    let finite = (0..=u16::MAX).map(|bits| Scalar::from_bits(DType::F16, bits.into()));
    let finite = Vec::from_iter(finite.filter(|value| value.to_f64().is_finite()));
    let check = operator("gelu", &[&format!("f16[{}]", finite.len())]);
    check.given(0, vector(finite)).elementwise().run();
}

#[test]
fn large_tensors_go_in_vectors_whatever_their_size() {
    for (dtype, lanes) in [("u8", "width 16"), ("f16", "width 8"), ("f32", "width 4")] {
        let kernels = module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, s1]
               %row = parameter "row" : {dtype}[1, s1]  %rows = broadcast [s0, s1] %row
               %column = parameter "column" : {dtype}[s0, 1]  %columns = broadcast [s0, s1] %column
               %product = mul %x, %rows  %y = add %product, %columns
               return %y"#
        ))
        .at(&[[257, 259], [512, 300]])
        .with([on_one_unit()])
        .run();
        assert!(kernels.iter().all(|name| name.contains(lanes)));
    }
}

#[test]
fn casts_between_all_types() {
    let casts = Vec::from_iter(DType::ALL.iter().map(|target| format!("cast {target}")));
    for &dtype in DType::ALL {
        check_operators(dtype, &casts, &[]);
    }
}

#[test]
fn views_and_indices() {
    module(
        "%x = parameter \"x\" : f16[s0, 6, 8]
         %turned = transpose [2, 0, 1] %x
         %flat = reshape [8, 6*s0] %turned
         %back = slice axis=0 start=6 length=3 step=-2 %flat
         %count = iota f16 6*s0
         %row = reshape [1, 6*s0] %count
         %rows = broadcast [3, 6*s0] %row
         %sum = add %back, %rows
         %size = dim_value 2*s0
         return %sum, %size, %x, %turned, %sum",
    )
    .at(&[[5], [1], [0], [7]])
    .run();
}

#[test]
fn transposes_go_in_patches() {
    for (ty, sizes) in [
        ("f16[3, 40, s0]", [[50], [64]]),
        ("f32[2, s0, 17]", [[33], [48]]),
    ] {
        let kernels = operator("transpose [0, 2, 1]", &[ty]).at(&sizes).run();
        assert!(kernels.iter().all(|name| name.contains("tiled transpose")));
    }
}

#[test]
fn a_grid_too_long_for_one_axis() {
    let ty = format!("u8[{}]", 65536 * 128 + 77);
    // The second choice is an item for each thread.
    let singly = VulkanOptions {
        vector_width: Some(1),
        tiling_rank: 1,
        ..options()
    };
    let kernels = operator("not", &[&ty]).with([singly]).run();
    assert!(kernels.iter().all(|name| name.ends_with("(width 1)")));
}

#[test]
fn the_vector_width_changes_the_kernel_and_not_the_result() {
    for (dtype, widths) in [
        ("u8", [1, 4, 16]),
        ("f16", [1, 2, 8]),
        ("f32", [2, 4, 16]),
        ("i64", [1, 2, 2]),
    ] {
        let with_width = |width| VulkanOptions {
            vector_width: Some(width),
            ..options()
        };
        let ty = format!("{dtype}[3, 48]");
        let check = operator("add", &[&ty, &ty]);
        let kernels = check.with(widths.map(with_width)).run();
        if target(&options()).is_some() {
            let names = widths.map(|width| format!("elementwise [3, 48] (width {width})"));
            assert_eq!(kernels, names);
        }
    }
}

#[test]
fn misaligned_views() {
    for dtype in ["u8", "f16", "f32"] {
        module(&format!(
            "%x = parameter \"x\" : {dtype}[5, 35]
             %odd = slice axis=1 start=1 length=32 %x
             %even = slice axis=1 start=2 length=32 %x
             %sum = add %odd, %even
             return %sum"
        ))
        .run();
    }
}

#[test]
fn widened_integers_compare_with_constants() {
    for (dtype, bound) in [("i32", 0), ("i8", -1), ("u32", 1 << 31), ("u32", -1_i64)] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[21]  %wide = cast i64 %x
               %bound = literal i64[1] {{{bound}}}  %bounds = broadcast [21] %bound
               %below = less %wide, %bounds  %above = less %bounds, %wide
               return %below, %above"#
        ))
        .run();
    }
}
