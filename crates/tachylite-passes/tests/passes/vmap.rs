//! A batched module must give each item what the original gives it.

use fastrand::Rng;
use tachylite_graphs::{RandomGraph, seeds, small_numbers};
use tachylite_ir::{ErrorKind, Op, Shape, Sizes, Slice, Symbol, Tensor, verify};
use tachylite_passes::vmap;

use crate::check::{count, parse};

const ITEMS: usize = 3;

fn apply(op: Op, inputs: &[Tensor]) -> Tensor {
    tachylite_ref::evaluate(&op, inputs, &Sizes::default())
        .unwrap()
        .remove(0)
}

fn item(batch: &Tensor, number: usize) -> Tensor {
    let one = apply(
        Op::Slice(Slice::run(0, number, 1)),
        std::slice::from_ref(batch),
    );
    apply(
        Op::Reshape(Shape::new(batch.shape()[1..].iter().copied())),
        &[one],
    )
}

/// Maps a random choice of the parameters. Gives whether the graph could be batched.
fn check(seed: u64) -> bool {
    let (graph, mut random) = (RandomGraph::new(seed), Rng::with_seed(seed));
    let (module, mut case) = (graph.module(), graph.cases().remove(0));
    let is_mapped = Vec::from_iter(case.inputs.iter().map(|_| random.u8(..4) > 0));
    let count = Symbol(case.sizes.0.len() as u32).into();
    case.sizes.0.push(ITEMS as i64);
    let batched = match vmap(module, &is_mapped, &count) {
        Err(error) if error.kind() == ErrorKind::Unsupported => return false,
        outcome => outcome.unwrap_or_else(|error| panic!("seed {seed}: {error} in {module}")),
    };
    verify(&batched).unwrap();
    let inputs = Vec::from_iter(batched.parameter_types().map(|(_, ty)| {
        small_numbers(
            &mut random,
            ty.dtype,
            &ty.shape.evaluate(&case.sizes).unwrap(),
        )
    }));
    let results = tachylite_ref::run(&batched, &inputs, &case.sizes).unwrap();
    for number in 0..ITEMS {
        let own = |(input, &is_mapped): (&Tensor, _)| match is_mapped {
            true => item(input, number),
            false => input.clone(),
        };
        let own = Vec::from_iter(inputs.iter().zip(&is_mapped).map(own));
        let expected = tachylite_ref::run(module, &own, &case.sizes).unwrap();
        let actual = Vec::from_iter(results.iter().map(|result| item(result, number)));
        if let Err(failure) = graph.compare(&actual, &expected) {
            panic!("seed {seed}: {failure} in {batched} from {module}");
        }
    }
    true
}

#[test]
fn random_graphs_are_batched() {
    let outcomes = Vec::from_iter(seeds(300).map(check));
    let batched = outcomes.iter().filter(|&&is_batched| is_batched).count();
    assert!(batched * 2 > outcomes.len(), "only {batched} were batched");
}

#[test]
fn items_share_their_weights() {
    let module = parse(
        r#"%x = parameter "x" : f32[1, 8]
        %w = literal f32[8, 4] seed=1
        %y = matmul %x, %w
        return %y"#,
    );
    let batched = vmap(&module, &[true], &Symbol(0).into()).unwrap();
    assert_eq!(count(&batched, "broadcast"), 0, "{batched}");
}
