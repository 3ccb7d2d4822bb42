//! Small programs with a state, against the oracle with its outputs fed back by hand.

use anyhow::Result;
use fastrand::Rng;
use insta::assert_snapshot;
use tachylite::compare::{Tolerance, ordered};
use tachylite::{DType, Options, Precision, Session, State, Target, Tensor};
use tachylite_tests::{compile, expected, gpu, only, small_numbers, targets};

const PAIR: [(&str, &str); 1] = [("output_1", "past")];

/// Attention over a cache `[batch, heads, positions, features]`.
const ATTENTION: &str = r#"module main {
    %x = parameter "x" : f32[s0, 2, s1, 8]
    %past = parameter "past" : f32[s0, 2, s2, 8]
    %w = literal f32[8, 8] seed=1
    %new = matmul %x, %w
    %present = concat axis=2 %past, %new
    %y = attention scale=0.25 %x, %present, %present
    return %y, %present
}"#;

/// Rows of three bytes, which no vector fits, and a past that is also read as it is.
const BYTES: &str = r#"module main {
    %x = parameter "x" : i8[3, s0]
    %past = parameter "past" : i8[3, s1]
    %negated = neg %x
    %present = concat axis=1 %past, %x, %negated
    %before = reduce sum axes=[1] %past
    %after = reduce max axes=[1] %present
    %y = add %before, %after
    return %y, %present
}"#;

/// The new rows come first, so nothing can stay in place.
const PREPENDING: &str = r#"module main {
    %x = parameter "x" : f32[2, s0]
    %past = parameter "past" : f32[2, s1]
    %present = concat axis=1 %x, %past
    %y = scan sum %present
    return %y, %present
}"#;

/// The cache is an ordinary output too.
const SHOWN: &str = r#"module main {
    %x = parameter "x" : f32[s0, 4]
    %past = parameter "past" : f32[s1, 4]
    %present = concat axis=0 %past, %x
    return %present, %present
}"#;

const RECURRENT: &str = r#"module main {
    %x = parameter "x" : f32[s0, 4]
    %past = parameter "past" : f32[s0, 4]
    %sum = add %x, %past
    %present = tanh %sum
    return %sum, %present
}"#;

const CLOSE: Tolerance = Tolerance::new(1e-4, 1e-4);

fn every_setting() -> Vec<Options> {
    let mut settings = vec![only(&Target::reference())];
    for target in targets() {
        settings.extend([only(&target), only(&target).optimize(false)]);
    }
    settings.extend(gpu().map(|gpu| only(&gpu.offload_copy(false))));
    settings
}

fn empty(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_bytes(dtype, shape, &[]).expect("some axis is empty")
}

fn step(session: &Session, state: &mut State, x: &Tensor) -> Result<Tensor> {
    let outputs = session.run_with_state(state, [("x", x)])?;
    assert_eq!(Vec::from_iter(outputs.names()), ["output_0"]);
    Ok(outputs[0].to_tensor()?)
}

/// Feeds inputs of these shapes in turn, checking each output and the state after it.
fn follow(
    text: &str,
    (session, state): (&Session, &mut State),
    mut past: Tensor,
    shapes: &[&[usize]],
    tolerance: Tolerance,
) -> Result<()> {
    let mut random = Rng::with_seed(past.len() as u64);
    for shape in shapes {
        let x = small_numbers(&mut random, past.dtype(), shape);
        let wanted = expected(text, &[x.clone(), past]);
        ordered(&step(session, state, &x)?, &wanted[0], tolerance)?;
        past = state.get("past")?.expect("it has run");
        ordered(&past, &wanted[1], tolerance)?;
    }
    Ok(())
}

fn follow_everywhere(text: &str, start: &Tensor, shapes: &[&[usize]]) -> Result<()> {
    for options in every_setting() {
        let session = compile(text, &options)?;
        let mut state = session.new_state(PAIR)?;
        follow(text, (&session, &mut state), start.clone(), shapes, CLOSE)?;
    }
    Ok(())
}

