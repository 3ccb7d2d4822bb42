use crate::harness::{FLOATS, INTEGERS, check, check_at};

#[test]
fn packed_weights_meet_any_number_of_rows() {
    for (depth, columns) in [
        (1, 1),
        (3, 5),
        (16, 64),
        (33, 17),
        (70, 100),
        (1100, 83),
        (5, 700),
    ] {
        check_at(
            &format!(
                r#"%x = parameter "x" : f32[s0, {depth}]
                %w = literal f32[{depth}, {columns}] seed=1
                %y = matmul %x, %w
                return %y"#
            ),
            &[[40], [0], [1], [2], [3], [4], [5], [6], [7], [13], [157]],
        );
    }
}

#[test]
fn live_operands_have_any_sizes() {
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
        check_at(
            &format!(
                r#"%x = parameter "x" : f32[3, s0, s1]
                %stored = parameter "w" : f32[3, {right}]
                %w = transpose [{permutation}] %stored
                %y = matmul %x, %w
                return %y"#
            ),
            &sizes,
        );
    }
}

#[test]
fn transposed_operands_and_results() {
    check_at(
        r#"%stored = parameter "x" : f32[2, 50, s0]
        %x = transpose [0, 2, 1] %stored
        %rows = literal f32[70, 50] seed=1
        %w = transpose [1, 0] %rows
        %y = matmul %x, %w
        %z = transpose [2, 0, 1] %y
        return %z"#,
        &[[21], [1], [64]],
    );
}

#[test]
fn epilogues_run_in_registers_and_after() {
    for activation in [
        "max %sum, %low",
        "gelu %sum",
        "mul %sum, %product",
        "less %sum, %low",
    ] {
        check_at(
            &format!(
                r#"%x = parameter "x" : f32[s0, 600]
                %skip = parameter "skip" : f32[s0, 75]
                %w = literal f32[600, 75] seed=1
                %row = literal f32[1, 75] seed=2
                %bias = broadcast [s0, 75] %row
                %bound = literal f32[1, 1] {{-0.5}}
                %low = broadcast [s0, 75] %bound
                %product = matmul %x, %w
                %biased = add %product, %bias
                %sum = add %biased, %skip
                %y = {activation}
                return %y"#
            ),
            &[[31], [1]],
        );
    }
}

#[test]
fn every_float_type() {
    for dtype in FLOATS {
        check_at(
            &format!(
                r#"%x = parameter "x" : {dtype}[s0, 45]
                %live = parameter "w" : {dtype}[45, 4]
                %packed = literal {dtype}[45, 77] seed=1
                %y = matmul %x, %packed
                %z = matmul %x, %live
                return %y, %z"#
            ),
            &[[4], [1], [29]],
        );
    }
}

#[test]
fn integers_are_exact_and_wrap() {
    for dtype in INTEGERS {
        check(&format!(
            r#"%x = parameter "x" : {dtype}[2, 7, 19]
            %w = parameter "w" : {dtype}[2, 19, 21]
            %y = matmul accumulator={dtype} %x, %w
            return %y"#
        ));
    }
}
