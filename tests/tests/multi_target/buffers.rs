//! Device buffers in and out, with offload copy off.

use tachylite::{DType, ErrorKind, Options, Result, Session, Target, Value};

use crate::by_hand::sum_of_three;
use crate::{compile, counting, filled, need_gpu, on};

const DOUBLE: &str = r#"module main {
    %x = parameter "x" : f32[s0]
    %y = add %x, %x
    return %y
}"#;

fn resident() -> Options {
    Options::new().targets([Target::gpu().offload_copy(false), Target::cpu()])
}

#[test]
fn buffers_pass_from_one_session_to_another() -> Result<()> {
    need_gpu!();
    let first = compile(DOUBLE, &resident())?;
    let input = first.upload(0, &filled(&[5], 1.5))?;
    let doubled = first.run([("x", &input)])?[0].as_buffer()?.clone();
    assert_eq!(first.statistics().copies, 0);
    drop((first, input));

    let second = compile(DOUBLE, &resident())?;
    let outputs = second.run([("x", &doubled)])?;
    assert_eq!(outputs[0].as_buffer()?.download()?, filled(&[5], 6.0));
    assert_eq!(second.statistics().copies, 0);

    let copying = compile(DOUBLE, &on("gpu"))?;
    assert_eq!(
        copying.run([("x", &doubled)])?[0].as_tensor()?,
        &filled(&[5], 6.0)
    );
    assert_eq!(copying.statistics().copies, 1);
    Ok(())
}

#[test]
fn outputs_go_into_the_users_buffers() -> Result<()> {
    need_gpu!();
    let session = compile(DOUBLE, &resident())?;
    let [ping, pong] = [(); 2].map(|()| session.allocate(0, DType::F32, &[3]).unwrap());
    assert_eq!(ping.download()?, filled(&[3], 0.0));
    ping.upload(&filled(&[3], 1.0))?;
    for _ in 0..2 {
        session.run_into(&[(&ping).into()], std::slice::from_ref(&pong))?;
        session.run_into(&[(&pong).into()], std::slice::from_ref(&ping))?;
    }
    assert_eq!(ping.download()?, filled(&[3], 16.0));
    assert_eq!(session.statistics().copies, 0);
    Ok(())
}

#[test]
fn the_cpu_reads_and_writes_buffers_through_copies() -> Result<()> {
    need_gpu!();
    let session = Session::new(sum_of_three()?, &resident())?;
    let inputs =
        [1.0, 2.0, 3.0].map(|value| Value::from(session.upload(0, &filled(&[8], value)).unwrap()));
    assert_eq!(
        session.run_ordered(&inputs)?[0].as_buffer()?.download()?,
        filled(&[8], 6.0)
    );
    assert_eq!(session.statistics().copies, 3);

    let on_cpu = Session::new(sum_of_three()?, &resident().pin_operator("add", 1))?;
    let output = on_cpu.allocate(0, DType::F32, &[8])?;
    on_cpu.run_into(&inputs, std::slice::from_ref(&output))?;
    assert_eq!(output.download()?, filled(&[8], 6.0));
    assert_eq!(
        on_cpu.run_ordered(&inputs)?[0].as_buffer()?.download()?,
        filled(&[8], 6.0)
    );
    Ok(())
}

#[test]
fn no_output_shares_memory_with_anything_else() -> Result<()> {
    need_gpu!();
    let text = r#"module main {
        %x = parameter "x" : f32[2]
        %constant = literal f32[2] {0.0, 1.0}
        %y = abs %x
        return %x, %y, %y, %constant
    }"#;
    let session = compile(text, &resident())?;
    let input = session.upload(0, &counting(&[2]))?;
    for _ in 0..2 {
        for output in session.run([("x", &input)])? {
            assert_eq!(output.to_tensor()?, counting(&[2]));
            output.as_buffer()?.upload(&filled(&[2], 9.0))?;
        }
        let outputs = [(); 4].map(|()| session.allocate(0, DType::F32, &[2]).unwrap());
        session.run_into(&[(&input).into()], &outputs)?;
        for output in outputs {
            assert_eq!(output.download()?, counting(&[2]));
        }
    }
    Ok(())
}

#[test]
fn a_buffer_of_the_wrong_device_is_an_error() -> Result<()> {
    need_gpu!();
    let both = compile(DOUBLE, &on("gpu,gpu"))?;
    let on_second = both.upload(1, &filled(&[2], 1.0))?;
    assert_eq!(
        both.run([("x", &on_second)])?[0].as_tensor()?,
        &filled(&[2], 2.0)
    );

    for targets in ["gpu", "cpu"] {
        let session = compile(DOUBLE, &on(targets))?;
        let error = session.run([("x", &on_second)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error
                .to_string()
                .starts_with("the input \"x\": the buffer f32[2] is on the wrong device")
        );
        let error = (session.run_into(
            &[filled(&[2], 1.0).into()],
            std::slice::from_ref(&on_second),
        ))
        .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("the output \"output_0\": the buffer f32[2] is on the wrong device")
        );
    }
    Ok(())
}

#[test]
fn an_output_buffer_must_fit_and_be_free() -> Result<()> {
    need_gpu!();
    let session = compile(DOUBLE, &resident())?;
    let input = session.upload(0, &filled(&[3], 1.0))?;
    let message = |outputs: &[_]| {
        session
            .run_into(&[(&input).into()], outputs)
            .unwrap_err()
            .to_string()
    };
    assert_eq!(message(&[]), "the model gives 1 outputs, not 0");
    assert_eq!(
        message(&[session.allocate(0, DType::F32, &[2])?]),
        "the output \"output_0\": it is f32[3], but its buffer is f32[2]"
    );
    assert_eq!(
        message(std::slice::from_ref(&input)),
        "the output \"output_0\": its buffer is already in use in this run"
    );
    assert_eq!(
        input.upload(&filled(&[4], 0.0)).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(input.download()?, filled(&[3], 1.0));
    Ok(())
}
