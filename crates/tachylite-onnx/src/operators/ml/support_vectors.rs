//! Support vector machines, in the form that libsvm gives them.

use tachylite_frontend::{Iteration, Operand, Value};
use tachylite_ir::{DType, Dim, Reduction, Result, Tensor, bail};

use super::{classified, labelled, labels, listed, rows_for, samples, table, transformed};
use crate::import::{Item, Node};
use crate::operators::linear::squared_distances;

/// How near to certain the probability of one class against another may be.
const LEAST_PROBABILITY: f64 = 1e-7;

fn numbers<'a>(node: Node<'a>, name: &str) -> Result<Value<'a>> {
    table(node, &[name])
}

/// The kernel function of each sample and each of `count` vectors.
fn kernel<'a>(node: Node<'a>, x: Value<'a>, count: Dim) -> Result<Value<'a>> {
    let vectors = rows_for(node, "support_vectors", &count, x)?;
    let [gamma, offset, degree] = match node.floats("kernel_params") {
        Some(&[gamma, offset, degree]) => [gamma, offset, degree].map(f64::from),
        None | Some([]) => [0.0; 3],
        Some(given) => bail!(
            InvalidModel,
            "kernel_params should have 3 entries, but is {given:?}"
        ),
    };
    let products = x.matmul(vectors.transposed());
    let kind = node.choice("kernel_type", &["LINEAR", "POLY", "RBF", "SIGMOID"])?;
    Ok(match kind {
        "LINEAR" => products,
        "POLY" => (products * gamma + offset).pow(degree),
        "RBF" => (squared_distances(x, vectors) * -gamma).exp(),
        _ => (products * gamma + offset).tanh(),
    })
}

/// So many scores, each linear in the last axis of `x`.
fn weighted<'a>(node: Node<'a>, x: Value<'a>, count: &Dim) -> Result<Value<'a>> {
    let weights = rows_for(node, "coefficients", count, x)?;
    Ok(x.matmul(weights.transposed()) + numbers(node, "rho")?.at(0, 0))
}

pub fn regressor(node: Node) -> Result<Value> {
    let x = samples(node)?.cast(DType::F32);
    let scores = match node.int("n_supports", 0) {
        0 => weighted(node, x, &Dim::ONE)?,
        count => weighted(node, kernel(node, x, count.into())?, &Dim::ONE)?,
    };
    match node.flag("one_class", false) {
        true => Ok(1.like(scores).only_if(scores.greater(0), -1)),
        false => transformed(node, scores),
    }
}

/// There is one decision for each pair of classes, and the class that wins most of them is chosen.
pub fn classifier(node: Node) -> Result<Vec<Item>> {
    let x = samples(node)?.cast(DType::F32);
    let counts = node.ints("vectors_per_class").unwrap_or_default();
    if counts.iter().all(|&count| count == 0) {
        return classified(node, weighted(node, x, &labels(node)?.count())?);
    }
    let pairs = Pairs::new(node, counts.len())?;
    let decisions = decide(node, x, counts, &pairs)?;
    let wins = decisions.greater(0).cast(DType::F32);
    let votes = pairs.against_each_other(wins).sum(2);
    let scores = if listed(node, &["prob_a"]).is_some() {
        let odds = decisions * numbers(node, "prob_a")? + numbers(node, "prob_b")?;
        let chances = ((-odds).sigmoid()).clamp(LEAST_PROBABILITY, 1.0 - LEAST_PROBABILITY);
        couple(pairs.against_each_other(chances), counts.len())?
    } else if counts.len() == 2 {
        node.tracer.concat(&[-decisions, decisions], 1)
    } else {
        decisions
    };
    labelled(node, votes, scores)
}

/// Each pair of classes, the lower first, in the order of the model's tables.
struct Pairs {
    classes: usize,
    members: Vec<(usize, usize)>,
}

impl Pairs {
    fn new(node: Node, classes: usize) -> Result<Self> {
        let given = node.required("rho", Node::floats)?.len();
        require!(
            classes > 1 && given == classes * (classes - 1) / 2,
            "rho has {given} entries, not one for each pair of {classes} classes"
        );
        let with_later = |first| (first + 1..classes).map(move |second| (first, second));
        let members = (0..classes).flat_map(with_later).collect();
        Ok(Self { classes, members })
    }

