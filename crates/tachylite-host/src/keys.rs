//! Hash tables from strings or numbers to their positions in a list, or to other values.

use std::ops::Range;

use foldhash::HashMap;
use tachylite_ir::{DType, Result, Scalar, Tensor, ensure};

/// Integer keys are an array if that has at most so many slots for each. It is then about as large as
/// their hash table would be.
const SLOTS_PER_KEY: u64 = 4;

/// A list of keys that can be searched in constant time. Of equal keys the last is found. All NaNs
/// are equal, and so are both zeros.
pub struct Keys<Value = i32> {
    table: Table<Value>,
    /// What is found for anything that is no key.
    missing: Value,
}

enum Table<Value> {
    Strings(HashMap<Box<str>, Value>),
    Floats(HashMap<u64, Value>),
    Integers(HashMap<i64, Value>),
    /// The value of each integer from `lowest` on.
    Dense {
        lowest: i64,
        values: Vec<Value>,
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
        Self::with_values(keys, 0.., -1)
    }

    /// The position among the keys of each element, or -1 for one that is no key.
    pub fn positions(&self, elements: &Tensor) -> Result<Vec<i32>> {
        self.find(elements, 0..elements.len())
    }
}

impl<Value: Copy> Keys<Value> {
    pub(crate) fn with_values(
        keys: &Tensor,
        values: impl Iterator<Item = Value>,
        missing: Value,
    ) -> Result<Self> {
        let all = 0..keys.len();
        let table = match keys.dtype() {
            DType::String => Table::Strings(keys.strings()?.map(Box::from).zip(values).collect()),
            dtype if dtype.is_float() => {
                let bits = map_floats(keys, all, ordered_bits);
                Table::Floats(bits.into_iter().zip(values).collect())
            }
            _ => Table::of_integers(map_integers(keys, all, |key| key), values, missing),
        };
        Ok(Self { table, missing })
    }

    /// The values of some of the elements.
    pub(crate) fn find(&self, elements: &Tensor, range: Range<usize>) -> Result<Vec<Value>> {
        let has_strings = matches!(self.table, Table::Strings(_));
        ensure!(
            has_strings == (elements.dtype() == DType::String),
            InvalidModel,
            "the keys are {}, but the input is of {}",
            if has_strings { "strings" } else { "numbers" },
            elements.dtype()
        );
        let found = |value: Option<&Value>| value.copied().unwrap_or(self.missing);
        Ok(match &self.table {
            Table::Strings(table) => {
                Vec::from_iter(range.map(|element| found(table.get(elements.string(element)))))
            }
            Table::Floats(table) => {
                map_floats(elements, range, |key| found(table.get(&ordered_bits(key))))
            }
            Table::Integers(table) => map_integers(elements, range, |key| found(table.get(&key))),
            Table::Dense { lowest, values } => map_integers(elements, range, |key| {
                let slot = usize::try_from(key.wrapping_sub(*lowest) as u64);
                found(slot.ok().and_then(|slot| values.get(slot)))
            }),
        })
    }
}

impl<Value: Copy> Table<Value> {
    fn of_integers(keys: Vec<i64>, given: impl Iterator<Item = Value>, missing: Value) -> Self {
        let lowest = keys.iter().copied().min().unwrap_or(0);
        let span = keys.iter().max().map_or(0, |key| key.abs_diff(lowest));
        if span >= SLOTS_PER_KEY * keys.len() as u64 {
            return Self::Integers(keys.into_iter().zip(given).collect());
        }
        let mut values = vec![missing; span as usize + 1];
        for (key, value) in keys.into_iter().zip(given) {
            values[key.abs_diff(lowest) as usize] = value;
        }
        Self::Dense { lowest, values }
    }
}
