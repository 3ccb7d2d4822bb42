//! Packed and quantised constants.

use crate::check::check;

fn check_constant(constant: &str, expected: &str) {
    check(&format!("%r = literal {constant}"), expected);
}

#[test]
fn packed_integers_start_at_the_low_bits() {
    let bytes = "(u8[2] {0x8f, 0x72})";
    check_constant(&format!("packed u8[3] bits=4 {bytes}"), "u8[3] {15, 8, 2}");
    check_constant(
        &format!("packed i8[2, 2] bits=4 {bytes}"),
        "i8[2, 2] {-1, -8, 2, 7}",
    );
    check_constant(
        &format!("packed i8[5] bits=2 {bytes}"),
        "i8[5] {-1, -1, 0, -2, -2}",
    );
}

#[test]
fn each_code_takes_the_scale_and_zero_point_of_its_block() {
    check_constant(
        "quantized f32 (i8[2, 1, 3] {1, 2, 3, -4, 5, 6},
           scales block=[1, 1, 2] f16[2, 1, 2] {1.0, 10.0, 100.0, 0.5},
           zero_points block=[2, 1, 1] f32[1, 1, 3] {0.0, 0.5, -1.0})",
        "f32[2, 1, 3] {1.0, 1.5, 40.0, -400.0, 450.0, 3.5}",
    );
    check_constant(
        "quantized f32 (u8[3, 2] {1, 2, 3, 4, 5, 200}, scales block=[2, 2] f32[2, 1] {2.0, -1.0})",
        "f32[3, 2] {2.0, 4.0, 6.0, 8.0, -5.0, -200.0}",
    );
    check_constant(
        "quantized f16 (u8[] {255}, scales block=[] f32[] {9.0})",
        "f16[] {2296.0}",
    );
}

#[test]
fn sums_of_codes_follow_their_axis_and_their_sign() {
    let sums = |axis: usize, codes: &str| format!("reduce sum axes=[{axis}] (cast i32 ({codes}))");
    let signed = "i8[2, 2, 2] {-128, 127, -1, 2, 3, -4, 5, 6}";
    check_constant(&sums(0, signed), "i32[2, 2] {-125, 123, 4, 8}");
    check_constant(&sums(1, signed), "i32[2, 2] {-129, 129, 8, 2}");
    check_constant(&sums(2, signed), "i32[2, 2] {-1, 1, -1, 11}");
    check_constant(&sums(0, "u8[2, 1] {255, 128}"), "i32[1] {383}");
    check_constant(&sums(0, "u8[0, 2] {}"), "i32[2] {0, 0}");
}
