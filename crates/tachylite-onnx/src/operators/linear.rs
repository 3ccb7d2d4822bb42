//! Matmuls and other linear algebra.

use tachylite_frontend::{Iteration, Value};
use tachylite_ir::{DType, Dim, Op, Reduction, Result};

use crate::import::Node;

pub fn matmul(node: Node) -> Value {
    let [a, b] = node.inputs();
    a.matmul(b).cast(a.dtype())
}

/// An operand of a `Gemm`, transposed if the attribute `flag` says so.
pub fn oriented<'a>(node: Node<'a>, matrix: Value<'a>, flag: &str) -> Value<'a> {
    if node.flag(flag, false) && matrix.rank() > 1 {
        matrix.transposed()
    } else {
        matrix
    }
}

/// A term times the attribute `name`.
pub fn scaled<'a>(node: Node<'a>, term: Value<'a>, name: &str) -> Value<'a> {
    match node.float(name, 1.0) {
        1.0 => term,
        factor if term.dtype().is_float() => term * factor,
        factor => (term.cast(DType::F64) * factor).cast(term.dtype()),
    }
}

/// The operands of a matmul that the attribute `alpha` scales. That may bring back into range a
/// result that their own type cannot hold.
pub fn before_scaling<'a>(node: Node<'a>, operands: [Value<'a>; 2]) -> [Value<'a>; 2] {
    match node.float("alpha", 1.0).abs() < 1.0 && operands[0].dtype() != DType::BF16 {
        true => operands.map(Value::upcast_for_sum),
        false => operands,
    }
}

pub fn gemm(node: Node) -> Result<Value> {
    let [a, b] = before_scaling(node, node.inputs());
    b.sizes::<2>()?;
    let unscaled = oriented(node, a, "transA").matmul(oriented(node, b, "transB"));
    let mut y = scaled(node, unscaled.cast(a.dtype()), "alpha");
    if let Some(c) = node.optional(2).filter(|_| node.float("beta", 1.0) != 0.0) {
        y = y + scaled(node, c.cast(y.dtype()), "beta").broadcast_to(&y.shape());
    }
    Ok(y.cast(node.dtype_of(0)))
}

pub fn einsum(node: Node) -> Result<Value> {
    let equation = node.required("equation", Node::optional_text)?;
    tachylite_frontend::einsum(equation, &node.all_inputs())
}

pub fn grouped_matmul(node: Node) -> Result<Value> {
    let [x, weights, groups] = node.inputs();
    let [rows, _] = x.sizes()?;
    let [_, selections] = groups.sizes()?;
    let [count, _, _] = weights.sizes()?;
    let weights = oriented(node, weights, "transB");
    node.tracer.require_equal(&groups.dim(0), &rows, || {
        format!("the groups {groups} do not fit the rows of {x}")
    });
    let groups = groups.position_in("group", &count);
    // With few rows it is cheaper to fetch their weights, and with many to apply every group.
    let y = match node.tracer.less(rows * selections, count) {
        true => x
            .unsqueeze(1)
            .unsqueeze(1)
            .matmul(weights.gather(0, groups))
            .squeeze(2),
        false => x
            .matmul(weights)
            .gather_points(&[groups, groups.positions(0)]),
    };
    Ok(node
        .optional(3)
        .map_or(y, |bias| y + bias.gather(0, groups)))
}

/// Between each row of one matrix and each of another. Differences are taken first, since the
/// expanded square would lose small distances between large vectors.
pub fn squared_distances<'a>(left: Value<'a>, right: Value<'a>) -> Value<'a> {
    left.tracer.require_equal(&left.dim(1), &right.dim(1), || {
        format!("the rows of {left} and {right} differ in length")
    });
    (left.unsqueeze(1) - right).square().sum(2)
}

pub fn distances(node: Node) -> Result<Value> {
    let [left, right] = node.inputs();
    let squares = squared_distances(left, right);
    Ok(
        match node.choice("metric", &["sqeuclidean", "euclidean"])? {
            "euclidean" => squares.sqrt(),
            _ => squares,
        },
    )
}

fn square_size(x: Value) -> Result<Dim> {
    let (rows, columns) = (x.dim(x.axis(-2)?), x.dim(x.axis(-1)?));
    (x.tracer).require_equal(&rows, &columns, || format!("{x} is not square"));
    Ok(rows)
}

pub fn determinant(node: Node) -> Result<Value> {
    let x = node.input(0).require_float()?;
    let size = Dim::from(node.tracer.pin(&square_size(x)?));
    let matrices = x.reshape_axes(x.axis(-2)?..x.rank(), &[size.clone(), size]);
    Ok(matrices.with_upcast(|matrices| matrices.apply(Op::Determinant)))
}

/// Gauss–Jordan elimination with partial pivoting, of the matrices with the identity beside them.
pub fn inverse(node: Node) -> Result<Value> {
    let (x, tracer) = (node.input(0), node.tracer);
    let size = square_size(x)?;
    let matrices = x.require_float()?.upcast().merge(0..x.axis(-2)?);
    // Vectors run along the last axis, so many small matrices go side by side there.
    let batch = if tracer.less(&size * 2, matrices.dim(0)) {
        2
    } else {
        0
    };
    let (matrices, [down, across]) = (
        matrices.move_axis(0, batch),
        [1, 2].map(|axis| axis - batch / 2),
    );
    let rows = matrices.positions(down);
    let identity = rows
        .equal(matrices.positions(across))
        .cast(matrices.dtype());
    let both = tracer.concat(
        &[matrices, identity.broadcast_to(&matrices.shape())],
        across,
    );
    let end = tracer.scan(&size, vec![both], |step, state| {
        let (both, here) = (state[0], step.flatten());
        let column = both.gather(across, here);
        let candidates = column.abs().replace_if(rows.less(step), -1);
        let is_best = rows.equal(candidates.arg_reduce(Reduction::Max, down, false));
        let pivot_row = both
            .only_if(is_best, 0)
            .reduce_keepdims(Reduction::Sum, &[down]);
        let unit_row = pivot_row / pivot_row.gather(across, here);
        let [swapped, factors] =
            [both, column].map(|x| x.replace_if(is_best, x.gather(down, here)));
        Ok(Iteration {
            state: vec![(swapped - factors * unit_row).replace_if(rows.equal(step), unit_row)],
            results: Vec::new(),
        })
    })?;
    let inverses = end.state[0].slice(across, &size, &size).move_axis(batch, 0);
    Ok(inverses.reshape(&x.shape()).cast(x.dtype()))
}
