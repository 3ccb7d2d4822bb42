//! Short texts that stand for exponentially much. Without the limits these tests would never end.

use tachylite_ir::{Dim, ErrorKind, Module, Result, Sizes, Stage, Symbol};

const SIGNATURE: &str = "hints [] symbols 0 inputs [] definitions [] guards []";

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, reason: &str) {
    let error = outcome.err().expect("a refusal");
    assert!(error.to_string().contains(reason), "{error}");
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

/// Modules of which each uses the one before it twice.
fn doubling(levels: usize) -> String {
    let level = |level: usize| {
        format!(
            "module m{} {{ %c = parameter \"c\" : bool[] %t = if then=@m{level} else=@m{level} %c, %c
             %r = get_tuple_elem 0 %t return %r }}\n",
            level + 1
        )
    };
    let first = "module m0 { %c = parameter \"c\" : bool[] return %c }\n".to_owned();
    first + &String::from_iter((0..levels).map(level))
}

#[test]
fn modules_repeat_only_so_much() {
    doubling(17).parse::<Module>().unwrap();
    assert_refused(doubling(18).parse::<Module>(), "over 262144 times");
    let stage = format!("constants [] {SIGNATURE} {}", doubling(47));
    assert_refused(Stage::from_text(&stage, Vec::new()), "used more than once");
}

#[test]
fn lazy_constants_repeat_only_so_much() {
    let stage = |levels: usize| {
        let sums =
            String::from_iter((0..levels).map(|level| format!(", add (${level}, ${level})")));
        let main = format!("module main {{ %w = literal ${levels} return %w }}");
        let text = format!("constants [u8[]{sums}] {SIGNATURE} {main}");
        Stage::from_text(&text, vec![vec![1].into()])
    };
    stage(12).unwrap();
    assert_refused(stage(200), "used more than once");
}

#[test]
fn a_size_has_a_formula_of_only_so_many_parts() {
    let parse = |count: usize, form: &dyn Fn(usize) -> String, separator: &str| {
        let dims = Vec::from_iter((0..count).map(form)).join(separator);
        format!("module main {{ %x = parameter \"x\" : f32[{dims}] return %x }}").parse::<Module>()
    };
    let sum = |number| format!("div(s{number} + 1, 1)");
    for separator in ["*", ", "] {
        parse(8, &sum, separator).unwrap();
        assert_refused(parse(60, &sum, separator), "the formula of a size");
    }
    let symbol = |number| format!("s{number}");
    parse(20_000, &symbol, " + ").unwrap();
    assert_refused(parse(40_000, &symbol, " + "), "over 65536 terms");
    assert_refused(parse(300, &symbol, "*"), "over 256");
}

#[test]
fn what_comes_of_too_long_a_dim_has_no_value() {
    let size = Dim::from(Symbol(0));
    let steps: [fn(Dim) -> Dim; 3] = [
        |dim| &dim * &dim,
        |dim| dim.minimum(&dim * 2 - 1),
        |dim| dim.div_floor(Symbol(1)),
    ];
    for step in steps {
        let long = (0..300).fold(size.clone(), |dim, _| step(dim));
        let others = [
            &long - &long,
            &long * Dim::ZERO,
            long.maximum(&long),
            long.div_floor(2),
        ];
        for dim in others
            .into_iter()
            .chain([[long.clone(), size.clone()].iter().sum()])
        {
            assert_refused(dim.evaluate(&Sizes(vec![1, 1])), "the formula of a size");
        }
        assert_eq!(long.div_exact(&size), None);
    }
}

#[test]
fn a_long_division_is_given_up() {
    let power: Dim = [Symbol(0); 40].into_iter().product();
    let divisor: Dim = (0..40).map(Symbol).sum();
    assert_eq!(power.div_exact(&divisor), None);
}
