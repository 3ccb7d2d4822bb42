//! Random programs under random placement.

use std::collections::BTreeSet;

use fastrand::Rng;
use tachylite::{Options, Program, Result, Session, Target};
use tachylite_tests::{RandomGraph, run, seeds};

use crate::{need_gpu, on};

const PROGRAMS: u64 = 40;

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
    // Vulkan lacks most functions of `f64`, and it is an error to pin one there.
    let has_f64 = graph.to_string().contains("f64");
    let may_take = targets
        .each_ref()
        .map(|target| !(has_f64 && target.is_gpu()));
    let mut options = Options::new().targets(targets).optimize(random.u8(..4) > 0);
    for name in BTreeSet::from_iter(graph.node_names()) {
        let id = random.usize(..6);
        if may_take.get(id) == Some(&true) {
            options = options.pin_node(name, id);
        }
    }
    options
}

#[test]
fn any_placement_equals_the_reference_with_one_driver() -> Result<(), String> {
    need_gpu!();
    // Sessions share the logical devices for as long as one is open.
    let _devices = crate::compile(
        "module main { %x = literal f32[] {1.0} return %x }",
        &on("gpu,gpu"),
    );
    let mut mixed = 0;
    for seed in seeds(PROGRAMS) {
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
        2 * mixed > seeds(PROGRAMS).count(),
        "only {mixed} programs used several targets"
    );
    Ok(())
}
