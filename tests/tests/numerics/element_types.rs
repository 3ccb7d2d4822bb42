//! Every element type at every vector width, on every target: transfers, sums and matmuls.
//!
//! All results are exact, so the width may change nothing but the kernel.
//!
//! Autotuning builds two dozen pipelines, which is slow on a software device. By default only
//! two types are autotuned; `--include-ignored` does every type at every width.

use fastrand::Rng;
use tachylite::compare::{Tolerance, ordered};
use tachylite::{DType, Options, Reason, Session, Target, Tensor, bf16, f16};
use tachylite_tests::{
    assert_gives, compile, expected, gpu, only, run, small_numbers, targets, values,
};

const WIDTHS: [usize; 5] = [1, 2, 4, 8, 16];

/// A program, its inputs, and what the reference makes of them.
struct Trial {
    text: String,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Trial {
    /// Each input is the parameter of its name.
    fn new(inputs: Vec<(&str, Tensor)>, instructions: &str) -> Self {
        let declare = |(name, tensor): &(&str, Tensor)| {
            let (dtype, shape) = (tensor.dtype(), tensor.shape());
            format!("%{name} = parameter {name:?} : {dtype}{shape:?}\n")
        };
        let parameters: String = inputs.iter().map(declare).collect();
        let text = format!("module main {{ {parameters} {instructions} }}");
        let inputs: Vec<_> = inputs.into_iter().map(|(_, tensor)| tensor).collect();
        Self {
            outputs: expected(&text, &inputs),
            text,
            inputs,
        }
    }

    fn check(&self, target: &Target) {
        if lacks(target, self.inputs[0].dtype()) {
            return self.check_detour(target);
        }
        let session = compile(&self.text, &only(target)).unwrap();
        assert_gives(&session, &self.inputs, &self.outputs, Tolerance::EXACT);
    }

    /// A type that the device lacks goes to the CPU, and the plan says so.
    fn check_detour(&self, target: &Target) {
        let options = Options::new().targets([target.clone(), Target::cpu()]);
        let session = compile(&self.text, &options).unwrap();
        for (actual, wanted) in run(&session, &self.inputs)
            .unwrap()
            .iter()
            .zip(&self.outputs)
        {
            ordered(actual, wanted, Tolerance::EXACT).unwrap();
        }
        let plan = session.plans().remove(0);
        assert_eq!(plan.fallbacks()[0].reason, Reason::Unsupported);
    }
}

/// Whether a target refuses a type, which only a GPU may, and only `f64`.
fn lacks(target: &Target, dtype: DType) -> bool {
    let text = r#"module main { %x = parameter "x" : f64[2] %y = neg %x return %y }"#;
    let input = || values(&[Tensor::vector([0.0_f64; 2])]);
    let prepare = |session: Session| session.prepare(&input());
    target.is_gpu()
        && dtype == DType::F64
        && compile(text, &only(target)).and_then(prepare).is_err()
}

/// A tensor whose elements are drawn from those of a vector.
fn drawn(random: &mut Rng, from: &Tensor, shape: &[usize]) -> Tensor {
    let choices: Vec<_> = from.as_bytes().chunks(from.dtype().bytes_for(1)).collect();
    let elements = (0..shape.iter().product()).map(|_| choices[random.usize(..choices.len())]);
    Tensor::from_bytes(from.dtype(), shape, &elements.collect::<Vec<_>>().concat()).unwrap()
}

/// The smallest case, whole vectors, a size that no width divides, and views that start off one.
fn sums(extremes: &Tensor, operator: &str) -> Trial {
    let random = &mut Rng::with_seed(1);
    let inputs = [("a", [4, 4]), ("b", [4, 4]), ("c", [3, 64]), ("d", [3, 64])];
    let inputs = inputs.into_iter().chain([("e", [3, 37]), ("f", [3, 37])]);
    let inputs = inputs.map(|(name, shape)| (name, drawn(random, extremes, &shape)));
    let instructions = format!(
        "%small = {operator} %a, %b
         %whole = {operator} %c, %d
         %ragged = {operator} %e, %f
         %left = slice axis=1 start=1 length=32 %c
         %right = slice axis=1 start=3 length=32 %e
         %misaligned = {operator} %left, %right
         return %small, %whole, %ragged, %misaligned"
    );
    Trial::new(inputs.collect(), &instructions)
}

/// Integers wrap, whatever the order of a sum. Extreme floats would not add up exactly, so they are
/// only moved about by a permutation matrix, and the other matmuls are of small numbers.
fn matmuls(finite: &Tensor) -> Trial {
    let (random, dtype) = (&mut Rng::with_seed(2), finite.dtype());
    let mut matrix = |shape: [usize; 2]| match dtype.is_float() {
        true => small_numbers(random, dtype, &shape),
        false => drawn(random, finite, &shape),
    };
    let mut inputs = vec![("c", matrix([5, 37])), ("d", matrix([37, 19]))];
    inputs.extend([("e", matrix([16, 48])), ("f", matrix([32, 32]))]);
    inputs.push(("a", drawn(random, finite, &[4, 4])));
    let accumulator = match dtype.is_integer() && dtype.bits() < 32 {
        true => DType::I32,
        false => dtype.accumulator(),
    };
    let instructions = format!(
        "%p = literal u8[4, 4] {{0, 1, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0}}
         %permutation = cast {dtype} %p
         %small = matmul %a, %permutation
         %ragged = matmul accumulator={accumulator} %c, %d
         %view = slice axis=1 start=1 length=32 %e
         %misaligned = matmul %view, %f
         return %small, %ragged, %misaligned"
    );
    Trial::new(inputs, &instructions)
}

fn check_autotuned_matmul(gpu: &Target, dtype: DType, width: usize) {
    println!("{dtype} at width {width}");
    let random = &mut Rng::with_seed(3);
    let [left, right] = [[21, 48], [48, 32]].map(|shape| small_numbers(random, dtype, &shape));
    let trial = Trial::new(
        vec![("a", left), ("b", right)],
        "%y = matmul %a, %b return %y",
    );
    trial.check(&gpu.clone().vector_width(width).tune(true));
}

fn widths(dtype: DType) -> &'static [usize] {
    &WIDTHS[..if dtype.bits() == 64 { 2 } else { WIDTHS.len() }]
}

