//! Lowering trees to one kind of node, whose children lie side by side.
//!
//! Every node asks whether a feature lies in an interval, which NaN never does. A test that NaN passes
//! becomes its complement with the children swapped, and a set becomes a binary search. A leaf's
//! interval is empty and its first child is itself, so a descent may take more steps than it needs.

use std::ops::Range;

use tachylite_ir::{Reduction, Result, ensure, error};

use super::real::ranks_of;
use super::{Branch, Forest, Real, Test};

#[derive(Clone, Copy)]
pub(super) struct Node<T: Real> {
    /// The least rank that passes. A leaf keeps the weight of its first vote here.
    pub first: T::Word,
    pub count: T::Word,
    pub feature: u32,
    /// The child for a test that fails. The other follows it, and both come before their parent.
    pub child: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Tree {
    pub root: u32,
    /// The most steps to a leaf.
    pub depth: u32,
    /// The target, if each leaf has one vote and all are for that, as in boosting.
    pub target: Option<u32>,
}

/// A forest that is ready to score samples of type `T`.
pub(super) struct Ensemble<T: Real> {
    pub(super) trees: Vec<Tree>,
    pub(super) nodes: Vec<Node<T>>,
    /// Where each node's votes are.
    pub(super) ballots: Vec<Range<u32>>,
    /// Targets and weights.
    pub(super) votes: Vec<(u32, T)>,
    pub(super) bias: Vec<T>,
    pub(super) targets: usize,
    pub(super) reduction: Reduction,
}

/// The top of a lowered tree. Its descendants have their places, and it may be put in several.
#[derive(Clone)]
struct Subtree<T: Real> {
    top: Node<T>,
    ballot: Range<u32>,
    depth: u32,
    target: Option<u32>,
}

impl<T: Real> Ensemble<T> {
    pub fn new(forest: &Forest, targets: usize, reduction: Reduction) -> Result<Self> {
        let mut ensemble = Self {
            trees: Vec::new(),
            nodes: Vec::with_capacity(forest.nodes.len()),
            ballots: Vec::with_capacity(forest.nodes.len()),
            votes: Vec::new(),
            bias: forest.bias.iter().map(|&bias| T::nearest(bias)).collect(),
            targets,
            reduction,
        };
        let mut lowered = ensemble.leaves(forest)?;
        let mut is_entered = vec![false; forest.nodes.len()];
        for &root in &forest.roots {
            // Children are lowered first. A tree may be too deep for recursion.
            let mut stack = vec![root];
            while let Some(&place) = stack.last() {
                let node = (forest.nodes.get(place))
                    .ok_or_else(|| error!(InvalidModel, "there is no node {place}"))?;
                let (Some(branch), None) = (node, &lowered[place]) else {
                    stack.pop();
                    continue;
                };
                let (branch, members) = with_members(forest, *branch);
                if let [Some(Some(no)), Some(Some(yes))] =
                    branch.children.map(|child| lowered.get(child))
                {
                    lowered[place] = Some(ensemble.branch(branch, &members, [no, yes]));
                } else {
                    ensure!(
                        !is_entered[place],
                        InvalidModel,
                        "the nodes do not form trees"
                    );
                    is_entered[place] = true;
                    stack.extend(branch.children);
                }
            }
            if let Some(tree @ Subtree { depth, target, .. }) = &lowered[root] {
                let (root, depth, target) = (ensemble.place(tree), *depth, *target);
                ensemble.trees.push(Tree {
                    root,
                    depth,
                    target,
                });
            }
        }
        let most = ensemble.nodes.len().max(ensemble.votes.len()).max(targets);
        ensure!(
            u32::try_from(most).is_ok(),
            Unsupported,
            "the trees are too large"
        );
        Ok(ensemble)
    }

    /// Each node that is a leaf, with its votes.
    fn leaves(&mut self, forest: &Forest) -> Result<Vec<Option<Subtree<T>>>> {
        let [first, count] = T::interval(0..0);
        let blank = Subtree {
            top: Node {
                first,
                count,
                feature: 0,
                child: 0,
            },
            ballot: 0..0,
            depth: 0,
            target: None,
        };
        let leaves = forest
            .nodes
            .iter()
            .map(|node| node.is_none().then(|| blank.clone()));
        let mut leaves = Vec::from_iter(leaves);
        let mut votes = Vec::from_iter(&forest.votes);
        ensure!(
            self.targets > 0 && votes.iter().all(|vote| vote.target < self.targets),
            InvalidModel,
            "a leaf votes for no target"
        );
        votes.sort_by_key(|vote| vote.leaf);
        let is_sum = matches!(self.reduction, Reduction::Sum | Reduction::Mean);
        for votes in votes.chunk_by(|first, second| first.leaf == second.leaf) {
            let Some(Some(leaf)) = leaves.get_mut(votes[0].leaf) else {
                continue;
            };
            // A random forest's leaf lists every class, though few have any weight.
            let counted = votes.iter().filter(|vote| !is_sum || vote.weight != 0.0);
            let start = self.votes.len() as u32;
            self.votes
                .extend(counted.map(|vote| (vote.target as u32, T::nearest(vote.weight))));
            leaf.ballot = start..self.votes.len() as u32;
            leaf.top.first = T::nearest(votes[0].weight).bits();
            leaf.target = (votes.len() == 1).then_some(votes[0].target as u32);
        }
        Ok(leaves)
    }

