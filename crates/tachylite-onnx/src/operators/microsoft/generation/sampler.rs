//! Nucleus (top-p) sampling.
//!
//! The random numbers come from Park and Miller's minimal standard generator, two to a draw. So do
//! onnxruntime's on Linux, and a seed therefore gives the same tokens.

use std::iter::successors;

use tachylite_frontend::Value;
use tachylite_ir::{DType, Reduction, Result, Tensor, ensure};

use super::{one_value, require_shape};
use crate::import::Node;

const MULTIPLIER: i64 = 16_807;
const MODULUS: i64 = (1 << 31) - 1;

/// The positions of the inputs.
const PRESENCE_MASK: usize = 7;
const SEED: usize = 8;

pub struct Sampler<'a> {
    node: Node<'a>,
    /// The generator's first state.
    start: Value<'a>,
}

impl<'a> Sampler<'a> {
    pub fn new(node: Node<'a>) -> Result<Self> {
        ensure!(
            !node.wants(1),
            Unsupported,
            "the output filtered_logits is not supported"
        );
        let seed = (node.optional(SEED)).unwrap_or_else(|| node.tracer.number(DType::I32, 0.0));
        let seed = one_value(seed, "seed")?.between("seed", 0, MODULUS);
        Ok(Self {
            node,
            start: (seed % MODULUS).max(1),
        })
    }

    /// The scores, with `filter_value` for the tokens that come after the likeliest `top_p` of the mass.
    fn nucleus(&self, scores: Value<'a>) -> Value<'a> {
        let node = self.node;
        let order = scores.top_k_indices(1, &scores.dim(1), true);
        let sorted = scores.take_along_axis(1, order);
        let (shares, ranks) = (sorted.softmax(), order.positions(1));
        let likelier = shares.cumulative(1, Reduction::Sum) - shares;
        let top_p = node.float("top_p", 0.0);
        let is_kept = match node.flag("custom", false) {
            true => likelier.less_equal(top_p),
            false => likelier.less(top_p) | ranks.less(node.int("min_tokens_to_keep", 0)),
        };
        let filtered = sorted.only_if(is_kept, node.float("filter_value", -1e20));
        scores.write_along(1, order, filtered)
    }

    /// A token for each row of scores, and the generator's next state.
    pub fn draw(
        &self,
        mut scores: Value<'a>,
        generator: Option<Value<'a>>,
    ) -> Result<(Value<'a>, Value<'a>)> {
        let (tracer, [rows, vocabulary]) = (scores.tracer, scores.sizes()?);
        if let Some(mask) = self.node.optional(PRESENCE_MASK) {
            let mask = require_shape(mask, "presence_mask", &scores.shape())?;
            scores = scores - mask.cast(DType::F32) * self.node.float("presence_penalty", 0.0);
        }
        // Each row jumps ahead to the second of its numbers. The first gives only bits that an `f32` lacks.
        let twice = MULTIPLIER * MULTIPLIER;
        let jumps = successors(Some(twice), |jump| Some(jump * twice % MODULUS));
        let jumps = Tensor::vector(Vec::from_iter(jumps.take(tracer.pin(&rows) as usize)));
        let states = generator.unwrap_or(self.start) * tracer.constant(jumps) % MODULUS;
        let fractions = (states.cast(DType::F32) / MODULUS as f64).unsqueeze(1);

        let bounds = self.nucleus(scores).softmax().cumulative(1, Reduction::Sum);
        let total = bounds.slice(1, &vocabulary - 1, 1);
        let is_passed = bounds.less_equal(fractions * total) & bounds.less(total);
        Ok((is_passed.cast(DType::I64).sum(1), states.at(0, rows - 1)))
    }
}
