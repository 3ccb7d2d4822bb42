//! Copies, concat, pad, gathers and scatter.

use itertools::iproduct;
use tachylite_ir::{DType, Scalar, Tensor};
use tachylite_kernel_tests::{Runner, module, on_every_target, operator, with_elements};

use crate::numbers;

on_every_target!(
    copies_between_layouts,
    arithmetic_on_swapped_halves,
    arithmetic_on_swapped_and_repeated_pairs,
    concat_along_each_axis,
    concat_of_more_operands_than_push_constants_hold,
    nested_concats_whose_parts_have_other_readers,
    pad_with_a_constant,
    gather_along_each_axis_clamps_its_indices,
    gather_of_consecutive_elements,
    gather_with_an_epilogue,
    gather_at_computed_indices,
    gather_by_element_from_each_row,
    weighted_gathers_along_each_axis,
    weighted_gather_of_lines_into_planes,
    weighted_gathers_ignore_what_has_no_weight,
    nonzero_of_dense_and_sparse_flags,
    scatter_takes_repeated_indices_in_order_and_skips_stray_ones,
);

fn copies_between_layouts(on: &Runner) {
    for dtype in ["f32", "u8", "f16", "i64"] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, 6, s1]
            %rotated = transpose [2, 0, 1] %x
            %swapped = transpose [1, 0, 2] %x
            %reversed = slice axis=2 start=s1 - 1 length=s1 step=-1 %x
            %column = reshape [s0, 6, s1, 1] %x
            %twice = broadcast [s0, 6, s1, 2] %column
            %doubled = reshape [s0, 6, 2*s1] %twice
            %filled = broadcast [s0, 6, s1, 9] %column
            %blocks = reshape [s0, 2, 3, s1] %x
            %spread = transpose [0, 2, 3, 1] %blocks
            return %rotated, %swapped, %reversed, %doubled, %filled, %spread"#
        ))
        .at(&[[3, 41], [1, 1], [47, 3], [19, 300]])
        .sweep(on);
    }
}

fn arithmetic_on_swapped_halves(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[3, s0, 40]
        %halves = reshape [3, s0, 2, 20] %x
        %reversed = slice axis=2 start=1 length=2 step=-1 %halves
        %swapped = reshape [3, s0, 40] %reversed
        %y = sub %x, %swapped
        return %y"#,
    )
    .at(&[[70], [1]])
    .sweep(on);
}

fn arithmetic_on_swapped_and_repeated_pairs(on: &Runner) {
    for dtype in ["f32", "f16", "u8", "i64"] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[5, s0, 2]
            %w = parameter "w" : {dtype}[5, s0, 1]
            %reversed = slice axis=2 start=1 length=2 step=-1 %x
            %swapped = reshape [5, 2*s0] %reversed
            %twice = broadcast [5, s0, 2] %w
            %repeated = reshape [5, 2*s0] %twice
            %y = max %swapped, %repeated
            return %y"#
        ))
        .at(&[[37], [1], [16], [3000]])
        .sweep(on);
    }
}

fn concat_along_each_axis(on: &Runner) {
    operator("concat axis=1", &["f16[3, 8]", "f16[3, 0]", "f16[3, 24]"]).check(on);
    operator("concat axis=1", &["bool[3, 5]", "bool[3, 2]"]).check(on);
    operator("concat axis=1", &["f32[2, s0, 8]", "f32[2, s1, 8]"])
        .at(&[[3, 1], [0, 2], [4, 0], [0, 0]])
        .check(on);

    let others = ["s0, 5, 6", "4, s0, 6", "4, 5, s0"].into_iter().enumerate();
    for (dtype, (axis, other)) in iproduct!(["f32", "u8", "f16", "i64", "bool"], others) {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[4, 5, 6]
            %other = parameter "other" : {dtype}[{other}]
            %y = concat axis={axis} %x, %other, %x
            return %y"#
        ))
        .at(&[[37], [1], [0]])
        .sweep(on);
    }
}

fn concat_of_more_operands_than_push_constants_hold(on: &Runner) {
    operator("concat axis=0", &["i16[s0, 3]"; 20])
        .at(&[[2]])
        .check(on);
}

fn nested_concats_whose_parts_have_other_readers(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[s0, 20]
        %w = literal f32[20, 24] seed=1
        %v = literal f32[44, 9] seed=2
        %u = literal f32[53, 5] seed=3
        %first = tanh %x
        %second = matmul %first, %w
        %pair = concat axis=1 %first, %second
        %third = matmul %pair, %v
        %triple = concat axis=1 %pair, %third
        %twice = concat axis=0 %third, %third
        %flat = reshape [24*s0] %second
        %y = matmul %triple, %u
        %z = softmax %flat
        return %y, %z, %twice"#,
    )
    .at(&[[30], [1], [0]])
    .sweep(on);
}

