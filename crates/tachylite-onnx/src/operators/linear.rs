//! Matmuls and other linear algebra.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Op, Result};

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

/// The determinant or the inverse of each matrix.
fn of_square_matrices(node: Node, op: Op) -> Result<Value> {
    let x = node.input(0).require_float()?;
    let (rows, columns) = (x.dim(x.axis(-2)?), x.dim(x.axis(-1)?));
    (node.tracer).require_equal(&rows, &columns, || format!("{x} is not square"));
    let size = Dim::from(node.tracer.pin(&rows));
    let matrices = x.reshape_axes(x.rank() - 2..x.rank(), &[size.clone(), size]);
    Ok(matrices.with_upcast(|matrices| matrices.apply(op)))
}

pub fn determinant(node: Node) -> Result<Value> {
    of_square_matrices(node, Op::Determinant)
}

pub fn inverse(node: Node) -> Result<Value> {
    of_square_matrices(node, Op::Inverse)
}
