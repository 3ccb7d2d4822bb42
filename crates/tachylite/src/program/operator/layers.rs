//! Matmuls, convolutions, pools, norms and attention.

use tachylite_frontend::{Pool, Scores, Value, einsum, require};
use tachylite_ir::{DType, Norm, Reduction, Result, bail};

use super::settings::SavedAttention;
use super::{AttentionOptions, Windows};

operators! {
    /// NumPy's `matmul`: `[batch.., M, K] x [batch.., K, N]`, whose batch axes broadcast. Integers of
    /// fewer than 32 bits give `i32`, here and in [`Self::conv`].
    fn matmul() => |[left, right]| left.matmul(right);

    /// NumPy's `einsum`, as in `"bij,bjk->bik"`, of inputs that have one type. They are contracted from
    /// left to right.
    fn einsum(equation: &str) => |node| node.trace(|_, inputs| {
        for input in inputs {
            input.require_dtype_of(inputs[0])?;
        }
        einsum(&equation, inputs)
    });

    /// `(input [batch, channels, spatial..], weights [out, channels / groups, spatial..])`: a
    /// convolution.
    fn conv(windows: Windows, groups: usize)
        => |[x, weights]| x.conv(weights, windows.windows(&x.kernel_shape(weights)?)?, groups);

    /// `(input [batch, channels, spatial..], weights [channels, out / groups, spatial..])`: a transposed
    /// convolution of floats. The windows' padding is cut from the result. `output_padding` lengthens
    /// each spatial axis at its end, and may be empty.
    fn conv_transpose(windows: Windows, output_padding: &[usize], groups: usize) => |[x, weights]| {
        let weights = weights.require_dtype_of(x.require_float()?)?;
        let windows = windows.windows(&x.kernel_shape(weights)?)?;
        let output_padding = (!output_padding.is_empty()).then_some(&output_padding[..]);
        x.conv_transpose(weights, &windows, output_padding, groups)?
    };

    /// The largest element under each window of the given sizes, along the last few axes.
    fn max_pool(sizes: &[usize], windows: Windows)
        => |[x]| Pool::new(windows.windows(&sizes)?).reduce(x, Reduction::Max);

    /// The mean under each window of the given sizes, along the last few axes. Padding does not count.
    fn average_pool(sizes: &[usize], windows: Windows) => |[x]| {
        let x = x.require_float()?.require_limited_rank()?;
        Pool::new(windows.windows(&sizes)?).average(x, false)
    };

    /// Softmax along the last axis.
    fn softmax() => |[x]| x.softmax();

    /// The logarithm of the softmax along the last axis, accurate where that is near 0 or 1.
    fn log_softmax() => |[x]| {
        x.require_float()?.axis(-1)?;
        x.log_softmax()
    };

    /// (x − mean) / √(variance + ε) along the last axis.
    fn layer_norm(epsilon: f32) => |[x]| x.normalize(Norm::Layer, epsilon);

    /// x / √(mean(x²) + ε) along the last axis.
    fn rms_norm(epsilon: f32) => |[x]| x.normalize(Norm::Rms, epsilon);

    /// (x − mean) / √(variance + ε) over each group of the channels of `[batch, channels, spatial..]`.
    /// With a group for each channel, this is instance normalisation.
    fn group_norm(groups: usize, epsilon: f32) => |[x]| x.group_norm(groups, epsilon);

    /// Scales the vectors along an axis to length 1. Those of length 0 stay.
    fn l2_normalize(axis: usize) => |[x]| x.require_float()?.lp_normalize(x.axis(axis)?, 2);

    /// `(query [B, H, S, D], key [B, G, T, D], value [B, G, T, E])` and optionally a mask: scaled
    /// dot-product attention, as `[B, H, S, E]`.
    ///
    /// `G` divides `H`, and each head of the key and the value serves `H / G` neighbouring heads of the
    /// query. The mask broadcasts to `[B, H, S, T]`. One of `bool`s is true where a key is seen, and one
    /// of the query's type is added to the scores. A query that sees no key gives zeros.
    fn attention(options: AttentionOptions)
        => |node| node.trace(|_, inputs| attend(&options, inputs));

    /// `(x [B, H, S, D], cosines, sines)`: rotary position embedding. The tables, of any float type,
    /// broadcast to `[B, S, P]`, and turn `P` pairs of the first `2 P` features. A pair is two
    /// neighbours if `interleaved`, and else features `i` and `i + P`.
    fn rotary_embedding(interleaved: bool) => |[x, cosines, sines]| {
        let [batch, _, positions, _] = x.require_float()?.sizes()?;
        let shape = [batch, positions, cosines.dim(cosines.axis(-1)?)];
        let tables = [cosines.require_float()?, sines.require_float()?];
        x.rotary_embedding(tables.map(|table| table.broadcast_to(&shape)), interleaved)
    };
}

fn attend<'a>(options: &SavedAttention, inputs: &[Value<'a>]) -> Result<Value<'a>> {
    let (&[query, key, value] | &[query, key, value, _]) = inputs else {
        bail!(InvalidModel, "takes 3 or 4 inputs, not {}", inputs.len());
    };
    let key = key.require_dtype_of(query.require_float()?)?;
    let mut scores = Scores::new(query, key, options.scale.map(f64::from_bits))?;
    if let Some(cap) = options.softcap.map(f64::from_bits) {
        require!(
            cap > 0.0 && cap.is_finite(),
            "the soft cap {cap} is not a positive number"
        );
        scores.softcap = cap;
    }
    match inputs.get(3) {
        Some(&mask) if mask.dtype() == DType::Bool => scores.mask(mask, f64::NEG_INFINITY),
        Some(&bias) => scores.add_bias(bias.require_dtype_of(query)?),
        None => {}
    }
    let window = (options.sliding_window).map(|keys| i64::try_from(keys).unwrap_or(i64::MAX));
    require!(
        options.causal || window.is_none(),
        "a sliding window needs causal attention"
    );
    if options.causal {
        scores.mask_causally(window);
    }
    Ok(scores.attend(value.require_dtype_of(query)?))
}
