//! Pattern matching of attention: `softmax(scale * query * keyᵀ + mask) * value`.
//!
//! Exporters apply the scale to the scores, to the query, or in halves to the query and the key.
//! They add any number of masks and biases, or select between the scores and a very low number, and
//! may regroup the batch axes between any two of these steps.

use tachylite_ir::ScalarOp::{Add, Cast, Equal, Max, Mul, Select};
use tachylite_ir::{Attention, DType, Dim, Op, Result, Scalar, ValueId};

use super::pattern::factorize;
use crate::rewrite::{Rewriter, Rewritten, either_order, need, splat_value};

/// The most steps that are looked through between the matmul and the softmax.
const MAX_STEPS: usize = 10;

/// Adding any ordinary score to a number this low gives that number, even in `f64`.
const ABSORBING: f64 = -1e30;

/// A score this low gets no weight beside any ordinary one.
const MASKED_OUT: f64 = -1e9;

pub(super) fn attention(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([weights, values]) = batched_matmul(rewriter, value));
    // The scale is an `f32`, which would change an `f64` result.
    need!(rewriter.ty(value).dtype != DType::F64 && !rewriter.is_shared(weights));
    let weights = without_batch_reshape(rewriter, weights);
    let guarded = without_nan_guard(rewriter, weights);
    need!(let Some(logits) = softmax_input(rewriter, guarded.unwrap_or(weights)));
    need!(let Some(scores) = Scores::find(rewriter, logits, 0)?);
    need!((scores.scale as f32).is_normal());

    let op = Op::Attention(Attention {
        scale: Scalar::from_f64(DType::F32, scores.scale),
        softcap: None,
        zero_nan_rows: guarded.is_some(),
    });
    let shape = rewriter.shape(value);
    let Scores {
        query, key, mask, ..
    } = scores.regrouped(rewriter, &shape)?;
    let mut inputs = vec![query, key, values];
    inputs.extend(mask);
    rewriter.emit(op, &inputs).map(Some)
}

/// `scale * query * keyᵀ + mask`.
struct Scores {
    scale: f64,
    query: ValueId,
    key: ValueId,
    mask: Option<ValueId>,
}

impl Scores {
    /// `steps` is how many instructions lie between the value and the softmax.
    fn find(rewriter: &mut Rewriter<'_>, value: ValueId, steps: usize) -> Result<Option<Self>> {
        need!(steps < MAX_STEPS && !rewriter.is_shared(value));
        let inner = |rewriter: &mut Rewriter<'_>, input| Self::find(rewriter, input, steps + 1);
        if let Some([query, transposed_key]) = batched_matmul(rewriter, value) {
            let (query_scale, query) = unscaled(rewriter, query, MAX_STEPS)?;
            let (key_scale, transposed_key) = unscaled(rewriter, transposed_key, MAX_STEPS)?;
            return Ok(Some(Self {
                scale: query_scale * key_scale,
                query,
                key: rewriter.transpose_matrices(transposed_key)?,
                mask: None,
            }));
        }
        if is_batch_reshape(rewriter, value) {
            need!(let Some(scores) = inner(rewriter, rewriter.input(value))?);
            return scores.regrouped(rewriter, &rewriter.shape(value)).map(Some);
        }
        if let Some(summands) = rewriter.operands(value, Add) {
            for (input, bias) in either_order(summands) {
                if let Some(scores) = inner(rewriter, input)? {
                    return scores.biased(rewriter, bias).map(Some);
                }
            }
        }
        if let Some([condition, chosen, otherwise]) = rewriter.operands(value, Select) {
            for (input, low) in either_order([chosen, otherwise]) {
                if let Some(low) = splat_value(rewriter, low).map(Scalar::to_f64)
                    && let Some(scores) = inner(rewriter, input)?
                {
                    let is_alone = steps == 0 && scores.mask.is_none();
                    let is_low = low <= if is_alone { MASKED_OUT } else { ABSORBING };
                    need!(is_low);
                    let seen = scores.mask_or_zero(rewriter, value)?;
                    let hidden = rewriter.splat_like(low.min(ABSORBING), value)?;
                    let sides = if input == chosen {
                        [seen, hidden]
                    } else {
                        [hidden, seen]
                    };
                    let mask = Some(rewriter.emit(Select, &[condition, sides[0], sides[1]])?);
                    return Ok(Some(Self { mask, ..scores }));
                }
            }
        }
        if let Some(operands) = rewriter.operands(value, Max) {
            for (input, floor) in either_order(operands) {
                if splat_value(rewriter, floor).is_some_and(|floor| floor.to_f64() <= ABSORBING)
                    && let Some(scores) = inner(rewriter, input)?
                {
                    return scores
                        .map_mask(|mask| rewriter.emit(Max, &[mask, floor]))
                        .map(Some);
                }
            }
        }
        need!(let Some((factor, input)) = as_multiple(rewriter, value));
        need!(let Some(mut scores) = inner(rewriter, input)?);
        scores.scale *= factor;
        let scale_mask = |mask| rewriter.with_scalar(Mul, mask, factor);
        scores.map_mask(scale_mask).map(Some)
    }

