//! Ensembles of decision trees: reading their attributes for the [host kernel](tachylite_host::trees).

use std::sync::Arc;

use tachylite_frontend::Value;
use tachylite_host::trees::{Branch, Forest, Test, Vote};
use tachylite_ir::{DType, Reduction, Result, TensorType, bail, ensure, error};

use super::{classified, listed, samples, transform, transformed};
use crate::import::{Item, Node};

type Comparison = fn(f64) -> Test;

/// The names of the tests that compare with a threshold, in the order of their codes.
const COMPARISONS: [(&str, Comparison); 6] = [
    ("BRANCH_LEQ", Test::LessEqual),
    ("BRANCH_LT", Test::Less),
    ("BRANCH_GTE", Test::GreaterEqual),
    ("BRANCH_GT", Test::Greater),
    ("BRANCH_EQ", Test::Equal),
    ("BRANCH_NEQ", Test::NotEqual),
];

/// The aggregate functions, in the order of their codes.
const AGGREGATES: [Reduction; 4] = [
    Reduction::Mean,
    Reduction::Sum,
    Reduction::Min,
    Reduction::Max,
];

/// An attribute of numbers, which may be a list or, under a longer name, a tensor.
fn numbers(node: Node, name: &str) -> Result<Vec<f64>> {
    let constant = listed(node, &[name, &format!("{name}_as_tensor")]);
    let stored = constant.map(|constant| constant.stored()).transpose()?;
    Ok(stored
        .flatten()
        .map_or_else(Vec::new, |tensor| match tensor.as_slice::<f32>() {
            Ok(floats) => floats.iter().map(|&float| float.into()).collect(),
            Err(_) => tensor.to_f64_vec(),
        }))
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

/// A function that completes the branch at a position, of `count` that have so many thresholds.
fn branches(
    node: Node<'_>,
    count: usize,
    thresholds: usize,
) -> Result<impl Fn(usize, Test, [usize; 2]) -> Result<Branch>> {
    let [features] = columns(node, ["nodes_featureids"], count)?;
    let missing = node
        .ints("nodes_missing_value_tracks_true")
        .unwrap_or_default();
    require!(
        thresholds == count && (missing.len() == count || missing.iter().all(|&flag| flag == 0)),
        "each of the {count} nodes should have one threshold and one way for missing values"
    );
    Ok(move |at: usize, test, children| {
        let feature = features[at];
        Ok(Branch {
            feature: (feature.try_into())
                .map_err(|_| error!(InvalidModel, "a tree tests the feature {feature}"))?,
            test,
            passes_missing: missing.get(at).is_some_and(|&flag| flag != 0),
            children,
        })
    })
}

/// From the attributes of `TreeEnsemble`, which numbers its branches and its leaves from 0.
fn indexed(node: Node) -> Result<Forest> {
    let (modes, thresholds) = (
        numbers(node, "nodes_modes")?,
        numbers(node, "nodes_splits")?,
    );
    let weights = numbers(node, "leaf_weights")?;
    let count = modes.len();
    let branch = branches(node, count, thresholds.len())?;
    let [no, yes] = columns(node, ["nodes_falsenodeids", "nodes_truenodeids"], count)?;
    let [no_is_leaf, yes_is_leaf] = columns(node, ["nodes_falseleafs", "nodes_trueleafs"], count)?;
    let [targets] = columns(node, ["leaf_targetids"], weights.len())?;
    let place = |number: i64, is_leaf: i64| {
        (number as usize).saturating_add(if is_leaf == 0 { 0 } else { count })
    };

    let members = numbers(node, "membership_values")?;
    let mut sets = members.split(|member| member.is_nan());
    let mut forest = Forest::default();
    for (at, mode) in modes.into_iter().map(|mode| mode as usize).enumerate() {
        let test = match COMPARISONS.get(mode) {
            Some((_, test)) => test(thresholds[at]),
            None if mode == COMPARISONS.len() => {
                forest.sets.push(sets.next().unwrap_or_default().to_vec());
                Test::Member(forest.sets.len() - 1)
            }
            None => bail!(InvalidModel, "the mode {mode} is not known"),
        };
        let children = [
            place(no[at], no_is_leaf[at]),
            place(yes[at], yes_is_leaf[at]),
        ];
        forest.nodes.push(Some(branch(at, test, children)?));
    }
    for (&target, weight) in targets.iter().zip(weights) {
        let (leaf, target) = (forest.nodes.len(), target as usize);
        forest.votes.push(Vote {
            leaf,
            target,
            weight,
        });
        forest.nodes.push(None);
    }
    let roots = node.required("tree_roots", Node::ints)?;
    forest.roots.extend(roots.iter().map(|&root| root as usize));
    Ok(forest)
}

/// Finds a node's position from its tree and its number.
struct Directory {
    /// Trees, numbers and positions, in ascending order.
    entries: Vec<(i64, i64, usize)>,
    last_found: usize,
}

impl Directory {
    fn new(trees: &[i64], ids: &[i64]) -> Self {
        let mut entries = Vec::from_iter((0..trees.len()).map(|at| (trees[at], ids[at], at)));
        entries.sort();
        Self {
            entries,
            last_found: 0,
        }
    }

    fn find(&mut self, tree: i64, id: i64) -> Result<usize> {
        // Numbers seldom have gaps, so within a tree there is no need to search.
        let last_id = self.entries.get(self.last_found).map_or(0, |entry| entry.1);
        let guess = self
            .last_found
            .wrapping_add(id.wrapping_sub(last_id) as usize);
        self.last_found = match self.entries.get(guess) {
            Some(entry) if (entry.0, entry.1) == (tree, id) => guess,
            _ => (self
                .entries
                .binary_search_by_key(&(tree, id), |entry| (entry.0, entry.1)))
            .map_err(|_| error!(InvalidModel, "tree {tree} has no node {id}"))?,
        };
        Ok(self.entries[self.last_found].2)
    }

    /// The node of each tree that is listed first, in the order of the list.
    fn roots(&self) -> Vec<usize> {
        let trees = self.entries.chunk_by(|first, second| first.0 == second.0);
        let mut roots =
            Vec::from_iter(trees.filter_map(|tree| tree.iter().map(|entry| entry.2).min()));
        roots.sort();
        roots
    }
}

/// From the attributes of the older operators, whose votes are named by `prefix`.
fn named(node: Node, prefix: &str) -> Result<Forest> {
    let modes = node.required("nodes_modes", Node::texts)?;
    let thresholds = numbers(node, "nodes_values")?;
    let branch = branches(node, modes.len(), thresholds.len())?;
    let [trees, ids] = columns(node, ["nodes_treeids", "nodes_nodeids"], modes.len())?;
    let [no, yes] = columns(
        node,
        ["nodes_falsenodeids", "nodes_truenodeids"],
        modes.len(),
    )?;
    let mut directory = Directory::new(trees, ids);
    let mut forest = Forest {
        roots: directory.roots(),
        bias: numbers(node, "base_values")?,
        ..Forest::default()
    };
    for (at, mode) in modes.iter().enumerate() {
        forest
            .nodes
            .push(match COMPARISONS.iter().find(|(name, _)| name == mode) {
                Some((_, test)) => {
                    let children = [
                        directory.find(trees[at], no[at])?,
                        directory.find(trees[at], yes[at])?,
                    ];
                    Some(branch(at, test(thresholds[at]), children)?)
                }
                None if mode == "LEAF" => None,
                None => bail!(InvalidModel, "the mode {mode:?} is not known"),
            });
    }

    let weights = numbers(node, &format!("{prefix}_weights"))?;
    let [trees, ids, targets] =
        ["treeids", "nodeids", "ids"].map(|name| format!("{prefix}_{name}"));
    let [trees, ids, targets] = columns(node, [&trees, &ids, &targets], weights.len())?;
    for (at, weight) in weights.into_iter().enumerate() {
        let (leaf, target) = (directory.find(trees[at], ids[at])?, targets[at] as usize);
        forest.votes.push(Vote {
            leaf,
            target,
            weight,
        });
    }
    Ok(forest)
}

/// `[samples, targets]`.
fn scores<'a>(
    node: Node<'a>,
    forest: impl FnOnce() -> Result<Forest>,
    targets: usize,
    reduction: Reduction,
) -> Result<Value<'a>> {
    let (x, tracer) = (samples(node)?, node.tracer);
    let (features, kernel) = Arc::unwrap_or_clone(node.cached(|| {
        let forest = forest()?;
        Ok((
            forest.features(),
            forest.kernel(x.dtype(), targets, reduction)?,
        ))
    })?);
    ensure!(
        !tracer.less(x.dim(1), features),
        InvalidInput,
        "a tree tests the feature {}, but the samples {x} have only {}",
        features - 1,
        tracer.at_hints(&x.dim(1))
    );
    let ty = TensorType::new(x.dtype(), [x.dim(0), targets.into()]);
    Ok(tracer.call(kernel, &[x], &[ty])[0])
}