    /// The columns of `x` that a function of each pair picks.
    fn pick<'a>(&self, x: Value<'a>, column: impl Fn(usize, usize) -> usize) -> Value<'a> {
        let columns = (self.members.iter()).map(|&(first, second)| column(first, second) as i64);
        x.gather(
            1,
            x.tracer.constant(Tensor::vector(Vec::from_iter(columns))),
        )
    }

    /// From the first class's share of each pair, `[samples, class, rival]` with a diagonal of 0.
    fn against_each_other<'a>(&self, shares: Value<'a>) -> Value<'a> {
        let (classes, pairs) = (self.classes, self.members.len() as i64);
        let mut columns = vec![2 * pairs; classes * classes];
        for (pair, &(first, second)) in (0..).zip(&self.members) {
            columns[first * classes + second] = pair;
            columns[second * classes + first] = pairs + pair;
        }
        let both = shares.tracer.concat(&[shares, 1.0 - shares], 1);
        let columns = shares.tracer.constant(Tensor::vector(columns));
        (both.resized(1, 2 * pairs + 1).gather(1, columns)).split_into(1, classes)
    }
}

/// Each vector has a weight against each class but its own. A pair sums those of its two classes.
fn decide<'a>(node: Node<'a>, x: Value<'a>, counts: &[i64], pairs: &Pairs) -> Result<Value<'a>> {
    let rivals = pairs.classes - 1;
    let similarities = kernel(node, x, counts.iter().copied().sum())?;
    let weights = numbers(node, "coefficients")?.split_into(0, rivals);
    let (mut start, mut sums) = (Dim::ZERO, Vec::new());
    for &count in counts {
        let [own, weights] = [similarities, weights].map(|all| all.slice(1, &start, count));
        sums.push(own.matmul(weights.transposed()));
        start = start + count;
    }
    let sums = node.tracer.concat(&sums, 1);
    Ok(
        pairs.pick(sums, |first, second| first * rivals + second - 1)
            + pairs.pick(sums, |first, second| second * rivals + first)
            + numbers(node, "rho")?,
    )
}

/// The probabilities of the classes that best fit those of the pairs, by the coordinate descent of
/// Wu, Lin and Weng. It stops where libsvm's does, which is too early to be ignored.
fn couple(chances: Value, classes: usize) -> Result<Value> {
    let tracer = chances.tracer;
    let is_diagonal = chances.positions(1).equal(chances.positions(2));
    let losses = chances.square().sum(1).unsqueeze(2);
    let form = losses.only_if(is_diagonal, -chances * chances.transposed());
    let slopes = |estimate: Value<'_>| {
        let estimate = tracer.value(estimate.id);
        let gradient = (form * estimate.unsqueeze(1)).sum(2);
        (gradient * estimate).sum(1).unsqueeze(1) - gradient
    };

    let even = tracer.number(DType::F32, 1.0 / classes as f64);
    let even = even.broadcast_to(&chances.dims(..2));
    let most_sweeps = tracer.size(DType::I64, &classes.max(100).into());
    let always = tracer.number(DType::Bool, 1.0);
    let last = tracer.while_loop(most_sweeps, always, &[even], |_, before| {
        let error = slopes(before[0])
            .abs()
            .reduce_keepdims(Reduction::Max, &[1]);
        let is_rough = error.greater_equal(0.005 / classes as f64);
        let sweep = tracer.scan(&classes.into(), before.clone(), |class, estimate| {
            let step = (slopes(estimate[0]).unsqueeze(2) / losses).gather(1, class);
            let moved = estimate[0] + step.only_if(even.positions(1).equal(class), 0);
            Ok(Iteration {
                state: vec![moved / (step + 1.0)],
                results: Vec::new(),
            })
        })?;
        let after = sweep.state[0].only_if(is_rough, before[0]);
        Ok((is_rough.reduce_all(Reduction::Max), vec![after]))
    })?;
    Ok(last[0])
}
