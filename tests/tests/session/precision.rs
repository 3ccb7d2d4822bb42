//! A lower precision on the CPU converts only what gains by it.

use anyhow::Result;
use fastrand::Rng;
use tachylite::compare::deviation;
use tachylite::{DType, Precision, Session, Target, Tensor};
use tachylite_tests::{compile, expected, only, run, small_numbers, values};

/// A deep pointwise convolution, a depthwise one, one for Winograd's algorithm, and a matmul.
const NETWORK: &str = r#"module main {
    %x = parameter "x" : f32[1, 24, 24, 256]
    %w1 = literal f32[64, 1, 1, 256] seed=1
    %w2 = literal f32[64, 3, 3, 1] seed=2
    %w3 = literal f32[64, 3, 3, 64] seed=3
    %w4 = literal f32[1536, 16] seed=4
    %first = conv channels_last size=[1, 1] %x, %w1
    %second = conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=64 %first, %w2
    %third = conv channels_last size=[3, 3] padding=[1:1, 1:1] %second, %w3
    %rows = reshape [24, 1536] %third
    %y = matmul %rows, %w4
    return %y
}"#;

fn input() -> [Tensor; 1] {
    let shape = [1, 24, 24, 256];
    [small_numbers(&mut Rng::with_seed(1), DType::F32, &shape)]
}

/// The names of the kernels that have weights, once the result is known to be close.
fn layers(session: &Session, tolerance: f64) -> Result<Vec<String>> {
    let (actual, wanted) = (run(session, &input())?, expected(NETWORK, &input()));
    assert!(deviation(&actual[0], &wanted[0])?.norm < tolerance);
    let kernels = session.profile(&values(&input()))?.into_iter();
    let names = kernels.map(|kernel| kernel.name);
    Ok(names.filter(|name| name.contains('(')).collect())
}

#[test]
fn without_instructions_for_it_only_a_matmul_s_weights_are_narrowed() -> Result<()> {
    let cpu = only(&Target::cpu().vector_width(2));
    let original = layers(&compile(NETWORK, &cpu)?, 1e-5)?;
    for (precision, tolerance) in [(Precision::F16, 1e-3), (Precision::BF16, 1e-2)] {
        let session = compile(NETWORK, &cpu.clone().precision(precision))?;
        let names = layers(&session, tolerance)?;
        assert_eq!(names[..3], original[..3]);
        assert!(names[3].contains("16-bit weights"), "{names:?}");
        assert_eq!(session.profile(&values(&input()))?.len(), 4);
    }
    Ok(())
}

#[test]
fn a_depthwise_convolution_reads_f32_in_any_precision() -> Result<()> {
    let cpu = only(&Target::cpu());
    let calibration = compile(NETWORK, &cpu)?.calibrate(&[values(&input())])?;
    for precision in [Precision::BF16, Precision::Int8] {
        let options = (cpu.clone().precision(precision)).calibration(calibration.clone());
        let names = layers(&compile(NETWORK, &options)?, 5e-2)?;
        assert!(names[1].contains("depthwise"), "{names:?}");
        assert!(!names[1].contains("in bands"), "{names:?}");
    }
    Ok(())
}