fn pad_with_a_constant(on: &Runner) {
    // The padding comes after the prologue and before the epilogue.
    module(
        r#"%x = parameter "x" : f32[s0, 3, 8]
        %grown = exp %x
        %padded = pad padding=[1:0, 0:2, 4:8] value=-2.0 %grown
        %y = neg %padded
        return %y"#,
    )
    .at(&[[2], [0]])
    .check(on);
    operator("pad padding=[0:0, 1:2] value=7", &["i8[2, 5]"]).check(on);
    for dtype in numbers() {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[3, s0, 9]
            %y = pad padding=[1:0, 2:s1, 0:3] value=5 %x
            return %y"#
        ))
        .at(&[[4, 2], [0, 0]])
        .sweep(on);
    }
}

fn gather_along_each_axis_clamps_its_indices(on: &Runner) {
    let indices = Tensor::new([2, 4], [0_i64, 4, -1, -5, 5, -6, i64::MAX, i64::MIN]).unwrap();
    for (axis, data) in [(0, "f16[5, 24]"), (1, "u8[3, 5, 7]"), (2, "f64[2, 3, 5]")] {
        operator(&format!("gather axis={axis}"), &[data, "i64[2, 4]"])
            .given(1, indices.clone())
            .check(on);
    }
    operator("gather axis=0", &["f32[s0, 4]", "i32[3]"])
        .at(&[[3], [0]])
        .given(1, Tensor::vector([1_i32, -1, 9]))
        .check(on);

    let types = [
        ("f32", "i64"),
        ("f16", "i32"),
        ("i8", "i64"),
        ("bool", "i32"),
        ("f64", "i64"),
    ];
    for ((dtype, index), axis) in iproduct!(types, 0..3) {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[7, s0, 10]
            %index = parameter "index" : {index}[2, s1]
            %y = gather axis={axis} %x, %index
            return %y"#
        ))
        .at(&[[9, 5], [1, 1], [0, 3], [3, 0], [300, 40]])
        .sweep(on);
    }
}

fn gather_of_consecutive_elements(on: &Runner) {
    // The second run goes on beyond both ends of the axis, where it is no run in memory.
    let reflected = Vec::from_iter([2, 1].into_iter().chain(0..40).chain([38, 37]));
    let runs = [(reflected, "f32"), (Vec::from_iter(-2_i64..42), "u8")];
    for ((indices, dtype), row) in iproduct!(runs, ["", ", 3"]) {
        operator(
            "gather axis=1",
            &[&format!("{dtype}[200, 40{row}]"), "i64[44]"],
        )
        .given(1, Tensor::vector(indices))
        .sweep(on);
    }
}

fn gather_at_computed_indices(on: &Runner) {
    for row in ["", ", 3"] {
        module(&format!(
            r#"%x = parameter "x" : f32[11{row}]
            %index = parameter "index" : i32[s0, 5]
            %turned = transpose [1, 0] %index
            %negated = neg %turned
            %y = gather axis=0 %x, %negated
            return %y"#
        ))
        .at(&[[2], [1500]])
        .fuses_into(1)
        .sweep(on);
    }
}

fn gather_by_element_from_each_row(on: &Runner) {
    for (dtype, index) in [
        ("f32", "i64"),
        ("f16", "i32"),
        ("bool", "i64"),
        ("f64", "i32"),
    ] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[3, s0, s1]
            %index = parameter "index" : {index}[3, s0, s2]
            %positive = abs %index
            %first = slice axis=1 start=0 length=1 %index
            %shared = broadcast [3, s0, s2] %first
            %y = gather_elements %x, %positive
            %z = gather_elements %x, %shared
            return %y, %z"#
        ))
        .at(&[[5, 13, 7], [1, 1, 1], [2, 0, 3], [70, 9, 90], [1, 20, 5000]])
        .sweep(on);
    }
}

fn weighted_gathers_along_each_axis(on: &Runner) {
    let kinds = [
        ("sum", "f32", "f32"),
        ("max", "f32", "f32"),
        ("sum", "f16", "f32"),
        ("max", "bf16", "bf16"),
        ("sum", "f64", "f64"),
    ];
    for ((reduction, dtype, weight), axis) in iproduct!(kinds, 0..3) {
        // A few points on a long axis read it in place, however it lies.
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, 5, s1]
            %index = parameter "index" : i32[3, 2, s2]
            %weights = parameter "weights" : {weight}[3, 2, s2]
            %turned = transpose [2, 1, 0] %x
            %y = gather_reduce {reduction} axis={axis} %x, %index, %weights
            %z = gather_reduce {reduction} axis={axis} %turned, %index, %weights
            %negated = neg %z
            return %y, %negated"#
        ))
        .at(&[[7, 83, 9], [1, 1, 1], [50, 50, 1], [3, 2, 0], [14, 250, 20]])
        .of_small_numbers()
        .sweep(on);
    }
}