/// To the device and back, with and without a kernel in between, bit for bit.
fn check_transfers(target: &Target, extremes: &Tensor) {
    let tensor = drawn(&mut Rng::with_seed(0), extremes, &[3, 37]);
    let trial = Trial::new(vec![("x", tensor.clone())], "return %x");
    let session = compile(&trial.text, &only(target)).unwrap();
    assert_eq!(run(&session, &trial.inputs).unwrap(), trial.inputs);
    if target.is_gpu() {
        assert_eq!(
            session.upload(0, &tensor).unwrap().download().unwrap(),
            tensor
        );
    }
}

/// `extremes` has the type's special values, and `finite` those of them that are.
fn check_type(extremes: &Tensor, finite: &Tensor) {
    let dtype = extremes.dtype();
    let mut trials = vec![sums(
        extremes,
        if dtype == DType::Bool { "xor" } else { "add" },
    )];
    trials.extend((dtype != DType::Bool).then(|| matmuls(finite)));
    for target in targets() {
        for &width in widths(dtype) {
            println!("{target} at width {width}");
            let target = target.clone().vector_width(width);
            if !lacks(&target, dtype) {
                check_transfers(&target, extremes);
            }
            trials.iter().for_each(|trial| trial.check(&target));
        }
    }
}

macro_rules! integers {
    ($($name:ident: $integer:ty),*) => {$(
        #[test]
        fn $name() {
            let (lowest, highest) = (<$integer>::MIN, <$integer>::MAX);
            let extremes = Tensor::vector([lowest, lowest + 1, 0, 1, !0, highest / 2 + 1, highest]);
            check_type(&extremes, &extremes);
        }
    )*};
}

