//! Ensembles of decision trees. Every sample goes down every tree at once, a level at a time.

use std::collections::{BTreeSet, HashMap};

use tachylite_frontend::{Iteration, Value};
use tachylite_ir::{DType, Reduction, Result, Tensor, ensure, error};

use super::{classified, listed, samples, table, transform, transformed};
use crate::import::{Item, Node};

/// The tests that a branch can make, each at the position of its code.
const MODES: [&str; 7] = [
    "BRANCH_LEQ",
    "BRANCH_LT",
    "BRANCH_GTE",
    "BRANCH_GT",
    "BRANCH_EQ",
    "BRANCH_NEQ",
    "BRANCH_MEMBER",
];
const MEMBER: usize = 6;

/// Branches and leaves in one table. Both children of a leaf are the leaf.
#[derive(Default)]
struct Forest {
    roots: Vec<i64>,
    /// Where to go if the test fails, and if it holds.
    children: Vec<[i64; 2]>,
    modes: Vec<i64>,
    thresholds: Vec<f64>,
    /// For each test of membership, in order, the members.
    sets: Vec<Vec<f64>>,
    /// Each is a leaf, a target, and what the one adds to the other.
    votes: Vec<(i64, i64, f64)>,
}

fn numbers(node: Node, names: &[&str]) -> Result<Vec<f64>> {
    let stored = listed(node, names)
        .map(|constant| constant.stored())
        .transpose()?;
    Ok(stored
        .flatten()
        .map(|tensor| tensor.to_f64_vec())
        .unwrap_or_default())
}

/// Attributes that list one integer for each of `count` things.
fn columns<'a, const COUNT: usize>(
    node: Node<'a>,
    names: [&str; COUNT],
    count: usize,
) -> Result<[&'a [i64]; COUNT]> {
    let columns = names.map(|name| node.ints(name).unwrap_or_default());
    require!(
        columns.iter().all(|column| column.len() == count),
        "each of {names:?} should have {count} entries"
    );
    Ok(columns)
}

impl Forest {
    /// From the attributes of `TreeEnsemble`.
    fn indexed(node: Node) -> Result<Self> {
        let thresholds = numbers(node, &["nodes_splits"])?;
        let weights = numbers(node, &["leaf_weights"])?;
        let names = [
            "nodes_falsenodeids",
            "nodes_falseleafs",
            "nodes_truenodeids",
            "nodes_trueleafs",
        ];
        let [no, no_is_leaf, yes, yes_is_leaf] = columns(node, names, thresholds.len())?;
        let [targets] = columns(node, ["leaf_targetids"], weights.len())?;
        let first_leaf = thresholds.len() as i64;
        let place = |number: i64, is_leaf: i64| {
            number.saturating_add(if is_leaf == 0 { 0 } else { first_leaf })
        };
        let branches = (0..thresholds.len()).map(|at| {
            [
                place(no[at], no_is_leaf[at]),
                place(yes[at], yes_is_leaf[at]),
            ]
        });
        let leaves = (first_leaf..).take(weights.len());
        let members = numbers(node, &["membership_values"])?;
        Ok(Self {
            roots: node.required("tree_roots", Node::ints)?.to_vec(),
            children: branches
                .chain(leaves.clone().map(|leaf| [leaf; 2]))
                .collect(),
            modes: numbers(node, &["nodes_modes"])?
                .iter()
                .map(|&mode| mode as i64)
                .collect(),
            thresholds,
            sets: members
                .split(|member| member.is_nan())
                .map(Vec::from)
                .collect(),
            votes: leaves
                .zip(targets)
                .zip(weights)
                .map(|((leaf, &target), weight)| (leaf, target, weight))
                .collect(),
        })
    }

