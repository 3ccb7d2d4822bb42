//! Mixtures of experts: a router chooses a few feed-forward networks for each token, and their
//! results are mixed. Each layer of those networks is one `gather_matmul`.

use tachylite_frontend::Value;
use tachylite_ir::{Dim, Reduction, Result, ScalarOp, bail};

use super::expert_weights::{self, Projection};
use crate::import::Node;

/// Twice the jitter that Phi-3.5-MoE was trained with, which onnxruntime takes for granted.
const MIXER_MARGIN: f64 = 0.02;

/// The position of `QMoE`'s mixing weights.
const ROUTER_WEIGHTS: usize = 14;

pub fn plain(node: Node) -> Result<Value> {
    mixture(node, [2, 4, 6], false, |projection, depth| {
        let weights = expert_weights::floats(node, projection, depth)?;
        Ok((weights, node.optional(projection.weights + 1)))
    })
}

pub fn quantized(node: Node) -> Result<Value> {
    // For integers in the plain layout, onnxruntime's CPU kernel normalises without being asked.
    let normalizes = node.item(ROUTER_WEIGHTS).is_none() && expert_weights::are_raw_integers(node)?;
    mixture(node, [2, 5, 8], normalizes, |projection, depth| {
        let weights = expert_weights::quantized(node, projection, depth)?;
        Ok((weights, node.optional(projection.weights + 2)))
    })
}

/// The results of a projection for each token and chosen expert, and the biases that they lack.
#[derive(Clone, Copy)]
struct Projected<'a> {
    sums: Value<'a>,
    biases: Option<Value<'a>>,
}

impl<'a> Projected<'a> {
    /// A view of the biased results. With the bias added after it, the product need not wait for
    /// the biases to be gathered.
    fn part(self, view: impl Fn(Value<'a>) -> Value<'a>) -> Value<'a> {
        let sums = view(self.sums);
        self.biases.map_or(sums, |biases| sums + view(biases))
    }

    fn whole(self) -> Value<'a> {
        self.part(|all| all)
    }
}

/// `positions` are those of the weights of fc1, fc2 and fc3. `parameters` gives a projection's
/// `[experts, depth, columns]` and its biases.
fn mixture<'a>(
    node: Node<'a>,
    positions: [usize; 3],
    normalizes_by_default: bool,
    parameters: impl Fn(Projection, usize) -> Result<(Value<'a>, Option<Value<'a>>)>,
) -> Result<Value<'a>> {
    let (tracer, [input, logits]) = (node.tracer, node.inputs());
    let tokens = input.require_float()?.merge(0..input.last_axis());
    let ([count, hidden], [routed, experts]) = (tokens.sizes()?, logits.sizes()?);
    tracer.require_equal(&routed, &count, || {
        format!("the router's {logits} is not a row for each token of {input}")
    });
    let (chosen, shares) = route(node, logits.require_float()?, normalizes_by_default)?;

    let project = |number: usize, rows: Value<'a>| {
        let projection = Projection {
            number,
            weights: positions[number - 1],
        };
        let (weights, biases) = parameters(projection, tracer.pin(&rows.dim(2)) as usize)?;
        tracer.require_equal(&weights.dim(0), &experts, || {
            format!("fc{number} does not have a matrix for each expert of {logits}")
        });
        let shape = [experts.clone(), weights.dim(2)];
        let biases = biases.map(|biases| biases.reshape(&shape).gather(0, chosen));
        let sums = rows.gather_matmul(weights, chosen);
        tracer.check().map(|()| Projected { sums, biases })
    };
    let rows = (tokens.unsqueeze(1)).broadcast_to(&[count, chosen.dim(1), hidden.clone()]);
    let first = project(1, rows)?;
    let third = node.item(positions[2]).map(|_| project(3, rows));
    let results = project(2, activate(node, first, third.transpose()?)?)?.whole();
    tracer.require_equal(&results.dim(2), &hidden, || {
        format!("fc2 does not give rows like those of {input}")
    });
    let mixed = (results * shares.cast(input.dtype()).unsqueeze(2)).sum(1);
    Ok(mixed.reshape(&input.shape()))
}

