//! Arithmetic, logic, casts and activations.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Op, Result, ScalarOp};

operators! {
    /// −x.
    fn neg() => |node| node.elementwise(ScalarOp::Neg);
    /// The magnitude.
    fn abs() => |node| node.elementwise(ScalarOp::Abs);
    /// −1, 0 or 1.
    fn sign() => |node| node.elementwise(ScalarOp::Sign);
    /// Rounds down.
    fn floor() => |node| node.elementwise(ScalarOp::Floor);
    /// Rounds up.
    fn ceil() => |node| node.elementwise(ScalarOp::Ceil);
    /// Rounds to the nearest whole number, and halves to even.
    fn round() => |node| node.elementwise(ScalarOp::Round);
    /// √x.
    fn sqrt() => |node| node.elementwise(ScalarOp::Sqrt);
    /// 1 / √x.
    fn rsqrt() => |node| node.elementwise(ScalarOp::Rsqrt);
    /// eˣ.
    fn exp() => |node| node.elementwise(ScalarOp::Exp);
    /// The natural logarithm.
    fn log() => |node| node.elementwise(ScalarOp::Log);
    /// The sine.
    fn sin() => |node| node.elementwise(ScalarOp::Sin);
    /// The cosine.
    fn cos() => |node| node.elementwise(ScalarOp::Cos);
    /// The inverse tangent.
    fn atan() => |node| node.elementwise(ScalarOp::Atan);
    /// The hyperbolic tangent.
    fn tanh() => |node| node.elementwise(ScalarOp::Tanh);
    /// The error function.
    fn erf() => |node| node.elementwise(ScalarOp::Erf);
    /// 1 / (1 + e⁻ˣ).
    fn sigmoid() => |node| node.elementwise(ScalarOp::Sigmoid);
    /// The exact GELU.
    fn gelu() => |node| node.elementwise(ScalarOp::Gelu);
    /// Logical or bitwise not.
    fn not() => |node| node.elementwise(ScalarOp::Not);
    /// x + y.
    fn add() => |node| node.elementwise(ScalarOp::Add);
    /// x − y.
    fn sub() => |node| node.elementwise(ScalarOp::Sub);
    /// x × y.
    fn mul() => |node| node.elementwise(ScalarOp::Mul);
    /// x / y. Integers round towards 0, and a divisor of 0 fails the run.
    fn div() => |[x, y]| x / y.as_divisor_of(x);
    /// The remainder, with the sign of x. An integer divisor of 0 fails the run.
    fn rem() => |[x, y]| x % y.as_divisor_of(x);
    /// xʸ.
    fn pow() => |node| node.elementwise(ScalarOp::Pow);
    /// The smaller of two.
    fn min() => |node| node.elementwise(ScalarOp::Min);
    /// The larger of two.
    fn max() => |node| node.elementwise(ScalarOp::Max);
    /// Logical or bitwise and.
    fn and() => |node| node.elementwise(ScalarOp::And);
    /// Logical or bitwise or.
    fn or() => |node| node.elementwise(ScalarOp::Or);
    /// Logical or bitwise exclusive or.
    fn xor() => |node| node.elementwise(ScalarOp::Xor);
    /// x = y, as a `bool`.
    fn equal() => |node| node.elementwise(ScalarOp::Equal);
    /// x < y, as a `bool`.
    fn less() => |node| node.elementwise(ScalarOp::Less);
    /// x ≤ y, as a `bool`.
    fn less_equal() => |node| node.elementwise(ScalarOp::LessEqual);
    /// The second input where the first, a `bool`, is true, and else the third.
    fn select() => |node| node.elementwise(ScalarOp::Select);
    /// The remainder, with the sign of y. An integer divisor of 0 fails the run.
    fn modulo() => |[x, y]| x.modulo(y.as_divisor_of(x));
    /// The bits of x moved up by y places.
    fn shift_left() => |[x, y]| x << y;
    /// The bits of x moved down by y places. The sign is kept.
    fn shift_right() => |[x, y]| x >> y;
    /// x ≠ y, as a `bool`.
    fn not_equal() => |[x, y]| !x.equal(y);
    /// x > y, as a `bool`.
    fn greater() => |[x, y]| x.greater(y);
    /// x ≥ y, as a `bool`.
    fn greater_equal() => |[x, y]| x.greater_equal(y);
    /// Whether x is NaN, as a `bool`.
    fn is_nan() => |[x]| x.is_nan();
    /// `(x, lowest, highest)`: the nearest value between the two bounds.
    fn clamp() => |[x, lowest, highest]| x.clamp(lowest, highest);

    /// Converts each element to another type.
    fn cast(dtype: DType) => |node| node.elementwise(ScalarOp::Cast(dtype));
    /// The same bits as another type of the same width. Neither type may be `bool`.
    fn bit_cast(dtype: DType) => |node| node.primitive(Op::BitCast(dtype));

    /// log(1 + x), accurate near 0.
    fn log1p() => |[x]| of_floats(x, Value::log1p)?;
    /// eˣ − 1, accurate near 0.
    fn expm1() => |[x]| of_floats(x, Value::expm1)?;
    /// The tangent.
    fn tan() => |[x]| of_floats(x, Value::tan)?;
    /// The inverse sine.
    fn asin() => |[x]| of_floats(x, Value::asin)?;
    /// The inverse cosine.
    fn acos() => |[x]| of_floats(x, Value::acos)?;
    /// The hyperbolic sine.
    fn sinh() => |[x]| of_floats(x, Value::sinh)?;
    /// The hyperbolic cosine.
    fn cosh() => |[x]| of_floats(x, Value::cosh)?;
    /// The inverse hyperbolic sine.
    fn asinh() => |[x]| of_floats(x, Value::asinh)?;
    /// The inverse hyperbolic cosine.
    fn acosh() => |[x]| of_floats(x, Value::acosh)?;
    /// The inverse hyperbolic tangent.
    fn atanh() => |[x]| of_floats(x, Value::atanh)?;

    /// max(x, 0).
    fn relu() => |[x]| x.relu();
    /// x, times `slope` where it is negative.
    fn leaky_relu(slope: f32) => |[x]| of_floats(x, |x| x.leaky_relu(slope))?;
    /// x, or α (eˣ − 1) where it is negative.
    fn elu(alpha: f32) => |[x]| of_floats(x, |x| x.elu(alpha))?;
    /// The approximation of GELU by tanh.
    fn gelu_tanh() => |node| node.elementwise(ScalarOp::GeluTanh);
    /// x sigmoid(x), which is also called swish.
    fn silu() => |[x]| of_floats(x, |x| x.swish(1.0))?;
    /// log(1 + eˣ).
    fn softplus() => |[x]| of_floats(x, Value::softplus)?;
    /// x tanh(softplus(x)).
    fn mish() => |[x]| of_floats(x, Value::mish)?;
    /// x times (x + 3) / 6 clamped to [0, 1].
    fn hard_swish() => |[x]| of_floats(x, Value::hard_swish)?;
}

/// A formula of several steps, whose result is rounded only once.
fn of_floats<'a>(x: Value<'a>, formula: impl FnOnce(Value<'a>) -> Value<'a>) -> Result<Value<'a>> {
    Ok(x.require_float()?.with_upcast(formula))
}
