//! Gathered matmuls: GEMVs for a few rows, and grouped GEMMs for many.

use fastrand::Rng;
use tachylite_ir::DType;
use tachylite_kernel_tests::{
    CPU, Case, Runner, VULKAN, module, on_every_target, operator, tensor,
};

use crate::FLOATS;
use crate::quantized_constants::{Q4, Weight, ZeroPoints};

on_every_target!(
    by_constant_floats,
    by_matrices_that_are_inputs,
    by_quantised_matrices,
    with_rows_that_all_take_one_matrix,
    with_broadcast_rows_and_an_epilogue,
    of_nothing,
    with_an_infinity_in_a_matrix_that_is_not_taken,
);

/// Indices reach from −12 to 11, and so count from the end and leave the stack.
fn gathered(dtype: &str, depth: usize, stack: &str) -> Case {
    module(&format!(
        r#"%x = parameter "x" : {dtype}[s0, {depth}]  %index = parameter "index" : i32[s0]
           %w = {stack}  %y = gather_matmul %x, %w, %index  return %y"#
    ))
}

fn by_constant_floats(on: &Runner) {
    for dtype in FLOATS {
        for [count, depth, columns] in [[9, 64, 96], [11, 19, 7]] {
            let stack = format!("literal {dtype}[{count}, {depth}, {columns}] seed=1");
            let case = gathered(dtype, depth, &stack).at(&[[1], [4], [150]]);
            match (dtype, depth) {
                ("f32" | "f16", 64) => case.check(on),
                _ => case.sweep(on),
            }
        }
    }
}

fn by_matrices_that_are_inputs(on: &Runner) {
    let stack = r#"parameter "w" : f32[s1, 24, 21]"#;
    (gathered("f32", 24, stack).at(&[[3, 10], [90, 2]])).check(on);
    let stack = r#"parameter "w" : f16[7, 40, 32]  %t = transpose [0, 2, 1] %w"#;
    module(&format!(
        r#"%x = parameter "x" : f16[s0, 32]  %index = parameter "index" : i64[s0]
           %w = {stack}  %y = gather_matmul %x, %t, %index  return %y"#
    ))
    .at(&[[2], [70]])
    .check(on);
}

fn by_quantised_matrices(on: &Runner) {
    const COUNT: usize = 6;
    let with = |bits, block, zero_points| Weight {
        bits,
        block,
        zero_points,
        ..Q4
    };
    for (dtype, columns, weight) in [
        ("f16", 64, Q4),
        ("f16", 32, with(4, 64, ZeroPoints::Packed)),
        ("f32", 37, Q4),
        ("f16", 96, with(8, 32, ZeroPoints::Uniform(128.0))),
        ("f32", 32, with(4, Q4.depth, ZeroPoints::Uniform(8.0))),
    ] {
        let Weight { depth, bits, .. } = weight;
        let all = Weight {
            columns: COUNT * columns,
            ..weight
        };
        let stack = format!(
            "literal cast {dtype} (transpose [1, 0, 2] (reshape [{depth}, {COUNT}, {columns}] ({})))",
            all.text(&mut Rng::with_seed(0))
        );
        let is_sorted = |names: &Vec<String>| names.iter().any(|name| name.contains("sorting"));
        (gathered(dtype, depth, &stack).at(&[[4], [130]]))
            .expect(VULKAN, move |profiles| {
                profiles.iter().map(is_sorted).eq([false, true])
            })
            .runs(CPU, &format!("gemv, {bits}-bit weights"))
            .runs_if(VULKAN, &format!("{bits}-bit codes"), columns % 32 == 0)
            .of_small_numbers()
            .check(on);
    }
}

/// One group is then cut into several, and the other matrices have none.
fn with_rows_that_all_take_one_matrix(on: &Runner) {
    gathered("f16", 32, "literal f16[5, 32, 48] seed=1")
        .at(&[[300]])
        .given(1, tensor(DType::I32, &[300], |_| 3.0))
        .with_other_tilings()
        .check(on);
}

fn with_broadcast_rows_and_an_epilogue(on: &Runner) {
    module(
        r#"%x = parameter "x" : f16[s0, 1, 48]  %index = parameter "index" : i64[s0, 3]
           %bias = parameter "bias" : f16[s0, 3, 40]  %share = parameter "share" : f16[s0, 3, 1]
           %rows = broadcast [s0, 3, 48] %x  %w = literal f16[12, 48, 40] seed=1
           %sums = gather_matmul %rows, %w, %index  %biased = add %sums, %bias
           %shares = broadcast [s0, 3, 40] %share  %y = mul %biased, %shares  return %y"#,
    )
    .at(&[[1], [50]])
    .check(on);
}

fn of_nothing(on: &Runner) {
    (gathered("f32", 8, "literal f32[3, 8, 5] seed=1").at(&[[2], [0]])).check(on);
    let operands = ["f32[3, s0]", "f32[2, s0, 5]", "i32[3]"];
    (operator("gather_matmul", &operands).at(&[[4], [0]])).check(on);
}

/// Panels and tiles may reach into the next matrix, whose sums must be dropped.
fn with_an_infinity_in_a_matrix_that_is_not_taken(on: &Runner) {
    let infinite = "broadcast [1, 16, 5] (f32[1, 1, 1] {inf})";
    let stack = format!("literal concat axis=0 ({infinite}, f32[1, 16, 5] seed=1, {infinite})");
    for rows in [2, 60] {
        gathered("f32", 16, &stack)
            .at(&[[rows]])
            .given(1, tensor(DType::I32, &[rows as usize], |_| 1.0))
            .check(on);
    }
}
