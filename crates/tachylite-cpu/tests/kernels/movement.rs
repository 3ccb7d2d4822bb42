use crate::harness::{check, check_at, numbers};

#[test]
fn concat_along_each_axis() {
    for dtype in ["f32", "u8", "f16", "i64", "bool"] {
        for (axis, other) in ["s0, 5, 6", "4, s0, 6", "4, 5, s0"].into_iter().enumerate() {
            check_at(
                &format!(
                    r#"%x = parameter "x" : {dtype}[4, 5, 6]
                    %other = parameter "other" : {dtype}[{other}]
                    %y = concat axis={axis} %x, %other, %x
                    return %y"#
                ),
                &[[37], [1], [0]],
            );
        }
    }
}

#[test]
fn nested_concats_whose_parts_have_other_readers() {
    check_at(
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
        &[[30], [1], [0]],
    );
}

#[test]
fn pad_with_a_constant() {
    for dtype in numbers() {
        check_at(
            &format!(
                r#"%x = parameter "x" : {dtype}[3, s0, 9]
                %y = pad padding=[1:0, 2:s1, 0:3] value=5 %x
                return %y"#
            ),
            &[[4, 2], [0, 0]],
        );
    }
}

#[test]
fn gather_along_each_axis_clamps_its_indices() {
    for (dtype, index) in [
        ("f32", "i64"),
        ("f16", "i32"),
        ("i8", "i64"),
        ("bool", "i32"),
        ("f64", "i64"),
    ] {
        for axis in 0..3 {
            check_at(
                &format!(
                    r#"%x = parameter "x" : {dtype}[7, s0, 10]
                    %index = parameter "index" : {index}[2, s1]
                    %y = gather axis={axis} %x, %index
                    return %y"#
                ),
                &[[9, 5], [1, 1], [0, 3], [3, 0], [300, 40]],
            );
        }
    }
}

#[test]
fn gather_from_a_constant_table_with_an_epilogue() {
    check(
        r#"%index = parameter "index" : i64[2, 9]
        %x = parameter "x" : f32[2, 9, 5000]
        %table = literal f32[10, 5000] seed=1
        %rows = gather axis=0 %table, %index
        %y = add %rows, %x
        return %y"#,
    );
}

#[test]
fn gather_of_lines_that_are_weighted_and_stored_transposed() {
    check_at(
        r#"%x = parameter "x" : f32[2, 9, s0, 21]
        %index = parameter "index" : i64[5]
        %share = parameter "share" : f32[1, 5, 1, 1]
        %shares = broadcast [2, 5, s0, 21] %share
        %lines = gather axis=1 %x, %index
        %weighted = mul %lines, %shares
        %y = transpose [0, 3, 1, 2] %weighted
        return %y"#,
        &[[300], [1], [7]],
    );
}

#[test]
fn scatter_applies_updates_in_order() {
    for dtype in ["f32", "f64", "i8", "u32", "u64"] {
        for combine in ["replace", "sum", "product", "min", "max"] {
            check_at(
                &format!(
                    r#"%x = parameter "x" : {dtype}[9, s0]
                    %index = parameter "index" : i64[s1]
                    %updates = parameter "updates" : {dtype}[s1, s0]
                    %y = scatter {combine} %x, %index, %updates
                    return %y"#
                ),
                &[[1, 30], [5, 0], [0, 3], [700, 40]],
            );
        }
    }
}
