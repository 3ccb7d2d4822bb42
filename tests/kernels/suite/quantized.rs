//! Matmuls and convolutions of integers, and of floats by compressed weights.

use itertools::iproduct;
use tachylite_ir::DType;
use tachylite_kernel_tests::{
    CPU, Case, Runner, Tuning, VULKAN, literal, module, on_every_target, operator, tensor,
};

use crate::{INTEGERS, SAME};

on_every_target!(
    integer_matmuls_are_exact_and_wrap,
    small_integers_never_saturate,
    the_largest_bytes_never_saturate,
    a_few_large_weights_never_saturate,
    bytes_by_dot_products,
    bytes_on_their_own_cooperative_matrices,
    integer_convolutions,
    a_few_large_bytes_in_an_image_do_not_saturate,
    depthwise_convolutions_of_bytes,
    requantization_rounds_as_the_reference_does,
    requantization_takes_any_start_of_an_epilogue,
    sixteen_bit_weights_stay_narrow,
    quantized_weights_stay_narrow,
    merged_quantized_weights_stay_narrow,
    four_bit_weights_meet_rows_of_any_magnitude,
    the_largest_nibbles_never_overflow,
);

const INTO_I32: &str = "matmul accumulator=i32";

fn integer_matmuls_are_exact_and_wrap(on: &Runner) {
    operator(INTO_I32, &["u8[9, 70]", "i8[70, 11]"]).check(on);
    operator(INTO_I32, &["i8[33, 96]", "literal i8[96, 40] seed=1"]).check(on);
    operator(
        "matmul accumulator=i16",
        &["i16[2, 3, 300]", "u16[2, 300, 5]"],
    )
    .check(on);
    operator("matmul accumulator=i64", &["i64[4, 4]", "i64[4, 4]"]).check(on);
    for dtype in INTEGERS {
        let operands = [format!("{dtype}[2, 7, 19]"), format!("{dtype}[2, 19, 21]")];
        operator(&format!("matmul accumulator={dtype}"), &operands).sweep(on);
    }
}

fn small_integers_never_saturate(on: &Runner) {
    let types = [
        ("u8", "i8"),
        ("i8", "i8"),
        ("u8", "u8"),
        ("i8", "u8"),
        ("i16", "i16"),
    ];
    let shapes = [(3, 5), (64, 64), (258, 20), (2501, 83)];
    for ((input, weights), (depth, columns)) in iproduct!(types, shapes) {
        let filled = literal(weights, &[depth, columns]);
        module(&format!(
            r#"%x = parameter "x" : {input}[s0, {depth}]
            %live = parameter "w" : {weights}[{depth}, 3]
            %packed = literal {filled}
            %y = matmul accumulator=i32 %x, %packed
            %z = matmul accumulator=i32 %x, %live
            %real = cast f32 %y
            return %y, %z, %real"#
        ))
        .at(&[[20], [1]])
        .sweep(on);
    }
}

fn the_largest_bytes_never_saturate(on: &Runner) {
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
    let weights = format!("literal transpose [1, 0] (i8[7, 8] {{{rows}}})");
    operator(INTO_I32, &["u8[13, 8]", &weights])
        .given(0, tensor(DType::U8, &[13, 8], |_| 255.0))
        .sweep(on);
}

/// Without VNNI, these sums are mended, where those of larger weights are computed another way.
fn a_few_large_weights_never_saturate(on: &Runner) {
    let (depth, columns) = (402, 19);
    let weight = |at: usize| match (at / columns / 2 % 40, at % columns % 3) {
        (0, 0) => "127",
        (7, 1) => "-128",
        _ => ["-60", "3", "64"][at % 3],
    };
    let weights = Vec::from_iter((0..depth * columns).map(weight)).join(", ");
    let weights = format!("literal i8[{depth}, {columns}] {{{weights}}}");
    operator(INTO_I32, &[&format!("u8[21, {depth}]"), &weights]).sweep(on);
}

fn bytes_by_dot_products(on: &Runner) {
    let tuning = Tuning {
        without_cooperative_matrices: true,
        ..Tuning::default()
    };
    for operands in [
        ["u8[37, 208]", "literal i8[208, 40] seed=1"],
        ["i8[5, 71]", "literal u8[71, 9] seed=1"],
        ["u8[2, 3, 20]", "literal u8[2, 20, 6] seed=1"],
        ["i8[2, 20000]", "literal i8[20000, 8] seed=1"],
    ] {
        operator(INTO_I32, &operands)
            .with([tuning])
            .runs_if(
                VULKAN,
                "dot products",
                on.has_feature("integer dot products"),
            )
            .check(on);
    }
    // Seeded literals are small, so these reach the ends of both ranges.
    for (left, right) in iproduct!(["u8", "i8"], ["u8", "i8"]) {
        module(&format!(
            r#"%x = parameter "x" : {left}[9, 48]
            %stored = parameter "w" : {right}[7, 48]
            %w = transpose [1, 0] %stored
            %y = matmul accumulator=i32 %x, %w
            return %y"#
        ))
        .check(on);
    }
}

