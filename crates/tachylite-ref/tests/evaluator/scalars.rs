//! The scalar operators, at their edges.

use std::f64::consts::{E, FRAC_PI_4, LN_2};

use crate::check::{check_op, run};

#[test]
fn float_functions() {
    let cases = [
        ("sqrt", 2.25, 1.5),
        ("rsqrt", 4.0, 0.5),
        ("exp", 1.0, E),
        ("log", 2.0, LN_2),
        ("sin", 1.0, 0.841_470_984_8),
        ("cos", 1.0, 0.540_302_305_9),
        ("atan", 1.0, FRAC_PI_4),
        ("tanh", LN_2, 0.6),
        ("erf", 1.0, 0.842_700_792_9),
        ("sigmoid", LN_2, 2.0 / 3.0),
        ("sigmoid", -1000.0, 0.0),
        ("gelu", 1.0, 0.841_344_746_1),
        ("gelu", -2.0, -0.045_500_263_9),
        ("gelu_tanh", 1.0, 0.841_191_990_6),
    ];
    for (op, input, expected) in cases {
        let text = format!("module m {{ %x = literal f64[] {{{input}}} %r = {op} %x return %r }}");
        let actual = run(&text).unwrap()[0].to_f64_vec()[0];
        assert!(
            (actual - expected).abs() < 1e-10,
            "{op}({input}) = {actual}"
        );
    }
}

#[test]
fn rounding_and_signs() {
    let x = ["f32[5] {-2.5, -0.5, 0, 1.5, NaN}"];
    check_op("floor", &x, "f32[5] {-3, -1, 0, 1, NaN}");
    check_op("ceil", &x, "f32[5] {-2, -0.0, 0, 2, NaN}");
    check_op("round", &x, "f32[5] {-2, -0.0, 0, 2, NaN}");
    check_op("sign", &x, "f32[5] {-1, -1, 0, 1, NaN}");
    check_op("abs", &x, "f32[5] {2.5, 0.5, 0, 1.5, NaN}");
    check_op("neg", &x, "f32[5] {2.5, 0.5, -0.0, -1.5, NaN}");
}

#[test]
fn float_pairs() {
    let pairs = ["f16[4] {-7, 1, NaN, 2}", "f16[4] {2, NaN, 0, 2}"];
    check_op("sub", &pairs, "f16[4] {-9, NaN, NaN, 0}");
    check_op("div", &pairs, "f16[4] {-3.5, NaN, NaN, 1}");
    check_op("rem", &pairs, "f16[4] {-1, NaN, NaN, 0}");
    check_op("pow", &pairs, "f16[4] {49, 1, 1, 4}");
    check_op("min", &pairs, "f16[4] {-7, NaN, NaN, 2}");
    check_op("max", &pairs, "f16[4] {2, NaN, NaN, 2}");
    check_op("equal", &pairs, "bool[4] {false, false, false, true}");
    check_op("less", &pairs, "bool[4] {true, false, false, false}");
    check_op("less_equal", &pairs, "bool[4] {true, false, false, true}");
}

#[test]
fn integers_wrap() {
    let pairs = ["i8[4] {-128, -7, 100, 5}", "i8[4] {-1, 2, 100, 0}"];
    check_op("add", &pairs, "i8[4] {127, -5, -56, 5}");
    check_op("mul", &pairs, "i8[4] {-128, -14, 16, 0}");
    check_op("div", &pairs, "i8[4] {-128, -3, 1, 0}");
    check_op("rem", &pairs, "i8[4] {0, -1, 0, 0}");
    check_op("abs", &pairs[..1], "i8[4] {-128, 7, 100, 5}");
    check_op("neg", &["u8[2] {0, 1}"], "u8[2] {0, 255}");
    let largest = "u64[] {18446744073709551615}";
    check_op("mul", &[largest, largest], "u64[] {1}");
    let powers = [
        "i32[6] {3, 2, -1, -1, 0, 2}",
        "i32[6] {4, -1, -3, -2, -1, 32}",
    ];
    check_op("pow", &powers, "i32[6] {81, 0, -1, 1, 0, 0}");
}

#[test]
fn bits() {
    let shifts = ["i8[4] {-8, -8, 3, 3}", "i8[4] {1, 8, -1, 6}"];
    check_op("shift_left", &shifts, "i8[4] {-16, 0, 0, -64}");
    check_op("shift_right", &shifts, "i8[4] {-4, -1, 0, 0}");
    check_op("xor", &["u8[] {12}", "u8[] {10}"], "u8[] {6}");
    check_op("not", &["u8[] {12}"], "u8[] {243}");
    let truths = ["bool[2] {true, false}", "bool[2] {true, true}"];
    check_op("not", &truths[..1], "bool[2] {false, true}");
    check_op("and", &truths, truths[0]);
    check_op("or", &truths, truths[1]);
    check_op(
        "select",
        &[truths[0], "i64[2] {1, 2}", "i64[2] {3, 4}"],
        "i64[2] {1, 4}",
    );
    check_op("bit_cast u32", &["f32[] {1}"], "u32[] {0x3f800000}");
}

#[test]
fn casts_clamp_floats_and_wrap_integers() {
    let floats = ["f32[5] {-1.9, 0.5, 300, NaN, -inf}"];
    check_op("cast i8", &floats, "i8[5] {-1, 0, 127, 0, -128}");
    check_op("cast u64", &floats, "u64[5] {0, 0, 300, 0, 0}");
    check_op(
        "cast bool",
        &["f32[3] {-0.0, 0.1, NaN}"],
        "bool[3] {false, true, true}",
    );
    check_op("cast u8", &["i32[2] {-1, 257}"], "u8[2] {255, 1}");
    check_op("cast bool", &["i32[2] {256, 0}"], "bool[2] {true, false}");
    check_op(
        "cast f16",
        &["f32[3] {2049, 2051, 65520}"],
        "f16[3] {2048, 2052, inf}",
    );
}

/// Each input is just past a tie, by less than the next wider type can hold.
#[test]
fn casts_round_once() {
    check_op(
        "cast f16",
        &["f64[2] {2049.0000000001, 1e300}"],
        "f16[2] {2050, inf}",
    );
    check_op(
        "cast bf16",
        &["f64[2] {-257.0000000001, 1e-300}"],
        "bf16[2] {-258, 0}",
    );
    check_op(
        "cast f32",
        &["i64[] {0x4000004000000001}"],
        "f32[] {0x5e800001}",
    );
}
