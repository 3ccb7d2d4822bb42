//! Floating point at its edges, where a compiler's liberties show. Every target must give the bits
//! that the reference gives, but for the sign and payload of a NaN.

use std::fmt::Write;
use std::slice::{self, Iter};

use tachylite::DType::{BF16, F16, F32, F64, I32, I64, U32, U64};
use tachylite::compare::Tolerance;
use tachylite::{DType, Target, Tensor};
use tachylite_tests::{assert_agree, compile, expected, only, run, targets};

const FLOATS: [DType; 4] = [F32, F16, BF16, F64];

/// Turns formulas in prefix notation, such as `floor div x 3`, into a module. The name of a type is a
/// cast, and a number has the type of the inputs.
struct Translator {
    dtype: DType,
    length: usize,
    body: String,
    values: usize,
}

impl Translator {
    /// Returns the results of the formulas, or else all their terms, each result last.
    fn module(inputs: &[Tensor], formulas: &[&str], with_terms: bool) -> String {
        let (dtype, length) = (inputs[0].dtype(), inputs[0].shape()[0]);
        let parameter = |name| format!("%{name} = parameter \"{name}\" : {dtype}[{length}]\n");
        let mut translator = Self {
            dtype,
            length,
            body: "xyz".chars().take(inputs.len()).map(parameter).collect(),
            values: 0,
        };
        let mut results = Vec::new();
        for formula in formulas {
            let words = Vec::from_iter(formula.split_whitespace());
            let starts = (0..if with_terms { words.len() } else { 1 }).rev();
            results.extend(starts.map(|start| translator.term(&mut words[start..].iter())));
        }
        format!(
            "module main {{ {} return {} }}",
            translator.body,
            results.join(", ")
        )
    }

    fn term(&mut self, words: &mut Iter<&str>) -> String {
        let word = *words.next().unwrap();
        let (operator, operands) = match word {
            "x" | "y" | "z" => return format!("%{word}"),
            _ if word.parse::<f64>().is_ok() => {
                let number = self.define(&format!("literal {}[1] {{{word}}}", self.dtype));
                return self.define(&format!("broadcast [{}] {number}", self.length));
            }
            _ if word.parse::<DType>().is_ok() => (format!("cast {word}"), 1),
            "add" | "sub" | "mul" | "div" | "rem" | "min" | "max" => (word.to_owned(), 2),
            "equal" | "less" | "less_equal" => (word.to_owned(), 2),
            "select" => (word.to_owned(), 3),
            _ => (word.to_owned(), 1),
        };
        let operands = Vec::from_iter((0..operands).map(|_| self.term(words)));
        self.define(&format!("{operator} {}", operands.join(", ")))
    }

    fn define(&mut self, instruction: &str) -> String {
        self.values += 1;
        writeln!(self.body, "%{} = {instruction}", self.values).unwrap();
        format!("%{}", self.values)
    }
}

fn reference(inputs: &[Tensor], formulas: &[&str]) -> Vec<Tensor> {
    expected(&Translator::module(inputs, formulas, false), inputs)
}

/// The nearest values of a type.
fn rounded(dtype: DType, numbers: Vec<f64>) -> Tensor {
    reference(&[Tensor::vector(numbers)], &[&format!("{dtype} x")]).remove(0)
}

/// Whether a target may flush subnormals. NVIDIA's driver keeps them, though it does not promise to.
fn may_flush(target: &Target) -> bool {
    *target != Target::cpu() && {
        let device = tachylite_vulkan::devices().unwrap().remove(0);
        !device.features.contains(&"subnormals") && !device.driver.starts_with("NVIDIA")
    }
}

/// For each element, whether a formula meets a value that is subnormal in a register, or may have
/// been until it was rounded.
fn meets_subnormals(inputs: &[Tensor], formula: &str) -> Vec<bool> {
    let mut meets = vec![false; inputs[0].shape()[0]];
    // These are done on the bits.
    if inputs[0].dtype() != F64 && ["div x y", "rem x y", "sqrt x"].contains(&formula) {
        return meets;
    }
    for term in expected(&Translator::module(inputs, &[formula], true), inputs) {
        let least = match term.dtype() {
            F64 => f64::MIN_POSITIVE,
            _ => f32::MIN_POSITIVE.into(),
        };
        for (meets, number) in meets.iter_mut().zip(term.to_f64_vec()) {
            *meets |= number != 0.0 && number.abs() <= least;
        }
    }
    meets
}

