//! Scoring samples.

use std::array;

use tachylite_ir::{HostContext, HostKernel, Reduction, Result, Tensor, TensorMut};

use super::Real;
use super::layout::{Ensemble, Node, Tree};

/// The descents in flight. A step waits for two loads in a row, and eight descents hide most of that
/// while their places still fit the registers. Six and sixteen were both slower.
const INTERLEAVED: usize = 8;

/// The steps that are taken before the first look at whether every descent has ended. A look costs a
/// branch that is hard to predict, and most boosted trees are no deeper.
const BLIND_STEPS: u32 = 8;

/// The most rows that go through the trees together, and the most bytes of their features and scores.
/// Those stay in the second-level cache, while each tree is read once for all of them.
const BLOCK_ROWS: usize = 512;
const BLOCK_BYTES: usize = 256 << 10;

/// The fewest descents that are worth another thread. They take about 20 µs.
const DESCENTS_PER_TASK: usize = 2500;

impl<T: Real> HostKernel for Ensemble<T> {
    fn name(&self) -> &str {
        "tree_ensemble"
    }

    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let (samples, width) = (inputs[0].as_slice::<T>()?, inputs[0].shape()[1]);
        let mut scores = TensorMut::zeroed(T::DTYPE, context.shape(0))?;
        let rows = self.rows_per_block(context.shape(0)[0], width, context.threads());
        let blocks = scores.as_mut_slice()?.chunks_mut(rows * self.targets);
        context.for_each(blocks.enumerate(), |(block, scores)| {
            self.score(&samples[block * rows * width..], width, scores);
            Ok(())
        })?;
        Ok(vec![scores.freeze()])
    }
}

impl<T: Real> Ensemble<T> {
    fn rows_per_block(&self, rows: usize, width: usize, threads: usize) -> usize {
        let cached = BLOCK_BYTES / size_of::<T>() / width.saturating_add(self.targets);
        let most = cached.clamp(INTERLEAVED, BLOCK_ROWS);
        // Each thread gets as many blocks as any other.
        let even = rows.div_ceil(rows.div_ceil(most).max(1).next_multiple_of(threads));
        match even.max(
            DESCENTS_PER_TASK
                .div_ceil(self.trees.len().max(1))
                .min(most),
        ) {
            few @ ..INTERLEAVED => few,
            many => many.next_multiple_of(INTERLEAVED),
        }
    }

    /// Writes the scores of each row of `width` features, in place of zeros.
    pub(super) fn score(&self, samples: &[T], width: usize, scores: &mut [T]) {
        let [zero, nothing, trees] = [0.0, f64::NAN, self.trees.len() as f64].map(T::nearest);
        if let Reduction::Min | Reduction::Max = self.reduction {
            let is_max = self.reduction == Reduction::Max;
            scores.fill(nothing);
            self.vote(samples, width, scores, |score, weight| {
                let is_kept = if is_max {
                    score >= weight
                } else {
                    score <= weight
                };
                if is_kept { score } else { weight }
            });
            let without_votes = scores.iter_mut().filter(|score| (**score).into().is_nan());
            without_votes.for_each(|score| *score = zero);
        } else {
            self.vote(samples, width, scores, T::add);
        }
        if self.reduction == Reduction::Mean {
            scores.iter_mut().for_each(|score| *score = *score / trees);
        }
        for row in scores.chunks_mut(self.targets) {
            (row.iter_mut().zip(&self.bias)).for_each(|(score, &bias)| *score = *score + bias);
        }
    }

    fn vote(&self, samples: &[T], width: usize, scores: &mut [T], combine: impl Fn(T, T) -> T) {
        let (nodes, targets) = (&self.nodes[..], self.targets);
        let add_leaf = |score, leaf: usize| combine(score, T::with_bits(nodes[leaf].first));
        let cast = |tree: &Tree, leaf: usize, scores: &mut [T]| {
            if let Some(target) = tree.target {
                scores[target as usize] = add_leaf(scores[target as usize], leaf);
                return;
            }
            let ballot = &self.ballots[leaf];
            for &(target, weight) in &self.votes[ballot.start as usize..ballot.end as usize] {
                scores[target as usize] = combine(scores[target as usize], weight);
            }
        };
        let row = |number: usize| &samples[number * width..][..width];
        let count = scores.len() / targets;
        let grouped = count - count % INTERLEAVED;

        for tree in if grouped > 0 { &self.trees[..] } else { &[] } {
            for first in (0..grouped).step_by(INTERLEAVED) {
                let rows = array::from_fn(|offset| row(first + offset));
                let leaves = descend(nodes, [tree.root as usize; INTERLEAVED], rows, tree.depth);
                for (number, leaf) in (first..).zip(leaves) {
                    cast(tree, leaf, &mut scores[number * targets..]);
                }
            }
        }

        for trees in if grouped < count {
            &self.trees[..]
        } else {
            &[]
        }
        .chunks(INTERLEAVED)
        {
            let roots =
                array::from_fn(|offset| trees.get(offset).unwrap_or(&trees[0]).root as usize);
            let depth = trees.iter().map(|tree| tree.depth).max().unwrap_or(0);
            let has_one_target = targets == 1 && trees.iter().all(|tree| tree.target.is_some());
            for number in grouped..count {
                let leaves = descend(nodes, roots, [row(number); INTERLEAVED], depth);
                let scores = &mut scores[number * targets..];
                if has_one_target {
                    // The sum stays in a register, where each addition waits less for the last.
                    scores[0] = leaves[..trees.len()]
                        .iter()
                        .copied()
                        .fold(scores[0], add_leaf);
                } else {
                    (trees.iter().zip(leaves)).for_each(|(tree, leaf)| cast(tree, leaf, scores));
                }
            }
        }
    }
}

/// The leaf that each row reaches from its place, in at most `depth` steps.
#[inline(always)]
fn descend<T: Real>(
    nodes: &[Node<T>],
    mut places: [usize; INTERLEAVED],
    rows: [&[T]; INTERLEAVED],
    depth: u32,
) -> [usize; INTERLEAVED] {
    for _ in 0..depth.min(BLIND_STEPS) {
        step(nodes, &mut places, &rows);
    }
    for _ in BLIND_STEPS..depth {
        // Children come before their parents, so any move lowers the sum.
        let before: usize = places.iter().sum();
        step(nodes, &mut places, &rows);
        if before == places.iter().sum() {
            break;
        }
    }
    places
}

#[inline(always)]
fn step<T: Real>(nodes: &[Node<T>], places: &mut [usize; INTERLEAVED], rows: &[&[T]; INTERLEAVED]) {
    for (place, row) in places.iter_mut().zip(rows) {
        let node = &nodes[*place];
        let holds = row[node.feature as usize].is_in(node.first, node.count);
        *place = node.child as usize + usize::from(holds);
    }
}
