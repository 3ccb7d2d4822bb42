//! Merging matrix products that share their left input, such as a query, key and value.
//!
//! One wide product reads that input once and fills a device better than several narrow ones.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tachylite_ir::ScalarOp::Add;
use tachylite_ir::{Constant, Dim, Module, Op, Result, Scalar, Shape, Slice, ValueId};

use crate::quantized::to_quantized;
use crate::rewrite::{Rewriter, either_order, rebuild, repeated_constant};
use crate::users::Users;

/// `input * weights + bias`, with constant weights and bias.
struct Projection<'a> {
    weights: &'a Constant,
    bias: Option<&'a Constant>,
    /// The sum, or the product if there is no bias.
    result: ValueId,
}

/// Replaces sibling projections with slices of one.
pub fn merge_sibling_matmuls(module: &Module) -> Result<Module> {
    let users = Users::new(module);
    let mut families: HashMap<_, Vec<Projection<'_>>> = HashMap::new();
    for (value, instruction) in module.iter() {
        if let Some(projection) = Projection::find(module, &users, value) {
            let family = (
                instruction.inputs[0],
                &instruction.op,
                projection.weights.dtype(),
                // Beside floats or codes of the other sign, codes would have to be dequantised for good.
                to_quantized(projection.weights).map(|weights| weights.is_signed()),
            );
            families.entry(family).or_default().push(projection);
        }
    }
    let mut members = HashMap::new();
    for ((input, op, ..), family) in families.iter().filter(|(_, family)| family.len() > 1) {
        for (position, projection) in family.iter().enumerate() {
            members.insert(projection.result, (*input, *op, &family[..], position));
        }
    }

    let mut merged = HashMap::new();
    let nested = |_, nested: &Module| merge_sibling_matmuls(nested);
    rebuild(module, nested, |rewriter, value, op, inputs| {
        let Some(&(input, matmul, family, position)) = members.get(&value) else {
            return rewriter.emit(op, &inputs);
        };
        let whole = match merged.entry(family[0].result) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => *slot.insert(merge(rewriter, input, matmul, family)?),
        };
        let columns = Slice {
            axis: module.ty(value).rank() - 1,
            start: family[..position].iter().map(Projection::width).sum(),
            length: family[position].width().into(),
            step: 1,
        };
        rewriter.emit(Op::Slice(columns), &[whole])
    })
}

impl<'a> Projection<'a> {
    /// Declines a product that has more elementwise work behind it or is an output: on its own it
    /// does that work, or that copy, in its epilogue.
    fn find(module: &'a Module, users: &Users, product: ValueId) -> Option<Self> {
        let (Op::MatMul { .. }, &[_, weights]) = (&module[product].op, &module[product].inputs[..])
        else {
            return None;
        };
        let Op::Literal(weights) = &module[weights].op else {
            return None;
        };
        let &[_, width] = weights.shape() else {
            return None;
        };
        let biased = users.only(product).and_then(|sum| {
            let summands = module[sum].inputs[..].try_into().ok()?;
            let bias = (either_order(summands).into_iter())
                .find_map(|(_, bias)| repeated_constant(module, bias))?;
            let is_per_column = bias.count() == width && bias.shape().last() == Some(&width);
            (module[sum].op == Add.into() && is_per_column).then_some((sum, bias))
        });
        let result = biased.map_or(product, |(sum, _)| sum);
        let is_elementwise = |&user: &ValueId| matches!(module[user].op, Op::Elementwise(_));
        let is_bare = !users.is_output(result) && !users.of(result).iter().any(is_elementwise);
        is_bare.then_some(Self {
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
    family: &[Projection<'_>],
) -> Result<ValueId> {
    let weights = family.iter().map(|member| member.weights.clone()).collect();
    let weights = Constant::lazy(Op::Concat { axis: 1 }, weights)?;
    let weights = rewriter.literal(&weights)?;
    let input = rewriter.replacements_of(&[input])[0];
    let product = rewriter.emit(matmul.clone(), &[input, weights])?;
    if family.iter().all(|member| member.bias.is_none()) {
        return Ok(product);
    }

    let ty = rewriter.ty(product).clone();
    let axis = ty.rank() - 1;
    let mut biases = Vec::new();
    for member in family {
        let row = Shape(vec![Dim::ONE; ty.rank()]).with(axis, member.width());
        biases.push(match member.bias {
            Some(bias) => rewriter.literal(bias)?,
            None => rewriter.splat(Scalar::from_f64(ty.dtype, -0.0), &row)?,
        });
    }
    let bias = rewriter.emit(Op::Concat { axis }, &biases)?;
    let bias = rewriter.emit(Op::Broadcast(ty.shape), &[bias])?;
    rewriter.emit(Add, &[product, bias])
}
