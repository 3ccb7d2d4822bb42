//! Counting n-grams with a trie. Each token is looked up once, and the trie is over its number.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use tachylite_ir::{HostContext, HostKernel, Result, Tensor, ensure, error};

use crate::Keys;
use crate::spare::Spare;

/// Enough tokens to be worth waking a thread for.
const TOKENS_PER_TASK: usize = 2048;

/// The n-grams that are counted.
pub struct NgramPool<'a> {
    /// The tokens of all 1-grams, then those of all 2-grams, and so on.
    pub tokens: &'a Tensor,
    /// Where the n-grams of each length start among the tokens.
    pub starts: &'a [i64],
    /// The column of the result that each n-gram counts towards.
    pub columns: &'a [i64],
    /// What each n-gram counts for, if not 1.
    pub weights: Option<&'a [f32]>,
    /// The lengths that count.
    pub lengths: RangeInclusive<usize>,
}

/// What an occurrence of an n-gram does to the result.
#[derive(Clone, Copy)]
struct Entry {
    column: u32,
    weight: f32,
}

/// Gives a row of `f32` counts for each row of tokens.
pub struct NgramCounter {
    vocabulary: Keys,
    /// The node of the trie for a node and the next token. A lone token's node is its number.
    children: HashMap<(i32, i32), i32>,
    /// For each node, the n-gram that ends there, if one does.
    entries: Vec<Option<Entry>>,
    width: usize,
    /// The greatest distance between neighbours in an n-gram.
    reach: usize,
    is_binary: bool,
    spare: Spare,
}

impl NgramCounter {
    /// N-grams are also sought with up to `max_skip` tokens between each of theirs and the next. If
    /// `is_binary`, one counts once however often it occurs.
    pub fn new(pool: NgramPool<'_>, max_skip: usize, is_binary: bool) -> Result<Self> {
        let vocabulary = Keys::new(pool.tokens)?;
        let tokens = vocabulary.positions(pool.tokens)?;
        let column = |&column: &i64| {
            u32::try_from(column).map_err(|_| error!(InvalidModel, "there is no column {column}"))
        };
        let given: Vec<_> = pool.columns.iter().map(column).collect::<Result<_>>()?;
        let width = given.iter().max().map_or(0, |&last| last as usize + 1);
        ensure!(
            pool.weights
                .is_none_or(|weights| weights.len() == given.len()),
            InvalidModel,
            "there should be a weight for each of the {} n-grams",
            given.len()
        );

        let (mut children, mut entries) = (HashMap::default(), vec![None; tokens.len()]);
        let mut given = given.into_iter().enumerate();
        for (length, &start) in (1..).zip(pool.starts) {
            let end = pool.starts.get(length).map(|&end| end as usize);
            let ngrams = (tokens.get(start as usize..end.unwrap_or(tokens.len())))
                .filter(|ngrams| ngrams.len().is_multiple_of(length))
                .ok_or_else(|| error!(InvalidModel, "the {length}-grams do not fit the pool"))?;
            for ngram in ngrams.chunks(length) {
                let (number, column) = (given.next())
                    .ok_or_else(|| error!(InvalidModel, "there are more n-grams than columns"))?;
                if !pool.lengths.contains(&length) {
                    continue;
                }
                let node = ngram[1..].iter().fold(ngram[0], |node, &token| {
                    *children.entry((node, token)).or_insert_with(|| {
                        entries.push(None);
                        entries.len() as i32 - 1
                    })
                });
                let weight = pool.weights.map_or(1.0, |weights| weights[number]);
                ensure!(
                    entries[node as usize]
                        .replace(Entry { column, weight })
                        .is_none(),
                    InvalidModel,
                    "a {length}-gram is listed twice"
                );
            }
        }
        Ok(Self {
            reach: if children.is_empty() {
                0
            } else {
                max_skip.saturating_add(1)
            },
            vocabulary,
            children,
            entries,
            width,
            is_binary,
            spare: Spare::default(),
        })
    }

    /// The length of a row of the result.
    pub fn width(&self) -> usize {
        self.width
    }

    fn count(&self, tokens: &[i32], counts: &mut [f32], context: &HostContext<'_>) -> Result<()> {
        let mut visit = |node: i32| {
            if let Some(Entry { column, weight }) = self.entries[node as usize] {
                let count = &mut counts[column as usize];
                *count = if self.is_binary {
                    weight
                } else {
                    *count + weight
                };
            }
        };
        let known = || (0..).zip(tokens).filter(|(_, token)| **token >= 0);
        known().for_each(|(_, &token)| visit(token));
        for distance in 1..=self.reach.min(tokens.len()) {
            context.check_cancellation()?;
            for (place, &first) in known() {
                let mut followers = tokens[place..].iter().step_by(distance).skip(1);
                followers.try_fold(first, |node, &token| {
                    let child = self.children.get(&(node, token)).copied();
                    child.inspect(|&child| visit(child))
                });
            }
        }
        Ok(())
    }
}

impl HostKernel for NgramCounter {
    fn name(&self) -> &str {
        "count_ngrams"
    }

    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let (texts, width) = (&inputs[0], self.width);
        let length = texts.shape().last().map_or(1, |&length| length.max(1));
        let rows = TOKENS_PER_TASK.div_ceil(length);
        let count_rows = |(task, counts): (usize, &mut [f32])| {
            let start = task * rows * length;
            let range = start..start + counts.len() / width * length;
            let tokens = self.vocabulary.find(texts, range)?;
            let mut rows = tokens.chunks(length).zip(counts.chunks_mut(width));
            rows.try_for_each(|(tokens, counts)| self.count(tokens, counts, context))
        };
        let counts = self.spare.tensor(context.shape(0), |counts| {
            match texts.is_empty() || width == 0 {
                true => Ok(()),
                false => context.for_each(counts.chunks_mut(rows * width).enumerate(), count_rows),
            }
        })?;
        Ok(vec![counts])
    }
}
