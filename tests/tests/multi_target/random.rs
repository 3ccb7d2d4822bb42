//! Random programs under random placement.

use std::collections::BTreeSet;

use fastrand::Rng;
use tachylite::{Options, Program, Result, Session, Target};
use tachylite_tests::{RandomGraph, run, seeds};

use crate::{need_gpu, on};

/// Pins about two in three of the graph's nodes, and leaves the rest to the placer.
fn random_options(graph: &RandomGraph, seed: u64) -> Options {
    let mut random = Rng::with_seed(seed);
    let mut targets = [
        Target::gpu().offload_copy(random.bool()),
        Target::gpu(),
        Target::cpu(),
        Target::reference(),
    ];
    random.shuffle(&mut targets);
    let mut options = Options::new().targets(targets).optimize(random.u8(..4) > 0);
    for name in BTreeSet::from_iter(graph.node_names()) {
        if let id @ 0..4 = random.usize(..6) {
            options = options.pin_node(name, id);
        }
    }
    options
}

#[test]
fn any_placement_equals_the_reference() -> Result<(), String> {
    need_gpu!();
    // Sessions share the logical devices for as long as one is open.
    let _devices = crate::from_text(
        "module main { %x = literal f32[] {1.0} return %x }",
        &on("gpu,gpu"),
    );
    let mut mixed = 0;
    for seed in seeds(60) {
        let graph = RandomGraph::new(seed);
        let compare = |graph: &RandomGraph| -> Result<Result<Session, String>> {
            let program: Program = graph.to_string().parse()?;
            let reference = Session::new(&program, &on("ref").optimize(false))?;
            let session = Session::new(&program, &random_options(graph, seed))?;
            for case in graph.cases() {
                let (actual, expected) =
                    (run(&session, &case.inputs)?, run(&reference, &case.inputs)?);
                if let Err(difference) = graph.compare(&actual, &expected) {
                    return Ok(Err(difference));
                }
            }
            session.check_lowering()?;
            Ok(Ok(session))
        };
        let outcome = |graph: &RandomGraph| compare(graph).map_err(|error| error.to_string())?;
        match outcome(&graph) {
            Ok(session) => {
                mixed += usize::from(BTreeSet::from_iter(crate::region_targets(&session)).len() > 1)
            }
            Err(failure) => panic!(
                "{}",
                graph
                    .check(|part| outcome(part).map(drop))
                    .err()
                    .unwrap_or(failure)
            ),
        }
    }
    assert!(
        2 * mixed > seeds(60).count(),
        "only {mixed} programs used several targets"
    );
    Ok(())
}
