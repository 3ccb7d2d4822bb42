//! Real operators through the drivers, on the emulated matrix units that this build registers.

use std::num::NonZeroUsize;

use tachylite_ir::{Argument, DType, Module, Scalar, Sizes, Tensor, TensorType};
use tachylite_target::{Data, Target};

use crate::{Cpu, Isa, Options, Side};

/// Floats between -1 and 1 and any integers, with `first` as the first element if it is given.
fn random(ty: &TensorType, first: Option<f64>, random: &mut fastrand::Rng) -> Tensor {
    let (dtype, shape) = (ty.dtype, ty.shape.evaluate(&Sizes::default()).unwrap());
    let element = |index| match first.filter(|_| index == 0) {
        Some(value) => Scalar::from_f64(dtype, value),
        None if dtype.is_float() => Scalar::from_f64(dtype, 2.0 * random.f64() - 1.0),
        None => Scalar::from_i64(dtype, random.i64(..)),
    };
    let bytes = ((0..shape.iter().product()).map(element)).flat_map(|value| {
        value
            .bits()
            .to_le_bytes()
            .into_iter()
            .take(dtype.bytes_for(1))
    });
    Tensor::from_bytes(dtype, shape, &Vec::from_iter(bytes)).unwrap()
}

/// Checks that a module gets the named algorithm, and that it agrees with the reference.
fn check_with(algorithm: &str, body: &str, first: Option<f64>) {
    let module: Module = format!("module main {{ {body} return %y }}")
        .parse()
        .unwrap();
    let (sizes, mut seed) = (Sizes::default(), fastrand::Rng::with_seed(1));
    let inputs = Vec::from_iter(
        module
            .parameter_types()
            .map(|(_, ty)| random(ty, first, &mut seed)),
    );
    let expected = tachylite_ref::run(&module, &inputs, &sizes)
        .unwrap()
        .remove(0);
    let tolerance = match expected.dtype() {
        DType::F32 => 1e-5,
        DType::F16 => 1e-3,
        DType::BF16 => 1.6e-2,
        _ => 0.0,
    };
    let expected = expected.to_f64_vec();
    let finite = expected.iter().filter(|value| value.is_finite());
    let limit = tolerance * finite.fold(0.0, |most: f64, value| most.max(value.abs()));
    let inputs = Vec::from_iter(inputs.into_iter().map(Data::Host));
    for (isa, threads, side) in [(None, 3, Side::End), (Some(Isa::Portable), 1, Side::Start)] {
        let options = Options {
            isa,
            threads: NonZeroUsize::new(threads),
            guard_pages: Some(side),
            ..Options::default()
        };
        let executable = Cpu::new(options).unwrap().compile(&module, &sizes).unwrap();
        let bound = executable.bind(&sizes).unwrap();
        let names = Vec::from_iter(
            bound
                .profile(&inputs)
                .unwrap()
                .into_iter()
                .map(|kernel| kernel.name),
        );
        assert!(names.concat().contains(algorithm), "{names:?}");
        let actual = bound.run(&inputs, &[], None).unwrap()[0]
            .contents()
            .unwrap();
        for (index, (got, wanted)) in actual.to_f64_vec().iter().zip(&expected).enumerate() {
            let agrees = got == wanted || (got - wanted).abs() <= limit;
            assert!(
                agrees,
                "element {index} is {got}, not {wanted}, in {names:?}"
            );
        }
    }
}

fn check(algorithm: &str, body: &str) {
    check_with(algorithm, body, None);
}

