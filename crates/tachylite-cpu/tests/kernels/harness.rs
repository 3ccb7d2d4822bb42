//! Runs a module, given as text, on every kind of CPU target and on the reference.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use tachylite_cpu::{Cpu, Isa, Options};
use tachylite_ir::{Argument, DType, Module, Scalar, Sizes, Tensor};
use tachylite_target::{Bound, Data, Target};

pub const FLOATS: [&str; 4] = ["f32", "f16", "bf16", "f64"];
pub const INTEGERS: [&str; 8] = ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"];

pub fn numbers() -> impl Iterator<Item = &'static str> {
    FLOATS.into_iter().chain(INTEGERS)
}

pub fn cpu(threads: usize, options: Options) -> Cpu {
    let threads = NonZeroUsize::new(threads);
    Cpu::new(Options { threads, ..options }).unwrap()
}

/// Each instruction set with one thread and with three, then the narrowest vectors.
static TARGETS: LazyLock<Vec<Cpu>> = LazyLock::new(|| {
    let mut targets = Vec::new();
    for isa in Isa::detected().into_iter().map(Some) {
        targets.extend([1, 3].map(|threads| {
            cpu(
                threads,
                Options {
                    isa,
                    ..Options::default()
                },
            )
        }));
    }
    for vector_width in [Some(1), Some(2)] {
        targets.push(cpu(
            2,
            Options {
                vector_width,
                ..Options::default()
            },
        ));
    }
    targets
});

pub fn parse(body: &str) -> Module {
    let text = format!("module main {{ {body} }}");
    text.parse()
        .unwrap_or_else(|error| panic!("{error}\n{text}"))
}

pub fn tensor(dtype: DType, shape: &[usize], mut element: impl FnMut(usize) -> Scalar) -> Tensor {
    let bits = (0..shape.iter().product()).map(|index| element(index).bits().to_le_bytes());
    let bytes: Vec<u8> = bits
        .flat_map(|bits| bits.into_iter().take(dtype.bytes_for(1)))
        .collect();
    Tensor::from_bytes(dtype, shape, &bytes).unwrap()
}

/// Floats between -1 and 1, and integers of any value. Parameters named `index` stay near zero.
pub fn random_inputs(module: &Module, sizes: &Sizes) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(7);
    let input = |(name, ty): (&str, &tachylite_ir::TensorType)| {
        tensor(ty.dtype, &ty.shape.evaluate(sizes).unwrap(), |_| {
            match ty.dtype {
                DType::Bool => Scalar::from_i64(ty.dtype, random.i64(0..2)),
                dtype if dtype.is_float() => Scalar::from_f64(dtype, 2.0 * random.f64() - 1.0),
                dtype if name == "index" => Scalar::from_i64(dtype, random.i64(-12..12)),
                dtype => Scalar::from_i64(dtype, random.i64(..)),
            }
        })
    };
    module.parameter_types().map(input).collect()
}

pub fn run(bound: &dyn Bound, inputs: &[Tensor]) -> Vec<Tensor> {
    let inputs: Vec<_> = inputs.iter().cloned().map(Data::Host).collect();
    let outputs = bound.run(&inputs, &[], None).unwrap();
    outputs
        .iter()
        .map(|output| output.contents().unwrap())
        .collect()
}

/// What a float's error is measured against.
#[derive(Clone, Copy)]
pub enum Scale {
    /// The largest finite magnitude in the result, as suits sums.
    Largest,
    /// The element itself, or this if it is less.
    Element(f64),
    /// The same for sums, which round more.
    Sum(f64),
}

