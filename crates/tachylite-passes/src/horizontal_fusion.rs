//! Horizontal fusion of sibling matmuls: those that share their left input, as the query, key and
//! value projections do.
//!
//! One wide matmul reads that input once, and fills a device better than several narrow ones.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tachylite_ir::ScalarOp::{Add, Cast};
use tachylite_ir::{Constant, DType, Dim, Module, Op, Result, Scalar, Shape, Slice, ValueId};

use crate::quantized::to_quantized;
use crate::rewrite::{Rewriter, broadcast_constant, either_order, rebuild};
use crate::users::Users;

/// `input * weights + bias`, with constant weights and bias.
struct Projection<'a> {
    weights: &'a Constant,
    bias: Option<&'a Constant>,
    /// The sum or its cast, or the matmul if there is no bias.
    result: ValueId,
}

/// Replaces sibling projections with slices of one.
pub fn merge_sibling_matmuls(module: &Module) -> Result<Module> {
    let users = Users::new(module);
    let mut groups: HashMap<_, Vec<Projection<'_>>> = HashMap::new();
    for (value, instruction) in module.iter() {
        if let Some(projection) = Projection::find(module, &users, value) {
            let key = (
                instruction.inputs[0],
                &instruction.op,
                projection.weights.dtype(),
                module.ty(projection.result).dtype,
                // Beside floats or codes of the other sign, codes would have to be dequantised for
                // good.
                to_quantized(projection.weights).map(|weights| weights.is_signed()),
            );
            groups.entry(key).or_default().push(projection);
        }
    }
    let mut members = HashMap::new();
    for ((input, op, ..), siblings) in groups.iter().filter(|(_, siblings)| siblings.len() > 1) {
        for (position, projection) in siblings.iter().enumerate() {
            members.insert(projection.result, (*input, *op, &siblings[..], position));
        }
    }

    let mut merged = HashMap::new();
    let nested = |_, nested: &Module| merge_sibling_matmuls(nested);
    rebuild(module, nested, |rewriter, value, op, inputs| {
        let Some(&(input, matmul, siblings, position)) = members.get(&value) else {
            return rewriter.emit(op, &inputs);
        };
        let whole = match merged.entry(siblings[0].result) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => {
                let whole = merge(rewriter, input, matmul, siblings)?;
                *slot.insert(rewriter.cast(whole, module.ty(value).dtype)?)
            }
        };
        let start: Dim = siblings[..position].iter().map(Projection::width).sum();
        let columns = Slice::run(
            module.ty(value).rank() - 1,
            start,
            siblings[position].width(),
        );
        rewriter.emit(Op::Slice(columns), &[whole])
    })
}

impl<'a> Projection<'a> {
    /// Skips a matmul that more elementwise work follows, or that is an output: on its own it
    /// does that work, or that copy, in its epilogue.
    fn find(module: &'a Module, users: &Users, matmul: ValueId) -> Option<Self> {
        let (Op::MatMul { .. }, &[_, weights]) = (&module[matmul].op, &module[matmul].inputs[..])
        else {
            return None;
        };
        let Op::Literal(weights) = &module[weights].op else {
            return None;
        };
        let &[_, width] = weights.shape() else {
            return None;
        };
        // Where only the operands are `bf16`, the bias is added in `f32`.
        let cast_of = |value, dtype| {
            let is_it = |&user: &ValueId| module[user].op == Cast(dtype).into();
            (users.only(value).filter(is_it)).filter(|_| weights.dtype() == DType::BF16)
        };
        let sums = cast_of(matmul, DType::F32).unwrap_or(matmul);
        let biased = users.only(sums).and_then(|sum| {
            let summands = module[sum].inputs[..].try_into().ok()?;
            let bias = (either_order(summands).into_iter())
                .find_map(|(_, bias)| broadcast_constant(module, bias))?;
            let is_per_column = bias.count() == width && bias.shape().last() == Some(&width);
            (module[sum].op == Add.into() && is_per_column).then_some((sum, bias))
        });
        let result = biased.map_or(matmul, |(sum, _)| cast_of(sum, DType::BF16).unwrap_or(sum));
        let is_elementwise = |&user: &ValueId| matches!(module[user].op, Op::Elementwise(_));
        let has_no_epilogue =
            !users.is_output(result) && !users.of(result).iter().any(is_elementwise);
        has_no_epilogue.then_some(Self {
            weights,
            bias: biased.map(|(_, bias)| bias),
            result,
        })
    }

    fn width(&self) -> usize {
        self.weights.shape()[1]
    }
}

fn merge(
    rewriter: &mut Rewriter<'_>,
    input: ValueId,
    matmul: &Op,
    siblings: &[Projection<'_>],
) -> Result<ValueId> {
    let weights = siblings
        .iter()
        .map(|member| member.weights.clone())
        .collect();
    let weights = Constant::lazy(Op::Concat { axis: 1 }, weights)?;
    let weights = rewriter.literal(&weights)?;
    let input = rewriter.replacements_of(&[input])[0];
    let result = rewriter.emit(matmul.clone(), &[input, weights])?;
    let dtypes = siblings
        .iter()
        .filter_map(|member| Some(member.bias?.dtype()));
    let Some(dtype) = dtypes.max_by_key(|dtype| dtype.bits()) else {
        return Ok(result);
    };

    let result = rewriter.cast(result, dtype)?;
    let ty = rewriter.ty(result).clone();
    let axis = ty.rank() - 1;
    let mut biases = Vec::new();
    for member in siblings {
        let row = Shape(vec![Dim::ONE; ty.rank()]).with(axis, member.width());
        let bias = match member.bias {
            Some(bias) => rewriter.literal(bias)?,
            None => rewriter.splat(Scalar::from_f64(dtype, -0.0), &row)?,
        };
        biases.push(rewriter.cast(bias, dtype)?);
    }
    let bias = rewriter.emit(Op::Concat { axis }, &biases)?;
    let bias = rewriter.emit(Op::Broadcast(ty.shape), &[bias])?;
    rewriter.emit(Add, &[result, bias])
}