    /// From the attributes of the older operators, whose votes are named by `prefix`.
    fn named(node: Node, prefix: &str) -> Result<Self> {
        let modes = node.required("nodes_modes", Node::texts)?;
        let names = [
            "nodes_treeids",
            "nodes_nodeids",
            "nodes_falsenodeids",
            "nodes_truenodeids",
        ];
        let [trees, ids, no, yes] = columns(node, names, modes.len())?;
        let places: HashMap<_, _> = trees.iter().zip(ids).zip(0_i64..).collect();
        let place = |tree: &i64, id: &i64| {
            (places.get(&(tree, id)).copied())
                .ok_or_else(|| error!(InvalidModel, "tree {tree} has no node {id}"))
        };
        let thresholds = numbers(node, &["nodes_values", "nodes_values_as_tensor"])?;
        let mut forest = Self {
            thresholds,
            ..Self::default()
        };
        let mut seen = BTreeSet::new();
        for (at, (mode, tree)) in modes.iter().zip(trees).enumerate() {
            let code = MODES[..MEMBER].iter().position(|known| known == mode);
            require!(
                code.is_some() || mode == "LEAF",
                "the mode {mode:?} is not known"
            );
            forest.roots.extend(seen.insert(tree).then_some(at as i64));
            forest.modes.push(code.unwrap_or(0) as i64);
            forest.children.push(match code {
                Some(_) => [place(tree, &no[at])?, place(tree, &yes[at])?],
                None => [at as i64; 2],
            });
        }
        let [weights, exact, trees, ids, targets] =
            ["weights", "weights_as_tensor", "treeids", "nodeids", "ids"]
                .map(|name| format!("{prefix}_{name}"));
        let weights = numbers(node, &[&weights, &exact])?;
        let [trees, ids, targets] = columns(node, [&trees, &ids, &targets], weights.len())?;
        for (at, weight) in weights.into_iter().enumerate() {
            forest
                .votes
                .push((place(&trees[at], &ids[at])?, targets[at], weight));
        }
        Ok(forest)
    }

    /// The most branches between a root and a leaf.
    fn depth(&self) -> Result<usize> {
        let (mut level, mut visits): (BTreeSet<_>, _) = (self.roots.iter().copied().collect(), 0);
        let mut depth = 0;
        loop {
            visits += level.len();
            require!(
                visits <= 2 * self.children.len(),
                "the nodes do not form trees"
            );
            let mut below = BTreeSet::new();
            for place in level {
                let children = self
                    .children
                    .get(place as usize)
                    .ok_or_else(|| error!(InvalidModel, "there is no node {place}"))?;
                below.extend(children.iter().filter(|&&child| child != place));
            }
            if below.is_empty() {
                return Ok(depth);
            }
            (level, depth) = (below, depth + 1);
        }
    }

    /// The feature that each node tests. `x` must have those of the branches.
    fn features<'a>(&self, node: Node<'a>, x: Value<'a>) -> Result<&'a [i64]> {
        let [features] = columns(node, ["nodes_featureids"], self.modes.len())?;
        let nodes = (0..).zip(&self.children).zip(features);
        let branches = nodes.filter(|&((place, children), _)| *children != [place; 2]);
        let tested: BTreeSet<_> = branches.map(|(_, &feature)| feature).collect();
        if let Some((&first, &last)) = tested.first().zip(tested.last()) {
            require!(first >= 0, "a tree tests the feature {first}");
            ensure!(
                node.tracer.less(last, x.dim(1)),
                InvalidInput,
                "a tree tests the feature {last}, but the samples {x} have only {}",
                node.tracer.at_hints(&x.dim(1))
            );
        }
        Ok(features)
    }

    /// The leaf that each sample reaches in each tree.
    fn leaves<'a>(&self, node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
        let tracer = node.tracer;
        let whole = |values: &[i64]| tracer.constant(Tensor::vector(values));
        let real = |values: &[f64]| tracer.constant(Tensor::vector(values)).cast(x.dtype());
        let features = whole(self.features(node, x)?);
        let children = whole(self.children.as_flattened());
        let modes = whole(&self.modes);
        let thresholds = real(&self.thresholds);
        let missing = node
            .ints("nodes_missing_value_tracks_true")
            .filter(|flags| flags.iter().any(|&flag| flag != 0));
        let count = self.modes.len();
        require!(
            self.thresholds.len() == count && missing.is_none_or(|flags| flags.len() == count),
            "each of the {count} nodes should have one threshold and one way for missing values"
        );
        let testers = (0..)
            .zip(&self.modes)
            .filter(|(_, mode)| **mode == MEMBER as i64);
        let (owners, members): (Vec<i64>, Vec<f64>) = testers
            .zip(&self.sets)
            .flat_map(|((owner, _), set)| set.iter().map(move |&member| (owner, member)))
            .unzip();
        let used: BTreeSet<_> = self.modes.iter().copied().collect();

