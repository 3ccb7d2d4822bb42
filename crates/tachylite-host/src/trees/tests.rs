//! Random forests, full of edge cases, against a plain walk.

use fastrand::Rng;
use tachylite_ir::Reduction;

use super::{Branch, Ensemble, Forest, Real, Test, Vote};

const FEATURES: usize = 3;

/// The last three are no `f32`.
const NUMBERS: [f64; 14] = [
    f64::NAN,
    -f64::NAN,
    f64::INFINITY,
    f64::NEG_INFINITY,
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    f32::MAX as f64,
    1e-45_f32 as f64,
    0.1,
    -1e-60,
    1e300,
];

fn number(random: &mut Rng) -> f64 {
    NUMBERS[random.usize(..NUMBERS.len())]
}

/// Each node's children are among the few nodes before it, so trees are deep and share parts.
fn forest(random: &mut Rng, targets: usize) -> Forest {
    let mut forest = Forest {
        bias: vec![0.5],
        ..Forest::default()
    };
    let most_votes = random.usize(..3);
    for place in 0..random.usize(1..60) {
        if place < 2 || random.u8(..4) == 0 {
            forest.nodes.push(None);
            for _ in 0..random.usize(most_votes.min(1)..=most_votes) {
                let (target, weight) = (random.usize(..targets), f64::from(random.i8(-9..9)) / 7.0);
                forest.votes.push(Vote {
                    leaf: place,
                    target,
                    weight,
                });
            }
            continue;
        }
        let value = number(random);
        let tests = [
            Test::LessEqual(value),
            Test::Less(value),
            Test::GreaterEqual(value),
            Test::Greater(value),
            Test::Equal(value),
            Test::NotEqual(value),
            Test::Member(forest.sets.len()),
        ];
        forest
            .sets
            .push((0..random.usize(..6)).map(|_| number(random)).collect());
        forest.nodes.push(Some(match forest.nodes[place - 1] {
            // One more link of a chain.
            Some(
                link @ Branch {
                    test: Test::Equal(_),
                    ..
                },
            ) if random.bool() => Branch {
                test: Test::Equal(value),
                passes_missing: random.bool(),
                children: [place - 1, link.children[1]],
                ..link
            },
            _ => Branch {
                feature: random.u32(..FEATURES as u32),
                test: tests[random.usize(..tests.len())],
                passes_missing: random.bool(),
                children: [(); 2].map(|()| random.usize(place.saturating_sub(4)..place)),
            },
        }));
    }
    let trees = random.usize(1..20);
    forest.roots = (0..trees)
        .map(|_| random.usize(..forest.nodes.len()))
        .collect();
    forest
}

fn leaf_of<T: Real>(forest: &Forest, mut place: usize, sample: &[T]) -> usize {
    while let Some(branch) = forest.nodes[place] {
        let feature: f64 = sample[branch.feature as usize].into();
        let holds = match branch.test {
            Test::LessEqual(value) => feature <= value,
            Test::Less(value) => feature < value,
            Test::GreaterEqual(value) => feature >= value,
            Test::Greater(value) => feature > value,
            Test::Equal(value) => feature == value,
            Test::NotEqual(value) => feature != value,
            Test::Member(set) => forest.sets[set].contains(&feature),
        };
        place = branch.children[usize::from(holds || (branch.passes_missing && feature.is_nan()))];
    }
    place
}

fn walk<T: Real>(forest: &Forest, sample: &[T], target: usize, reduction: Reduction) -> T {
    let leaves = (forest.roots.iter()).map(|&root| leaf_of(forest, root, sample));
    let votes_of =
        |leaf| (forest.votes.iter()).filter(move |vote| (vote.leaf, vote.target) == (leaf, target));
    let weights = leaves
        .flat_map(votes_of)
        .map(|vote| T::nearest(vote.weight));
    let combined = weights.reduce(|score, weight| match reduction {
        Reduction::Min => T::nearest(score.into().min(weight.into())),
        Reduction::Max => T::nearest(score.into().max(weight.into())),
        _ => score + weight,
    });
    let divisor = if reduction == Reduction::Mean {
        forest.roots.len()
    } else {
        1
    };
    let bias = forest.bias.get(target).copied().unwrap_or(0.0);
    combined.unwrap_or(T::nearest(0.0)) / T::nearest(divisor as f64) + T::nearest(bias)
}

fn check<T: Real>(seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let (targets, rows) = (random.usize(1..4), random.usize(..20));
    let reductions = [
        Reduction::Sum,
        Reduction::Mean,
        Reduction::Min,
        Reduction::Max,
    ];
    let reduction = reductions[random.usize(..reductions.len())];
    let forest = forest(random, targets);
    let samples = Vec::from_iter((0..rows * FEATURES).map(|_| T::nearest(number(random))));
    let mut scores = vec![T::nearest(0.0); rows * targets];
    let ensemble = Ensemble::new(&forest, targets, reduction).unwrap();
    ensemble.score(&samples, FEATURES, &mut scores);
    for (at, score) in scores.into_iter().enumerate() {
        let sample = &samples[at / targets * FEATURES..];
        let wanted = walk(&forest, sample, at % targets, reduction);
        assert_eq!(score.into(), wanted.into(), "seed {seed}, score {at}");
    }
}

#[test]
fn scores_are_exactly_those_of_a_plain_walk() {
    for seed in 0..500 {
        check::<f32>(seed);
        check::<f64>(seed);
    }
}

/// One tree, of a leaf and then branches with these children.
fn tree(test: Test, children: impl IntoIterator<Item = [usize; 2]>) -> Forest {
    let branch = |children| {
        Some(Branch {
            feature: 0,
            test,
            passes_missing: false,
            children,
        })
    };
    let nodes = Vec::from_iter([None].into_iter().chain(children.into_iter().map(branch)));
    Forest {
        roots: vec![nodes.len() - 1],
        nodes,
        votes: vec![Vote {
            leaf: 0,
            target: 0,
            weight: 3.0,
        }],
        ..Forest::default()
    }
}

#[test]
fn nodes_that_form_no_tree_are_refused() {
    let circle = "the nodes do not form trees";
    let cases = [
        (&[[1, 0]][..], circle),
        (&[[2, 0], [1, 0]], circle),
        (&[[0, 7]], "there is no node 7"),
    ];
    for (children, message) in cases {
        for test in [Test::Less(0.0), Test::Equal(0.0)] {
            let forest = tree(test, children.iter().copied());
            let error = Ensemble::<f32>::new(&forest, 1, Reduction::Sum).err();
            assert_eq!(error.unwrap().to_string(), message);
        }
    }
}

#[test]
fn a_deep_tree_of_shared_nodes_needs_neither_recursion_nor_copies() {
    let forest = tree(Test::Less(0.0), (0..50_000).map(|below| [below; 2]));
    let (ensemble, mut score) = (Ensemble::new(&forest, 1, Reduction::Sum).unwrap(), [0.0]);
    ensemble.score(&[1.0_f32], 1, &mut score);
    assert_eq!(score, [3.0]);
}