fn bytes_on_their_own_cooperative_matrices(on: &Runner) {
    let conv = format!("conv channels_last {SAME} groups=4 accumulator=i32");
    for (op, left, right) in [
        (INTO_I32, "u8[70, 512]", "[512, 64]"),
        (INTO_I32, "i8[33, 202]", "[202, 75]"),
        (INTO_I32, "u8[3, 9000]", "[9000, 11]"),
        (INTO_I32, "u8[300, 256]", "[256, 256]"),
        (&conv, "u8[2, 7, 7, 32]", "[32, 3, 3, 8]"),
    ] {
        // A product of seeded bytes wraps, and so covers their range.
        let weights = format!("literal mul (i8{right} seed=1, i8{right} seed=2)");
        let devices = [Tuning::default(), Tuning::units(1)];
        operator(op, &[left, &weights])
            .with(iproduct!(devices, [0, 3]).map(|(device, rank)| device.ranked(rank)))
            .runs_only_if(VULKAN, "packed", on.has_feature("8-bit matrices"))
            .check(on);
    }
}

fn integer_convolutions(on: &Runner) {
    let conv = |groups| format!("conv channels_last {SAME} groups={groups} accumulator=i32");
    operator(
        &conv(2),
        &["u8[1, 5, 5, 16]", "literal i8[6, 3, 3, 8] seed=1"],
    )
    .check(on);
    operator(&conv(2), &["i8[1, 4, 5, 6]", "i8[4, 3, 3, 3]"]).check(on);
    operator(
        &conv(2),
        &["u8[1, 4, 5, 6]", "literal i8[4, 3, 3, 3] seed=1"],
    )
    .check(on);
    operator(&conv(6), &["u8[2, 5, 7, 6]", "i8[6, 3, 3, 1]"])
        .runs_only(VULKAN, "depthwise")
        .check(on);

    let types = [("u8", "i8"), ("i8", "i8"), ("u8", "u8")];
    let dense = [(1, 3, 20), (1, 72, 70)];
    let grouped = [
        (2, 8, 3),
        (3, 5, 2),
        (2, 33, 4),
        (21, 1, 1),
        (9, 1, 2),
        (5, 4, 4),
    ];
    let shapes = dense.into_iter().chain(grouped);
    for ((input, filters), (groups, channels, outputs)) in iproduct!(types, shapes) {
        let input = format!("{input}[2, 6, 9, {}]", groups * channels);
        let filters = literal(filters, &[groups * outputs, 3, 3, channels]);
        operator(&conv(groups), &[input, format!("literal {filters}")]).sweep(on);
    }
}

fn a_few_large_bytes_in_an_image_do_not_saturate(on: &Runner) {
    let filters = format!("literal {}", literal("i8", &[45, 3, 3, 40]));
    let byte = |position| if position % 701 == 0 { 255.0 } else { 127.0 };
    let conv = format!("conv channels_last {SAME} accumulator=i32");
    operator(&conv, &["u8[1, 9, 11, 40]", &filters])
        .given(0, tensor(DType::U8, &[1, 9, 11, 40], byte))
        .sweep(on);
}

fn depthwise_convolutions_of_bytes(on: &Runner) {
    for (channels, (size, stride), group) in [
        (24, (3, 1), 1),
        (100, (3, 2), 1),
        (36, (5, 1), 2),
        (4, (5, 2), 1),
        (58, (7, 1), 1),
    ] {
        let conv = format!(
            "conv channels_last size=[{size}, {size}] stride=[{stride}, {stride}] padding=[1:2, 2:1] groups={} accumulator=i32",
            channels / group
        );
        let filters = format!("literal {}", literal("i8", &[channels, size, size, group]));
        operator(&conv, &[format!("u8[2, 9, 17, {channels}]"), filters])
            .runs(CPU, "depthwise")
            .sweep(on);
    }
}

