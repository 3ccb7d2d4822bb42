//! Numbers as decimal text, and back.

use std::sync::Arc;

use tachylite_ir::{DType, HostKernel, Scalar, Tensor, TensorMut, bail, host_function};

/// The significant digits of a float, as many as onnxruntime writes. Tables are keyed on such text.
const DIGITS: usize = 8;

/// A float as C's `%.8g` writes it, but for the words.
fn format_float(float: f64) -> String {
    fn trimmed(digits: &str) -> &str {
        match digits.contains('.') {
            true => digits.trim_end_matches('0').trim_end_matches('.'),
            false => digits,
        }
    }
    let scientific = format!("{float:.*e}", DIGITS - 1);
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.replace("inf", "INF");
    };
    match exponent.parse().unwrap_or(0) {
        exponent if (-4..DIGITS as i32).contains(&exponent) => {
            let decimals = (DIGITS as i32 - 1 - exponent) as usize;
            trimmed(&format!("{float:.decimals$}")).to_owned()
        }
        exponent => format!("{}e{exponent:+03}", trimmed(mantissa)),
    }
}

/// Writes each number as a string.
pub fn format_numbers() -> Arc<dyn HostKernel> {
    host_function("format_numbers", |inputs, context| {
        let strings = Scalar::elements_of(&inputs[0]).map(|number| match number.dtype() {
            dtype if dtype.is_float() => format_float(number.to_f64()),
            _ => number.to_i128().to_string(),
        });
        Ok(vec![Tensor::from_strings(context.shape(0), strings)?])
    })
}

/// Reads each string as a number of the given type. Integers wrap, and lose any fraction.
pub fn parse_numbers(dtype: DType) -> Arc<dyn HostKernel> {
    host_function("parse_numbers", move |inputs, context| {
        let mut numbers = TensorMut::zeroed(dtype, context.shape(0))?;
        let elements = numbers.as_bytes_mut().chunks_mut(dtype.bytes_for(1));
        for (bytes, text) in elements.zip(inputs[0].strings()?) {
            let number = match text.trim() {
                digits
                    if dtype.is_integer()
                        && let Ok(whole) = digits.parse::<i128>() =>
                {
                    Scalar::from_i64(dtype, whole as i64)
                }
                digits if let Ok(real) = digits.parse() => Scalar::from_f64(dtype, real),
                _ => bail!(InvalidInput, "{text:?} is not a number"),
            };
            bytes.copy_from_slice(&number.bits().to_le_bytes()[..bytes.len()]);
        }
        Ok(vec![numbers.freeze()])
    })
}
