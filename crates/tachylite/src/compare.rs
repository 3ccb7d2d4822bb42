//! Checking results against expected ones.
//!
//! ```
//! use tachylite::Tensor;
//! use tachylite::compare::{Tolerance, ordered};
//!
//! let actual = Tensor::new([2, 2], [1.0_f32, 2.0001, 3.5, 4.0])?;
//! let expected = Tensor::new([2, 2], [1.0_f32, 2.0, 3.0, 4.0])?;
//! let mismatch = ordered(&actual, &expected, Tolerance::new(1e-3, 1e-5)).unwrap_err();
//! assert_eq!(mismatch.to_string(), "element [1, 0] is 3.5, expected 3.0");
//! # Ok::<(), tachylite::Error>(())
//! ```
//!
//! Throughout, types and shapes must be equal, NaN matches only NaN, and an infinity only itself.

use std::cmp::Ordering;
use std::fmt;

use tachylite_ir::{DType, Scalar, Tensor};

/// How far a float may be from the expected one. Elements of other types must be equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    relative: f64,
    absolute: f64,
}

impl Tolerance {
    /// No difference, though 0 and −0 are equal.
    pub const EXACT: Self = Self::new(0.0, 0.0);

    /// A difference of at most `relative * |expected| + absolute`.
    pub const fn new(relative: f64, absolute: f64) -> Self {
        Self { relative, absolute }
    }

    fn admits(self, actual: Item<'_>, expected: Item<'_>) -> bool {
        match (actual, expected) {
            (Item::Float(actual), Item::Float(expected)) => {
                let (actual, expected) = (actual.to_f64(), expected.to_f64());
                let limit = self.relative * expected.abs() + self.absolute;
                distance(actual, expected).is_some_and(|off| off == 0.0 || off <= limit)
            }
            _ => actual.order(expected).is_eq(),
        }
    }
}

/// The first difference between two tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch {
    index: Option<usize>,
    message: String,
}

impl Mismatch {
    /// The row-major index of the actual element that is wrong, or `None` if the types or the
    /// shapes differ.
    pub fn index(&self) -> Option<usize> {
        self.index
    }