fn difference(actual: &Tensor, expected: &Tensor, scale: Scale) -> Option<String> {
    assert_eq!(
        (actual.dtype(), actual.shape()),
        (expected.dtype(), expected.shape())
    );
    let tolerance = match (actual.dtype(), scale) {
        (DType::F64, _) => 1e-12,
        (DType::F32, Scale::Largest | Scale::Sum(_)) => 1e-5,
        (DType::F32, Scale::Element(_)) => 6e-7,
        (DType::F16, _) => 2e-3,
        (DType::BF16, _) => 1.6e-2,
        _ => 0.0,
    };
    let magnitudes = expected.to_f64_vec().into_iter().map(f64::abs);
    let largest = magnitudes
        .filter(|value| value.is_finite())
        .fold(0.0, f64::max);
    let pairs = Scalar::elements_of(actual).zip(Scalar::elements_of(expected));
    let (index, (actual, expected)) = pairs.enumerate().find(|(_, (actual, expected))| {
        let (got, wanted) = (actual.to_f64(), expected.to_f64());
        let scale = match scale {
            Scale::Largest => largest,
            Scale::Element(least) | Scale::Sum(least) => wanted.abs().max(least),
        };
        let is_close =
            tolerance > 0.0 && wanted.is_finite() && (got - wanted).abs() <= tolerance * scale;
        !(actual.bits() == expected.bits() || is_close || (got.is_nan() && wanted.is_nan()))
    })?;
    Some(format!("element {index} is {actual}, not {expected}"))
}

/// Compiles the module for the first case's sizes, and checks every case.
pub fn check_cases(module: &Module, cases: &[(Sizes, Vec<Tensor>)], scale: Scale) {
    let reference =
        |(sizes, inputs): &(_, Vec<_>)| tachylite_ref::run(module, inputs, sizes).unwrap();
    let expected: Vec<_> = cases.iter().map(reference).collect();
    for target in TARGETS.iter() {
        let executable = target.compile(module, &cases[0].0).unwrap();
        for ((sizes, inputs), expected) in cases.iter().zip(&expected) {
            let outputs = run(&*executable.bind(sizes).unwrap(), inputs);
            for (output, expected) in outputs.iter().zip(expected) {
                if let Some(difference) = difference(output, expected, scale) {
                    let (target, width) = (target.description(), target.vector_width());
                    panic!(
                        "{difference} on {target}, width {width}, {sizes:?}\n{}",
                        executable.module()
                    );
                }
            }
        }
    }
}

/// Checks one plan at several sizes, on random inputs.
pub fn check_at<const SYMBOLS: usize>(body: &str, sizes: &[[i64; SYMBOLS]]) {
    let module = parse(body);
    let sizes = sizes.iter().map(|sizes| Sizes(sizes.to_vec()));
    let cases: Vec<_> = sizes
        .map(|sizes| (sizes.clone(), random_inputs(&module, &sizes)))
        .collect();
    check_cases(&module, &cases, Scale::Largest);
}

pub fn check(body: &str) {
    check_at(body, &[[]]);
}

pub fn check_on(body: &str, inputs: &[Tensor], scale: Scale) {
    check_cases(&parse(body), &[(Sizes::default(), inputs.to_vec())], scale);
}

/// The names of the kernels that the best target runs.
pub fn kernel_names(body: &str) -> Vec<String> {
    let (module, sizes) = (parse(body), Sizes::default());
    let inputs: Vec<_> = random_inputs(&module, &sizes)
        .into_iter()
        .map(Data::Host)
        .collect();
    let bound = TARGETS[0]
        .compile(&module, &sizes)
        .unwrap()
        .bind(&sizes)
        .unwrap();
    bound
        .profile(&inputs)
        .unwrap()
        .into_iter()
        .map(|kernel| kernel.name)
        .collect()
}

/// The text of a constant whose integers cover their type's range, which seeded ones do not.
pub fn literal(dtype: &str, shape: &[usize]) -> String {
    let module = parse(&format!(
        r#"%x = parameter "x" : {dtype}{shape:?} return %x"#
    ));
    let values = random_inputs(&module, &Sizes::default()).remove(0);
    let elements = Vec::from_iter(Scalar::elements_of(&values).map(|element| element.to_string()));
    format!("{dtype}{shape:?} {{{}}}", elements.join(", "))
}
