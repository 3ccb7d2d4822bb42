//! GEMM and GEMV of floats.

use itertools::iproduct;
use tachylite_ir::Tensor;
use tachylite_kernel_tests::{CPU, Runner, Tuning, VULKAN, module, on_every_target, operator};

use crate::FLOATS;

on_every_target!(
    constant_weights_meet_any_number_of_rows,
    batches_with_every_size_symbolic,
    gemv_of_one_row,
    gemv_of_one_column,
    transposed_operands_and_results,
    an_epilogue_and_a_permuted_store,
    epilogues_run_in_registers_and_after,
    split_k_can_run_again,
    large_tiles,
    every_float_type,
    doubles_and_wide_integers_in_blocks,
    two_computed_matrices_of_narrow_integers,
    squared_distances_between_rows,
    determinants_and_inverses,
    cooperative_matrices_are_used_unless_turned_off,
    bf16_on_its_own_cooperative_matrices,
);

fn constant_weights_meet_any_number_of_rows(on: &Runner) {
    let case = |dtype: &str, (depth, columns): (usize, usize)| {
        let weights = format!("literal {dtype}[{depth}, {columns}] seed=1");
        operator("matmul", &[format!("{dtype}[s0, {depth}]"), weights])
    };
    for (dtype, shape) in iproduct!(["f32", "f16"], [(256, 64), (203, 75)]) {
        case(dtype, shape)
            .at(&[[33], [64]])
            .with_other_tilings()
            .check(on);
    }
    let rows = [40, 0, 1, 2, 3, 4, 5, 6, 7, 13, 157].map(|rows| [rows]);
    for shape in [
        (1, 1),
        (3, 5),
        (16, 64),
        (33, 17),
        (70, 100),
        (1100, 83),
        (5, 700),
    ] {
        case("f32", shape).at(&rows).sweep(on);
    }
}

fn batches_with_every_size_symbolic(on: &Runner) {
    for dtype in ["f32", "f16"] {
        operator(
            "matmul",
            &[format!("{dtype}[3, s0, s1]"), format!("{dtype}[3, s1, s2]")],
        )
        .at(&[[17, 70, 35], [32, 128, 64], [4, 0, 4]])
        .check(on);
    }
    operator("matmul", &["f32[s0, 8]", "f32[8, 3]"])
        .at(&[[0]])
        .check(on);

    let sizes = [
        [9, 40, 33],
        [1, 1, 1],
        [0, 3, 3],
        [3, 0, 3],
        [3, 3, 0],
        [1, 600, 130],
        [2, 77, 9],
        [150, 70, 260],
    ];
    for (right, permutation) in [("s1, s2", "0, 1, 2"), ("s2, s1", "0, 2, 1")] {
        module(&format!(
            r#"%x = parameter "x" : f32[3, s0, s1]
            %stored = parameter "w" : f32[3, {right}]
            %w = transpose [{permutation}] %stored
            %y = matmul %x, %w
            return %y"#
        ))
        .at(&sizes)
        .sweep(on);
    }
}

fn gemv_of_one_row(on: &Runner) {
    for operands in [
        ["f32[1, 200]", "literal f32[200, 76] seed=1"],
        ["f32[1, 200]", "f32[200, 75]"],
        ["f16[1, 200]", "f16[200, 72]"],
    ] {
        operator("matmul", &operands)
            .runs_only(VULKAN, "gemv")
            .check(on);
    }
    module(
        r#"%x = parameter "x" : f32[3, 1, s0]
        %stored = parameter "w" : f32[3, 9, s0]
        %w = transpose [0, 2, 1] %stored
        %y = matmul %x, %w
        return %y"#,
    )
    .at(&[[200], [0]])
    .check(on);
}

fn gemv_of_one_column(on: &Runner) {
    for (left, right) in [
        ("3, s0, s1", "3, s1, 1"),
        ("3, s0, s1", "s1, 1"),
        ("s0, s1", "s1, 1"),
    ] {
        module(&format!(
            r#"%x = parameter "x" : f32[{left}]
            %column = parameter "column" : f32[{right}]
            %sums = matmul %x, %column
            %y = tanh %sums
            return %y"#
        ))
        .at(&[[700, 41], [1, 1], [5, 0], [19, 300]])
        .sweep(on);
    }
}

