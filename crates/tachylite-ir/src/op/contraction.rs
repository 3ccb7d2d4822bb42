//! Contractions: matmul and convolution.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind};
use super::infer::{exactly, tensor};
use super::movement::check_indices;
use crate::{DType, Dim, Norm, Result, Scalar, Window, bail};

/// `[batch.., M, K] x [batch.., K, N]`, or `[batch.., M, K] x [K, N]`.
///
/// The accumulator is the type of the sums, and of the result if it is an integer type. Float results
/// have the inputs' type. Integer inputs may differ in type; float inputs may not.
pub const MATMUL: Definition<DType> = Definition {
    name: "matmul",
    attributes: |visit| visit.accumulator(|accumulator| accumulator),
    infer: |&accumulator, inputs| {
        let [left, right] = exactly(inputs)?;
        let dtype = result_dtype(left.dtype, right.dtype, accumulator)?;
        let ([left_batch @ .., _, inner], [right_batch @ .., depth, columns]) =
            (&left.shape[..], &right.shape[..])
        else {
            bail!(InvalidModel, "both inputs need two axes: {left} x {right}");
        };
        require!(inner == depth, "inner sizes differ: {left} x {right}");
        require!(
            right_batch.is_empty() || left_batch == right_batch,
            "batch sizes differ: {left} x {right}"
        );
        Ok(tensor(dtype, left.shape.with(left.rank() - 1, columns)))
    },
    kind: OpKind::Anchor,
    access: Access::Contraction,
    folding: Folding::IfCheap,
    half_precision: |_| HalfPrecision::Always,
    flops: |_, inputs, elements| elements * &inputs[0].shape[inputs[0].rank() - 1] * 2,
};

/// `(rows [.., K], matrices [E, K, N], indices [..])`: each row of floats times the matrix that its
/// index names, as a token meets one expert of a mixture. Other matrices are not read. The indices are
/// as for [`GATHER`](super::movement::GATHER).
pub const GATHER_MATMUL: Definition<()> = Definition {
    name: "gather_matmul",
    attributes: |_| Ok(()),
    infer: |(), inputs| {
        let [rows, matrices, indices] = exactly(inputs)?;
        check_indices(indices)?;
        let ([outer @ .., inner], [count, depth, columns]) = (&rows.shape[..], &matrices.shape[..])
        else {
            bail!(
                InvalidModel,
                "{matrices} is no stack of matrices for {rows}"
            );
        };
        require!(
            rows.dtype.is_float()
                && rows.dtype == matrices.dtype
                && inner == depth
                && *count != 0
                && *outer == indices.shape[..],
            "the rows {rows}, matrices {matrices} and indices {indices} do not fit together"
        );
        Ok(tensor(rows.dtype, rows.shape.with(outer.len(), columns)))
    },
    kind: OpKind::Anchor,
    access: Access::Contraction,
    folding: Folding::IfSmall,
    half_precision: |_| HalfPrecision::Always,
    flops: |_, inputs, elements| elements * &inputs[1].shape[1] * 2,
};

/// The attributes of [`PROJECTION`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Projection {
    /// The norm of each row, before it is multiplied.
    pub norm: Option<Norm>,
    /// That norm's `f32`.
    pub epsilon: Scalar,
    /// What the first half of the columns go through, before they multiply the second half.
    pub gate: Option<Gate>,
}

/// The activation of a gated linear unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    /// `x * sigmoid(x)`, as in SwiGLU.
    Silu,
    /// As in GeGLU.
    Gelu,
    /// The same, approximated by `tanh`.
    GeluTanh,
}

/// `(rows [.., K], weights [K, N])`: a matmul of floats with a norm before it, a gate after it, or
/// both. A gate leaves `N / 2` columns. The result has the weights' type.
///
/// A norm may have two more inputs of the rows' shape: its scale, and then its shift. Those and the
/// rows may be floats of any type, and what they give is rounded to the weights' type.
///
/// Lowering makes this operator, for a target that has one kernel for all of that.
pub const PROJECTION: Definition<Projection> = Definition {
    name: "projection",
    attributes: |visit| {
        let norms = [
            ("plain", None),
            ("layer", Some(Norm::Layer)),
            ("rms", Some(Norm::Rms)),
        ];
        let gates = [
            ("linear", None),
            ("silu", Some(Gate::Silu)),
            ("gelu", Some(Gate::Gelu)),
            ("gelu_tanh", Some(Gate::GeluTanh)),
        ];
        Ok(Projection {
            norm: visit.choice(&norms, |projection| &projection.norm)?,
            epsilon: visit.optional("epsilon", 0.0_f32.into(), |projection| &projection.epsilon)?,
            gate: visit.choice(&gates, |projection| &projection.gate)?,
        })
    },
    infer: |projection, inputs| {
        let most = if projection.norm.is_some() { 2 } else { 0 };
        let [rows, weights, affine @ ..] = inputs else {
            bail!(InvalidModel, "takes at least 2 inputs");
        };
        let ([.., inner], [depth, columns]) = (&rows.shape[..], &weights.shape[..]) else {
            bail!(InvalidModel, "{weights} is no matrix for {rows}");
        };
        let parts = if projection.gate.is_some() { 2 } else { 1 };
        require!(
            inputs.iter().all(|input| input.dtype.is_float())
                && (projection.norm.is_some() || rows.dtype == weights.dtype)
                && inner == depth
                && columns.is_multiple_of(parts),
            "the rows {rows} and weights {weights} do not fit together"
        );
        require!(
            affine.len() <= most && affine.iter().all(|input| input.shape == rows.shape),
            "only a norm takes a scale and a shift, of the shape of {rows}"
        );
        let shape = rows.shape.with(rows.rank() - 1, columns.div_floor(parts));
        Ok(tensor(weights.dtype, shape))
    },
    kind: OpKind::Anchor,
    access: Access::Contraction,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: |_, inputs, _| inputs[0].shape.count() * &inputs[1].shape[1] * 2,
};

