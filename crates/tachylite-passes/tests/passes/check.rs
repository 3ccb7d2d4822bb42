//! A test is a module as text. What a pass makes of it is verified, run, and compared with a
//! snapshot.

use fastrand::Rng;
use tachylite_graphs::small_numbers;
use tachylite_ir::{Module, Result, Sizes, Tensor, verify};

/// The sizes of `s0` and `s1` that results are compared at.
const SIZES: [[i64; 2]; 2] = [[2, 3], [5, 4]];

/// Compares what a pass makes of a module's body with the snapshot that is named after the test.
macro_rules! snapshot {
    ($pass:expr, $body:expr $(,)?) => {
        let body = $body.to_string();
        let rewritten = $crate::check::rewritten(&$pass, &body, $crate::check::F32_TOLERANCE);
        insta::with_settings!({ omit_expression => true }, { insta::assert_snapshot!(rewritten) });
    };
}
pub(crate) use snapshot;

/// Of an output's largest value.
pub const F32_TOLERANCE: f64 = 2e-6;

pub fn parse(body: &str) -> Module {
    let text = format!("module main {{ {body} }}");
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

/// What a pass makes of a module's body, once it is known to give the same results.
#[track_caller]
pub fn rewritten(pass: &dyn Fn(&Module) -> Result<Module>, body: &str, tolerance: f64) -> Module {
    let original = parse(body);
    let rewritten = pass(&original).unwrap();
    verify(&rewritten).unwrap();
    let mut random = Rng::with_seed(0);
    for sizes in SIZES.map(|sizes| Sizes(sizes.into())) {
        let inputs = original.parameter_types().map(|(_, ty)| {
            small_numbers(&mut random, ty.dtype, &ty.shape.evaluate(&sizes).unwrap())
        });
        let inputs: Vec<_> = inputs.collect();
        let [actual, expected] = [&rewritten, &original]
            .map(|module| tachylite_ref::run(module, &inputs, &sizes).unwrap());
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.iter().zip(&expected) {
            assert!(
                is_close(actual, expected, tolerance),
                "{actual:?} is not {expected:?} in {rewritten}"
            );
        }
    }
    rewritten
}

pub fn is_close(actual: &Tensor, expected: &Tensor, tolerance: f64) -> bool {
    let (found, wanted) = (actual.to_f64_vec(), expected.to_f64_vec());
    let largest = wanted.iter().fold(0.0, |largest, x| x.abs().max(largest));
    (actual.dtype(), actual.shape()) == (expected.dtype(), expected.shape())
        && (found.iter().zip(&wanted)).all(|(x, y)| (x - y).abs() <= tolerance * largest)
}

/// The instructions that make `%name` one `f32` throughout a shape, such as `s0, 4`.
pub fn splat(name: &str, number: &str, shape: &str) -> String {
    let ones = vec!["1"; shape.split(',').count()].join(", ");
    format!("%{name}_1 = literal f32[{ones}] {{{number}}} %{name} = broadcast [{shape}] %{name}_1")
}

/// How many instructions of a module have this operator.
pub fn count(module: &Module, operator: &str) -> usize {
    let has_it =
        |(_, instruction): &(_, &tachylite_ir::Instruction)| instruction.op.name() == operator;
    module.iter().filter(has_it).count()
}
