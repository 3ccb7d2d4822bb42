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
    let mut result = left.matmul(right);
    if let Some(zero) = left_zero {
        let columns = sums(right, right.rank().saturating_sub(2));
        let columns = right_zero.map_or(columns, |other| {
            columns - other * left.dim(left.last_axis())
        });
        result = result - zero * columns;
    }
    right_zero.map_or(result, |zero| result - zero * sums(left, left.last_axis()))
}
