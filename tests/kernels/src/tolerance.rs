//! Comparing a result with the expected one.

use tachylite_ir::{DType, Scalar, Tensor};

/// How far a float may be from the expected one. NaN matches only NaN and an infinity only itself.
/// Elements of other types must be equal.
#[derive(Clone, Copy, Debug)]
pub enum Tolerance {
    /// The type's usual error, relative to the largest finite magnitude in the result. This suits sums.
    OfLargest,
    /// The type's usual error, relative to the element itself or to `floor` if that is larger.
    OfElement {
        /// The least magnitude that the error is relative to, so elements near 0 get some room.
        floor: f64,
    },
    /// As `OfElement`, with an error of 6e-7 for `f32`, which is five units in the last place.
    FiveUlps {
        /// The least magnitude that the error is relative to.
        floor: f64,
    },
    /// `relative * |expected| + absolute`, whatever the type.
    Within {
        /// The share of the expected value.
        relative: f64,
        /// The part that is the same for all elements.
        absolute: f64,
    },
}

/// For `f32` this leaves room for a sum in any order. For 16-bit floats it is two units in the last place.
fn usual_error(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-12,
        DType::F32 => 1e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 1.6e-2,
        _ => unreachable!("{dtype} is exact"),
    }
}

impl Tolerance {
    /// No difference, though 0 and −0 are equal.
    pub const EXACT: Self = Self::within(0.0, 0.0);

    /// [`Tolerance::Within`].
    pub const fn within(relative: f64, absolute: f64) -> Self {
        Self::Within { relative, absolute }
    }

    /// Fails with the first element that is too far off.
    pub fn compare(self, actual: &Tensor, expected: &Tensor) -> Result<(), String> {
        let (dtype, shape) = (expected.dtype(), expected.shape());
        if (actual.dtype(), actual.shape()) != (dtype, shape) {
            let found = format!("{}{:?}", actual.dtype(), actual.shape());
            return Err(format!("the type is {found}, not {dtype}{shape:?}"));
        }
        if actual.as_bytes() == expected.as_bytes() {
            return Ok(());
        }
        let pairs = || Scalar::elements_of(actual).zip(Scalar::elements_of(expected));
        let wrong = match dtype.is_float() {
            true => self.first_outside(dtype, &actual.to_f64_vec(), &expected.to_f64_vec()),
            false => pairs().position(|(found, wanted)| found != wanted),
        };
        match wrong.and_then(|position| pairs().enumerate().nth(position)) {
            None => Ok(()),
            Some((position, (found, wanted))) => {
                Err(format!("element {position} is {found}, not {wanted}"))
            }
        }
    }

    fn first_outside(self, dtype: DType, actual: &[f64], expected: &[f64]) -> Option<usize> {
        let (relative, floor, absolute) = match self {
            Self::OfLargest => (usual_error(dtype), largest_finite(expected), 0.0),
            Self::FiveUlps { floor } if dtype == DType::F32 => (6e-7, floor, 0.0),
            Self::OfElement { floor } | Self::FiveUlps { floor } => {
                (usual_error(dtype), floor, 0.0)
            }
            Self::Within { relative, absolute } => (relative, 0.0, absolute),
        };
        actual.iter().zip(expected).position(|(&found, &wanted)| {
            let limit = relative * wanted.abs().max(floor) + absolute;
            let is_close = wanted.is_finite() && (found - wanted).abs() <= limit;
            !(is_close || found == wanted || (found.is_nan() && wanted.is_nan()))
        })
    }
}

pub(crate) fn largest_finite(numbers: &[f64]) -> f64 {
    let finite = numbers.iter().filter(|number| number.is_finite());
    finite.fold(0.0, |largest, number| number.abs().max(largest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tolerance_has_its_limit() {
        let admits = |tolerance: Tolerance, found: f32, wanted: f32| {
            let [actual, expected] = [found, wanted].map(|x| Tensor::vector([x, 100.0]));
            tolerance.compare(&actual, &expected).is_ok()
        };
        for (tolerance, limit) in [
            (Tolerance::OfLargest, 1e-3),
            (Tolerance::OfElement { floor: 0.0 }, 1e-5),
            (Tolerance::OfElement { floor: 10.0 }, 1e-4),
            (Tolerance::FiveUlps { floor: 0.5 }, 6e-7),
            (Tolerance::within(0.1, 0.2), 0.3),
        ] {
            assert!(admits(tolerance, 1.0 + 0.8 * limit, 1.0), "{tolerance:?}");
            assert!(!admits(tolerance, 1.0 + 1.2 * limit, 1.0), "{tolerance:?}");
            assert!(admits(tolerance, -f32::NAN, f32::NAN));
            assert!(!admits(tolerance, f32::NAN, 1.0) && !admits(tolerance, 1.0, f32::NAN));
            assert!(!admits(tolerance, f32::MAX, f32::INFINITY));
        }
    }

    #[test]
    fn integers_and_types_must_be_equal() {
        let differs = |actual, expected| Tolerance::OfLargest.compare(&actual, &expected).is_err();
        assert!(differs(
            Tensor::vector([i64::MAX]),
            Tensor::vector([i64::MAX - 1])
        ));
        assert!(differs(Tensor::vector([0_i32]), Tensor::vector([0_u32])));
    }
}
