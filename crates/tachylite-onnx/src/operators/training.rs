//! The optimisers of `ai.onnx.preview.training`: one step of each, from given gradients.

use tachylite_frontend::Value;
use tachylite_ir::Result;

use crate::import::Node;

/// What the step of one tensor starts from.
struct Step<'a, const MOMENTS: usize> {
    rate: Value<'a>,
    /// The number of earlier steps.
    count: Value<'a>,
    weights: Value<'a>,
    /// With that of the regulariser added.
    gradient: Value<'a>,
    moments: [Value<'a>; MOMENTS],
}

/// Applies a formula to each tensor. After the rate and the count, the inputs are all the weights,
/// all their gradients, and so on for each moment. The outputs are the same but for the gradients.
fn optimize<'a, const MOMENTS: usize>(
    node: Node<'a>,
    formula: impl Fn(Step<'a, MOMENTS>) -> (Value<'a>, [Value<'a>; MOMENTS]),
) -> Result<Vec<Value<'a>>> {
    let (inputs, kinds) = (node.tensors(&node.items(2)), 2 + MOMENTS);
    require!(
        !inputs.is_empty() && inputs.len().is_multiple_of(kinds),
        "takes {kinds} inputs for each tensor, but has {} in all",
        inputs.len()
    );
    let tensors = inputs.len() / kinds;
    let mut outputs = inputs[tensors..].to_vec();
    for tensor in 0..tensors {
        let input = |kind: usize| inputs[kind * tensors + tensor];
        let [rate, count] = node.inputs().map(|scalar| scalar.cast(input(0).dtype()));
        let (weights, moments) = formula(Step {
            rate,
            count,
            weights: input(0),
            gradient: input(0) * node.float("norm_coefficient", 0.0) + input(1),
            moments: std::array::from_fn(|moment| input(2 + moment)),
        });
        for (kind, updated) in [weights].into_iter().chain(moments).enumerate() {
            outputs[kind * tensors + tensor] = updated;
        }
    }
    Ok(outputs)
}

pub fn adagrad(node: Node) -> Result<Vec<Value>> {
    optimize(node, |step: Step<1>| {
        let rate = step.rate / (step.count * node.float("decay_factor", 0.0) + 1.0);
        let squares = step.moments[0] + step.gradient.square();
        let spread = squares.sqrt() + node.float("epsilon", 1e-6);
        (step.weights - rate * step.gradient / spread, [squares])
    })
}

pub fn adam(node: Node) -> Result<Vec<Value>> {
    let (alpha, beta) = (node.float("alpha", 0.9), node.float("beta", 0.999));
    optimize(node, |step: Step<2>| {
        let mean = alpha * step.moments[0] + (1.0 - alpha) * step.gradient;
        let squares = beta * step.moments[1] + (1.0 - beta) * step.gradient.square();
        let bias = |decay: f64| -(step.count * decay.ln()).expm1();
        let correction = (bias(beta).sqrt() / bias(alpha)).only_if(step.count.greater(0), 1);
        let spread = squares.sqrt() + node.float("epsilon", 1e-6);
        let weights = step.weights - step.rate * correction * mean / spread;
        let kept = 1.0 - node.float("norm_coefficient_post", 0.0);
        (weights * kept, [mean, squares])
    })
}

pub fn momentum(node: Node) -> Result<Vec<Value>> {
    let alpha = node.required("alpha", Node::optional_float)?;
    let beta = node.required("beta", Node::optional_float)?;
    let looks_ahead = node.choice("mode", &["standard", "nesterov"])? == "nesterov";
    optimize(node, |step: Step<1>| {
        let push = (beta * step.gradient).only_if(step.count.greater(0), step.gradient);
        let velocity = alpha * step.moments[0] + push;
        let direction = match looks_ahead {
            true => step.gradient + alpha * velocity,
            false => velocity,
        };
        (step.weights - step.rate * direction, [velocity])
    })
}