pub fn ensemble(node: Node) -> Result<Value> {
    let code = node.int("aggregate_function", 1);
    let reduction = AGGREGATES
        .get(code as usize)
        .ok_or_else(|| error!(InvalidModel, "aggregate_function is {code}"))?;
    let scores = scores(
        node,
        || indexed(node),
        node.positive("n_targets", None)?,
        *reduction,
    )?;
    Ok(transformed(node, scores)?.cast(node.dtype_of(0)))
}

pub fn regressor(node: Node) -> Result<Value> {
    let reduction = match node.choice("aggregate_function", &["SUM", "AVERAGE", "MIN", "MAX"])? {
        "SUM" => Reduction::Sum,
        "AVERAGE" => Reduction::Mean,
        "MIN" => Reduction::Min,
        _ => Reduction::Max,
    };
    let targets = node.positive("n_targets", None)?;
    let forest = || {
        let mut forest = named(node, "target")?;
        // onnxruntime counts only a leaf's first vote for a lone target, and skl2onnx relies on that.
        if targets == 1 {
            forest.votes.sort_by_key(|vote| vote.leaf);
            forest.votes.dedup_by_key(|vote| vote.leaf);
        }
        Ok(forest)
    };
    let scores = scores(node, forest, targets, reduction)?;
    Ok(transformed(node, scores)?.cast(DType::F32))
}

pub fn classifier(node: Node) -> Result<Vec<Item>> {
    let scores = |classes| scores(node, || named(node, "class"), classes, Reduction::Sum);
    let classes = listed(node, &["classlabels_int64s", "classlabels_strings"])
        .map_or(0, |labels| labels.count());
    let voted = node.ints("class_ids").unwrap_or_default();
    if classes != 2 || voted.iter().any(|&class| class != 0) {
        return classified(node, scores(classes)?);
    }
    // Two classes may have one score: a margin if a vote is negative or the logistic function is
    // still to come, and else a probability.
    let second = scores(1)?;
    let is_margin = transform(node)? == "LOGISTIC"
        || numbers(node, "class_weights")?
            .iter()
            .any(|&weight| weight < 0.0);
    let first = if is_margin { -second } else { 1.0 - second };
    classified(node, node.tracer.concat(&[first, second], 1))
}
