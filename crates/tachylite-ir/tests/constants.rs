//! Packed and quantised constants: what construction checks, and their text.

use std::collections::HashSet;

use tachylite_ir::{Constant, Contents, Module, Op, Result, Stage};

fn in_module(constant: &str) -> String {
    format!("module main {{ %w = literal {constant} return %w }}")
}

fn literal_of(module: &Module) -> Constant {
    match &module[module.outputs()[0]].op {
        Op::Literal(constant) => constant.clone(),
        other => panic!("{other:?}"),
    }
}

fn parse(constant: &str) -> Result<Constant> {
    Ok(literal_of(&in_module(constant).parse()?))
}

const NIBBLES: &str = "packed i8[2, 5] bits=4 (u8[5] {1, 2, 3, 4, 255})";

#[test]
fn the_text_parses_back_to_an_equal_constant() {
    let texts = [
        NIBBLES.to_owned(),
        format!("quantized f32 ({NIBBLES}, scales block=[1, 4] f16[2, 2] {{1.0, 2.0, 3.0, 4.0}})"),
        format!(
            "quantized f16 ({NIBBLES}, scales block=[2, 5] f32[1, 1] {{0.5}}, \
             zero_points block=[1, 5] packed i8[2, 1] bits=2 (u8[1] {{7}}))"
        ),
    ];
    let mut distinct = HashSet::new();
    for text in &texts {
        let module: Module = in_module(text).parse().unwrap();
        let printed = format!("{module:#}");
        assert!(printed.contains(text), "{printed}");
        distinct.extend([literal_of(&module), literal_of(&printed.parse().unwrap())]);
    }
    assert_eq!(distinct.len(), texts.len());
}

#[test]
fn a_block_that_is_larger_than_the_tensor_is_the_whole_tensor() {
    let with = |block| {
        parse(&format!(
            "quantized f32 ({NIBBLES}, scales {block} f32[2, 1] seed=1)"
        ))
    };
    assert_eq!(
        with("block=[1, 5]").unwrap(),
        with("block=[1, 32]").unwrap()
    );
}

#[test]
fn parts_that_do_not_fit_are_refused() {
    let quantized = |parts: &str| format!("quantized f32 ({NIBBLES}, scales {parts})");
    let one = "scales block=[2] f32[1] {1.0}";
    for (text, reason) in [
        ("packed u8[5] bits=4 (u8[2] seed=1)".into(), "does not hold"),
        ("packed u8[4] bits=3 (u8[2] seed=1)".into(), "does not hold"),
        ("packed u8[4] bits=0 (u8[2] seed=1)".into(), "does not hold"),
        (
            "packed f32[4] bits=4 (u8[2] seed=1)".into(),
            "does not hold",
        ),
        ("packed u8[4] bits=4 (i8[2] seed=1)".into(), "does not hold"),
        (quantized("block=[1, 4] f32[2, 1] seed=1"), "for each block"),
        (quantized("block=[1, 0] f32[2, 1] seed=1"), "for each block"),
        (quantized("block=[1] f32[2] seed=1"), "for each block"),
        (quantized("block=[2, 5] i8[1, 1] seed=1"), "scales of i8"),
        (
            quantized("block=[2, 5] f32[1, 1] seed=1, zero_points block=[2, 5] u8[2, 1] seed=1"),
            "the zero points u8[2, 1]",
        ),
        (
            format!("quantized f32 (i16[2] seed=1, {one})"),
            "codes of i16",
        ),
        (format!("quantized i32 (i8[2] seed=1, {one})"), "i32 cannot"),
        (
            format!("quantized f32 (i8[0] {{}}, {one})"),
            "cannot be empty",
        ),
    ] {
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(reason), "{text}: {error}");
    }
}

#[test]
fn codes_are_as_narrow_as_their_form_or_their_bytes_show() {
    let masked = |dtype| format!("and ({dtype}[2] {{100, 1}}, broadcast [2] ({dtype}[1] {{15}}))");
    let shifted = |by| format!("shift_right (u8[2] {{200, 1}}, broadcast [2] (u8[1] {{{by}}}))");
    for (codes, bits) in [
        ("packed u8[2] bits=2 (u8[1] {255})", 2),
        ("u8[2] {0, 15}", 4),
        ("u8[2] {0, 16}", 8),
        ("i8[2] {-8, 7}", 4),
        ("i8[2] {-9, 7}", 8),
        ("i8[2] {-8, 8}", 8),
        ("concat axis=0 (u8[1] {1}, u8[1] {16})", 8),
        (&masked("u8"), 4),
        (&masked("i8"), 8),
        (&shifted(4), 4),
        (&shifted(3), 8),
    ] {
        let text = format!("quantized f32 ({codes}, scales block=[2] f32[1] {{1.0}})");
        let constant = parse(&text).unwrap();
        assert_eq!(constant.as_quantized().unwrap().bits(), bits, "{codes}");
    }
}

#[test]
fn a_saved_stage_shares_the_bytes_of_the_codes() {
    let text = "constants [u8[4], packed u8[2, 4] bits=4 ($0), f16[2, 1],
                           quantized f32 ($1, scales block=[1, 4] $2)]
                hints [] symbols 0 inputs [] definitions [] guards []
                module main { %w = literal $3 return %w }";
    let elements = [[1, 2, 3, 4], [0, 60, 0, 64]].map(|bytes| bytes.to_vec().into());
    let stage = Stage::from_text(text, elements.to_vec()).unwrap();
    let (text, saved) = stage.to_text().unwrap();
    let again = literal_of(&Stage::from_text(&text, saved).unwrap().module);
    assert_eq!(again, literal_of(&stage.module));
    let bytes = again.as_quantized().unwrap().codes().contents().parts()[0];
    assert!(
        matches!(bytes.contents(), Contents::Stored(own) if own.as_ptr() == elements[0].as_ptr())
    );
}
