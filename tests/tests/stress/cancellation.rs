//! Runs that are stopped from another thread. Uncancelled, they would take minutes or never end.

use std::thread;
use std::time::Duration;

use tachylite::{Cancellation, ErrorKind, Model, Result, Session, Target, Tensor};
use tachylite_tests::onnx_file::{BOOL, INT64, graph, integers, model, node, tensor};
use tachylite_tests::{compile, only, run, targets, values};
use tachylite_vulkan::testing::FaultInjector;

use crate::layer;

/// Asserts that a run is still going after a moment, and ends once it is cancelled.
fn assert_stops(session: &Session, inputs: &[Tensor]) {
    let cancellation = Cancellation::new();
    thread::scope(|scope| {
        let runner = scope.spawn(|| session.run_cancellable(&values(inputs), &cancellation));
        thread::sleep(Duration::from_millis(200));
        cancellation.cancel();
        let error = runner.join().unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
    });
}

/// A `Loop` with no trip limit, which carries `start` through one node for as long as `go`.
fn looping(step: &str, start: &str, go: &str) -> Result<Model> {
    let nodes = [
        node("Identity", "going", "still"),
        node(step, "carried,one", "next").int("axis", 0),
    ];
    let body = graph(nodes, "still,next")
        .input("trip", INT64, &[])
        .input("going", BOOL, &[])
        .input("carried", INT64, &[-1]);
    let repeat = node("Loop", &format!(",{go},{start}"), "y").subgraph("body", body);
    let main = graph([repeat], "y")
        .input("x", INT64, &[1])
        .input("flag", BOOL, &[])
        .constant("one", integers(&[1], &[1]))
        .constant("always", tensor(BOOL, &[], [1]));
    Model::from_bytes(model(main, 17))
}

#[test]
fn an_endless_loop_stops_and_the_session_goes_on() -> Result<()> {
    let _turn = FaultInjector::begin();
    let inputs = |go: bool| [Tensor::vector([5_i64]), Tensor::scalar(go)];
    for target in targets().into_iter().chain([Target::reference()]) {
        let session = Session::new(looping("Add", "x", "flag")?, &only(&target))?;
        assert_stops(&session, &inputs(true));
        assert_eq!(run(&session, &inputs(false))?, inputs(false)[..1]);
    }
    Ok(())
}

#[test]
fn endless_loops_that_grow_or_are_constant_stop_on_cpu() -> Result<()> {
    let _turn = FaultInjector::begin();
    for (step, start) in [("Concat", "x"), ("Add", "one"), ("Concat", "one")] {
        let session = Session::new(looping(step, start, "always")?, &only(&Target::cpu()))?;
        assert_stops(&session, &[Tensor::vector([5_i64]), Tensor::scalar(true)]);
    }
    Ok(())
}

#[test]
fn a_long_run_of_one_region_stops_midway() -> Result<()> {
    let _turn = FaultInjector::begin();
    let matmuls = (0..128).map(|step| format!("%{} = matmul %{step}, %0\n", step + 1));
    let matmuls = String::from_iter(matmuls);
    let text =
        format!(r#"module main {{ %0 = parameter "x" : f32[s0, s0] {matmuls} return %128 }}"#);
    let zeros = |size: usize| [Tensor::new([size, size], vec![0.0_f32; size * size]).unwrap()];
    for target in targets() {
        let is_slow = target.is_gpu() && tachylite::gpus()?[0].is_software;
        let long = zeros(if is_slow { 1024 } else { 4096 });
        let session = compile(&text, &only(&target))?;
        session.prepare(&values(&long))?;
        assert_stops(&session, &long);
        assert_eq!(run(&session, &zeros(2))?, zeros(2), "{target}");
    }
    Ok(())
}

#[test]
fn a_switch_stops_only_its_own_runs() -> Result<()> {
    let _turn = FaultInjector::begin();
    for target in targets() {
        let session = layer(&only(&target))?;
        let inputs = [Tensor::new([2, 32], [0.5_f32; 64])?];
        let (thrown, idle) = (Cancellation::new(), Cancellation::new());
        thrown.cancel();
        let error = session
            .run_cancellable(&values(&inputs), &thrown)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        let outputs = session.run_cancellable(&values(&inputs), &idle)?;
        assert_eq!(outputs.to_tensors()?, run(&session, &inputs)?);
    }
    Ok(())
}