fn transposed_operands_and_results(on: &Runner) {
    for dtype in ["f32", "f16"] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[2, 72, 40]
            %y = parameter "y" : {dtype}[2, 24, 72]
            %w = literal {dtype}[2, 19, 24] seed=1
            %left = transpose [0, 2, 1] %x
            %right = transpose [0, 2, 1] %y
            %weights = transpose [0, 2, 1] %w
            %first = matmul %left, %right
            %second = matmul %first, %weights
            return %second"#
        ))
        .with_other_tilings()
        .check(on);
    }
    module(
        r#"%stored = parameter "x" : f32[2, 50, s0]
        %x = transpose [0, 2, 1] %stored
        %rows = literal f32[70, 50] seed=1
        %w = transpose [1, 0] %rows
        %y = matmul %x, %w
        %z = transpose [2, 0, 1] %y
        return %z"#,
    )
    .at(&[[21], [1], [64]])
    .sweep(on);
}

fn an_epilogue_and_a_permuted_store(on: &Runner) {
    for dtype in ["f32", "f16"] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, 72]
            %residual = parameter "residual" : {dtype}[s0, 96]
            %w = literal {dtype}[72, 96] seed=1
            %bias = literal {dtype}[1, 96] seed=2
            %biases = broadcast [s0, 96] %bias
            %sums = matmul %x, %w
            %biased = add %sums, %biases
            %active = gelu %biased
            %joined = add %active, %residual
            %heads = reshape [s0, 4, 24] %joined
            %y = transpose [1, 0, 2] %heads
            return %y, %biased"#
        ))
        .at(&[[21]])
        .with_other_tilings()
        .runs_only(VULKAN, "matmul")
        .check(on);
    }
}

fn epilogues_run_in_registers_and_after(on: &Runner) {
    for activation in [
        "max %joined, %low",
        "gelu %joined",
        "mul %joined, %sums",
        "less %joined, %low",
    ] {
        module(&format!(
            r#"%x = parameter "x" : f32[s0, 600]
            %skip = parameter "skip" : f32[s0, 75]
            %w = literal f32[600, 75] seed=1
            %row = literal f32[1, 75] seed=2
            %bias = broadcast [s0, 75] %row
            %bound = literal f32[1, 1] {{-0.5}}
            %low = broadcast [s0, 75] %bound
            %sums = matmul %x, %w
            %biased = add %sums, %bias
            %joined = add %biased, %skip
            %y = {activation}
            return %y"#
        ))
        .at(&[[31], [1]])
        .sweep(on);
    }
}

fn split_k_can_run_again(on: &Runner) {
    for operands in [
        ["f32[3, 6000]", "f32[6000, 20]"],
        ["f16[3, 6000]", "f16[6000, 20]"],
        ["f16[3, 30000]", "literal f16[30000, 20] seed=1"],
    ] {
        operator("matmul", &operands)
            .at(&[[], []])
            .with([Tuning::units(64)])
            .runs_only(VULKAN, "split-K")
            .check(on);
    }
}

fn large_tiles(on: &Runner) {
    operator("matmul", &["f32[260, 40]", "f32[40, 264]"])
        .with_other_tilings()
        .check(on);
    if on.is_hardware_gpu() {
        for right in ["literal f16[520, 776] seed=1", "f16[520, 776]"] {
            operator("matmul", &["f16[1500, 520]", right])
                .with_other_tilings()
                .check(on);
        }
    }
}

fn every_float_type(on: &Runner) {
    operator("matmul", &["f64[5, 9]", "f64[9, 3]"]).check(on);
    operator("matmul", &["bf16[5, 40]", "bf16[40, 12]"]).check(on);
    for dtype in FLOATS {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, 45]
            %live = parameter "w" : {dtype}[45, 4]
            %packed = literal {dtype}[45, 77] seed=1
            %y = matmul %x, %packed
            %z = matmul %x, %live
            return %y, %z"#
        ))
        .at(&[[4], [1], [29]])
        .sweep(on);
    }
}

