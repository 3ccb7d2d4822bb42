//! Keeping weights and tables in the explicit quantised form.

use fastrand::Rng;
use tachylite_ir::{Constant, Contents, Module, Op, Quantized};
use tachylite_passes::{Unlimited, fuse, merge_sibling_matmuls, simplify};

use crate::check::{F32_TOLERANCE, count, rewritten};

fn literals(module: &Module) -> impl Iterator<Item = &Constant> {
    module.iter().filter_map(|(_, line)| match &line.op {
        Op::Literal(constant) => Some(constant),
        _ => None,
    })
}

/// What some weights of `depth` rows become as a matmul's operand, with the same results.
fn as_weights(weights: &str, depth: usize) -> Option<Quantized> {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, {depth}]  %w = literal {weights}  %y = matmul %x, %w
           return %y"#
    );
    let module = rewritten(&simplify, &body, F32_TOLERANCE);
    literals(&module).next()?.as_quantized().cloned()
}

/// Signed 4-bit codes, with scales and zero points in the given blocks.
fn quantized(shape: &[usize], scales: &[usize], zero_points: &[usize]) -> String {
    let counts = |block: &[usize]| {
        Vec::from_iter((shape.iter().zip(block)).map(|(size, &block)| size.div_ceil(block)))
    };
    format!(
        "quantized f32 (packed i8{shape:?} bits=4 (u8[{}] seed=1),
           scales block={scales:?} f16{:?} seed=2, zero_points block={zero_points:?} i8{:?} seed=3)",
        shape.iter().product::<usize>().div_ceil(2),
        counts(scales),
        counts(zero_points)
    )
}

#[test]
fn views_casts_and_scalings_move_into_the_parts() {
    let matrix = quantized(&[64, 6], &[32, 1], &[64, 1]);
    let experts = quantized(&[3, 6, 64], &[1, 1, 16], &[1, 1, 16]);
    let rows = |start| format!("slice axis=0 start={start} length=32 ({matrix})");
    let scaled = |by| format!("mul (broadcast [64, 6] (f32{by} seed=4), {matrix})");
    let beside = |other: String| format!("concat axis=1 ({matrix}, {other})");
    for (weights, depth, block) in [
        (format!("transpose [1, 0] ({matrix})"), 6, [1, 32]),
        (format!("cast f32 (cast f64 ({matrix}))"), 64, [32, 1]),
        (rows(32), 32, [32, 1]),
        (rows(8), 32, [8, 1]),
        (scaled("[1, 6]"), 64, [32, 1]),
        (scaled("[64, 1]"), 64, [1, 1]),
        (beside(quantized(&[64, 4], &[48, 1], &[64, 4])), 64, [16, 1]),
        (beside(quantized(&[64, 3], &[64, 3], &[64, 3])), 64, [32, 1]),
        (
            format!(
                "transpose [1, 0] (reshape [6, 64] (slice axis=0 start=2 length=1 ({experts})))"
            ),
            64,
            [16, 1],
        ),
    ] {
        let found = as_weights(&weights, depth).unwrap_or_else(|| panic!("{weights}"));
        assert_eq!(found.scales().block, block, "{weights}");
        assert_eq!(found.bits(), 4, "{weights}");
    }
}

#[test]
fn a_dequantisation_that_is_spelled_out_becomes_explicit() {
    let spread = |values: &str| format!("broadcast [6, 2, 32] ({values})");
    let (zero, scale) = (
        spread("cast f32 (u8[1, 1, 1] {8})"),
        spread("f32[6, 2, 1] seed=2"),
    );
    let matrix = |floats| format!("transpose [1, 0] (reshape [6, 64] ({floats}))");
    let codes = "cast f32 (u8[6, 2, 32] seed=1)";
    let found = as_weights(&matrix(format!("mul (sub ({codes}, {zero}), {scale})")), 64).unwrap();
    assert_eq!(found.scales().block, [32, 1]);
    assert_eq!(found.zero_points().block, [64, 6]);
    for lookalike in [
        format!("sub (mul ({codes}, {scale}), {zero})"),
        format!("mul (sub ({scale}, {codes}), {scale})"),
        format!("mul (cast f32 (i16[6, 2, 32] seed=1), {scale})"),
    ] {
        assert_eq!(as_weights(&matrix(lookalike), 64), None);
    }
}