/// The positions at which two tensors have other bits, and not a NaN each.
fn mismatches(actual: &Tensor, wanted: &Tensor) -> Vec<usize> {
    let size = wanted.dtype().bytes_for(1);
    let bits = (actual.as_bytes().chunks(size)).zip(wanted.as_bytes().chunks(size));
    let numbers = actual.to_f64_vec().into_iter().zip(wanted.to_f64_vec());
    (bits.zip(numbers).enumerate())
        .filter(|(_, (bits, numbers))| {
            bits.0 != bits.1 && !(numbers.0.is_nan() && numbers.1.is_nan())
        })
        .map(|(position, _)| position)
        .collect()
}

/// A line for each formula and target that differs from the reference.
fn differences(inputs: &[Tensor], formulas: &[&str]) -> String {
    let (text, dtype) = (
        Translator::module(inputs, formulas, false),
        inputs[0].dtype(),
    );
    let wanted = expected(&text, inputs);
    let mut report = String::new();
    for target in targets() {
        let outputs = run(&compile(&text, &only(&target)).unwrap(), inputs).unwrap();
        for ((formula, output), wanted) in formulas.iter().zip(&outputs).zip(&wanted) {
            let mut wrong = mismatches(output, wanted);
            if !wrong.is_empty() && may_flush(&target) {
                let is_excused = meets_subnormals(inputs, formula);
                wrong.retain(|&position| !is_excused[position]);
            }
            if let Some(&position) = wrong.first() {
                let element = |tensor: &Tensor| tensor.to_f64_vec()[position];
                report += &format!(
                    "{target}: {dtype} `{formula}` of {:?} is {:?}, not {:?}; {} are wrong\n",
                    Vec::from_iter(inputs.iter().map(element)),
                    element(output),
                    element(wanted),
                    wrong.len()
                );
            }
        }
    }
    report
}

#[track_caller]
fn check(dtypes: &[DType], inputs: impl Fn(DType) -> Vec<Tensor>, formulas: &[&str]) {
    let reports = (dtypes.iter()).map(|&dtype| differences(&inputs(dtype), formulas));
    let report = String::from_iter(reports);
    assert!(report.is_empty(), "\n{report}");
}

/// The bits of a type's fraction, and its greatest exponent.
fn format_of(dtype: DType) -> (i32, i32) {
    match dtype {
        F16 => (10, 15),
        BF16 => (7, 127),
        F32 => (23, 127),
        _ => (52, 1023),
    }
}

fn edges(dtype: DType) -> Vec<f64> {
    let (fraction, exponent) = format_of(dtype);
    let [unit, least, most] = [-fraction, 1 - exponent, exponent].map(|power| 2_f64.powi(power));
    let sizes = [
        [0.0, least * unit, 3.0 * least * unit, least * (1.0 - unit)],
        [least, 0.3, 0.5 - unit / 4.0, 0.5],
        [1.0, 1.0 + unit, 1.5, 2.0 - unit],
        [2.5, 3.0, 0.5 / unit + 0.5, 1.0 / unit + 1.0],
        [most, most * (2.0 - unit), f64::INFINITY, f64::NAN],
    ];
    let signed = sizes.as_flattened().iter().flat_map(|&size| [size, -size]);
    signed.collect()
}

/// Every pair of edges; then pairs of any size, and ones whose quotient is whole or a tie.
fn pairs(dtype: DType) -> Vec<Tensor> {
    let edges = edges(dtype);
    let mut pairs =
        Vec::from_iter((edges.iter()).flat_map(|&x| edges.iter().map(move |&y| (x, y))));
    let mut random = fastrand::Rng::with_seed(1);
    let (_, exponent) = format_of(dtype);
    for _ in 0..4000 {
        let mut number =
            |range: i32| (4.0 * random.f64() - 2.0) * 2_f64.powi(random.i32(-range..range));
        let step = number(3);
        pairs.extend([(number(exponent), number(exponent)), (number(3), step)]);
        let halves = f64::from(random.i32(-300..300)) / 2.0;
        let whole = f64::from(random.i32(1..2000));
        pairs.extend([(halves * step, step), (halves * whole, whole)]);
    }
    let (x, y) = pairs.into_iter().unzip();
    vec![rounded(dtype, x), rounded(dtype, y)]
}

/// Two factors and their rounded product, so that a fused multiply-add leaves a remainder.
fn products(dtype: DType) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(2);
    let mut factor = || {
        rounded(
            dtype,
            (0..2000).map(|_| 40.0 * random.f64() - 20.0).collect(),
        )
    };
    let mut inputs = vec![factor(), factor()];
    inputs.extend(reference(&inputs, &["mul x y"]));
    inputs
}

#[test]
fn arithmetic_is_correctly_rounded() {
    let formulas = ["add x y", "sub x y", "mul x y", "div x y", "sqrt x"];
    check(&FLOATS, pairs, &formulas);
    check(&[F32, F16, BF16], pairs, &["rem x y"]);
    check(&[F32, F64], pairs, &["div x 3", "div x 0.1", "div 7 x"]);
}

