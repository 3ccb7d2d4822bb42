//! One batch over several GPUs.

use tachylite::{Options, Result, Target, Tensor};

use crate::{compile, counting, need_gpu, on, run_one};

fn three_gpus() -> Options {
    on("gpu,gpu,gpu,cpu").split_batch("s0")
}

const SCALED_ROWS: &str = r#"module main {
    %x = parameter "x" : f32[s0, 2]
    %scale = parameter "scale" : f32[1, 2]
    %y = parameter "y" : f32[s0, 2]
    %scales = broadcast [s0, 2] %scale
    %scaled = mul %x, %scales
    %sum = add %scaled, %y
    return %sum
}"#;

#[test]
fn each_gpu_takes_a_share_of_the_rows() -> Result<()> {
    need_gpu!();
    let reference = compile(SCALED_ROWS, &on("ref"))?;
    let session = compile(SCALED_ROWS, &three_gpus())?;
    let inputs = |rows| {
        [
            counting(&[rows, 2]),
            counting(&[1, 2]),
            counting(&[rows, 2]),
        ]
    };
    for (rows, gpus) in [(7, 3), (3, 3), (2, 2), (1, 1)] {
        let before = session.statistics().copies;
        assert_eq!(
            run_one(&session, &inputs(rows))?,
            run_one(&reference, &inputs(rows))?
        );
        assert_eq!(
            session.statistics().copies - before,
            4 * gpus,
            "{rows} rows"
        );
    }
    assert_eq!(run_one(&session, &inputs(0))?.shape(), [0, 2]);
    Ok(())
}

#[test]
fn what_cannot_be_split_is_an_error() -> Result<()> {
    need_gpu!();
    let message = |result: Result<Tensor>| result.unwrap_err().to_string();
    let session = compile(SCALED_ROWS, &three_gpus())?;
    assert_eq!(
        message(run_one(
            &session,
            &[counting(&[6, 2]), counting(&[1, 2]), counting(&[5, 2])]
        )),
        "the input \"y\" is f32[5, 2], but the batch has 6 rows"
    );

    let total = |rows: &str| {
        format!(
            r#"module main {{ %x = parameter "x" : f32[{rows}] %y = reduce sum axes=[0] %x return %y }}"#
        )
    };
    assert_eq!(
        message(run_one(
            &compile(&total("s0"), &three_gpus())?,
            &[counting(&[6])]
        )),
        "the batch cannot be split: for 2 rows, the output \"output_0\" is f32[]"
    );
    assert_eq!(
        compile(&total("6"), &three_gpus()).unwrap_err().to_string(),
        "there is no batch to split: no input has \"s0\", left open, as its first axis"
    );
    assert!(compile(SCALED_ROWS, &three_gpus().dim("s0", 6)).is_err());
    let square = r#"module main { %x = parameter "x" : f32[s0, s0] return %x }"#;
    assert_eq!(
        compile(square, &three_gpus()).unwrap_err().to_string(),
        "the batch \"s0\" cannot be split: it is a later axis of x: f32[s0, s0]"
    );
    let resident = three_gpus().targets([Target::gpu(), Target::gpu().offload_copy(false)]);
    assert!(
        compile(SCALED_ROWS, &resident)
            .unwrap_err()
            .to_string()
            .contains("needs offload copy")
    );
    Ok(())
}

#[test]
fn an_input_with_another_first_axis_goes_to_every_gpu() -> Result<()> {
    need_gpu!();
    let text = r#"module main {
        %keys = parameter "keys" : f32[s1, 2]
        %queries = parameter "queries" : f32[s0, 2]
        %columns = transpose [1, 0] %keys
        %scores = matmul %queries, %columns
        return %scores
    }"#;
    let inputs = [counting(&[6, 2]), counting(&[6, 2])];
    let expected = run_one(&compile(text, &on("ref"))?, &inputs)?;
    assert_eq!(run_one(&compile(text, &three_gpus())?, &inputs)?, expected);
    Ok(())
}
