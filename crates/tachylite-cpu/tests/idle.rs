//! This test has a process to itself, so that it knows whose threads it sees.

#![cfg(target_os = "linux")]

use std::num::NonZeroUsize;
use std::time::Duration;
use std::{fs, thread};

use tachylite_cpu::{Cpu, Options};
use tachylite_ir::{Module, Sizes, Tensor};
use tachylite_target::{Data, Target};

/// For each of the target's threads, whether it sleeps and how often it has left a processor.
fn workers() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
    let matters = |line: &&str| line.starts_with("State:") || line.contains("ctxt_switches");
    statuses
        .filter(|status| status.starts_with("Name:\ttachylite-"))
        .map(|status| status.lines().filter(matters).collect())
        .collect()
}

#[test]
fn threads_sleep_after_a_run_and_never_wake() {
    let module: Module = r#"module main {
        %x = parameter "x" : f32[400, 400]
        %y = matmul %x, %x
        return %y
    }"#
    .parse()
    .unwrap();
    let (threads, sizes) = (NonZeroUsize::new(3), Sizes::default());
    let target = Cpu::new(Options {
        threads,
        ..Options::default()
    })
    .unwrap();
    let bound = target
        .compile(&module, &sizes)
        .unwrap()
        .bind(&sizes)
        .unwrap();
    let input = Tensor::new([400, 400], vec![1.0_f32; 400 * 400]).unwrap();
    bound.run(&[Data::Host(input)], &[], None).unwrap();

    // On a busy machine a thread may need a while to get to sleep. One that spins or polls never
    // passes.
    let stays_asleep = || {
        let before = workers();
        thread::sleep(Duration::from_millis(300));
        before.len() == 3
            && before.iter().all(|state| state.contains("sleeping"))
            && workers() == before
    };
    assert!((0..50).any(|_| stays_asleep()), "{:?}", workers());
}