/// Quotients lie as little as 2⁻²⁵ of a unit from a tie, which chance would seldom find.
#[test]
fn quotients_next_to_a_tie_are_correctly_rounded() {
    let inputs = |_| {
        let mut random = fastrand::Rng::with_seed(3);
        let mut pairs = Vec::new();
        while pairs.len() < 4000 {
            // A tie of 25 bits times the divisor is then within 3 of a multiple of 2²⁵.
            let divisor = random.u32(1 << 23..1 << 24) | 1;
            let inverse = divisor.wrapping_pow((1 << 23) - 1);
            let tie = inverse.wrapping_mul((random.i32(-3..3) | 1) as u32) % (1 << 25);
            if tie >= 1 << 24 {
                let product = f64::from(tie) * f64::from(divisor);
                pairs.push((product as f32, divisor as f32));
            }
        }
        let (x, y): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        vec![Tensor::vector(x), Tensor::vector(y)]
    };
    check(&[F32], inputs, &["div x y"]);
}

#[test]
fn signs_and_whole_numbers() {
    let formulas = ["neg x", "abs x", "sign x", "floor x", "ceil x", "round x"];
    check(&FLOATS, pairs, &formulas);
}

#[test]
fn comparisons_see_nan_and_infinity() {
    let formulas = [
        "not equal x x",
        "equal abs x inf",
        "not less x y",
        "not less_equal x y",
        "equal sub x x 0",
        "less_equal y y",
        "bool x",
        "select less x y x y",
    ];
    check(&FLOATS, pairs, &formulas);
}

/// Arm's instructions order the two zeros, where the reference takes the first.
#[test]
#[cfg(not(target_arch = "aarch64"))]
fn extremes_keep_nan_and_the_first_zero() {
    let formulas = [
        "min x y",
        "max x y",
        "max x 0",
        "max 0 y",
        "min -0.0 x",
        "min max y 0 1",
        "max x NaN",
        "min x inf",
    ];
    check(&FLOATS, pairs, &formulas);
}

#[test]
fn identities_of_the_reals_are_not_used() {
    let formulas = [
        "mul x 0",
        "add x 0",
        "sub 0 x",
        "sub x x",
        "div x x",
        "div 0 x",
        "div x 0",
        "add y neg y",
    ];
    check(&FLOATS, pairs, &formulas);
    let formulas = [
        "sub add x y y",
        "sub add x 12582912 12582912",
        "mul mul x 1e30 1e-30",
        "add mul y 3 mul y 5",
        "neg sub y x",
    ];
    check(&[F32, F64], pairs, &formulas);
}

#[test]
fn products_are_rounded_before_they_are_added() {
    let formulas = [
        "sub mul x y z",
        "add mul z y x",
        "add mul x 0.1 0.7",
        "div mul x z x",
        "mul sqrt abs x sqrt abs x",
    ];
    check(&[F32, F64], products, &formulas);
}

#[test]
fn steps_see_rounded_operands() {
    let formulas = [
        "floor div x y",
        "ceil div y x",
        "i8 add round div x y 3",
        "u8 add round div x 0.1 128",
        "equal abs mul x y inf",
    ];
    check(&FLOATS, pairs, &formulas);
    let formulas = [
        "sign sub mul x y z",
        "i32 add mul z 3 y",
        "less mul y x z",
        "floor mul div z y 8",
    ];
    check(&FLOATS, products, &formulas);
}

/// A matmul of 16-bit floats is summed in `f32`, where it does not overflow.
#[test]
fn a_matmul_that_overflows_its_type_tests_as_infinite() {
    let text = r#"module main {
        %x = parameter "x" : f16[2, 2]  %y = matmul %x, %x
        %top = literal f16[1, 1] {inf}  %tops = broadcast [2, 2] %top
        %overflows = equal %y, %tops  return %overflows }"#;
    let x = rounded(F16, vec![300.0, 1.0, 1.0, 1.0])
        .reshape([2, 2])
        .unwrap();
    for target in targets() {
        let outputs = run(&compile(text, &only(&target)).unwrap(), slice::from_ref(&x));
        assert_eq!(
            outputs.unwrap()[0].to_f64_vec(),
            [1.0, 0.0, 0.0, 0.0],
            "{target}"
        );
    }
}

/// Where there are cooperative matrices of `bf16`, one kernel then has both 16-bit types.
#[test]
fn a_matmul_in_bf16_is_stored_as_f16() {
    let text = r#"module main {
        %x = parameter "x" : bf16[64, 64]  %y = matmul %x, %x  %z = cast f16 %y  return %z }"#;
    let numbers = (0..64 * 64).map(|index| f64::from(index % 3 - 1));
    let x = rounded(BF16, numbers.collect()).reshape([64, 64]).unwrap();
    assert_agree(text, &[vec![x]], Tolerance::new(0.0, 0.0));
}

