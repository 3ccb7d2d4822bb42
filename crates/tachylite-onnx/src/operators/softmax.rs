//! The softmax family, and the losses built on it.

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{DType, Op, Reduction, Result, ScalarOp};

use crate::import::Node;

/// Applies a function of rows. Before opset 13 a row is all the axes from `axis` on.
fn along_rows<'a>(
    node: Node<'a>,
    of_rows: impl FnOnce(Value<'a>) -> Value<'a>,
) -> Result<Value<'a>> {
    let x = node.input(0);
    if node.opset >= 13 {
        return Ok(x.on_axis(x.axis(node.int("axis", -1))?, of_rows));
    }
    let first = x.axis(node.int("axis", x.last_axis().min(1) as i64))?;
    Ok(of_rows(x.merge(first..x.rank())).reshape(&x.shape()))
}

pub fn softmax(node: Node) -> Result<Value> {
    along_rows(node, Value::softmax)
}

/// If `total` is Σ exp(x − max x), the exponents and the axes.
fn softmax_denominator(total: Value) -> Option<(Value, Vec<usize>)> {
    let (
        Op::Reduce {
            reduction: Reduction::Sum,
            axes,
        },
        terms,
    ) = total.producer()?
    else {
        return None;
    };
    let (Op::Elementwise(ScalarOp::Exp), exponents) = terms[0].producer()? else {
        return None;
    };
    let (Op::Elementwise(ScalarOp::Sub), operands) = exponents[0].producer()? else {
        return None;
    };
    let (reduce, rows) = operands[1].producer()?;
    let is_shifted = reduce
        == Op::Reduce {
            reduction: Reduction::Max,
            axes: axes.clone(),
        }
        && rows[0].id == operands[0].id
        && [terms[0], exponents[0]]
            .iter()
            .all(|step| step.shape() == rows[0].shape())
        && total.shape() == rows[0].keepdims_shape(&axes)
        && operands[1].broadcast_source().shape() == total.shape();
    is_shifted.then_some((exponents[0], axes))
}

/// A log-softmax that is written out, as older opsets define it, is as accurate as the operator.
pub fn log(node: Node) -> Value {
    let x = node.input(0);
    match softmax_denominator(x) {
        Some((shifted, axes)) => {
            shifted.with_upcast(|shifted| shifted.log_sum_exp_of_shifted(&axes))
        }
        None => x.log(),
    }
}

pub fn log_softmax(node: Node) -> Result<Value> {
    along_rows(node, Value::log_softmax)
}

pub fn hardmax(node: Node) -> Result<Value> {
    along_rows(node, |rows| {
        let last = rows.last_axis();
        rows.positions(last)
            .equal(rows.arg_reduce(Reduction::Max, last, false))
            .cast(rows.dtype())
    })
}

fn loss<'a>(node: Node<'a>, log_probabilities: Value<'a>) -> Result<Value<'a>> {
    let (x, labels) = (log_probabilities.upcast(), node.input(1).cast(DType::I64));
    require!(
        x.rank() >= 2 && labels.rank() + 1 == x.rank(),
        "the labels {labels} do not fit {x}"
    );
    let labels = labels.broadcast_to(&[x.dims(..1), x.dims(2..)].concat());
    let ignored = node
        .optional_int("ignore_index")
        .map(|ignored| labels.equal(ignored));
    let labels = ignored.map_or(labels, |ignored| labels.replace_if(ignored, 0));
    let labels = labels.position_in("target", &x.dim(1));
    if let Some(weights) = node.optional(2) {
        node.tracer.require_equal(&weights.count(), &x.dim(1), || {
            format!(
                "the weights {weights} do not fit the classes of {}",
                node.input(0)
            )
        });
    }
    let mut weights = node
        .optional(2)
        .map_or_else(|| 1.0.like(x), |weights| weights.upcast().gather(0, labels));
    let mut losses = -x.take_along_axis(1, labels.unsqueeze(1)).squeeze(1) * weights;
    if let Some(ignored) = ignored {
        [losses, weights] = [losses, weights].map(|term| term.replace_if(ignored, 0));
    }
    let total = |terms: Value<'a>| {
        terms
            .broadcast_to(&labels.shape())
            .reduce_all(Reduction::Sum)
    };
    let reduced = match node.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => total(losses) / total(weights),
        "sum" => total(losses),
        _ => losses,
    };
    Ok(reduced.cast(node.dtype_of(0)))
}

pub fn negative_log_likelihood(node: Node) -> Result<Value> {
    loss(node, node.input(0))
}

pub fn softmax_cross_entropy(node: Node) -> Result<Vec<Value>> {
    let scores = node.input(0);
    let log_probabilities = scores.upcast().on_axis(scores.axis(1)?, Value::log_softmax);
    Ok(vec![
        loss(node, log_probabilities)?,
        log_probabilities.cast(scores.dtype()),
    ])
}