fn doubles_and_wide_integers_in_blocks(on: &Runner) {
    for (dtype, accumulator) in [
        ("f64", "f64"),
        ("i32", "i32"),
        ("u32", "u32"),
        ("i8", "i64"),
    ] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[2, s0, s1]
            %w = parameter "w" : {dtype}[2, s1, s2]
            %y = matmul accumulator={accumulator} %x, %w
            return %y"#
        ))
        .at(&[
            [13, 101, 57],
            [1, 7, 64],
            [200, 3, 1],
            [7, 0, 9],
            [8, 5, 300],
        ])
        .runs(CPU, "pairwise")
        .sweep(on);
    }
}

fn two_computed_matrices_of_narrow_integers(on: &Runner) {
    for [left, right] in [["u8", "i8"], ["u8", "u8"], ["i8", "i8"], ["i16", "u8"]] {
        let operands = [format!("{left}[2, s0, s1]"), format!("{right}[2, s1, s2]")];
        operator("matmul accumulator=i32", &operands)
            .at(&[[13, 301, 70], [1, 8, 3], [7, 0, 9], [2, 2100, 17]])
            .runs(CPU, "gemm")
            .sweep(on);
    }
}

fn squared_distances_between_rows(on: &Runner) {
    for (dtype, sides) in [("f32", "%left, %right"), ("f64", "%right, %left")] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[2, s0, 1, s2]
            %y = parameter "y" : {dtype}[2, 1, s1, s2]
            %left = broadcast [2, s0, s1, s2] %x
            %right = broadcast [2, s0, s1, s2] %y
            %differences = sub {sides}
            %squares = mul %differences, %differences
            %sums = reduce sum axes=[3] %squares
            %distances = sqrt %sums
            return %distances"#
        ))
        .at(&[[13, 90, 101], [2, 8, 1], [7, 300, 3]])
        .runs(CPU, "pairwise")
        .sweep(on);
    }
}

fn determinants_and_inverses(on: &Runner) {
    // The first needs a swap, and the second is singular.
    let matrices = [0.0_f32, 2.0, 3.0, 4.0, 0.0, 1.0, 0.0, 5.0];
    operator("determinant", &["f32[2, 2, 2]"])
        .given(0, Tensor::new([2, 2, 2], matrices).unwrap())
        .giving([Tensor::vector([-6.0_f32, 0.0])])
        .check(on);
    operator("inverse", &["f32[2, 2]"])
        .given(0, Tensor::new([2, 2], [0.0_f32, 2.0, 4.0, 1.0]).unwrap())
        .giving([Tensor::new([2, 2], [-0.125_f32, 0.25, 0.5, 0.0]).unwrap()])
        .check(on);
    operator("inverse", &["f64[s0, 7, 7]"])
        .at(&[[5], [0]])
        .sweep(on);
    for matrices in ["f32[s0, 6, 6]", "f64[3, s0, 9, 9]", "f32[s0, 0, 0]"] {
        operator("determinant", &[matrices])
            .at(&[[40], [1]])
            .sweep(on);
    }
}

fn cooperative_matrices_are_used_unless_turned_off(on: &Runner) {
    for is_off in [false, true] {
        let tuning = Tuning {
            without_cooperative_matrices: is_off,
            ..Tuning::default()
        };
        let is_used = on.has_feature("cooperative matrices") && !is_off;
        operator("matmul", &["f16[16, 32]", "f16[32, 16]"])
            .with([tuning])
            .runs_only_if(VULKAN, "coopmat", is_used)
            .check(on);
    }
}

fn bf16_on_its_own_cooperative_matrices(on: &Runner) {
    for right in ["literal bf16[203, 75] seed=1", "bf16[203, 75]"] {
        operator("matmul", &["bf16[33, 203]", right])
            .with_other_tilings()
            .runs_only_if(VULKAN, "subgroups", on.has_feature("bf16 matrices"))
            .check(on);
    }
}
