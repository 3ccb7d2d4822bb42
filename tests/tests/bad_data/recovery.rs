//! What a failed run leaves behind.

use std::thread;

use tachylite::{ErrorKind, Result, Tensor};
use tachylite_tests::{compile, only, run, targets};

use crate::{assert_refuses, ids};

/// A decoder in little: it looks each position up in a table of four, and keeps what it has found.
const DECODER: &str = r#"module main {
    %positions = parameter "positions" : i64[s0]
    %past = parameter "past" : f32[s1]
    %table = literal f32[4] {10.0, 11.0, 12.0, 13.0}
    %checked = check "index" range=-4:3 %positions from Gather "table"
    %rows = gather axis=0 %table, %checked
    %present = concat axis=0 %past, %rows
    %total = reduce sum axes=[0] %present
    return %total, %present
}"#;

const PAST_THE_END: &str = r#"Gather "table": the index 4 is outside the range [-4, 3]"#;

#[test]
fn a_state_is_as_it_was() -> Result<()> {
    for target in targets() {
        let session = compile(DECODER, &only(&target))?;
        let mut state = session.new_state([(session.model().outputs()[1].name(), "past")])?;
        let mut feed = |positions: &[i64]| {
            let inputs = [("positions", ids(&[positions.len()], positions))];
            session.run_with_state(&mut state, inputs)?[0].to_tensor()
        };
        assert_eq!(feed(&[0, 1])?, Tensor::scalar(21.0_f32));
        let error = feed(&[3, 4]).unwrap_err();
        assert_eq!(
            (error.kind(), &*error.to_string()),
            (ErrorKind::InvalidInput, PAST_THE_END)
        );
        assert_eq!(feed(&[2])?, Tensor::scalar(33.0_f32));
        assert_eq!(
            state.get("past")?,
            Some(Tensor::vector(vec![10.0_f32, 11.0, 12.0]))
        );
    }
    Ok(())
}

#[test]
fn a_fault_reaches_only_its_own_caller() -> Result<()> {
    for target in targets() {
        let session = &compile(DECODER, &only(&target))?;
        let at = |position| {
            [
                ids(&[2], &[0, position]),
                Tensor::vector(vec![1.0_f32, 2.0]),
            ]
        };
        thread::scope(|scope| {
            scope.spawn(|| (0..50).for_each(|_| assert_refuses(session, &at(4), PAST_THE_END)));
            for _ in 0..50 {
                assert_eq!(run(session, &at(3)).unwrap()[0], Tensor::scalar(26.0_f32));
            }
        });
    }
    Ok(())
}

#[test]
fn a_fault_is_found_though_the_outputs_stay_on_the_device() -> Result<()> {
    for target in targets() {
        let session = compile(DECODER, &only(&target.offload_copy(false)))?;
        let inputs = [ids(&[2], &[0, 4]), Tensor::vector(vec![1.0_f32, 2.0])];
        assert_refuses(&session, &inputs, PAST_THE_END);
    }
    Ok(())
}
