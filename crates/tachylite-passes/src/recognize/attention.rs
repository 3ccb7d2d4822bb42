//! Pattern matching of attention: `softmax(scale * query * keyᵀ + mask) * value`.
//!
//! Exporters apply the scale to the scores, to the query, or in halves to the query and the key.
//! They add any number of masks and biases, or select between the scores and a very low number, and
//! may regroup the batch axes between any two of these steps. Gemma 2 caps its scores with `tanh`, and
//! gpt-oss appends a sink to each row of them.

use tachylite_ir::ScalarOp::{Add, Cast, Equal, Max, Mul, Select, Tanh};
use tachylite_ir::{Attention, DType, Dim, Op, Reduction, Result, Scalar, ValueId};

use super::pattern::{Pattern, factorize};
use crate::rewrite::{Rewriter, Rewritten, broadcast_constant, either_order, need, splat_value};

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
    let weights = guarded.unwrap_or(weights);
    let (logits, sinks) = match logits_and_sinks(rewriter, weights) {
        Some([logits, sinks]) => (Some(logits), Some(sinks)),
        None => (softmax_input(rewriter, weights), None),
    };
    need!(let Some(logits) = logits);
    need!(let Some(mut scores) = Scores::find(rewriter, logits, 0)?);
    let is_normal = |number: f64| (number as f32).is_normal();
    need!(is_normal(scores.scale) && scores.softcap.is_none_or(is_normal));
    if sinks.is_some() {
        scores.mask = Some(scores.mask_or_zero(rewriter, logits)?);
    }

    let op = Op::Attention(Attention {
        scale: Scalar::from_f64(DType::F32, scores.scale),
        softcap: (scores.softcap).map(|cap| Scalar::from_f64(DType::F32, cap)),
        zero_nan_rows: guarded.is_some(),
    });
    let shape = rewriter.shape(value);
    let Scores {
        query, key, mask, ..
    } = scores.regrouped(rewriter, &shape)?;
    let mut inputs = vec![query, key, batched_like(rewriter, values, value)?];
    inputs.extend(mask);
    if let Some(sinks) = sinks {
        inputs.push(rewriter.reshape(sinks, &shape.with(shape.len() - 1, 1))?);
    }
    rewriter.emit(op, &inputs).map(Some)
}

/// `scale * query * keyᵀ + mask`, with any soft cap applied before the mask.
struct Scores {
    scale: f64,
    softcap: Option<f64>,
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
            let key = rewriter.transpose_matrices(transposed_key)?;
            return Ok(Some(Self {
                scale: query_scale * key_scale,
                softcap: None,
                query,
                key: batched_like(rewriter, key, query)?,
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
        if let Some([input]) = rewriter.operands(value, Tanh) {
            need!(let Some(scores @ Self { mask: None, softcap: None, .. }) = inner(rewriter, input)?);
            let softcap = Some(1.0);
            return Ok(Some(Self { softcap, ..scores }));
        }
        need!(let Some((factor, input)) = as_multiple(rewriter, value));
        need!(let Some(mut scores) = inner(rewriter, input)?);
        scores.scale *= factor;
        scores.softcap = scores.softcap.map(|cap| cap * factor.abs());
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

/// The inputs of a matmul whose inputs have the same batch axes, or whose right one is a single
/// computed matrix, as in multi-query attention.
fn batched_matmul(rewriter: &Rewriter<'_>, value: ValueId) -> Option<[ValueId; 2]> {
    let Some((Op::MatMul { .. }, [left, right])) = rewriter.parts(value) else {
        return None;
    };
    let is_batched = rewriter.ty(left).rank() == rewriter.ty(right).rank();
    (is_batched || broadcast_constant(rewriter, right).is_none()).then_some([left, right])
}

/// The matrices with the batch axes of `like`, along which a single one is repeated.
fn batched_like(rewriter: &mut Rewriter<'_>, matrices: ValueId, like: ValueId) -> Result<ValueId> {
    let (own, like) = (rewriter.shape(matrices), rewriter.shape(like));
    let missing = &like[..like.len() - own.len()];
    let ones = vec![Dim::ONE; missing.len()];
    let matrices = rewriter.reshape(matrices, &[&ones, &own[..]].concat())?;
    rewriter.broadcast(matrices, &[missing, &own].concat())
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

/// The two parts of a softmax's input, if the weights are all but the last column of its result.
fn logits_and_sinks(rewriter: &Rewriter<'_>, weights: ValueId) -> Option<[ValueId; 2]> {
    let (Op::Slice(slice), [all]) = rewriter.parts(weights)? else {
        return None;
    };
    let axis = rewriter.ty(all).rank() - 1;
    let shifted = softmax_input(rewriter, all).filter(|_| !rewriter.is_shared(all))?;
    // Subtracting each row's maximum changes no softmax.
    let row = || Pattern::Variable(0);
    let found = (row() - row().per_row(Reduction::Max).along_row()).find(rewriter, shifted);
    let unshifted = found.and_then(|found| found.values[0].filter(|_| found.axis == Some(axis)));
    let (concat, [logits, sinks]) = rewriter.parts(unshifted.unwrap_or(shifted))?;
    let is_last_column = *concat == Op::Concat { axis } && rewriter.shape(sinks)[axis] == 1;
    let drops_it = slice.start == 0 && slice.step == 1 && slice.axis == axis;
    (is_last_column && drops_it && rewriter.ty(weights) == rewriter.ty(logits))
        .then_some([logits, sinks])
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
