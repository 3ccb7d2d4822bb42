//! Einstein summation, as a chain of batched matmuls.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tachylite_ir::{DType, Dim, Reduction, Result};

use crate::Value;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of the ellipsis, counted from its end.
    Ellipsis(Reverse<usize>),
    Letter(char),
}

/// A tensor with a distinct label on each axis.
struct Labelled<'a> {
    value: Value<'a>,
    labels: Vec<Label>,
}

/// The labels of a term whose ellipsis, if it has one, stands for `hidden` axes.
fn labels(term: &str, hidden: usize) -> Result<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let is_letter = |letter: char| letter.is_ascii_alphabetic();
    require!(
        before.chars().chain(after.chars()).all(is_letter),
        "cannot read the term {term:?}"
    );
    let hidden = if before.len() == term.len() {
        0
    } else {
        hidden
    };
    let ellipsis = (0..hidden)
        .rev()
        .map(|from_end| Label::Ellipsis(Reverse(from_end)));
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(ellipsis)
        .chain(after.chars().map(Label::Letter))
        .collect())
}

impl<'a> Labelled<'a> {
    /// Takes the diagonal wherever a label is repeated.
    fn new(mut value: Value<'a>, mut labels: Vec<Label>) -> Self {
        let repeated = |labels: &[Label]| {
            (0..labels.len()).find_map(|later| {
                Some((
                    labels[..later]
                        .iter()
                        .position(|&label| label == labels[later])?,
                    later,
                ))
            })
        };
        while let Some((first, second)) = repeated(&labels) {
            let size = value.dim(first);
            value.tracer.require_equal(&size, &value.dim(second), || {
                format!("a diagonal of {value} is not square")
            });
            let diagonal = value.tracer.iota(DType::I64, &size) * (size + 1);
            value = value
                .move_axis(second, first + 1)
                .merge(first..first + 2)
                .gather(first, diagonal);
            labels.remove(second);
        }
        Self { value, labels }
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        let axis = |label| self.labels.iter().position(|own| own == label);
        labels.iter().filter_map(axis).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        self.axes(labels)
            .into_iter()
            .map(|axis| self.value.dim(axis))
            .collect()
    }

    fn select(&self, is_wanted: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(is_wanted).collect()
    }

    /// Sums over the axes that are not needed any more.
    fn keep(self, is_needed: impl Fn(&Label) -> bool) -> Self {
        let summed = self.axes(&self.select(|label| !is_needed(label)));
        Self {
            value: self.value.reduce(Reduction::Sum, &summed),
            labels: self.select(is_needed),
        }
    }

    /// Multiplies two operands, and sums over the labels that are not needed later.
    fn contract(self, other: Self, later: &[Label]) -> Self {
        let left = self.keep(|label| later.contains(label) || other.labels.contains(label));
        let right = other.keep(|label| later.contains(label) || left.labels.contains(label));
        let batch = left.select(|label| right.labels.contains(label) && later.contains(label));
        let inner = left.select(|label| !later.contains(label));
        let rows = left.select(|label| !right.labels.contains(label));
        let columns = right.select(|label| !left.labels.contains(label));

        let depth = left
            .value
            .tracer
            .broadcast_shapes(&left.sizes(&inner), &right.sizes(&inner));
        let matrices = |side: &Self, outer: &[Label]| {
            let arranged = side
                .value
                .transpose(&side.axes(&[&batch, outer, &inner].concat()));
            let full = arranged
                .broadcast_to(&[side.sizes(&batch), side.sizes(outer), depth.clone()].concat());
            let split = batch.len() + outer.len();
            full.merge(split..full.rank()).merge(batch.len()..split)
        };
        let first = matrices(&left, &rows);
        let second = matrices(&right, &columns).transposed();
        let contracted = if inner.is_empty() {
            first * second
        } else {
            first.matmul(second)
        };
        let sizes = [left.sizes(&rows), right.sizes(&columns)].concat();
        let value = contracted
            .cast(first.dtype())
            .reshape_axes(batch.len()..batch.len() + 2, &sizes);
        Self {
            value,
            labels: [batch, rows, columns].concat(),
        }
    }
}

/// NumPy's `einsum`. The operands are contracted from left to right.
pub fn einsum<'a>(equation: &str, inputs: &[Value<'a>]) -> Result<Value<'a>> {
    let equation = equation.replace(' ', "");
    let (terms, result) = equation
        .split_once("->")
        .map_or((&*equation, None), |(terms, result)| (terms, Some(result)));
    let terms = Vec::from_iter(terms.split(','));
    require!(
        terms.len() == inputs.len(),
        "the equation has {} terms for {} inputs",
        terms.len(),
        inputs.len()
    );

    let (mut operands, mut used) = (Vec::new(), BTreeMap::new());
    for (term, &input) in terms.into_iter().zip(inputs) {
        input.require_limited_rank()?;
        let labels = labels(term, (input.rank() + 3).saturating_sub(term.len()))?;
        require!(
            labels.len() == input.rank(),
            "the term {term:?} does not fit {input}"
        );
        for &label in &labels {
            *used.entry(label).or_insert(0) += 1;
        }
        operands.push(Labelled::new(input, labels));
    }
    let is_hidden = |label: &Label| matches!(label, Label::Ellipsis(_));
    let result = match result {
        Some(term) => labels(term, used.keys().filter(|label| is_hidden(label)).count())?,
        None => used
            .keys()
            .copied()
            .filter(|label| is_hidden(label) || used[label] == 1)
            .collect(),
    };
    require!(
        result.iter().all(|label| used.contains_key(label)),
        "the result has a label that no input has"
    );

    // A sum that is taken before the last matmul may be far larger than the result.
    let dtype = operands[0].value.dtype();
    let is_summed_alone = |(label, uses): (&Label, &i32)| *uses == 1 && !result.contains(label);
    if operands.len() > 2 || used.iter().any(is_summed_alone) {
        for operand in &mut operands {
            operand.value = operand.value.upcast();
        }
    }

    let mut contracted = operands.remove(0);
    while !operands.is_empty() {
        let next = operands.remove(0);
        let later = operands
            .iter()
            .flat_map(|operand| &operand.labels)
            .chain(&result);
        contracted = contracted.contract(next, &Vec::from_iter(later.copied()));
        contracted.value.tracer.check()?;
    }
    let contracted = contracted.keep(|label| result.contains(label));
    Ok(contracted
        .value
        .transpose(&contracted.axes(&result))
        .cast(dtype))
}