    fn branch(
        &mut self,
        branch: Branch,
        members: &[f64],
        [no, yes]: [&Subtree<T>; 2],
    ) -> Subtree<T> {
        let feature = branch.feature;
        let passing = passing::<T>(branch.test, members);
        match branch.test {
            Test::NotEqual(_) => self.search(feature, &passing, [yes, no]),
            _ if branch.passes_missing => {
                self.search(feature, &complement::<T>(&passing), [yes, no])
            }
            _ => self.search(feature, &passing, [no, yes]),
        }
    }

    /// A binary search of intervals in ascending order, which ends outside them all or inside one.
    fn search(
        &mut self,
        feature: u32,
        intervals: &[Range<i64>],
        ends: [&Subtree<T>; 2],
    ) -> Subtree<T> {
        match intervals {
            [] => ends[0].clone(),
            [only] => self.split(feature, only.clone(), ends),
            [.., last] => {
                let halves = intervals.split_at(intervals.len() / 2);
                let [lower, upper] =
                    [halves.0, halves.1].map(|half| self.search(feature, half, ends));
                self.split(feature, halves.1[0].start..last.end, [&lower, &upper])
            }
        }
    }

    fn split(
        &mut self,
        feature: u32,
        ranks: Range<i64>,
        [no, yes]: [&Subtree<T>; 2],
    ) -> Subtree<T> {
        let ([first, count], child) = (T::interval(ranks), self.place(no));
        self.place(yes);
        Subtree {
            top: Node {
                first,
                count,
                feature,
                child,
            },
            ballot: 0..0,
            depth: no.depth.max(yes.depth) + 1,
            target: no.target.filter(|_| no.target == yes.target),
        }
    }

    fn place(&mut self, subtree: &Subtree<T>) -> u32 {
        let place = self.nodes.len() as u32;
        let child = if subtree.depth == 0 {
            place
        } else {
            subtree.top.child
        };
        self.nodes.push(Node {
            child,
            ..subtree.top
        });
        self.ballots.push(subtree.ballot.clone());
        place
    }
}

/// The ranks of everything but NaN.
fn numbers<T: Real>() -> Range<i64> {
    ranks_of::<T>(f64::NEG_INFINITY).start..ranks_of::<T>(f64::INFINITY).end
}

/// The ranks that pass an inequality, or else those of the members, as intervals in ascending order.
fn passing<T: Real>(test: Test, members: &[f64]) -> Vec<Range<i64>> {
    let (all, ranks) = (numbers::<T>(), |value: f64| {
        (!value.is_nan()).then(|| ranks_of::<T>(value))
    });
    let mut intervals = match test {
        Test::LessEqual(value) => Vec::from_iter(ranks(value).map(|own| all.start..own.end)),
        Test::Less(value) => Vec::from_iter(ranks(value).map(|own| all.start..own.start)),
        Test::GreaterEqual(value) => Vec::from_iter(ranks(value).map(|own| own.start..all.end)),
        Test::Greater(value) => Vec::from_iter(ranks(value).map(|own| own.end..all.end)),
        _ => members.iter().copied().filter_map(ranks).collect(),
    };
    intervals.retain(|interval| !interval.is_empty());
    intervals.sort_by_key(|interval| interval.start);
    intervals.dedup();
    intervals
}

fn complement<T: Real>(intervals: &[Range<i64>]) -> Vec<Range<i64>> {
    let all = numbers::<T>();
    let starts = [all.start]
        .into_iter()
        .chain(intervals.iter().map(|interval| interval.end));
    let ends = intervals
        .iter()
        .map(|interval| interval.start)
        .chain([all.end]);
    let gaps = starts.zip(ends).map(|(start, end)| start..end);
    gaps.filter(|gap| !gap.is_empty()).collect()
}

/// The branch, and the values that it compares for equality. LightGBM writes a set as a chain of
/// equalities that share a child, and such a chain becomes one branch.
fn with_members(forest: &Forest, mut branch: Branch) -> (Branch, Vec<f64>) {
    /// A chain may be a circle, and any link may be the start of another.
    const MOST_LINKS: usize = 64;
    let mut members = match branch.test {
        Test::Equal(member) => vec![member],
        Test::NotEqual(member) => return (branch, vec![member]),
        Test::Member(set) => return (branch, forest.sets.get(set).cloned().unwrap_or_default()),
        _ => return (branch, Vec::new()),
    };
    while let Some(Some(next)) = forest.nodes.get(branch.children[0])
        && let Test::Equal(member) = next.test
        && (next.feature, next.children[1]) == (branch.feature, branch.children[1])
        && members.len() < MOST_LINKS
    {
        members.push(member);
        branch.passes_missing |= next.passes_missing;
        branch.children = next.children;
    }
    (branch, members)
}