fn weighted_gather_of_lines_into_planes(on: &Runner) {
    for dtype in ["f32", "f16"] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[2, 3, s0, s1]
            %index = parameter "index" : i32[2, 4]
            %weights = parameter "weights" : {dtype}[2, 4]
            %lines = gather_reduce sum axis=1 %x, %index, %weights
            %y = transpose [0, 3, 1, 2] %lines
            return %y"#
        ))
        .at(&[[131, 21], [400, 3], [5, 40], [2, 1100]])
        .of_small_numbers()
        .sweep(on);
    }
}

fn weighted_gathers_ignore_what_has_no_weight(on: &Runner) {
    let data = [1.0, 2.0, f32::NAN, f32::INFINITY];
    operator(
        "gather_reduce sum axis=0",
        &["f32[2, 2]", "i64[2, 1]", "f32[2, 1]"],
    )
    .given(0, Tensor::new([2, 2], data).unwrap())
    .given(1, Tensor::new([2, 1], [0_i64, 1]).unwrap())
    .given(2, Tensor::new([2, 1], [3.0_f32, 0.0]).unwrap())
    .giving([Tensor::new([1, 2], [3.0_f32, 6.0]).unwrap()])
    .check(on);
}

fn nonzero_of_dense_and_sparse_flags(on: &Runner) {
    let every =
        |step: usize| with_elements(DType::Bool, &[90], |at| (at % step == 37 % step).into());
    operator("nonzero", &["bool[90]"])
        .given_each([1, 2, 52, 90].map(every))
        .check(on);
    operator("nonzero", &["bool[3]"])
        .given(0, Tensor::vector([false, true, true]))
        .giving([Tensor::vector([1_i64, 2, 0])])
        .sweep(on);
}

fn gather_with_an_epilogue(on: &Runner) {
    module(
        r#"%index = parameter "index" : i64[2, 9]
        %x = parameter "x" : f32[2, 9, 5000]
        %table = literal f32[10, 5000] seed=1
        %rows = gather axis=0 %table, %index
        %y = add %rows, %x
        return %y"#,
    )
    .sweep(on);
    module(
        r#"%x = parameter "x" : f32[2, 9, s0, 21]
        %index = parameter "index" : i64[5]
        %share = parameter "share" : f32[1, 5, 1, 1]
        %shares = broadcast [2, 5, s0, 21] %share
        %lines = gather axis=1 %x, %index
        %weighted = mul %lines, %shares
        %y = transpose [0, 3, 1, 2] %weighted
        return %y"#,
    )
    .at(&[[300], [1], [7]])
    .sweep(on);
}

fn scatter_takes_repeated_indices_in_order_and_skips_stray_ones(on: &Runner) {
    let kinds = [
        ("replace", "f32", 8),
        ("replace", "bool", 1),
        ("sum", "f32", 3),
        ("max", "i64", 1),
        ("product", "u8", 2),
    ];
    for ((combine, dtype, columns), count) in iproduct!(kinds, [0, 3, 1500]) {
        let mut random = fastrand::Rng::with_seed(7);
        let indices = with_elements(DType::I64, &[count], |_| Scalar::from(random.i64(-7..7)));
        let operands = [
            format!("{dtype}[5, {columns}]"),
            format!("i64[{count}]"),
            format!("{dtype}[{count}, {columns}]"),
        ];
        operator(&format!("scatter {combine}"), &operands)
            .given(1, indices)
            .check(on);
    }
    // Random indices of 32 and 64 bits are all far out of range.
    for (scatter, operands) in [
        ("scatter replace", ["i16[s0]", "i64[s1]", "i16[s1]"]),
        ("scatter sum", ["f16[s0]", "i32[s1]", "f16[s1]"]),
    ] {
        operator(scatter, &operands)
            .at(&[[9, 20], [2, 2]])
            .check(on);
    }

    let combines = ["replace", "sum", "product", "min", "max"];
    for (dtype, combine) in iproduct!(["f32", "f64", "i8", "u32", "u64"], combines) {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[9, s0]
            %index = parameter "index" : i64[s1]
            %updates = parameter "updates" : {dtype}[s1, s0]
            %y = scatter {combine} %x, %index, %updates
            return %y"#
        ))
        .at(&[[1, 30], [5, 0], [0, 3], [700, 40]])
        .sweep(on);
    }
}