    fn map_mask(self, map: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<Self> {
        let mask = self.mask.map(map).transpose()?;
        Ok(Self { mask, ..self })
    }

    fn mask_or_zero(&self, rewriter: &mut Rewriter<'_>, like: ValueId) -> Result<ValueId> {
        (self.mask).map_or_else(|| rewriter.splat_like(0.0, like), Ok)
    }

    fn biased(self, rewriter: &mut Rewriter<'_>, bias: ValueId) -> Result<Self> {
        let summed = self.map_mask(|mask| rewriter.emit(Add, &[mask, bias]))?;
        let mask = summed.mask.or(Some(bias));
        Ok(Self { mask, ..summed })
    }

    /// The same scores with the batch axes of the given shape.
    fn regrouped(self, rewriter: &mut Rewriter<'_>, like: &[Dim]) -> Result<Self> {
        let mut regroup = |value: ValueId| {
            let own = rewriter.shape(value);
            rewriter.reshape(
                value,
                &[&like[..like.len() - 2], &own[own.len() - 2..]].concat(),
            )
        };
        let (query, key) = (regroup(self.query)?, regroup(self.key)?);
        Self { query, key, ..self }.map_mask(regroup)
    }
}

/// The inputs of a matmul whose inputs have the same batch axes.
fn batched_matmul(rewriter: &Rewriter<'_>, value: ValueId) -> Option<[ValueId; 2]> {
    let Some((Op::MatMul { .. }, [left, right])) = rewriter.parts(value) else {
        return None;
    };
    (rewriter.ty(left).rank() == rewriter.ty(right).rank()).then_some([left, right])
}

/// Whether the value is a reshape of nothing but batch axes.
fn is_batch_reshape(rewriter: &Rewriter<'_>, value: ValueId) -> bool {
    let Op::Reshape(shape) = rewriter.op(value) else {
        return false;
    };
    let before = &rewriter.ty(rewriter.input(value)).shape;
    let matrix = shape.last_chunk::<2>();
    matrix.is_some_and(|matrix| !matrix.contains(&Dim::ZERO)) && matrix == before.last_chunk()
}

fn without_batch_reshape(rewriter: &Rewriter<'_>, value: ValueId) -> ValueId {
    match is_batch_reshape(rewriter, value) && !rewriter.is_shared(rewriter.input(value)) {
        true => rewriter.input(value),
        false => value,
    }
}

/// The input of a softmax, which a 16-bit model may widen for it, as attention does by itself.
fn softmax_input(rewriter: &Rewriter<'_>, weights: ValueId) -> Option<ValueId> {
    let dtype = rewriter.ty(weights).dtype;
    let widened = rewriter.operands(weights, Cast(dtype));
    let [softmax] = widened.unwrap_or([weights]);
    let logits = (*rewriter.op(softmax) == Op::Softmax).then(|| rewriter.input(softmax))?;
    if widened.is_none() {
        return Some(logits);
    }
    let [narrow] = rewriter.operands(logits, Cast(dtype.accumulator()))?;
    (rewriter.ty(narrow).dtype == dtype).then_some(narrow)
}

/// The constant and the other factor, if the value is a constant times one other value.
fn as_multiple(rewriter: &Rewriter<'_>, value: ValueId) -> Option<(f64, ValueId)> {
    let (scale, factors) = factorize(rewriter, value);
    (factors.len() == 1 && factors[0] != value).then(|| (scale, factors[0]))
}

/// The value as a constant times another value, looking through so many views of its own.
fn unscaled(rewriter: &mut Rewriter<'_>, value: ValueId, views: usize) -> Result<(f64, ValueId)> {
    let op = rewriter.op(value).clone();
    if views > 0 && op.is_view() && !rewriter.is_shared(value) {
        let input = rewriter.input(value);
        if !rewriter.is_shared(input) {
            let (scale, input) = unscaled(rewriter, input, views - 1)?;
            return Ok((scale, rewriter.emit(op, &[input])?));
        }
    }
    Ok(as_multiple(rewriter, value).unwrap_or((1.0, value)))
}

/// The `x` of `select(x == x, x, 0)`.
fn without_nan_guard(rewriter: &Rewriter<'_>, value: ValueId) -> Option<ValueId> {
    let [is_number, kept, replacement] = rewriter.operands(value, Select)?;
    let is_guard = rewriter.operands(is_number, Equal)? == [kept, kept]
        && splat_value(rewriter, replacement)?.bits() == 0;
    is_guard.then_some(kept)
}
