//! Sessions that are cancelled, run out of memory, lose their device, or run for long.
//!
//! Each test holds the process's one `FaultInjector`, so they take turns and none disturbs what another
//! injects or measures.

mod cancellation;
mod fault_injection;
mod memory;

use tachylite::{Options, Result, Session, Tensor};
use tachylite_tests::{compile, run};

/// A matmul with weights, an intermediate result, and an output that is easy to foresee for zeros.
const LAYER: &str = r#"module main {
    %x = parameter "x" : f32[s0, 32]
    %one = literal f32[1, 1] {1.0}
    %w = literal f32[32, 32] seed=1
    %ones = broadcast [s0, 32] %one
    %logits = matmul %x, %w
    %weights = softmax %logits
    %y = add %weights, %ones
    return %y
}"#;

fn layer(options: &Options) -> Result<Session> {
    compile(LAYER, options)
}

/// Runs a [`layer`] on so many rows, and asserts that the result is right if there is one.
fn run_layer(session: &Session, rows: usize) -> Result<()> {
    let input = Tensor::new([rows, 32], vec![0.0_f32; rows * 32])?;
    let output = run(session, &[input])?.remove(0);
    assert_eq!(output.shape(), [rows, 32]);
    let is_right = |element: &f32| (element - (1.0 + 1.0 / 32.0)).abs() < 1e-6;
    assert!(output.as_slice()?.iter().all(is_right), "{output:?}");
    Ok(())
}
