//! Arithmetic, logic and casts.

use tachylite_frontend::{Operand, Overflow, Rounding, Value, carrier};
use tachylite_ir::{DType, Result, ScalarOp, StorageFormat};

use super::text;
use crate::file::element_type;
use crate::import::{Item, Node};

pub fn unary(node: Node, op: ScalarOp) -> Value {
    node.input(0).apply(op)
}

/// The two inputs. Before opset 7, a node could say where the second lines up with the first.
pub fn operands(node: Node) -> [Value; 2] {
    let [x, y] = node.inputs();
    match node.optional_int("axis").and_then(|axis| x.axis(axis).ok()) {
        Some(axis) if node.opset < 7 => [x, y.along(axis, x.rank())],
        _ => [x, y],
    }
}

pub fn binary(node: Node, op: ScalarOp) -> Value {
    let [x, y] = operands(node);
    let y = if op == ScalarOp::Div {
        y.as_divisor_of(x)
    } else {
        y
    };
    x.binary(op, y)
}

pub fn swapped(node: Node, op: ScalarOp) -> Value {
    let [x, y] = operands(node);
    y.binary(op, x)
}

pub fn variadic(node: Node, op: ScalarOp) -> Value {
    let others = node.all_inputs().into_iter().skip(1);
    others.fold(node.input(0), |total, next| total.binary(op, next))
}

/// The sum of the inputs, in a type that holds every partial sum.
fn total(node: Node) -> Value {
    let others = node.all_inputs().into_iter().skip(1);
    others.fold(node.input(0).upcast_for_sum(), |sum, next| {
        sum + next.upcast_for_sum()
    })
}

pub fn sum(node: Node) -> Value {
    match node.all_inputs().len() {
        ..=2 => variadic(node, ScalarOp::Add),
        _ => total(node).cast(node.dtype_of(0)),
    }
}

/// A function of one input that takes several steps.
pub fn formula<'a>(node: Node<'a>, formula: impl FnOnce(Value<'a>) -> Value<'a>) -> Value<'a> {
    node.input(0).with_upcast(formula)
}

pub fn rounding(node: Node, op: ScalarOp) -> Value {
    let x = node.input(0);
    if x.dtype().is_integer() {
        x
    } else {
        x.apply(op)
    }
}

pub fn mean(node: Node) -> Value {
    (total(node) / node.all_inputs().len() as f64).cast(node.dtype_of(0))
}

pub fn reciprocal(node: Node) -> Value {
    1.0 / node.input(0)
}

pub fn modulo(node: Node) -> Value {
    let x = node.input(0);
    let y = node.input(1).as_divisor_of(x);
    if node.flag("fmod", false) {
        return x % y;
    }
    let remainder = x.modulo(y);
    match x.dtype().is_float() {
        // A float's zero has a sign, which is the divisor's too.
        true => remainder.replace_if(remainder.equal(0), y.sign() * 0.0),
        false => remainder,
    }
}

pub fn pow(node: Node) -> Value {
    let [mut base, exponent] = operands(node);
    if base.dtype().is_integer() {
        // A negative power divides by the base.
        let divides = exponent.less(0);
        base = base.replace_if(divides, base.only_if(divides, 1).as_divisor_of(divides));
    }
    let common = match (base.dtype(), exponent.dtype()) {
        (base, exponent) if base == exponent => base,
        (base, exponent) if base.is_integer() && exponent.is_integer() => DType::I64,
        (base, _) if base.is_integer() => DType::F64,
        (base, _) => base.accumulator(),
    };
    (base.cast(common).pow(exponent.cast(common))).cast(base.dtype())
}

pub fn bit_shift(node: Node) -> Result<Value> {
    let [x, count] = node.inputs();
    Ok(match node.choice("direction", &["LEFT", "RIGHT"])? {
        "LEFT" => x << count,
        _ => x >> count,
    })
}

pub fn cast(node: Node) -> Result<Item> {
    cast_to(
        node,
        element_type(node.required("to", Node::optional_int)?)?,
    )
}

pub fn cast_like(node: Node) -> Result<Item> {
    cast_to(node, node.dtype_of(1))
}

/// The numbers of an input, whose type may be a narrow one.
pub fn numbers(node: Node, position: usize) -> Value {
    (node.seeing_codes().input(position)).decoded(node.dtype_of(position))
}

/// Casts numbers to any numeric type as the node's attributes say.
pub fn encode<'a>(node: Node<'a>, x: Value<'a>, dtype: DType) -> Result<Item> {
    let overflow = if node.flag("saturate", true) {
        Overflow::Saturate
    } else {
        Overflow::Escape
    };
    let rounding = match node.choice("round_mode", &["up", "down", "nearest"])? {
        "up" => Rounding::Up,
        "down" => Rounding::Down,
        _ => Rounding::Nearest,
    };
    Ok(Item::of_type(dtype, x.encoded(dtype, overflow, rounding)))
}

fn cast_to(node: Node, dtype: DType) -> Result<Item> {
    match (node.dtype_of(0), dtype) {
        (from, to) if from == to => node.required_item(0),
        (_, DType::String) => Ok(text::format(numbers(node, 0)).into()),
        (DType::String, _) => encode(node, text::parse(node.input(0), dtype), dtype),
        _ => {
            let x = numbers(node, 0);
            encode(node, x.truncated_sizes(dtype).unwrap_or(x), dtype)
        }
    }
}

pub fn bit_cast(node: Node) -> Result<Item> {
    let from = node.dtype_of(0);
    let to = element_type(node.required("to", Node::optional_int)?)?;
    let width = |dtype: DType| {
        StorageFormat::of(dtype).map_or(dtype.bits(), |narrow| narrow.bits() as usize)
    };
    require!(
        width(from) == width(to) && ![from, to].contains(&DType::String),
        "cannot read the bits of {from} as {to}"
    );
    let x = node.seeing_codes().input(0);
    let unused = 8 - width(to).min(8) as i64;
    let bits = if width(to) > 8 {
        x.bit_cast(to)
    } else {
        x.cast(carrier(to))
    };
    Ok(Item::of_type(
        to,
        if unused > 0 {
            bits << unused >> unused
        } else {
            bits
        },
    ))
}

pub fn select(node: Node) -> Value {
    let [condition, x, y] = node.inputs();
    x.only_if(condition, y)
}

pub fn is_nan(node: Node) -> Value {
    numbers(node, 0).is_nan()
}

pub fn is_inf(node: Node) -> Value {
    let x = numbers(node, 0);
    // Nothing equals NaN, so that turns a side off.
    let side = |name, infinity| {
        x.equal(if node.flag(name, true) {
            infinity
        } else {
            f64::NAN
        })
    };
    side("detect_positive", f64::INFINITY) | side("detect_negative", f64::NEG_INFINITY)
}

pub fn relu(node: Node) -> Value {
    node.input(0).relu()
}

pub fn clip(node: Node) -> Value {
    let x = node.input(0);
    let bound = |name, position| {
        let attribute = node.optional_float(name).map(|bound| bound.like(x));
        attribute.or_else(|| node.optional(position))
    };
    let raised = bound("min", 1).map_or(x, |lowest| x.max(lowest));
    bound("max", 2).map_or(raised, |highest| raised.min(highest))
}