macro_rules! floats {
    ($($name:ident: $float:ty),*) => {$(
        #[test]
        fn $name() {
            type Float = $float;
            let one = Float::from(1_u8);
            // Some devices flush what is below the smallest normal number, so none arises.
            let finite = [Float::MIN, -one, Float::from(0_u8), Float::MIN_POSITIVE, one, Float::MAX];
            let others = [Float::INFINITY, Float::NEG_INFINITY, Float::NAN];
            check_type(&Tensor::vector([&finite[..], &others].concat()), &Tensor::vector(finite));
        }
    )*};
}

integers!(of_u8: u8);
floats!(of_f16: f16);

/// Drivers have got 64-bit division wrong, and they treat a constant divisor apart.
#[test]
fn large_integers_divide_exactly() {
    const COUNT: usize = 1024;
    let random = &mut Rng::with_seed(4);
    for dtype in [DType::I64, DType::U64] {
        let mut of_any_length = || {
            let numbers = (0..COUNT).map(|_| (random.i64(..) >> random.u32(..64)).to_le_bytes());
            Tensor::from_bytes(dtype, [COUNT], &numbers.collect::<Vec<_>>().concat()).unwrap()
        };
        let inputs = vec![("x", of_any_length()), ("y", of_any_length())];
        let instructions = format!(
            "%c = literal {dtype}[1] {{224}}  %small = broadcast [{COUNT}] %c
             %d = literal {dtype}[1] {{1000000000039}}  %large = broadcast [{COUNT}] %d
             %0 = div %x, %y  %1 = div %x, %small  %2 = div %x, %large
             %3 = rem %x, %y  %4 = rem %x, %small  %5 = rem %x, %large
             return %0, %1, %2, %3, %4, %5"
        );
        let trial = Trial::new(inputs, &instructions);
        targets().iter().for_each(|target| trial.check(target));
    }
}

/// Where there are several drivers, `cargo xtask test` runs these with the first.
mod one_driver {
    use super::*;

    integers!(of_i8: i8, of_i16: i16, of_i32: i32, of_i64: i64);
    integers!(of_u16: u16, of_u32: u32, of_u64: u64);
    floats!(of_bf16: bf16, of_f32: f32, of_f64: f64);

    #[test]
    fn of_bool() {
        let both = Tensor::vector([false, true]);
        check_type(&both, &both);
    }

    #[test]
    fn autotuned_matmuls() {
        let Some(gpu) = gpu() else { return };
        check_autotuned_matmul(&gpu, DType::F32, 4);
        check_autotuned_matmul(&gpu, DType::I8, 16);
    }
}

#[test]
#[ignore = "takes several minutes on a software device"]
fn every_autotuned_matmul_on_hardware() {
    let Some(gpu) = gpu() else { return };
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::Bool) {
        for &width in widths(dtype) {
            check_autotuned_matmul(&gpu, dtype, width);
        }
    }
}

/// The name of a kernel tells how many elements a thread takes, up to the cap for the type.
#[test]
fn the_width_changes_the_kernel() {
    let Some(gpu) = gpu() else { return };
    for (dtype, distinct) in [(DType::U8, 5), (DType::F32, 5), (DType::I64, 2)] {
        let input = small_numbers(&mut Rng::with_seed(0), dtype, &[1 << 16]);
        let trial = Trial::new(vec![("x", input)], "%y = add %x, %x return %y");
        let mut names = Vec::from(WIDTHS.map(|width| {
            let session = compile(&trial.text, &only(&gpu.clone().vector_width(width))).unwrap();
            session
                .profile(&values(&trial.inputs))
                .unwrap()
                .remove(0)
                .name
        }));
        names.dedup();
        assert_eq!(names.len(), distinct, "{names:?}");
    }
}

#[test]
fn other_widths_are_refused() {
    let text = r#"module main { %x = parameter "x" : f32[4] return %x }"#;
    for target in targets() {
        for width in [0, 3, 32] {
            let error = compile(text, &only(&target.clone().vector_width(width))).unwrap_err();
            assert!(error.to_string().contains("width"), "{error}");
        }
    }
}