/// The experts that each token chooses, and the share that each has in its result.
fn route<'a>(
    node: Node<'a>,
    logits: Value<'a>,
    normalizes_by_default: bool,
) -> Result<(Value<'a>, Value<'a>)> {
    let k = node.positive("k", Some(1))?;
    node.tracer.require_at_most(&k.into(), &logits.dim(1), || {
        format!("cannot choose {k} of the experts of {logits}")
    })?;
    let chosen = logits.top_k_indices(1, &k.into(), true);
    let of_chosen = |all: Value<'a>| all.take_along_axis(1, chosen).upcast();
    let normalizes = node.flag("normalize_routing_weights", normalizes_by_default);
    let shares = match node.optional(ROUTER_WEIGHTS) {
        Some(given) => {
            let shares = of_chosen(given.reshape(&logits.shape()));
            let total = shares.reduce_keepdims(Reduction::Sum, &[1]);
            match normalizes {
                true => (shares / total).replace_if(total.equal(0), 0),
                false => shares,
            }
        }
        None if node.flag("use_sparse_mixer", false) => {
            require!(k == 2, "the sparse mixer chooses 2 experts, not {k}");
            sparse_mixer(logits.upcast(), chosen, of_chosen(logits))
        }
        None if normalizes => of_chosen(logits).softmax(),
        None => of_chosen(logits.upcast().softmax()),
    };
    Ok((chosen, shares))
}

/// SparseMixer: each of two experts gets its share of a softmax over the logits that are close to
/// its own. The first expert does not compete with the second.
fn sparse_mixer<'a>(logits: Value<'a>, chosen: Value<'a>, best: Value<'a>) -> Value<'a> {
    let (logits, best) = (logits.unsqueeze(1), best.unsqueeze(2));
    let is_far = (best - logits).greater(logits.abs().max(best) * MIXER_MARGIN);
    let is_first = (logits.positions(2)).equal(chosen.slice(1, 0, 1).unsqueeze(2));
    let is_left_out = is_far | (is_first & best.positions(1).equal(1));
    let total = (logits - best).exp().replace_if(is_left_out, 0).sum(2);
    total.tracer.number(total.dtype(), 1.0) / total
}

fn activate<'a>(
    node: Node<'a>,
    first: Projected<'a>,
    third: Option<Projected<'a>>,
) -> Result<Value<'a>> {
    let names = [
        "relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu",
    ];
    let name = node.choice("activation_type", &names)?;
    let (gate, linear) = match (name.ends_with("glu"), node.int("swiglu_fusion", 0), third) {
        (false, ..) | (true, 0, Some(_)) => (first.whole(), third.map(Projected::whole)),
        (true, fusion @ (1 | 2), None) => {
            let columns = first.sums.dim(2);
            node.tracer.require_multiple(&columns, 2, || {
                format!("{name} cannot halve the {columns} columns of fc1")
            });
            let half = columns.div_floor(2);
            let (second, step) = match fusion {
                1 => (Dim::ONE, 2),
                _ => (half.clone(), 1),
            };
            let from =
                |start: &Dim| first.part(|both| both.strided(2, start.clone(), half.clone(), step));
            (from(&Dim::ZERO), Some(from(&second)))
        }
        _ => bail!(
            InvalidModel,
            "{name} takes either fc3, or a swiglu_fusion of 1 or 2"
        ),
    };
    Ok(match (name, linear) {
        ("swiglu", Some(linear)) => swiglu(node, gate, linear),
        _ => {
            let activated = match name {
                "relu" => gate.relu(),
                "relu2" => gate.relu().square(),
                "gelu" | "geglu" => gate.apply(ScalarOp::GeluTanh),
                "silu" => gate.swish(1.0),
                _ => gate,
            };
            linear.map_or(activated, |linear| activated * linear)
        }
    })
}

fn swiglu<'a>(node: Node<'a>, gate: Value<'a>, linear: Value<'a>) -> Value<'a> {
    let (dtype, gate, linear) = (gate.dtype(), gate.upcast(), linear.upcast());
    let limit = node.float("swiglu_limit", f64::INFINITY);
    let alpha = node.float("activation_alpha", 1.0);
    let gate = match node.flag("swiglu_limit_after_activation", false) {
        true => gate.swish(alpha).min(limit),
        false => gate.min(limit).swish(alpha),
    };
    (gate * (linear.clamp(-limit, limit) + node.float("activation_beta", 0.0))).cast(dtype)
}