#[test]
fn a_cache_outgrows_its_room() -> Result<()> {
    let lengths = [3, 1, 140, 1].map(|length| [2, 2, length, 8]);
    let shapes = lengths.each_ref().map(|shape| &shape[..]);
    follow_everywhere(ATTENTION, &empty(DType::F32, &[2, 2, 0, 8]), &shapes)
}

#[test]
fn rows_may_have_any_width() -> Result<()> {
    let shapes: [&[usize]; 4] = [&[3, 1], &[3, 3], &[3, 0], &[3, 70]];
    follow_everywhere(BYTES, &empty(DType::I8, &[3, 0]), &shapes)
}

#[test]
fn what_is_not_an_append_is_still_carried() -> Result<()> {
    let start = empty(DType::F32, &[2, 0]);
    follow_everywhere(PREPENDING, &start, &[&[2, 2], &[2, 3], &[2, 2]])?;
    let zeros = Tensor::new([3, 4], [0.0_f32; 12])?;
    follow_everywhere(RECURRENT, &zeros, &[&[3, 4][..]; 3])
}

#[test]
fn an_output_never_shares_the_memory_of_a_cache() -> Result<()> {
    for options in every_setting() {
        let session = compile(SHOWN, &options)?;
        let mut state = session.new_state(PAIR)?;
        let rows = |value: f32| Tensor::new([2, 4], [value; 8]);
        step(&session, &mut state, &rows(1.0)?)?;
        let shown = session.run_with_state(&mut state, [("x", rows(2.0)?)])?;
        state.reset();
        step(&session, &mut state, &rows(3.0)?)?;
        let wanted = Tensor::new([4, 4], [[1.0_f32; 8], [2.0; 8]].concat())?;
        assert_eq!(shown[0].to_tensor()?, wanted);
    }
    Ok(())
}

#[test]
fn a_state_that_passes_to_another_keeps_its_rows() -> Result<()> {
    let text = r#"module main {
        %x = parameter "x" : f32[s0, 4]
        %past = parameter "past" : f32[s1, 4]
        %older = parameter "older" : f32[s2, 4]
        %present = concat axis=0 %past, %x
        return %older, %present, %past
    }"#;
    for target in targets() {
        let session = compile(text, &only(&target))?;
        let mut state = session.new_state([("output_1", "past"), ("output_2", "older")])?;
        let rows = |value: f32| Tensor::new([2, 4], [value; 8]);
        step(&session, &mut state, &rows(1.0)?)?;
        step(&session, &mut state, &rows(2.0)?)?;
        state.set("past", &rows(3.0)?)?;
        assert_eq!(step(&session, &mut state, &rows(4.0)?)?, rows(1.0)?);
        assert_eq!(state.get("older")?, Some(rows(3.0)?));
    }
    Ok(())
}

#[test]
fn a_cache_can_be_cut_copied_and_emptied() -> Result<()> {
    for options in every_setting() {
        let session = compile(ATTENTION, &options)?;
        let (mut state, mut fork) = (session.new_state(PAIR)?, session.new_state(PAIR)?);
        let go_on = |state: &mut State, past: Tensor| {
            let shape = [past.shape()[0], 2, 2, 8];
            follow(ATTENTION, (&session, state), past, &[&shape], CLOSE)
        };
        assert_eq!(state.get("past")?, None);
        go_on(&mut state, empty(DType::F32, &[2, 2, 0, 8]))?;
        let saved = state.get("past")?.expect("it has run");
        go_on(&mut state, saved.clone())?;
        state.truncate(2)?;
        go_on(&mut state, saved.clone())?;
        fork.set("past", &state.get("past")?.expect("it has run"))?;
        fork.truncate(2)?;
        go_on(&mut fork, saved)?;
        state.reset();
        go_on(&mut state, empty(DType::F32, &[3, 2, 0, 8]))?;
    }
    Ok(())
}