fn requantization_takes_any_start_of_an_epilogue(on: &Runner) {
    // A function of one byte, with few enough bits that no step of it rounds.
    let activation = "%wide = cast f32 %codes %centred = sub %wide, %zero %size = abs %centred
        %bent = mul %centred, %size %less = mul %bent, %step %near = round %less
        %raised = add %near, %zero %active = cast u8 %raised";
    let real = "%back = cast f32 %active %real = mul %back, %step";
    for (dtype, rest) in [
        ("u8", format!("{activation} return %active")),
        ("i8", format!("{activation} return %active")),
        ("u8", format!("{activation} return %active, %centred")),
        (
            "u8",
            format!("{activation} {real} return %codes, %active, %real"),
        ),
        (
            "u8",
            format!("{activation} {real} %y = max %real, %scaled return %y"),
        ),
        ("u8", "%y = transpose [1, 0] %scaled return %y".into()),
        ("i8", "return %corrected, %codes".into()),
    ] {
        // Some of the scales are not finite.
        let scale = |row| [0.25, f64::NAN, 2.0, f64::INFINITY, -0.5][row % 5];
        let text = format!(
            r#"%scale = parameter "scale" : f32[s0, 1]
            %x = parameter "x" : u8[s0, 2]
            %by_row = parameter "row" : i8[s0, 1]
            %w = literal i8[2, 43] seed=1
            %zero_1 = literal f32[1, 1] {{101.0}} %zero = broadcast [s0, 43] %zero_1
            %step_1 = literal f32[1, 1] {{0.0625}} %step = broadcast [s0, 43] %step_1
            %shift = cast i32 %by_row %shifts = broadcast [s0, 43] %shift
            %scales = broadcast [s0, 43] %scale
            %sums = matmul accumulator=i32 %x, %w
            %corrected = add %shifts, %sums
            %float = cast f32 %corrected
            %scaled = mul %scales, %float
            %whole = round %scaled
            %code = add %whole, %zero
            %codes = cast {dtype} %code
            {rest}"#
        );
        for rows in [2, 21] {
            module(&text)
                .at(&[[rows as i64]])
                .given(0, tensor(DType::F32, &[rows, 1], scale))
                .sweep(on);
        }
    }
}

fn requantization_rounds_as_the_reference_does(on: &Runner) {
    // Steps that are powers of two leave nothing for a rewrite to round differently.
    let constants = [
        ("small", "f32[1, 1] {0.0625}"),
        ("step", "f32[1, 1] {0.5}"),
        ("zero", "f32[1, 1] {100.0}"),
        ("shifts", "i32[1, 75] seed=2"),
        ("scales", "cast f32 (f16[1, 75] seed=3)"),
        ("bias", "cast f32 (i8[1, 75] seed=4)"),
    ]
    .map(|(name, value)| {
        format!("%{name}_1 = literal {value} %{name} = broadcast [s0, 75] %{name}_1")
    })
    .join("\n");
    let residual = "%wide = cast f32 %skip %centred = sub %wide, %zero %term = mul %centred, %step";
    let round_trip = "%ratio = div %biased, %step %near = round %ratio %raised = add %near, %zero
        %codes = cast u8 %raised %back = cast f32 %codes %level = sub %back, %zero
        %rounded = mul %level, %step";
    let added = format!("{residual} %real = add %term, %biased");
    let added_after_rounding = format!("{residual} {round_trip} %real = add %rounded, %term");
    for (scale, middle, dtype) in [
        ("%scales", "%real = neg %biased", "u8"),
        ("%scales", "%real = reshape [s0, 75] %biased", "i8"),
        ("%small", &added, "u8"),
        ("%scales", &added_after_rounding, "u8"),
    ] {
        module(&format!(
            r#"%x = parameter "x" : u8[s0, 2]
            %skip = parameter "skip" : u8[s0, 75]
            %w = literal i8[2, 75] seed=1
            {constants}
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
            return %y"#
        ))
        .at(&[[37], [1]])
        .sweep(on);
    }
}

/// A matmul by constant `f32[384, 150]` weights, which the CPU keeps in so many bits each.
fn by_narrow(weights: &str, bits: usize) -> Case {
    operator("matmul", &["f32[s0, 384]", &format!("literal {weights}")])
        .at(&[[1], [2], [3], [8], [50]])
        .runs(CPU, &format!("{bits}-bit weights"))
}

fn sixteen_bit_weights_stay_narrow(on: &Runner) {
    by_narrow("cast f32 (f16[384, 150] seed=1)", 16).sweep(on);
    by_narrow("transpose [1, 0] (cast f32 (bf16[150, 384] seed=1))", 16).sweep(on);
    let whole_numbers = literal("i8", &[384, 150]).replacen("i8", "f32", 1);
    by_narrow(&whole_numbers, 16).sweep(on);
}

/// `f32[384, columns]` weights in blocks of 32, from codes of the shape `[columns, 12, 32]`.
pub fn in_blocks(columns: usize, codes: &str, zero_points: &str) -> String {
    let shape = format!("[{columns}, 12, 32]");
    let scales = format!("broadcast {shape} (f32[{columns}, 12, 1] seed=2)");
    let steps = format!("sub (cast f32 ({codes}), broadcast {shape} (cast f32 ({zero_points})))");
    format!("transpose [1, 0] (reshape [{columns}, 384] (mul ({steps}, {scales})))")
}

