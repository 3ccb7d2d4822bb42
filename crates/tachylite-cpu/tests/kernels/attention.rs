use tachylite_ir::{DType, Scalar, Tensor};

use crate::harness::{FLOATS, Scale, check_at, check_on, tensor};

#[test]
fn any_number_of_queries_and_keys() {
    for (features, values) in [(32, 32), (7, 70), (64, 64)] {
        check_at(
            &format!(
                r#"%q = parameter "q" : f32[2, 3, s0, {features}]
                %k = parameter "k" : f32[2, 3, s1, {features}]
                %v = parameter "v" : f32[2, 3, s1, {values}]
                %y = attention scale=0.7 %q, %k, %v
                return %y"#
            ),
            &[
                [20, 20],
                [1, 1],
                [1, 131],
                [2, 19],
                [0, 4],
                [3, 0],
                [101, 67],
                [7, 700],
            ],
        );
    }
}

#[test]
fn long_sequences_are_cut_into_blocks_of_queries() {
    check_at(
        r#"%q = parameter "q" : f32[1, s0, 8]
        %k = parameter "k" : f32[1, s0, 8]
        %y = attention scale=3 %q, %k, %k
        return %y"#,
        &[[700]],
    );
}

#[test]
fn heads_are_read_and_written_in_place_under_a_mask() {
    for dtype in FLOATS {
        check_at(
            &format!(
                r#"%x = parameter "x" : {dtype}[2, s0, 4, 3, 16]
                %padding = parameter "padding" : {dtype}[2, 1, 1, s0]
                %heads = transpose [3, 0, 2, 1, 4] %x
                %first = slice axis=0 start=0 length=1 %heads
                %second = slice axis=0 start=1 length=1 %heads
                %third = slice axis=0 start=2 length=1 %heads
                %q = reshape [2, 4, s0, 16] %first
                %k = reshape [2, 4, s0, 16] %second
                %v = reshape [2, 4, s0, 16] %third
                %mask = broadcast [2, 4, s0, s0] %padding
                %mixed = attention scale=0.25 %q, %k, %v, %mask
                %y = transpose [0, 2, 1, 3] %mixed
                return %y"#
            ),
            &[[35], [1]],
        );
    }
}

#[test]
fn a_few_queries_read_a_cache_whose_first_keys_are_masked() {
    let shapes = [
        ("q", &[3, 4, 24][..]),
        ("cache", &[300, 3, 24]),
        ("padding", &[1, 1, 300]),
    ];
    let inputs = shapes.map(|(name, shape)| {
        tensor(DType::F32, shape, |index| match (name, index) {
            ("padding", ..150) => Scalar::from_f64(DType::F32, f64::NEG_INFINITY),
            _ => Scalar::from_f64(DType::F32, ((index * index) as f64).sin()),
        })
    });
    check_on(
        r#"%q = parameter "q" : f32[3, 4, 24]
        %cache = parameter "cache" : f32[300, 3, 24]
        %padding = parameter "padding" : f32[1, 1, 300]
        %k = transpose [1, 0, 2] %cache
        %mask = broadcast [3, 4, 300] %padding
        %y = attention scale=2 %q, %k, %k, %mask
        return %y"#,
        &inputs,
        Scale::Largest,
    );
}

#[test]
fn a_row_that_is_wholly_masked() {
    let hidden = f32::NEG_INFINITY;
    let mask = [
        hidden,
        hidden,
        hidden,
        0.0,
        hidden,
        1.0,
        f32::MIN,
        f32::MIN,
        f32::MIN,
    ];
    for flag in ["", "zero_nan_rows"] {
        check_on(
            &format!(
                r#"%mask = parameter "mask" : f32[3, 3]
                %x = literal f32[3, 5] seed=1
                %q = sub %x, %x
                %y = attention scale=1 {flag} %q, %x, %x, %mask
                return %y"#
            ),
            &[Tensor::new([3, 3], mask).unwrap()],
            Scale::Largest,
        );
    }
}