#[test]
fn a_cache_is_neither_copied_nor_converted() -> Result<()> {
    for target in targets() {
        let session = compile(ATTENTION, &only(&target).precision(Precision::F16))?;
        let mut state = session.new_state(PAIR)?;
        let shapes: [&[usize]; 2] = [&[1, 2, 5, 8], &[1, 2, 1, 8]];
        let (start, rough) = (empty(DType::F32, &[1, 2, 0, 8]), Tolerance::new(2e-2, 2e-2));
        follow(ATTENTION, (&session, &mut state), start, &shapes, rough)?;

        let x = Tensor::new([1, 2, 1, 8], [0.5_f32; 16])?;
        let before = session.statistics().bytes_copied;
        for _ in 0..200 {
            step(&session, &mut state, &x)?;
        }
        let input_and_output = if target.is_gpu() { 2 * 64 } else { 0 };
        assert_eq!(
            session.statistics().bytes_copied - before,
            200 * input_and_output
        );

        // One kernel converts the input, the matmul stores its row, and attention reads the cache.
        let plan = session.plans()[1].to_string();
        assert_eq!(plan.matches("= assemble").count(), 1, "{plan}");
        assert!(
            plan.contains(r#"parameter "past" : f16[s0, 1, 2, 8]"#),
            "{plan}"
        );
        assert_eq!(plan.matches("= fused").count(), 3, "{plan}");
    }
    Ok(())
}

#[test]
fn threads_share_a_session_but_not_their_states() -> Result<()> {
    for target in targets() {
        let session = compile(ATTENTION, &only(&target))?;
        std::thread::scope(|scope| {
            for batch in 2..6 {
                let session = &session;
                scope.spawn(move || {
                    let mut state = session.new_state(PAIR).unwrap();
                    let (start, shape) = (empty(DType::F32, &[batch, 2, 0, 8]), [batch, 2, 2, 8]);
                    follow(
                        ATTENTION,
                        (session, &mut state),
                        start,
                        &[&shape[..]; 6],
                        CLOSE,
                    )
                    .unwrap();
                });
            }
        });
        assert_eq!(session.statistics().plans_compiled, 2);
    }
    Ok(())
}

#[test]
fn mistakes_are_named_and_leave_the_state_as_it_was() -> Result<()> {
    let options = only(&Target::cpu());
    let (session, other) = (compile(ATTENTION, &options)?, compile(RECURRENT, &options)?);
    let mut state = session.new_state(PAIR)?;
    let x = Tensor::new([1, 2, 2, 8], [1.0_f32; 32])?;
    step(&session, &mut state, &x)?;
    let before = state.get("past")?;

    let wider = Tensor::new([2, 2, 1, 8], [1.0_f32; 32])?;
    let errors = [
        session.new_state([("past", "output_1")]).map(drop),
        session
            .new_state([("output_1", "past"), ("output_1", "x")])
            .map(drop),
        session
            .run_with_state(&mut state, [("x", &x), ("past", &x)])
            .map(drop),
        session
            .run_with_state(&mut state, [("x", &wider)])
            .map(drop),
        other.run_with_state(&mut state, [("x", &x)]).map(drop),
        other.new_state(PAIR)?.truncate(1),
        state.set("past", &Tensor::scalar(1.0_f32)),
        state.get("x").map(drop),
        tachylite::Decoder::new(&session).map(drop),
    ];
    let messages = errors.map(|outcome| outcome.unwrap_err().to_string());
    assert_snapshot!(messages.join("\n"), @r#"
    there is no input "output_1"; the inputs are "x", "past"
    the output "output_1" or the input "x" is paired twice
    there is no input "past"; the inputs are "x"
    the input "past" is f32[1, 2, 2, 8], but its dim s0 is 2 elsewhere
    the state belongs to another session
    past: f32[s0, 4] has no positions to forget
    the input "past" should be f32[s0, 2, s2, 8], but is f32[]
    the state has no input "x"; it has "past"
    the model has no cache, such as an output "present.0.key" for an input "past_key_values.0.key"; export it with one
    "#);
    assert_eq!(state.get("past")?, before);
    Ok(())
}