/// Such weights of 150 columns with a zero point for each block, in 4 bits and in 8.
pub fn with_zero_points() -> [(String, usize); 2] {
    let [codes, zero_points] = [32, 1].map(|block| literal("u8", &[150, 12, block]));
    let nibbles = in_blocks(150, "u8[150, 12, 32] seed=1", "u8[150, 12, 1] seed=3");
    [(nibbles, 4), (in_blocks(150, &codes, &zero_points), 8)]
}

fn quantized_weights_stay_narrow(on: &Runner) {
    let nibbles = |columns| {
        let codes = format!("u8[{columns}, 12, 32] seed=1");
        in_blocks(columns, &codes, "u8[1, 1, 1] {8}")
    };
    by_narrow(&nibbles(150), 4).sweep(on);
    by_narrow(
        &format!("concat axis=1 ({}, {})", nibbles(37), nibbles(113)),
        4,
    )
    .sweep(on);
    for (weights, bits) in with_zero_points() {
        by_narrow(&weights, bits).sweep(on);
    }
    let (bytes, scales) = (literal("i8", &[384, 150]), "f32[1, 150] seed=2");
    let per_column = format!("mul (cast f32 ({bytes}), broadcast [384, 150] ({scales}))");
    by_narrow(&per_column, 8).sweep(on);
}

fn merged_quantized_weights_stay_narrow(on: &Runner) {
    // Each has the shape [24, 3, 64]: blocks of 64 along a depth of 192.
    let spread = |constant: &str| format!("broadcast [24, 3, 64] ({constant})");
    let nibbles = format!("and (u8[24, 3, 64] seed=1, {})", spread("u8[1, 1, 1] {15}"));
    let bytes = |dtype| format!("mul ({dtype}[24, 3, 64] seed=2, {dtype}[24, 3, 64] seed=3)");
    let (middle, zeros) = ("f32[1, 1, 1] {8.0}", "cast f32 (u8[24, 3, 1] seed=4)");
    for (dtype, codes, zero, bits) in [
        ("f32", nibbles.clone(), middle, 4),
        ("f16", nibbles, zeros, 4),
        ("f16", bytes("u8"), middle, 8),
        ("f32", bytes("i8"), zeros, 8),
    ] {
        let centred = format!("sub (cast f32 ({codes}), {})", spread(zero));
        let scaled = format!("mul ({centred}, {})", spread("f32[24, 3, 1] seed=5"));
        let part = format!("transpose [1, 0] (reshape [24, 192] ({scaled}))");
        let weights = format!("literal cast {dtype} (concat axis=1 ({part}, {part}))");
        operator("matmul", &[format!("{dtype}[s0, 192]"), weights])
            .at(&[[1], [3], [20]])
            .with([Tuning::units(1)])
            .runs_only(VULKAN, &format!("{bits}-bit codes"))
            .check(on);
    }
}

fn four_bit_weights_meet_rows_of_any_magnitude(on: &Runner) {
    // At 1e-35 some of the terms are subnormal.
    let tiny = if on.may_flush_subnormals() {
        1e-30
    } else {
        1e-35
    };
    let magnitudes = [
        (1.0, 1e4),
        (1e30, 0.0),
        (tiny, 0.0),
        (0.0, 1.0),
        (1.0, f64::NAN),
    ];
    let rows = magnitudes.map(|(usual, outlier)| {
        tensor(DType::F32, &[1, 384], |position| match position {
            77 => outlier,
            _ => usual * (position as f64).sin(),
        })
    });
    for block in [8, 16, 32, 128] {
        let shape = format!("[{}, {block}, 70]", 384 / block);
        let scales = format!("broadcast {shape} (f32[{}, 1, 70] seed=2)", 384 / block);
        let weights =
            format!("literal reshape [384, 70] (mul (cast f32 (i8{shape} seed=1), {scales}))");
        operator("matmul", &["f32[1, 384]", &weights])
            .given_each(rows.clone())
            .runs(CPU, "4-bit weights")
            .sweep(on);
    }
}

/// The CPU sums 32 products of 24-bit integers in an `i32`, for several rows at once.
fn the_largest_nibbles_never_overflow(on: &Runner) {
    let rows =
        [1.0, f64::NAN].map(|last| tensor(DType::F32, &[3, 128], |at| [3.0, -3.0, last][at / 128]));
    for byte in ["0x88", "0x77"] {
        let bytes = vec![byte; 128 * 70].join(", ");
        let codes = format!("packed i8[128, 140] bits=4 (u8[{}] {{{bytes}}})", 128 * 70);
        let scales = "scales block=[32, 1] f16[4, 140] seed=1";
        let weights = format!("literal quantized f32 ({codes}, {scales})");
        operator("matmul", &["f32[3, 128]", &weights])
            .given_each(rows.clone())
            .runs(CPU, "4-bit weights")
            .sweep(on);
    }
}