#[test]
fn random_views_keep_the_values() {
    const SHAPES: [[usize; 3]; 6] = [
        [4, 6, 8],
        [8, 3, 8],
        [2, 2, 48],
        [1, 12, 16],
        [24, 8, 1],
        [6, 4, 8],
    ];
    let mut explicit = 0;
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let mut shape = SHAPES[random.usize(..SHAPES.len())];
        let blocks = [(); 2].map(|()| shape.map(|_| [1, 1, 2, 3, 4, 99][random.usize(..6)]));
        let mut text = quantized(&shape, &blocks[0], &blocks[1]);
        for _ in 0..3 {
            let (axis, other) = (random.usize(..3), SHAPES[random.usize(..SHAPES.len())]);
            let size = shape[axis];
            text = match random.u8(..5) {
                0 => {
                    shape.rotate_left(1);
                    format!("transpose [1, 2, 0] ({text})")
                }
                1 if shape.iter().product::<usize>() == 192 => {
                    shape = other;
                    format!("reshape {shape:?} ({text})")
                }
                2 => {
                    let (start, step) = (random.usize(..size), [1, 1, 2, -1][random.usize(..4)]);
                    shape[axis] = match step {
                        -1 => start + 1,
                        _ => (size - start).div_ceil(step as usize),
                    };
                    let length = shape[axis];
                    format!("slice axis={axis} start={start} length={length} step={step} ({text})")
                }
                3 => {
                    let second = quantized(&shape, &blocks[1], &blocks[0]);
                    shape[axis] *= 2;
                    format!("concat axis={axis} ({text}, {second})")
                }
                _ if size == 1 => {
                    shape[axis] = 3;
                    format!("broadcast {shape:?} ({text})")
                }
                _ => text,
            };
        }
        let depth = shape[0] * shape[1];
        let weights = format!("reshape [{depth}, {}] ({text})", shape[2]);
        explicit += usize::from(as_weights(&weights, depth).is_some());
    }
    // The others have a reshape that cuts blocks unevenly.
    assert!(explicit > 250, "{explicit}");
}

#[test]
fn siblings_merge_only_with_codes_of_their_own_sign() {
    let signed = quantized(&[64, 6], &[32, 1], &[64, 6]);
    let unsigned = signed.replace("i8", "u8");
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 64]
           %wa = literal {signed}  %wb = literal {unsigned}  %wc = literal {}
           %a = matmul %x, %wa  %b = matmul %x, %wb  %c = matmul %x, %wc
           %y = attention scale=0.5 %a, %b, %c
           return %y"#,
        signed.replace("seed=2", "seed=5")
    );
    let module = rewritten(&merge_sibling_matmuls, &body, F32_TOLERANCE);
    let columns =
        literals(&module).map(|weights| weights.as_quantized().unwrap().codes().shape()[1]);
    assert_eq!(Vec::from_iter(columns), [6, 12]);
}

#[test]
fn a_table_is_gathered_as_its_packed_bytes() {
    let shape = [30, 25, 26];
    for (axis, block, gathers) in [(0, [1, 1, 8], 3), (0, [4, 1, 1], 3), (1, [1, 25, 26], 1)] {
        let body = format!(
            r#"%table = literal {}
               %at = literal i64[2, 3] {{0, -1, 7, 24, -25, 1000}}
               %never = parameter "never" : i64[2, 3]  %zero = sub %never, %never
               %indices = add %at, %zero
               %rows = gather axis={axis} %table, %indices
               return %rows"#,
            quantized(&shape, &block, &block)
        );
        let module = rewritten(&simplify, &body, 0.0);
        assert_eq!(count(&module, "gather"), gathers, "{module}");
        let largest = literals(&module).map(|table| table.count()).max();
        assert_eq!(largest, Some(30 * 25 * 13), "{module}");
        // The kernel that unpacks the codes also dequantises them.
        let fused = fuse(&module, &Unlimited).unwrap();
        let last = &fused[fused.outputs()[0]].op;
        let is_unpacking = matches!(last, Op::Fused(kernel) if kernel.name() == "concat");
        assert!(is_unpacking, "{fused}");
    }
}

/// The most elements that evaluating a constant unpacks or dequantises at once.
fn most_codes(constant: &Constant) -> usize {
    let own = match constant.contents() {
        Contents::Quantized(_) | Contents::Packed { .. } => constant.count(),
        _ => 0,
    };
    let parts = constant.contents().parts();
    parts.into_iter().map(most_codes).fold(own, usize::max)
}

#[test]
fn constant_indices_dequantise_only_their_rows() {
    for indices in ["literal i64[] {3}", "iota i64 5"] {
        let body = format!(
            r#"%table = literal {}  %at = {indices}  %rows = gather axis=0 %table, %at
               return %rows"#,
            quantized(&[600, 64], &[1, 32], &[1, 32])
        );
        let module = rewritten(&simplify, &body, 0.0);
        for literal in literals(&module) {
            assert!(most_codes(literal) <= 5 * 64, "{module}");
        }
    }
}

#[test]
fn an_expert_at_a_constant_index_stays_quantised() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 256]  %experts = literal {}  %at = literal i64[] {{1}}
           %w = gather axis=0 %experts, %at  %y = matmul %x, %w
           return %y"#,
        quantized(&[3, 256, 128], &[1, 32, 1], &[1, 32, 1])
    );
    let module = rewritten(&simplify, &body, F32_TOLERANCE);
    let weights = literals(&module).find_map(Constant::as_quantized);
    assert_eq!(weights.map(Quantized::bits), Some(4), "{module}");
}

#[test]
fn a_cast_there_and_back_keeps_its_rounding() {
    let matrix = quantized(&[64, 6], &[32, 1], &[64, 1]);
    assert_eq!(
        as_weights(&format!("cast f32 (cast bf16 ({matrix}))"), 64),
        None
    );
}
