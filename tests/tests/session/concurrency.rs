//! One session under many threads and many shapes.

use std::thread;

use rayon::prelude::*;
use tachylite::{Result, Session, Target, Tensor};
use tachylite_tests::{compile, only, run, targets};

const LAYER: &str = r#"module main {
    %x = parameter "x" : f32[s0, 64]
    %w = literal f32[64, 64] seed=1
    %logits = matmul %x, %w
    %y = softmax %logits
    return %y
}"#;

/// Inputs of several sizes, some of which need plans of their own.
fn inputs() -> Vec<Tensor> {
    let input = |number: usize| {
        let rows = [1, 3, 40, 0, 33, 3, 50][number % 7];
        let elements = (0..rows * 64).map(|index| ((index + number) % 11) as f32 / 8.0);
        Tensor::new([rows, 64], Vec::from_iter(elements)).unwrap()
    };
    (0..48).map(input).collect()
}

/// Checks that running all the inputs in some way gives the bits that running them in turn does.
fn check(run_all: impl Fn(&Session, &[Tensor]) -> Result<Vec<Vec<Tensor>>>) -> Result<()> {
    for target in targets() {
        let (session, inputs) = (compile(LAYER, &only(&target))?, inputs());
        let together = run_all(&session, &inputs)?;
        assert_eq!(session.statistics().plans_compiled, 3, "{target}");
        for (input, outputs) in inputs.into_iter().zip(together) {
            assert_eq!(outputs, run(&session, &[input])?, "{target}");
        }
    }
    Ok(())
}

#[test]
fn sixteen_threads_share_a_session() -> Result<()> {
    check(|session, inputs| {
        thread::scope(|scope| {
            let start = |share: &'_ [Tensor]| {
                let share = share.to_vec();
                scope.spawn(move || {
                    Vec::from_iter(share.into_iter().map(|input| run(session, &[input])))
                })
            };
            let threads = Vec::from_iter(inputs.chunks(3).map(start));
            threads
                .into_iter()
                .flat_map(|thread| thread.join().unwrap())
                .collect()
        })
    })
}

#[test]
fn the_users_rayon_jobs_share_a_session() -> Result<()> {
    check(|session, inputs| {
        let run_one = |input: &Tensor| run(session, std::slice::from_ref(input));
        inputs.par_iter().with_max_len(1).map(run_one).collect()
    })
}

#[test]
fn only_so_many_plans_are_kept() -> Result<()> {
    // Each axis may be 0, 1 or larger, and each combination is a plan.
    let text = r#"module main { %x = parameter "x" : f32[s0, s1, s2] %y = neg %x return %y }"#;
    let session = compile(text, &only(&Target::cpu()))?;
    let run_at = |shape: [usize; 3]| {
        let input = Tensor::new(shape, vec![1.0_f32; shape.iter().product()])?;
        let output = &run(&session, &[input])?[0];
        assert_eq!(output, &Tensor::new(shape, vec![-1.0_f32; output.len()])?);
        Result::<()>::Ok(())
    };
    for number in 0..27 {
        run_at([number / 9, number / 3 % 3, number % 3])?;
        // The plan that is used all along is never the one to go.
        run_at([5, 6, 7])?;
    }
    assert_eq!(session.statistics().plans_compiled, 27);
    assert_eq!(session.plans().len(), 16);
    Ok(())
}
