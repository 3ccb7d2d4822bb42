//! Tests are text: instructions, and the values worked out for them from the definitions.

use tachylite_ir::{Module, Result, Scalar, Sizes, Tensor};

/// Runs a module without parameters, with `s0` = 2 and `s1` = 0.
pub fn run(text: &str) -> Result<Vec<Tensor>> {
    let module: Module = text.parse().unwrap_or_else(|error| panic!("{error}"));
    tachylite_ref::run(&module, &[], &Sizes(vec![2, 0]))
}

/// Checks the last of some instructions, which is named `%r`, against a literal. Zeros must have the
/// same sign, and any NaN matches any other.
#[track_caller]
pub fn check(instructions: &str, expected: &str) {
    let text = format!("module m {{ {instructions} %e = literal {expected} return %r, %e }}");
    let results = run(&text).unwrap();
    let shown = |tensor: &Tensor| {
        let elements = Scalar::elements_of(tensor).map(|element| element.to_string());
        (
            tensor.dtype(),
            tensor.shape().to_vec(),
            elements.collect::<Vec<_>>(),
        )
    };
    assert_eq!(shown(&results[0]), shown(&results[1]), "{instructions}");
}

/// Checks one operator on literals.
#[track_caller]
pub fn check_op(op: &str, inputs: &[&str], expected: &str) {
    let literal = |(index, input)| format!("%{index} = literal {input} ");
    let literals: String = inputs.iter().enumerate().map(literal).collect();
    let names: Vec<_> = (0..inputs.len()).map(|index| format!("%{index}")).collect();
    check(
        &format!("{literals} %r = {op} {}", names.join(", ")),
        expected,
    );
}