/// The attributes of [`CONV`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// One window for each spatial axis, of the weights' size along it.
    pub windows: Vec<Window>,
    /// The number of independent groups that the channels are split into.
    pub groups: usize,
    /// Where the channels are.
    pub layout: ConvLayout,
    /// As for [`MATMUL`].
    pub accumulator: DType,
}

/// The order of a convolution's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvLayout {
    /// Input and result `[batch, channels, spatial..]`, weights `[out, in / groups, spatial..]`.
    ChannelsFirst,
    /// Input and result `[batch, spatial.., channels]`, weights `[out, spatial.., in / groups]`.
    ChannelsLast,
}

impl ConvLayout {
    /// The channel axis of a tensor of the given rank.
    pub fn channel_axis(self, rank: usize) -> usize {
        match self {
            Self::ChannelsFirst => 1,
            Self::ChannelsLast => rank - 1,
        }
    }

    /// The spatial axes of a tensor of the given rank.
    pub fn spatial_axes(self, rank: usize) -> std::ops::Range<usize> {
        match self {
            Self::ChannelsFirst => 2..rank,
            Self::ChannelsLast => 1..rank - 1,
        }
    }
}

/// `(input, weights)`: a grouped convolution over any number of spatial axes. Padding reads as 0.
pub const CONV: Definition<Conv> = Definition {
    name: "conv",
    attributes: |visit| {
        let layouts = [
            ("channels_first", ConvLayout::ChannelsFirst),
            ("channels_last", ConvLayout::ChannelsLast),
        ];
        Ok(Conv {
            layout: visit.choice(&layouts, |conv| &conv.layout)?,
            windows: visit.positional(|conv| &conv.windows)?,
            groups: visit.optional("groups", 1, |conv| &conv.groups)?,
            accumulator: visit.accumulator(|conv| &conv.accumulator)?,
        })
    },
    infer: |conv, inputs| {
        let [input, weights] = exactly(inputs)?;
        let dtype = result_dtype(input.dtype, weights.dtype, conv.accumulator)?;
        let rank = conv.windows.len() + 2;
        require!(
            rank > 2 && input.rank() == rank && weights.rank() == rank,
            "{} spatial axes do not fit the input {input} and weights {weights}",
            conv.windows.len()
        );
        let channels = conv.layout.channel_axis(rank);
        let groups = conv.groups;
        require!(
            groups > 0 && weights.shape[0].is_multiple_of(groups),
            "{groups} groups do not divide the output channels of the weights {weights}"
        );
        require!(
            input.shape[channels] == &weights.shape[channels] * groups,
            "channels differ: the input {input}, and {groups} groups of the weights {weights}"
        );
        let mut shape = input.shape.with(channels, &weights.shape[0]);
        for (axis, window) in conv.layout.spatial_axes(rank).zip(&conv.windows) {
            require!(
                weights.shape[axis] == Dim::from(window.size),
                "a window of {} does not fit axis {axis} of the weights {weights}",
                window.size
            );
            shape.0[axis] = window.checked_output_size(&input.shape[axis])?;
        }
        Ok(tensor(dtype, shape))
    },
    kind: OpKind::Anchor,
    access: Access::Contraction,
    folding: Folding::IfSmall,
    half_precision: |_| HalfPrecision::Always,
    flops: |_, inputs, elements| elements * inputs[1].shape[1..].iter().product::<Dim>() * 2,
};

/// The element type of a sum of products.
fn result_dtype(left: DType, right: DType, accumulator: DType) -> Result<DType> {
    let fits = |dtype: DType| dtype.is_integer() && dtype.bits() <= accumulator.bits();
    let floats = left.is_float() && left == right && accumulator == left.accumulator();
    require!(
        floats || (fits(left) && fits(right) && accumulator.is_integer()),
        "cannot sum products of {left} and {right} in {accumulator}"
    );
    Ok(if floats { left } else { accumulator })
}
