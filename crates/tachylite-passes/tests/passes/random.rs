//! Random graphs must mean the same after the passes as before.

use std::collections::{BTreeSet, HashMap};
use std::panic::catch_unwind;

use tachylite_graphs::mutation::{HUGE, mutate};
use tachylite_graphs::{RandomGraph, seeds};
use tachylite_ir::{DType, Error, Expr, Layout, Module, Op, Sizes};
use tachylite_passes::{
    Pipeline, Scope, convert_to_f32, convert_to_half, eliminate_dead_code, optimize,
};
use tachylite_target::{Order, Schedule};

use crate::limits::Abilities;
use crate::precision::convert_to_f16;

fn same_results(graph: &RandomGraph, rewritten: &[&Module]) -> Result<(), String> {
    for case in graph.cases() {
        let run = |module| {
            tachylite_ref::run(module, &case.inputs, &case.sizes)
                .map_err(|error| format!("{error} in {module}"))
        };
        let expected = run(graph.module())?;
        for module in rewritten {
            (graph.compare(&run(module)?, &expected))
                .map_err(|failure| format!("{failure} at {:?} in {module}", case.sizes))?;
        }
    }
    Ok(())
}

/// The reference gives every kernel a buffer of its own, so it cannot see two that collide.
fn writes_each_element_once(lowered: &Module, sizes: &Sizes) -> Result<bool, Error> {
    let schedule = Schedule::new(lowered, Order::Levels)?;
    // For each element that has been written, the step that did so.
    let mut written = HashMap::new();
    let offsets = |layout: &Layout| {
        let (count, layout) = (
            layout.shape().count().evaluate(sizes)?,
            layout.evaluate(sizes)?,
        );
        Ok::<_, Error>((0..count).map(move |index| layout.offset_of(index)))
    };
    for kernel in &schedule.kernels {
        for (input, layout) in kernel.fused.exprs().flat_map(Expr::loads) {
            let Some(steps) = written.get(&kernel.inputs[input]) else {
                continue;
            };
            let steps: &Vec<Option<usize>> = steps;
            let is_ready = |offset| steps[offset as usize].is_some_and(|step| step < kernel.step);
            if !offsets(layout)?.all(is_ready) {
                return Ok(false);
            }
        }
        for (store, buffer) in kernel.fused.stores.iter().zip(&kernel.outputs) {
            let count = store.ty.shape.count().length(sizes)?;
            let steps = written.entry(buffer).or_insert_with(|| vec![None; count]);
            let is_first = |offset| steps[offset as usize].replace(kernel.step).is_none();
            if !offsets(&store.layout)?.all(is_first) {
                return Ok(false);
            }
        }
    }
    Ok(written.values().flatten().all(Option::is_some))
}

fn has_control(module: &Module) -> bool {
    (module.iter()).any(|(_, instruction)| !instruction.op.modules().is_empty())
}

fn check_pipeline(
    graph: &RandomGraph,
    pipeline: Pipeline,
    target: Abilities,
) -> Result<(), String> {
    let optimized = (pipeline.optimize(graph.module())).map_err(|error| error.to_string())?;
    if has_control(&optimized) {
        return same_results(graph, &[&optimized]);
    }
    let lowered = (pipeline.lower(&optimized, &target)).map_err(|error| error.to_string())?;
    target.check(&lowered)?;
    if !writes_each_element_once(&lowered, &graph.cases()[0].sizes).is_ok_and(|holds| holds) {
        return Err(format!("the kernels do not fit together in {lowered}"));
    }
    same_results(graph, &[&optimized, &lowered])
}

fn for_each_graph(quick: u64, check: impl Fn(u64, &RandomGraph) -> Result<(), String>) {
    for seed in seeds(quick) {
        if let Err(failure) = RandomGraph::new(seed).check(|graph| check(seed, graph)) {
            panic!("{failure}");
        }
    }
}

#[test]
fn the_passes_keep_results_within_any_limits() {
    for_each_graph(300, |seed, graph| {
        check_pipeline(graph, Pipeline::default(), Abilities::random(seed))
    });
}

#[test]
fn any_passes_may_be_disabled() {
    for_each_graph(200, |seed, graph| {
        let mut random = fastrand::Rng::with_seed(seed);
        let names = Pipeline::names().iter().filter(|_| random.bool());
        let without = |pipeline: Pipeline, name: &&str| pipeline.without(name).unwrap();
        let pipeline = names.fold(Pipeline::default(), without);
        check_pipeline(graph, pipeline, Abilities::random(!seed))
    });
}

#[test]
fn every_precision_keeps_the_types_of_inputs_and_outputs() {
    let conversions: [fn(&Module) -> tachylite_ir::Result<Module>; 3] = [
        convert_to_f16,
        |module| convert_to_half(module, DType::BF16, Scope::ALL),
        |module| convert_to_f32(module, Scope::ALL),
    ];
    for_each_graph(200, |_, graph| {
        let module = graph.module();
        let optimized = optimize(module).map_err(|error| error.to_string())?;
        conversions.iter().try_for_each(|convert| {
            let converted = convert(&optimized).map_err(|error| error.to_string())?;
            let is_alike = converted.parameter_types().eq(module.parameter_types())
                && converted.output_types().eq(module.output_types());
            is_alike.then_some(()).ok_or_else(|| converted.to_string())
        })
    });
}

#[test]
fn random_graphs_print_and_parse_back() {
    for_each_graph(100, |_, graph| {
        let mut modules = vec![graph.module().clone()];
        if !has_control(graph.module()) {
            let lowered = Pipeline::default().lower(graph.module(), &tachylite_passes::Unlimited);
            modules.push(lowered.map_err(|error| error.to_string())?);
        }
        let differs = |module: &Module| format!("{module:#}").parse().ok().as_ref() != Some(module);
        (modules.into_iter().find(differs)).map_or(Ok(()), |module| Err(format!("{module:#}")))
    });
}

/// A damaged module may be refused, but not by a panic.
#[test]
fn huge_numbers_overflow_no_pass() {
    let is_lowered = |&seed: &u64| {
        let text = mutate(&RandomGraph::new(seed / 8).to_string(), seed, HUGE);
        let lower =
            || Pipeline::default().lower(&optimize(&text.parse()?)?, &Abilities::random(seed));
        let outcome = catch_unwind(lower).unwrap_or_else(|_| panic!("seed {seed}:\n{text}"));
        outcome.is_ok()
    };
    assert!(seeds(600).filter(is_lowered).count() > 0);
}

/// Otherwise the tests above could pass by testing nothing.
#[test]
fn random_graphs_reach_every_family_of_operators() {
    let mut missing = BTreeSet::from([
        "attention",
        "concat",
        "conv",
        "gather",
        "gelu",
        "if",
        "loop",
        "matmul",
        "normalize",
        "pad",
        "reduce",
        "scan",
        "scatter",
        "softmax",
        "top_k",
        "window_reduce",
    ]);
    for seed in 0..200 {
        let live = eliminate_dead_code(RandomGraph::new(seed).module()).unwrap();
        assert!(!(live.iter()).any(|(_, instruction)| matches!(instruction.op, Op::Attention(_))));
        for (_, instruction) in optimize(&live).unwrap().iter() {
            missing.remove(instruction.op.name());
        }
    }
    assert!(missing.is_empty(), "{missing:?} never appear");
}
