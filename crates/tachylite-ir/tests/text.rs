//! The text form, from outside.

use tachylite_ir::{Dim, Module, Op, Scalar, Symbol, verify};

const OPERATORS: &str = include_str!("text/operators.tir");

fn parse(text: &str) -> Module {
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

fn error_of(text: &str) -> String {
    text.parse::<Module>().unwrap_err().to_string()
}

#[test]
fn the_abridged_form_is_terse() {
    insta::assert_snapshot!(parse(OPERATORS));
}

#[test]
fn the_complete_form_parses_back() {
    let module = parse(OPERATORS);
    verify(&module).unwrap();
    let again = parse(&format!("{module:#}"));
    assert_eq!(again, module);
    let origins = |module: &Module| -> Vec<_> {
        (module.iter().filter_map(|(_, line)| line.origin.clone())).collect()
    };
    assert_eq!(origins(&module).len(), 3);
    assert_eq!(origins(&again), origins(&module));
}

#[test]
fn replacing_a_symbol_reaches_every_attribute() {
    let renumber = |Symbol(number)| Some(Dim::from(Symbol(number + 10)));
    let replaced = parse(OPERATORS).map_dims(&|dim| dim.substitute(&renumber));
    let renamed = parse(&OPERATORS.replace("s1", "s11").replace("s0", "s10"));
    assert_eq!(replaced, renamed);
    assert!(replaced.symbols().into_iter().eq([Symbol(10), Symbol(11)]));
}

#[test]
fn every_half_float_keeps_its_bits() {
    for dtype in ["f16", "bf16"] {
        let bits: Vec<_> = (0..=u16::MAX).map(|bits| format!("{bits:#x}")).collect();
        let module = parse(&format!(
            "module main {{ %all = literal {dtype}[65536] {{{}}} return %all }}",
            bits.join(", ")
        ));
        assert!(parse(&format!("{module:#}")) == module);
    }
}

#[test]
fn seeded_literals_are_small_varied_and_repeatable() {
    let elements = |seed: u64| {
        let module = parse(&format!(
            "module m {{ %w = literal f32[4096] seed={seed} return %w }}"
        ));
        let Op::Literal(constant) = &module[module.outputs()[0]].op else {
            panic!("not a literal");
        };
        Scalar::elements_of(&constant.stored().unwrap().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(elements(1), elements(1));
    assert_ne!(elements(1)[1..], elements(2)[..4095]);
    assert!(elements(1).iter().all(|value| value.to_f64().abs() <= 1.0));
    let distinct: std::collections::HashSet<_> = elements(1).into_iter().collect();
    assert_eq!(distinct.len(), 256);
}

#[test]
fn errors_give_a_place_and_a_cause() {
    let lines = [
        "%y = frobnicate %x",
        "%y = neg %z",
        "%x = neg %x",
        "%y = neg %x : f32[3]",
        "%y = reshape [5] %x",
        "%y = literal f32[64] {...}",
        "%y = literal f32[2] {1.0}",
        "%y = literal u8[] {256}",
        "%y = literal f32[4611686018427387904] seed=1",
        "%y = pad padding=[1:1] value=true %x",
        "%y = window_reduce max size=[2] stride=[1, 1] %x",
        "%y = reduce median axes=[0] %x",
        "%y = loop @missing %x",
        "%y = parameter \"open : f32[]",
        "%y = fused %x over [2] { $0 = load 1 store $0 }",
    ];
    let errors = lines.map(|line| {
        error_of(&format!(
            "module m {{\n  %x = parameter \"x\" : f32[2]\n  {line}\n  return\n}}"
        ))
    });
    insta::assert_snapshot!(errors.join("\n"));
}

#[test]
fn nesting_is_bounded() {
    for (start, opening) in [
        ("dim_value ", "min(1, "),
        ("literal ", "neg ("),
        ("", "literal "),
    ] {
        let text = format!("module m {{ %x = {start}{}", opening.repeat(10_000));
        assert!(error_of(&text).ends_with("the text nests too deeply"));
    }
    let call = |n: usize| format!("module m{} {{ %r = run_on_target 0 @m{n} return }}", n + 1);
    let chain: String = (0..100).map(call).collect();
    assert!(
        error_of(&format!("module m0 {{ return }} {chain}")).ends_with("modules nest too deeply")
    );
}

#[test]
fn damaged_text_is_refused_or_round_trips() {
    let mut random = fastrand::Rng::with_seed(0);
    let original: Vec<char> = OPERATORS.chars().collect();
    for _ in 0..1000 {
        let mut text = original.clone();
        let position = random.usize(..text.len());
        match random.u8(..3) {
            0 => text.truncate(position),
            1 => drop(text.remove(position)),
            _ => text[position] = original[random.usize(..original.len())],
        }
        match String::from_iter(text).parse::<Module>() {
            Ok(module) => assert_eq!(parse(&format!("{module:#}")), module),
            Err(error) => assert!(error.to_string().starts_with("line "), "{error}"),
        }
    }
}