        let roots = whole(&self.roots).broadcast_to(&[x.dim(0), self.roots.len().into()]);
        let end = tracer.scan(&self.depth()?.into(), vec![roots], |_, state| {
            let places = state[0];
            let feature = x.take_along_axis(1, features.gather(0, places));
            let threshold = thresholds.gather(0, places);
            let test = |mode: i64| match mode {
                0 => feature.less_equal(threshold),
                1 => feature.less(threshold),
                2 => feature.greater_equal(threshold),
                3 => feature.greater(threshold),
                4 => feature.equal(threshold),
                5 => !feature.equal(threshold),
                _ => (places.unsqueeze(2).equal(whole(&owners))
                    & feature.unsqueeze(2).equal(real(&members)))
                .reduce(Reduction::Max, &[2]),
            };
            let holds = used.iter().fold(None, |others, &mode| {
                Some(others.map_or(test(mode), |others: Value| {
                    test(mode).only_if(modes.gather(0, places).equal(mode), others)
                }))
            });
            let mut holds = holds.unwrap_or_else(|| test(0));
            if let Some(flags) = missing {
                holds =
                    holds | (feature.is_nan() & whole(flags).gather(0, places).cast(DType::Bool));
            }
            Ok(Iteration {
                state: vec![children.gather(0, places * 2 + holds.cast(DType::I64))],
                results: Vec::new(),
            })
        })?;
        Ok(end.state[0])
    }

    /// `[samples, targets]`.
    fn scores<'a>(&self, node: Node<'a>, targets: usize, combine: Reduction) -> Result<Value<'a>> {
        let (x, tracer) = (samples(node)?, node.tracer);
        require!(
            self.votes
                .iter()
                .all(|vote| (0..targets as i64).contains(&vote.1)),
            "a leaf votes for no target"
        );
        let (leaves, voted): (Vec<_>, Vec<_>) =
            self.votes.iter().map(|vote| (vote.0, vote.1)).unzip();
        let [leaves, voted] = [leaves, voted].map(|values| tracer.constant(Tensor::vector(values)));
        let weights = tracer.constant(Tensor::vector(Vec::from_iter(
            self.votes.iter().map(|vote| vote.2),
        )));
        let nothing = combine.identity(x.dtype());
        let reduction = if combine == Reduction::Mean {
            Reduction::Sum
        } else {
            combine
        };
        let blank = tracer
            .constant(nothing)
            .broadcast_to(&[self.children.len().into(), targets.into()]);
        let votes = blank.flatten().scatter(
            blank.ravel_index(&[leaves, voted]),
            weights.cast(x.dtype()),
            Some(reduction),
        );
        let scores = votes
            .reshape(&blank.shape())
            .folded()
            .gather(0, self.leaves(node, x)?)
            .reduce(combine, &[1]);
        let scores = scores.replace_if(scores.equal(nothing.to_f64()), 0);
        let base = table(node, &["base_values", "base_values_as_tensor"]);
        Ok(base.map_or(scores, |(base, _)| {
            scores + base.cast(x.dtype()).flatten().resized(0, targets)
        }))
    }
}

const AGGREGATES: [Reduction; 4] = [
    Reduction::Mean,
    Reduction::Sum,
    Reduction::Min,
    Reduction::Max,
];

pub fn ensemble(node: Node) -> Result<Value> {
    let code = node.int("aggregate_function", 1);
    let combine = AGGREGATES
        .get(code as usize)
        .ok_or_else(|| error!(InvalidModel, "aggregate_function is {code}"))?;
    let scores =
        Forest::indexed(node)?.scores(node, node.positive("n_targets", None)?, *combine)?;
    Ok(transformed(node, scores)?.cast(node.dtype_of(0)))
}

pub fn regressor(node: Node) -> Result<Value> {
    let combine = match node.choice("aggregate_function", &["SUM", "AVERAGE", "MIN", "MAX"])? {
        "SUM" => Reduction::Sum,
        "AVERAGE" => Reduction::Mean,
        "MIN" => Reduction::Min,
        _ => Reduction::Max,
    };
    let scores =
        Forest::named(node, "target")?.scores(node, node.positive("n_targets", None)?, combine)?;
    Ok(transformed(node, scores)?.cast(DType::F32))
}

pub fn classifier(node: Node) -> Result<Vec<Item>> {
    let forest = Forest::named(node, "class")?;
    let classes = listed(node, &["classlabels_int64s", "classlabels_strings"])
        .map_or(0, |labels| labels.count());
    if classes != 2 || forest.votes.iter().any(|vote| vote.1 != 0) {
        return classified(node, forest.scores(node, classes, Reduction::Sum)?);
    }
    // Two classes may have one score: a margin if a vote is negative or the logistic function is
    // still to come, and else a probability.
    let second = forest.scores(node, 1, Reduction::Sum)?;
    let is_margin = transform(node)? == "LOGISTIC" || forest.votes.iter().any(|vote| vote.2 < 0.0);
    classified(
        node,
        node.tracer
            .concat(&[if is_margin { -second } else { 1.0 - second }, second], 1),
    )
}