#[test]
fn the_mean_of_equal_numbers_is_that_number() {
    let text = r#"module main {
        %x = parameter "x" : f32[1000, 49]  %mean = reduce mean axes=[1] %x  return %mean }"#;
    let wholes = (-499..499).map(|whole| whole as f32);
    let numbers = Vec::from_iter(wholes.chain([f32::INFINITY, f32::NEG_INFINITY]));
    let rows = Vec::from_iter(numbers.iter().flat_map(|&number| [number; 49]));
    let inputs = [Tensor::vector(rows).reshape([1000, 49]).unwrap()];
    for target in targets() {
        let means = run(&compile(text, &only(&target)).unwrap(), &inputs).unwrap();
        assert_eq!(
            mismatches(&means[0], &Tensor::vector(numbers.clone())),
            [0; 0],
            "{target}"
        );
    }
}

/// The edges of every float type, and the ties between their values with a neighbour on each side.
fn near_ties(dtype: DType) -> Vec<Tensor> {
    let mut numbers = vec![1.0001, 2049.0, 70000.0, 1e-8];
    let nudge = 2_f64.powi(-format_of(dtype).0);
    for narrow in [F16, BF16, F32] {
        numbers.extend(edges(narrow));
        let (fraction, exponent) = format_of(narrow);
        for power in 1 - exponent..=exponent {
            let whole = 2_f64.powi(fraction);
            for steps in [0.0, 1.0, whole, whole + 1.0, 2.0 * whole - 1.0] {
                let tie = (steps + 0.5) * 2_f64.powi(power - fraction);
                let near = [tie, tie * (1.0 + nudge), tie * (1.0 - nudge)];
                numbers.extend(near.into_iter().flat_map(|size| [size, -size]));
            }
        }
    }
    numbers.extend(edges(F64));
    vec![rounded(dtype, numbers)]
}

#[test]
fn narrowing_rounds_once_to_nearest_even() {
    check(&FLOATS, near_ties, &["f16 x", "bf16 x", "f32 x", "f64 x"]);
}

#[test]
fn a_cast_there_and_back_is_not_dropped() {
    check(&[F32], near_ties, &["f32 f16 x", "f32 bf16 x", "f32 i32 x"]);
    check(&[F64], near_ties, &["f64 f16 x", "f64 bf16 x", "f64 f32 x"]);
}

#[test]
fn floats_truncate_and_clamp_to_integers() {
    let formulas = [
        "i8 x", "u8 x", "i16 x", "u16 x", "i32 x", "u32 x", "i64 x", "u64 x",
    ];
    check(&FLOATS, near_ties, &formulas);
}

#[test]
fn integers_round_once_to_floats() {
    let inputs = |dtype: DType| {
        let mut numbers = Vec::new();
        for (top, below) in (0..64).flat_map(|top| [1, 8, 11, 24, 53].map(|below| (top, below))) {
            let half = (1_u64 << top) >> below;
            for tie in [1, 3].map(|halves| (1_u64 << top).wrapping_add(halves * half)) {
                let near = [tie, tie.wrapping_add(1), tie.wrapping_sub(1)];
                numbers.extend(
                    near.into_iter()
                        .flat_map(|size| [size, size.wrapping_neg()]),
                );
            }
        }
        reference(&[Tensor::vector(numbers)], &[&format!("{dtype} x")])
    };
    let formulas = [
        "f16 x",
        "bf16 x",
        "f32 x",
        "f64 x",
        "i64 f32 x",
        "i64 f64 x",
        "i32 f32 x",
    ];
    check(&[I32, U32, I64, U64], inputs, &formulas);
}

#[test]
fn functions_have_their_limits() {
    let limits = |dtype| {
        let numbers = vec![0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
        vec![rounded(dtype, numbers)]
    };
    let functions = "rsqrt exp log sin cos atan tanh erf sigmoid gelu gelu_tanh";
    let formulas = Vec::from_iter(functions.split(' ').map(|function| format!("{function} x")));
    check(
        &[F32, F16],
        limits,
        &Vec::from_iter(formulas.iter().map(String::as_str)),
    );
}

#[test]
fn angles_of_any_size_are_reduced_exactly() {
    let mut random = fastrand::Rng::with_seed(4);
    let angle = |power| (4.0 * random.f64() - 2.0) * 2_f64.powi(power % 127);
    let inputs = [rounded(F32, (0..2000).map(angle).collect())];
    let text = Translator::module(&inputs, &["sin x", "cos x"], false);
    assert_agree(&text, &[inputs.to_vec()], Tolerance::new(0.0, 3e-7));
}
