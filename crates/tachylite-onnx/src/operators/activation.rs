//! Activation functions, as operators and as what other operators name in an attribute.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Result, ScalarOp, bail};

use crate::import::Node;

/// A function of a tensor and up to two settings.
#[derive(Clone, Copy)]
pub struct Activation {
    formula: for<'a> fn(Value<'a>, f64, f64) -> Value<'a>,
    /// The name and the value of each setting.
    settings: [Option<(&'static str, f64)>; 2],
}

impl Activation {
    /// The activation with its default settings. Case does not matter.
    pub fn named(name: &str) -> Result<Self> {
        let new = |formula, settings: &[(&'static str, f64)]| Self {
            formula,
            settings: [settings.first().copied(), settings.get(1).copied()],
        };
        Ok(match &*name.to_ascii_lowercase() {
            "relu" => new(|x, _, _| x.relu(), &[]),
            "tanh" => new(|x, _, _| x.tanh(), &[]),
            "sigmoid" => new(|x, _, _| x.sigmoid(), &[]),
            "softsign" => new(|x, _, _| x / (1.0 + x.abs()), &[]),
            "softplus" => new(|x, _, _| x.softplus(), &[]),
            "mish" => new(|x, _, _| x.mish(), &[]),
            "hardswish" => new(|x, _, _| x.hard_swish(), &[]),
            "swish" => new(|x, alpha, _| x.swish(alpha), &[("alpha", 1.0)]),
            "quickgelu" => new(|x, alpha, _| x.swish(alpha), &[("alpha", 1.702)]),
            "leakyrelu" => new(|x, alpha, _| x.leaky_relu(alpha), &[("alpha", 0.01)]),
            "thresholdedrelu" => new(
                |x, alpha, _| x.only_if(x.greater(alpha), 0),
                &[("alpha", 1.0)],
            ),
            "elu" => new(|x, alpha, _| x.elu(alpha), &[("alpha", 1.0)]),
            "celu" => new(
                |x, alpha, _| x.replace_if(x.less(0), alpha * (x / alpha).expm1()),
                &[("alpha", 1.0)],
            ),
            "selu" => new(
                |x, alpha, gamma| gamma * x.elu(alpha),
                &[
                    ("alpha", 1.673_263_192_176_818_8),
                    ("gamma", 1.050_701_022_148_132_3),
                ],
            ),
            "hardsigmoid" => new(
                |x, alpha, beta| x.hard_sigmoid(alpha, beta),
                &[("alpha", 0.2), ("beta", 0.5)],
            ),
            "affine" => new(
                |x, alpha, beta| x * alpha + beta,
                &[("alpha", 1.0), ("beta", 0.0)],
            ),
            "scaledtanh" => new(
                |x, alpha, beta| alpha * (x * beta).tanh(),
                &[("alpha", 1.0), ("beta", 1.0)],
            ),
            "parametricsoftplus" => new(
                |x, alpha, beta| alpha * (x * beta).softplus(),
                &[("alpha", 1.0), ("beta", 1.0)],
            ),
            "scale" => new(|x, scale, _| x * scale, &[("scale", 1.0)]),
            "clip" => new(
                |x, lowest, highest| x.clamp(lowest, highest),
                &[("min", f64::MIN), ("max", f64::MAX)],
            ),
            _ => bail!(Unsupported, "the activation {name:?} is not supported"),
        })
    }

    /// Replaces each setting for which `given`, called with its position and name, has a value.
    pub fn with(mut self, mut given: impl FnMut(usize, &str) -> Option<f64>) -> Self {
        for (position, (name, value)) in self.settings.iter_mut().flatten().enumerate() {
            *value = given(position, name).unwrap_or(*value);
        }
        self
    }

    pub fn apply(self, x: Value) -> Value {
        let [first, second] = self
            .settings
            .map(|setting| setting.map_or(0.0, |(_, value)| value));
        x.with_upcast(|x| (self.formula)(x, first, second))
    }
}

pub fn activation<'a>(node: Node<'a>, name: &str) -> Result<Value<'a>> {
    let activation = Activation::named(name)?.with(|_, setting| node.optional_float(setting));
    Ok(activation.apply(node.input(0)))
}

pub fn prelu(node: Node) -> Value {
    let [x, slope] = node.inputs();
    let slope = if node.opset < 7 && slope.rank() == 1 {
        slope.per_channel(x)
    } else {
        slope
    };
    x.leaky_relu(slope)
}

pub fn shrink(node: Node) -> Value {
    let given = node.input(0);
    let x = if given.dtype().is_float() {
        given
    } else {
        given.cast(DType::F64)
    };
    let (bias, threshold) = (node.float("bias", 0.0), node.float("lambd", 0.5));
    let upper = (x - bias).only_if(x.greater(threshold), 0);
    (x + bias)
        .only_if(x.less(-threshold), upper)
        .cast(given.dtype())
}

pub fn swiglu(node: Node) -> Value {
    let [gate, x] = node.inputs();
    gate.with_upcast(|gate| gate.swish(node.float("alpha", 1.0)) * x.upcast())
}

fn gelu_kind(node: Node) -> Result<ScalarOp> {
    Ok(match node.choice("approximate", &["none", "tanh"])? {
        "none" => ScalarOp::Gelu,
        _ => ScalarOp::GeluTanh,
    })
}

pub fn geglu(node: Node) -> Result<Value> {
    let ([gate, x], op) = (node.inputs(), gelu_kind(node)?);
    Ok(gate.with_upcast(|gate| gate.apply(op) * x.upcast()))
}

pub fn gelu(node: Node) -> Result<Value> {
    Ok(node.input(0).apply(gelu_kind(node)?))
}

pub fn biased(node: Node, op: ScalarOp) -> Value {
    let x = node.input(0);
    match node.optional(1) {
        Some(bias) => x.with_upcast(|x| (x + bias.upcast()).apply(op)),
        None => x.apply(op),
    }
}
