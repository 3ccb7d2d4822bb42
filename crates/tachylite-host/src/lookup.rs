//! Look-up tables: from keys to values, and from categories to one-hot vectors.

use tachylite_ir::{
    DType, HostContext, HostKernel, Result, Scalar, Tensor, TensorMut, bail, ensure,
};

use crate::Keys;
use crate::keys::map_integers;

/// Replaces each element by the value of its key, or by a default.
pub struct Lookup {
    keys: Keys,
    /// The default, and then the value of each key.
    values: Tensor,
}

impl Lookup {
    /// A table of as many keys as values. The default is one element, of the values' kind.
    pub fn new(keys: &Tensor, values: &Tensor, default: &Tensor) -> Result<Self> {
        let (dtype, count) = (values.dtype(), values.len());
        ensure!(
            keys.len() == count,
            InvalidModel,
            "there are {} keys, but {count} values",
            keys.len()
        );
        ensure!(
            default.len() == 1 && (default.dtype() == DType::String) == (dtype == DType::String),
            InvalidModel,
            "the default {default:?} is not one value of {dtype}"
        );
        let values = match dtype {
            DType::String => {
                Tensor::from_strings([1 + count], default.strings()?.chain(values.strings()?))?
            }
            _ => {
                let default = Scalar::from_le_bytes(default.dtype(), default.as_bytes());
                let default = match default.dtype().is_float() {
                    true => Scalar::from_f64(dtype, default.to_f64()),
                    false => Scalar::from_i64(dtype, default.to_i64()),
                };
                let default = &default.bits().to_le_bytes()[..dtype.bytes_for(1)];
                Tensor::from_bytes(dtype, [1 + count], &[default, values.as_bytes()].concat())?
            }
        };
        let keys = Keys::new(keys)?;
        Ok(Self { keys, values })
    }

    /// The element type of the result.
    pub fn dtype(&self) -> DType {
        self.values.dtype()
    }
}

fn copy_each<const WIDTH: usize>(from: &[u8], rows: impl Iterator<Item = usize>, to: &mut [u8]) {
    let from = from.as_chunks::<WIDTH>().0;
    for (element, row) in to.as_chunks_mut().0.iter_mut().zip(rows) {
        *element = from[row];
    }
}

impl HostKernel for Lookup {
    fn name(&self) -> &str {
        "lookup"
    }

    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let positions = self.keys.positions(&inputs[0])?.into_iter();
        let rows = positions.map(|position| (position + 1) as usize);
        if self.dtype() == DType::String {
            let strings = rows.map(|row| self.values.string(row));
            return Ok(vec![Tensor::from_strings(context.shape(0), strings)?]);
        }
        let mut result = TensorMut::zeroed(self.dtype(), context.shape(0))?;
        let (from, to) = (self.values.as_bytes(), result.as_bytes_mut());
        match self.dtype().bytes_for(1) {
            1 => copy_each::<1>(from, rows, to),
            2 => copy_each::<2>(from, rows, to),
            4 => copy_each::<4>(from, rows, to),
            _ => copy_each::<8>(from, rows, to),
        }
        Ok(vec![result.freeze()])
    }
}

/// Gives each element a row of `f32`, which is 1 at its category and 0 elsewhere.
pub struct OneHot {
    keys: Keys,
    count: usize,
    allows_unknown: bool,
}

impl OneHot {
    /// An element that is none of the categories gets zeros if that is allowed, and else fails the run.
    pub fn new(categories: &Tensor, allows_unknown: bool) -> Result<Self> {
        Ok(Self {
            keys: Keys::new(categories)?,
            count: categories.len(),
            allows_unknown,
        })
    }

    /// The length of a row.
    pub fn width(&self) -> usize {
        self.count
    }
}

impl HostKernel for OneHot {
    fn name(&self) -> &str {
        "one_hot"
    }

    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let (given, count) = (&inputs[0], self.count);
        let mut result = TensorMut::zeroed(DType::F32, context.shape(0))?;
        let rows = result.as_mut_slice::<f32>()?;
        for (row, position) in self.keys.positions(given)?.into_iter().enumerate() {
            if let Ok(position) = usize::try_from(position) {
                rows[row * count + position] = 1.0;
            } else if !self.allows_unknown {
                let category = match given.dtype() {
                    DType::String => format!("{:?}", given.string(row)),
                    _ => map_integers(given, row..row + 1, |key| key.to_string()).concat(),
                };
                bail!(
                    InvalidInput,
                    "the category {category} is not among the {count} that are known"
                );
            }
        }
        Ok(vec![result.freeze()])
    }
}
