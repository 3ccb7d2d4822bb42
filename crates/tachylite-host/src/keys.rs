//! Hash tables from strings or numbers to their positions in a list.

use std::ops::Range;

use foldhash::HashMap;
use tachylite_ir::{DType, Result, Scalar, Tensor, ensure};

/// Integer keys are an array if that has at most so many slots for each. It is then no larger than
/// their hash table would be.
const SLOTS_PER_KEY: u64 = 4;

/// A list of keys that can be searched in constant time. Of equal keys the last is found. All NaNs
/// are equal, and so are both zeros.
pub struct Keys(Table);

enum Table {
    Strings(HashMap<Box<str>, i32>),
    Floats(HashMap<u64, i32>),
    Integers(HashMap<i64, i32>),
    /// The position of each integer from `lowest` on.
    Dense {
        lowest: i64,
        positions: Vec<i32>,
    },
}

/// Bits that are equal and ordered as the floats are, with NaN above all.
pub(crate) fn ordered_bits(float: f64) -> u64 {
    // Adding makes a negative zero positive.
    let bits = (float + 0.0).to_bits();
    match float.is_nan() {
        true => u64::MAX,
        false if float < 0.0 => !bits,
        false => bits | 1 << 63,
    }
}

/// Maps some elements as floats.
pub(crate) fn map_floats<T>(
    numbers: &Tensor,
    range: Range<usize>,
    map: impl Fn(f64) -> T,
) -> Vec<T> {
    match numbers.as_slice::<f32>() {
        Ok(floats) => floats[range].iter().map(|&x| map(x.into())).collect(),
        Err(_) => scalars(numbers, range).map(|x| map(x.to_f64())).collect(),
    }
}

/// Maps some elements as integers. A float is truncated, and NaN is the lowest integer, so that it
/// passes for no usual key.
pub(crate) fn map_integers<T>(
    numbers: &Tensor,
    range: Range<usize>,
    map: impl Fn(i64) -> T,
) -> Vec<T> {
    if numbers.dtype().is_float() {
        let integer = |float: f64| {
            if float.is_nan() {
                i64::MIN
            } else {
                float as i64
            }
        };
        return map_floats(numbers, range, |float| map(integer(float)));
    }
    match numbers.as_slice::<i64>() {
        Ok(integers) => integers[range].iter().copied().map(map).collect(),
        Err(_) => scalars(numbers, range).map(|x| map(x.to_i64())).collect(),
    }
}

fn scalars(numbers: &Tensor, range: Range<usize>) -> impl Iterator<Item = Scalar> {
    let dtype = numbers.dtype();
    let bytes = &numbers.as_bytes()[dtype.bytes_for(range.start)..dtype.bytes_for(range.end)];
    (bytes.chunks_exact(dtype.bytes_for(1))).map(move |bytes| Scalar::from_le_bytes(dtype, bytes))
}

impl Keys {
    /// The table of a tensor's elements, in row-major order.
    pub fn new(keys: &Tensor) -> Result<Self> {
        ensure!(
            i32::try_from(keys.len()).is_ok(),
            Unsupported,
            "a table is limited to 2^31 keys"
        );
        let all = 0..keys.len();
        Ok(Self(match keys.dtype() {
            DType::String => Table::Strings(keys.strings()?.map(Box::from).zip(0..).collect()),
            dtype if dtype.is_float() => {
                let bits = map_floats(keys, all, ordered_bits);
                Table::Floats(bits.into_iter().zip(0..).collect())
            }
            _ => Table::of_integers(map_integers(keys, all, |key| key)),
        }))
    }

    /// The position among the keys of each element, or -1 for one that is no key.
    pub fn positions(&self, elements: &Tensor) -> Result<Vec<i32>> {
        self.positions_within(elements, 0..elements.len())
    }

    /// As [`Keys::positions`], for some of the elements.
    pub(crate) fn positions_within(
        &self,
        elements: &Tensor,
        range: Range<usize>,
    ) -> Result<Vec<i32>> {
        let has_strings = matches!(self.0, Table::Strings(_));
        ensure!(
            has_strings == (elements.dtype() == DType::String),
            InvalidModel,
            "the keys are {}, but the input is of {}",
            if has_strings { "strings" } else { "numbers" },
            elements.dtype()
        );
        let found = |position: Option<&i32>| position.copied().unwrap_or(-1);
        Ok(match &self.0 {
            Table::Strings(table) => {
                Vec::from_iter(range.map(|element| found(table.get(elements.string(element)))))
            }
            Table::Floats(table) => {
                map_floats(elements, range, |key| found(table.get(&ordered_bits(key))))
            }
            Table::Integers(table) => map_integers(elements, range, |key| found(table.get(&key))),
            Table::Dense { lowest, positions } => map_integers(elements, range, |key| {
                let slot = usize::try_from(key.wrapping_sub(*lowest) as u64);
                found(slot.ok().and_then(|slot| positions.get(slot)))
            }),
        })
    }
}

impl Table {
    fn of_integers(keys: Vec<i64>) -> Self {
        let lowest = keys.iter().copied().min().unwrap_or(0);
        let span = keys.iter().max().map_or(0, |key| key.abs_diff(lowest));
        if span >= SLOTS_PER_KEY * keys.len() as u64 {
            return Self::Integers(keys.into_iter().zip(0..).collect());
        }
        let mut positions = vec![-1; span as usize + 1];
        for (key, position) in keys.into_iter().zip(0..) {
            positions[key.abs_diff(lowest) as usize] = position;
        }
        Self::Dense { lowest, positions }
    }
}