    fn at(index: usize, shape: &[usize], description: fmt::Arguments<'_>) -> Self {
        let (mut position, mut rest) = (shape.to_vec(), index);
        for size in position.iter_mut().rev() {
            (*size, rest) = (rest % *size, rest / *size);
        }
        Self {
            index: Some(index),
            message: format!("element {position:?} {description}"),
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Mismatch {}

/// Compares each element with the one in the same position.
pub fn ordered(actual: &Tensor, expected: &Tensor, tolerance: Tolerance) -> Result<(), Mismatch> {
    same_type(actual, expected)?;
    if actual == expected {
        return Ok(());
    }
    let mut pairs = items(actual).zip(items(expected)).enumerate();
    match pairs.find(|&(_, (found, wanted))| !tolerance.admits(found, wanted)) {
        None => Ok(()),
        Some((index, (found, wanted))) => {
            let description = format_args!("is {found}, expected {wanted}");
            Err(Mismatch::at(index, actual.shape(), description))
        }
    }
}

/// Compares the elements as multisets: each must appear as often, in any position.
pub fn unordered(actual: &Tensor, expected: &Tensor, tolerance: Tolerance) -> Result<(), Mismatch> {
    same_type(actual, expected)?;
    let [found, wanted] = [actual, expected].map(|tensor| {
        let mut sorted: Vec<_> = items(tensor).enumerate().collect();
        sorted.sort_by(|(_, left), (_, right)| left.order(*right));
        sorted
    });
    let mut pairs = found.into_iter().zip(wanted);
    match pairs.find(|&((_, found), (_, wanted))| !tolerance.admits(found, wanted)) {
        None => Ok(()),
        Some(((index, found), (_, wanted))) => {
            let description = format_args!("is {found}, where sorted order expects {wanted}");
            Err(Mismatch::at(index, actual.shape(), description))
        }
    }
}

/// How far a tensor is from the expected one as a whole. This suits deep networks, where the
/// relative error of an element near 0 means nothing.
///
/// Each figure is 0 for equal tensors, and infinite if only zeros were expected.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Deviation {
    /// The largest difference, over the largest expected magnitude.
    pub largest: f64,
    /// The root mean square of the differences, over the largest expected magnitude.
    pub rms: f64,
    /// The Euclidean norm of the differences, over that of the expected elements.
    pub norm: f64,
}

/// Measures the differences between two tensors. Fails at the first element whose difference is
/// not finite, or that differs and is not a float.
pub fn deviation(actual: &Tensor, expected: &Tensor) -> Result<Deviation, Mismatch> {
    ordered(actual, expected, Tolerance::new(0.0, f64::MAX))?;
    let (mut differences, mut magnitudes) = (Size::default(), Size::default());
    for pair in items(actual).zip(items(expected)) {
        if let (Item::Float(found), Item::Float(wanted)) = pair
            && wanted.to_f64().is_finite()
        {
            differences.include(found.to_f64() - wanted.to_f64());
            magnitudes.include(wanted.to_f64());
        }
    }
    let ratio = |error: f64, size: f64| if error == 0.0 { 0.0 } else { error / size };
    let root_count = (actual.len() as f64).sqrt();
    Ok(Deviation {
        largest: ratio(differences.largest, magnitudes.largest),
        rms: ratio(differences.norm, magnitudes.largest * root_count),
        norm: ratio(differences.norm, magnitudes.norm),
    })
}

#[derive(Default)]
struct Size {
    largest: f64,
    norm: f64,
}

impl Size {
    fn include(&mut self, number: f64) {
        self.largest = self.largest.max(number.abs());
        self.norm = self.norm.hypot(number);
    }
}

/// How far apart two floats are, unless only one of them is NaN or that infinity.
fn distance(actual: f64, expected: f64) -> Option<f64> {
    match actual == expected || (actual.is_nan() && expected.is_nan()) {
        true => Some(0.0),
        false => (actual.is_finite() && expected.is_finite()).then(|| (actual - expected).abs()),
    }
}

fn same_type(actual: &Tensor, expected: &Tensor) -> Result<(), Mismatch> {
    let [found, wanted] =
        [actual, expected].map(|side| format!("{}{:?}", side.dtype(), side.shape()));
    match found == wanted {
        true => Ok(()),
        false => Err(Mismatch {
            index: None,
            message: format!("the type is {found}, expected {wanted}"),
        }),
    }
}

/// An element of any type.
#[derive(Clone, Copy)]
enum Item<'a> {
    Float(Scalar),
    Integer(Scalar),
    Text(&'a str),
}

fn items(tensor: &Tensor) -> Box<dyn Iterator<Item = Item<'_>> + '_> {
    let numbers = || Scalar::elements_of(tensor);
    match tensor.dtype() {
        DType::String => Box::new(tensor.to_strings().into_iter().flatten().map(Item::Text)),
        DType::Bool => Box::new(numbers().map(Item::Integer)),
        dtype if dtype.is_integer() => Box::new(numbers().map(Item::Integer)),
        DType::I2 | DType::U2 | DType::I4 | DType::U4 => Box::new(numbers().map(Item::Integer)),
        _ => Box::new(numbers().map(Item::Float)),
    }
}

impl Item<'_> {
    /// The order by value, with every NaN last. Both items are of one type.
    fn order(self, other: Self) -> Ordering {
        match (self, other) {
            (Self::Float(left), Self::Float(right)) => {
                let (left, right) = (left.to_f64(), right.to_f64());
                (left.partial_cmp(&right)).unwrap_or(left.is_nan().cmp(&right.is_nan()))
            }
            (Self::Integer(left), Self::Integer(right)) => left.to_i128().cmp(&right.to_i128()),
            (Self::Text(left), Self::Text(right)) => left.cmp(right),
            _ => Ordering::Equal,
        }
    }
}

impl fmt::Display for Item<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(number) | Self::Integer(number) => number.fmt(formatter),
            Self::Text(text) => write!(formatter, "{text:?}"),
        }
    }
}
