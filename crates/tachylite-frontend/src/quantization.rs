//! Dynamic quantisation, and matmuls of codes that account for zero points afterwards, as gemmlowp does.

use tachylite_ir::{DType, Reduction};

use crate::Value;

impl Value<'_> {
    /// The `u8` codes, the scale and the zero point for the range of the elements and 0.
    pub fn quantize_dynamically(self) -> [Self; 3] {
        let lowest = self.reduce_all(Reduction::Min).min(0.0);
        let highest = self.reduce_all(Reduction::Max).max(0.0);
        let scale = ((highest - lowest) / 255.0).replace_if(highest.equal(lowest), 1);
        let zero = (-lowest / scale).round();
        let codes = ((self / scale).round() + zero).cast(DType::U8);
        [codes, scale, zero.cast(DType::U8)]
    }
}

/// Constant `u8` weights as `i8`, which dot products take, if an `i32` zero point can make up for it.
pub fn signed_weights<'a>(
    weights: Value<'a>,
    zero: Option<Value<'a>>,
) -> (Value<'a>, Option<Value<'a>>) {
    match zero {
        Some(zero) if weights.dtype() == DType::U8 && weights.as_constant().is_some() => (
            (weights.cast(DType::I8) ^ i64::from(i8::MIN)).folded(),
            Some(zero - 128).filter(|zero| !zero.is_zero()),
        ),
        _ => (weights, zero),
    }
}

/// `(left - zeros[0]) · (right - zeros[1])` in `i32`.
pub fn integer_matmul<'a>(
    [left, right]: [Value<'a>; 2],
    zeros: [Option<Value<'a>>; 2],
) -> Value<'a> {
    match (left.rank(), right.rank()) {
        (rank @ 1.., 1) => {
            return integer_matmul([left, right.unsqueeze(1)], zeros).squeeze(rank - 1);
        }
        (1, rank @ 2..) => {
            return integer_matmul([left.unsqueeze(0), right], zeros).squeeze(rank - 2);
        }
        _ => {}
    }
    let [left_zero, right_zero] = zeros.map(|zero| Some(zero?.cast(DType::I32)));
    let sums = |side: Value<'a>, axis| {
        side.cast(DType::I32)
            .reduce_keepdims(Reduction::Sum, &[axis])
            .folded()
    };
    let by_column = left_zero.map(|zero| {
        let columns = sums(right, right.rank().saturating_sub(2));
        zero * right_zero.map_or(columns, |other| {
            columns - other * left.dim(left.last_axis())
        })
    });
    let (right, right_zero) = signed_weights(right, right_zero);
    let by_row = right_zero.map(|zero| zero * sums(left, left.last_axis()));
    // The matmul comes after its corrections, so that they can be its epilogue.
    let corrections = by_column.into_iter().chain(by_row);
    corrections.fold(left.matmul(right), |sums, correction| sums - correction)
}
