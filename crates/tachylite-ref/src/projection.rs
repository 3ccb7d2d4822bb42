//! A projection, as the norm, the matmul and the gate that it stands for. Its result is never empty
//! here.

use tachylite_ir::ScalarOp::{Add, Cast, Gelu, GeluTanh, Mul, Sigmoid};
use tachylite_ir::{DType, Gate, Projection, Result, Sizes, Slice};

use crate::composite::{map_rows, normalize};
use crate::contraction::matmul;
use crate::elementwise::elementwise;
use crate::view::View;

pub(crate) fn projection(
    inputs: &[&View],
    projection: &Projection,
    shape: &[usize],
) -> Result<View> {
    let (mut rows, weights, axis) = (inputs[0].clone(), inputs[1], shape.len() - 1);
    let apply = |op, inputs: &[&View]| elementwise(op, inputs, &inputs[0].shape);
    let widen = |input: &View| apply(Cast(DType::F64), &[input]);
    if let Some(norm) = projection.norm.filter(|_| rows.count() > 0) {
        let epsilon = projection.epsilon.to_f64();
        rows = map_rows(&widen(&rows)?, |row| normalize(row, norm, epsilon))?;
        for (op, input) in [Mul, Add].into_iter().zip(&inputs[2..]) {
            rows = apply(op, &[&rows, &widen(input)?])?;
        }
        rows = apply(Cast(weights.dtype), &[&rows])?;
    }
    let all_columns = [&shape[..axis], &weights.shape[1..]].concat();
    let mut sums = matmul::<f64>(&rows, weights, DType::F64, &all_columns)?;
    if let Some(gate) = projection.gate {
        let half = |start: usize| {
            let columns = Slice::run(axis, start, shape[axis]);
            sums.slice(&columns, &Sizes::default())
        };
        let (first, second) = (half(0)?, half(shape[axis])?);
        let active = match gate {
            Gate::Silu => apply(Mul, &[&first, &apply(Sigmoid, &[&first])?]),
            Gate::Gelu => apply(Gelu, &[&first]),
            Gate::GeluTanh => apply(GeluTanh, &[&first]),
        }?;
        sums = apply(Mul, &[&active, &second])?;
    }
    apply(Cast(weights.dtype), &[&sums])
}
