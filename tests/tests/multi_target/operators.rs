//! The builder's operators mean what they say.

use tachylite::{Extent, Operator, Program, Result, Session, Tensor, Windows};

use crate::{counting, filled, on, run_one, shape};

fn apply(operator: Operator, inputs: &[Tensor]) -> Result<Tensor> {
    let mut program = Program::new();
    let main = program.main();
    let mut parameters = Vec::new();
    for (position, input) in inputs.iter().enumerate() {
        parameters.push(program.add_parameter(
            main,
            &position.to_string(),
            input.dtype(),
            &shape(input.shape()),
        )?);
    }
    program.add_instruction(main, operator, &parameters)?;
    run_one(&Session::new(program, &on("cpu"))?, inputs)
}

#[track_caller]
fn check(operator: Operator, inputs: &[Tensor], shape: &[usize], expected: &[f64]) {
    let actual = apply(operator, inputs).unwrap();
    assert_eq!(actual.shape(), shape);
    let is_close = |(actual, expected): (f64, &f64)| (actual - expected).abs() < 1e-6;
    assert!(
        actual.to_f64_vec().into_iter().zip(expected).all(is_close),
        "{actual:?}"
    );
}

#[test]
fn elementwise_operators_broadcast() {
    check(
        Operator::sub(),
        &[counting(&[2, 1]), counting(&[3])],
        &[2, 3],
        &[0.0, -1.0, -2.0, 1.0, 0.0, -1.0],
    );
    let choices = [
        Tensor::vector([true, false]),
        filled(&[], 5.0),
        counting(&[2]),
    ];
    check(Operator::select(), &choices, &[2], &[5.0, 1.0]);
    let error = apply(
        Operator::add().named("sum"),
        &[counting(&[2]), counting(&[3])],
    )
    .unwrap_err();
    assert_eq!(
        error.to_string(),
        "add \"sum\": the shapes do not broadcast: f32[2], f32[3]"
    );
}

#[test]
fn elements_move() {
    let x = [counting(&[2, 2])];
    check(
        Operator::reshape(&[Extent::Unknown, 1.into()]),
        &x,
        &[4, 1],
        &[0.0, 1.0, 2.0, 3.0],
    );
    check(
        Operator::transpose(&[1, 0]),
        &x,
        &[2, 2],
        &[0.0, 2.0, 1.0, 3.0],
    );
    check(
        Operator::broadcast(&shape(&[2, 2])),
        &[counting(&[2])],
        &[2, 2],
        &[0.0, 1.0, 0.0, 1.0],
    );
    check(Operator::slice(1, 1..2), &x, &[2, 1], &[1.0, 3.0]);
    check(
        Operator::pad(&[(0, 0), (1, 0)], 7.0),
        &x,
        &[2, 3],
        &[7.0, 0.0, 1.0, 7.0, 2.0, 3.0],
    );
    check(
        Operator::gather(0),
        &[counting(&[4]), Tensor::vector([-1, 1])],
        &[2],
        &[3.0, 1.0],
    );
    assert!(apply(Operator::reshape(&[Extent::Unknown, 3.into()]), &x).is_err());
    assert!(apply(Operator::slice(2, 0..1), &x).is_err());
    assert!(apply(Operator::pad(&[], 0.0), &[]).is_err());
}

#[test]
fn rows_combine() {
    let x = [counting(&[2, 2])];
    check(Operator::reduce_mean(&[1, 0]), &x, &[], &[1.5]);
    check(
        Operator::cumulative_sum(),
        &x,
        &[2, 2],
        &[0.0, 1.0, 2.0, 5.0],
    );
    check(Operator::top_k(2), &[counting(&[4])], &[2], &[3.0, 2.0]);
    check(Operator::softmax(), &[filled(&[4], 3.0)], &[4], &[0.25; 4]);
    check(
        Operator::layer_norm(0.0),
        &x,
        &[2, 2],
        &[-1.0, 1.0, -1.0, 1.0],
    );
    check(
        Operator::rms_norm(5.0),
        &[filled(&[2], 2.0)],
        &[2],
        &[2.0 / 3.0; 2],
    );
    check(
        Operator::matmul(),
        &[counting(&[2, 2]), counting(&[2, 1])],
        &[2, 1],
        &[1.0, 3.0],
    );
}

#[test]
fn narrow_integers_multiply_into_i32() -> Result<()> {
    let inputs = [
        Tensor::new([1, 2], [255_u8; 2])?,
        Tensor::new([2, 1], [-128_i8; 2])?,
    ];
    assert_eq!(
        apply(Operator::matmul(), &inputs)?,
        Tensor::new([1, 1], [-65280])?
    );
    Ok(())
}

#[test]
fn windows_slide() {
    let windows = Windows::new()
        .strides(&[2])
        .dilations(&[2])
        .padding(&[(1, 0)]);
    let inputs = [counting(&[1, 1, 6]), filled(&[1, 1, 2], 1.0)];
    check(
        Operator::conv(windows.clone(), 1),
        &inputs,
        &[1, 1, 3],
        &[1.0, 4.0, 8.0],
    );
    check(
        Operator::max_pool(&[2], windows.clone()),
        &inputs[..1],
        &[1, 1, 3],
        &[1.0, 3.0, 5.0],
    );
    assert!(apply(Operator::max_pool(&[2, 2], windows), &inputs[..1]).is_err());
    assert!(apply(Operator::conv(Windows::new().strides(&[0]), 1), &inputs).is_err());
}
