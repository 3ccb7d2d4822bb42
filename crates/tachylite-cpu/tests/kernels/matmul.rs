use tachylite_ir::{DType, Scalar};

use crate::harness::{
    FLOATS, INTEGERS, Scale, check, check_at, check_on, kernel_names, literal, tensor,
};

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
fn a_matrix_times_a_column() {
    for (left, right) in [
        ("3, s0, s1", "3, s1, 1"),
        ("3, s0, s1", "s1, 1"),
        ("s0, s1", "s1, 1"),
    ] {
        check_at(
            &format!(
                r#"%x = parameter "x" : f32[{left}]
                %column = parameter "column" : f32[{right}]
                %product = matmul %x, %column
                %y = tanh %product
                return %y"#
            ),
            &[[700, 41], [1, 1], [5, 0], [19, 300]],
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

#[test]
fn small_integers_never_saturate() {
    for (input, weights) in [
        ("u8", "i8"),
        ("i8", "i8"),
        ("u8", "u8"),
        ("i8", "u8"),
        ("i16", "i16"),
    ] {
        for (depth, columns) in [(3, 5), (64, 64), (258, 20), (2501, 83)] {
            let filled = literal(weights, &[depth, columns]);
            check_at(
                &format!(
                    r#"%x = parameter "x" : {input}[s0, {depth}]
                    %live = parameter "w" : {weights}[{depth}, 3]
                    %packed = literal {filled}
                    %y = matmul accumulator=i32 %x, %packed
                    %z = matmul accumulator=i32 %x, %live
                    %real = cast f32 %y
                    return %y, %z, %real"#
                ),
                &[[20], [1]],
            );
        }
    }
}

#[test]
fn the_largest_bytes_never_saturate() {
    let full = tensor(DType::U8, &[13, 8], |_| Scalar::from_i64(DType::U8, 255));
    let pairs = [
        "127, 127",
        "-128, -128",
        "127, 1",
        "127, 2",
        "-128, 0",
        "-128, -1",
        "-128, 127",
    ];
    let rows = pairs.map(|pair| [pair; 4].join(", ")).join(", ");
    let body = format!(
        r#"%x = parameter "x" : u8[13, 8]
        %w = literal transpose [1, 0] (i8[7, 8] {{{rows}}})
        %y = matmul accumulator=i32 %x, %w
        return %y"#
    );
    check_on(&body, &[full], Scale::Largest);
}

#[test]
fn quantised_layers_round_as_the_reference_does() {
    // Steps that are powers of two leave nothing for a rewrite to round differently.
    let constant = |name: &str, value: f32| {
        format!(
            "%{name}_1 = literal f32[1, 1] {{{value:?}}} %{name} = broadcast [s0, 75] %{name}_1"
        )
    };
    let constants = [("small", 0.0625), ("step", 0.5), ("zero", 100.0)];
    let constants = constants
        .map(|(name, value)| constant(name, value))
        .join("\n");
    let residual = "%wide = cast f32 %skip %centred = sub %wide, %zero %term = mul %centred, %step";
    let round_trip = "%ratio = div %biased, %step %near = round %ratio %raised = add %near, %zero
        %codes = cast u8 %raised %back = cast f32 %codes %level = sub %back, %zero
        %rounded = mul %level, %step";
    for (scale, middle, dtype) in [
        ("%scales", "%real = neg %biased".to_owned(), "u8"),
        (
            "%scales",
            "%real = reshape [s0, 75] %biased".to_owned(),
            "i8",
        ),
        (
            "%small",
            format!("{residual} %real = add %term, %biased"),
            "u8",
        ),
        (
            "%scales",
            format!("{residual} {round_trip} %real = add %rounded, %term"),
            "u8",
        ),
    ] {
        let row = |name: &str, values: &str| {
            format!("%{name}_row = literal {values} %{name} = broadcast [s0, 75] %{name}_row")
        };
        let rows = [
            row("shifts", "i32[1, 75] seed=2"),
            row("scales", "cast f32 (f16[1, 75] seed=3)"),
            row("bias", "cast f32 (i8[1, 75] seed=4)"),
        ];
        check_at(
            &format!(
                r#"%x = parameter "x" : u8[s0, 2]
                %skip = parameter "skip" : u8[s0, 75]
                %w = literal i8[2, 75] seed=1
                {constants} {}
                %sums = matmul accumulator=i32 %x, %w
                %shifted = sub %sums, %shifts
                %float = cast f32 %shifted
                %scaled = mul %float, {scale}
                %biased = add %scaled, %bias
                {middle}
                %steps = div %real, %step
                %whole = round %steps
                %code = add %whole, %zero
                %y = cast {dtype} %code
                return %y"#,
                rows.join("\n")
            ),
            &[[37], [1]],
        );
    }
}

#[test]
fn four_bit_weights_meet_rows_of_any_magnitude() {
    for block in [8, 16, 32, 128] {
        let shape = format!("[{}, {block}, 70]", 384 / block);
        let scale = format!("broadcast {shape} (f32[{}, 1, 70] seed=2)", 384 / block);
        let body = format!(
            r#"%x = parameter "x" : f32[1, 384]
            %w = literal reshape [384, 70] (mul (cast f32 (i8{shape} seed=1), {scale}))
            %y = matmul %x, %w
            return %y"#
        );
        assert!(kernel_names(&body).concat().contains("4-bit weights"));
        for (usual, outlier) in [
            (1.0, 1e4),
            (1e30, 0.0),
            (1e-35, 0.0),
            (0.0, 1.0),
            (1.0, f64::NAN),
        ] {
            let row = tensor(DType::F32, &[1, 384], |step| {
                let value = if step == 77 {
                    outlier
                } else {
                    usual * (step as f64).sin()
                };
                Scalar::from_f64(DType::F32, value)
            });
            check_on(&body, &[row], Scale::Largest);
        }
    }
}

/// Checks a product with constant `f32[384, 150]` weights, and that they take so many bits each.
fn check_compact(weights: &str, bits: usize) {
    let body = |rows| {
        format!(
            r#"%x = parameter "x" : f32[{rows}, 384] %w = literal {weights} %y = matmul %x, %w return %y"#
        )
    };
    let names = kernel_names(&body("1")).concat();
    assert!(names.contains(&format!("{bits}-bit weights")), "{names}");
    check_at(&body("s0"), &[[1], [2], [3], [8], [50]]);
}

#[test]
fn sixteen_bit_weights_stay_narrow() {
    check_compact("cast f32 (f16[384, 150] seed=1)", 16);
    check_compact("transpose [1, 0] (cast f32 (bf16[150, 384] seed=1))", 16);
    let whole_numbers = literal("i8", &[384, 150]).replacen("i8", "f32", 1);
    check_compact(&whole_numbers, 16);
}

#[test]
fn quantised_weights_stay_narrow() {
    let blocks = |columns: usize, codes: &str, zero: &str| {
        let shape = format!("[{columns}, 12, 32]");
        let scale = format!("broadcast {shape} (f32[{columns}, 12, 1] seed=2)");
        let steps = format!("sub (cast f32 ({codes}), broadcast {shape} (cast f32 ({zero})))");
        format!("transpose [1, 0] (reshape [{columns}, 384] (mul ({steps}, {scale})))")
    };
    let nibbles = |columns| {
        blocks(
            columns,
            &format!("u8[{columns}, 12, 32] seed=1"),
            "u8[1, 1, 1] {8}",
        )
    };
    check_compact(&nibbles(150), 4);
    check_compact(
        &format!("concat axis=1 ({}, {})", nibbles(37), nibbles(113)),
        4,
    );
    check_compact(
        &blocks(150, "u8[150, 12, 32] seed=1", "u8[150, 12, 1] seed=3"),
        4,
    );
    check_compact(
        &blocks(
            150,
            &literal("u8", &[150, 12, 32]),
            &literal("u8", &[150, 12, 1]),
        ),
        8,
    );
    let bytes = literal("i8", &[384, 150]);
    check_compact(
        &format!("mul (cast f32 ({bytes}), broadcast [384, 150] (f32[1, 150] seed=2))"),
        8,
    );
}
