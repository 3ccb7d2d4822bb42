//! Weights that are quantised per tensor or per output channel.

use tachylite_ir::{Blockwise, Constant, DType, Result, Tensor};

use super::codes::SHIFT;
use crate::blockwise::Spread;
use crate::lazy::LazyOps;
use crate::quantized::to_quantized;
use crate::rewrite::need;

/// `(codes - zero) * scale`, where the last two have an element for each output channel.
pub(super) struct PerChannelWeights {
    pub codes: Constant,
    /// As `i32`, for codes that are moved into `i8`. There is none if it would be 0 throughout.
    pub zero: Option<Constant>,
    pub scale: Constant,
}

impl PerChannelWeights {
    /// `outputs` is the axis of the output channels.
    pub fn find(constant: &Constant, outputs: usize) -> Result<Option<Self>> {
        need!(let Some(quantized) = to_quantized(constant));
        let per_channel = |parameters: &Blockwise| {
            need!(parameters.values.count() == parameters.values.shape()[outputs]);
            let spread = Spread::new(parameters, constant.shape()).split(outputs, 1)?;
            let vector = (spread.blockwise.values).reshape(&[constant.shape()[outputs]])?;
            vector.cast(DType::F32).map(Some)
        };
        need!(let Some(zero) = per_channel(quantized.zero_points())?);
        need!(let Some(scale) = per_channel(quantized.scales())?);
        let shift = if quantized.is_signed() { 0.0 } else { SHIFT };
        let signed = |zero: f64| {
            let code = (zero - shift) as i8;
            (f64::from(code) == zero - shift).then_some(i32::from(code))
        };
        let zeros = tachylite_ref::materialize(&zero)?.to_f64_vec();
        need!(let Some(zeros) = zeros.into_iter().map(signed).collect::<Option<Vec<_>>>());
        Ok(Some(Self {
            codes: quantized.codes().clone(),
            zero: (zeros.iter().any(|&zero| zero != 0)).then(|| Tensor::vector(zeros).into()),
            scale,
        }))
    }
}