/// The text of an operand: an input, or seeded weights.
fn operand(is_constant: bool, ty: &str) -> String {
    match is_constant {
        true => format!("literal {ty} seed=1"),
        false => format!(r#"parameter "w" : {ty}"#),
    }
}

/// The types of the operands and the sums, and the microkernel that they get.
const TYPES: [[&str; 4]; 4] = [
    ["f32", "f32", "f32", "gemm f32 16x48"],
    ["bf16", "bf16", "f32", "gemm bf16 16x16"],
    ["u8", "i8", "i32", "gemm u8i8 2x32"],
    ["i8", "i8", "i32", "gemm u8i8 2x32"],
];

/// Each of [`TYPES`] with constant weights, and the floats with computed ones too.
fn cases() -> impl Iterator<Item = ([&'static str; 4], bool)> {
    let computed = TYPES[..2].iter().map(|&types| (types, false));
    TYPES.into_iter().map(|types| (types, true)).chain(computed)
}

/// A `bf16` microkernel takes only rows of whole words.
fn depth(dtype: &str, least: usize) -> usize {
    least.next_multiple_of(if dtype == "bf16" { 2 } else { 1 })
}

#[test]
fn matmuls_with_ragged_tiles_and_several_blocks_of_k() {
    for ([lhs, rhs, sums, name], is_constant) in cases() {
        for (m, k, n) in [(2, 1, 2), (37, 67, 101), (19, 2103, 50), (170, 9, 17)] {
            let k = depth(lhs, k);
            let weights = operand(is_constant, &format!("{rhs}[{k}, {n}]"));
            check(
                name,
                &format!(
                    r#"%x = parameter "x" : {lhs}[{m}, {k}] %w = {weights}
                %y = matmul accumulator={sums} %x, %w"#
                ),
            );
        }
    }
}

#[test]
fn convolutions_with_padding_groups_and_merged_taps() {
    for ([lhs, rhs, sums, name], is_constant) in cases() {
        for (groups, channels) in [(1, 3), (1, 131), (2, 20)] {
            let channels = depth(lhs, channels);
            let weights = operand(is_constant, &format!("{rhs}[54, 3, 2, {channels}]"));
            check(
                name,
                &format!(
                    r#"%x = parameter "x" : {lhs}[2, 9, 7, {}] %w = {weights}
                %y = conv channels_last size=[3, 2] stride=[2, 1] padding=[1:1, 1:0] groups={groups} accumulator={sums} %x, %w"#,
                    groups * channels
                ),
            );
        }
    }
}

#[test]
fn post_ops_span_the_blocks_of_k() {
    check(
        "gemm f32 16x48",
        r#"%x = parameter "x" : f32[21, 701] %w = literal f32[701, 70] seed=1
        %row = literal f32[1, 70] seed=2 %bias = broadcast [21, 70] %row
        %residual = parameter "r" : f32[21, 70]
        %zero = literal f32[1, 1] {0} %low = broadcast [21, 70] %zero
        %sums = matmul %x, %w %biased = add %sums, %bias %all = add %biased, %residual
        %y = max %all, %low"#,
    );
}

#[test]
fn compressed_weights_are_repacked_from_panels_of_another_width() {
    for (rows, name) in [(1, "gemv, 16-bit"), (21, "gemm f32 16x48, 16-bit")] {
        check(
            name,
            &format!(
                r#"%x = parameter "x" : f32[{rows}, 648] %w = literal cast f32 (f16[648, 150] seed=1)
            %y = matmul %x, %w"#
            ),
        );
    }
}

#[test]
fn winograd_with_stored_filters_and_with_an_outlier() {
    let body = r#"%x = parameter "x" : f32[1, 22, 23, 19] %w = literal f32[110, 3, 3, 19] seed=1
        %y = conv channels_last size=[3, 3] padding=[1:1, 1:1] %x, %w"#;
    check("winograd", body);
    check_with("winograd", body, Some(-9999.0));
}

#[test]
fn winograd_with_filters_transformed_on_the_fly() {
    check(
        "filters on the fly",
        r#"%x = parameter "x" : f32[1, 2, 8, 8, 151] %w = literal f32[70, 3, 3, 3, 151] seed=1
        %y = conv channels_last size=[3, 3, 3] padding=[1:1, 1:1, 1:1] %x, %w"#,
    );
}

#[test]
fn attention() {
    for (dtype, [.., name]) in ["f16", "bf16"].into_iter().zip(TYPES) {
        let size = depth(dtype, 21);
        check(
            name,
            &format!(
                r#"%q = parameter "q" : {dtype}[2, 37, {size}] %k = parameter "k" : {dtype}[2, 531, {size}]
            %v = parameter "v" : {dtype}[2, 531, 50] %y = attention scale=0.7 %q, %k, %v"#
            ),
        );
    }
}
