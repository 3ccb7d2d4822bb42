//! Look-up tables: from keys to values, and from categories to one-hot vectors.

use tachylite_ir::{DType, HostContext, HostKernel, Result, Scalar, Tensor, bail, ensure};

use crate::Keys;
use crate::keys::map_integers;
use crate::spare::Spare;

/// Replaces each element by the value of its key, or by a default.
pub struct Lookup {
    /// The bits of each number, so that a look-up misses the cache once; or a position in `strings`.
    table: Keys<u64>,
    /// If the values are strings, the default and then each of them.
    strings: Option<Tensor>,
    dtype: DType,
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
        let (table, strings) = if dtype == DType::String {
            let strings = default.strings()?.chain(values.strings()?);
            let strings = Tensor::from_strings([1 + count], strings)?;
            (Keys::with_values(keys, 1.., 0)?, Some(strings))
        } else {
            let default = match Scalar::from_le_bytes(default.dtype(), default.as_bytes()) {
                float if float.dtype().is_float() => Scalar::from_f64(dtype, float.to_f64()),
                integer => Scalar::from_i64(dtype, integer.to_i64()),
            };
            let bits = Scalar::elements_of(values).map(Scalar::bits);
            (Keys::with_values(keys, bits, default.bits())?, None)
        };
        Ok(Self {
            table,
            strings,
            dtype,
        })
    }

    /// The element type of the result.
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

impl HostKernel for Lookup {
    fn name(&self) -> &str {
        "lookup"
    }

    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let found = self.table.find(&inputs[0], 0..inputs[0].len())?;
        let (dtype, shape) = (self.dtype, context.shape(0));
        let result = match (dtype, &self.strings) {
            (_, Some(strings)) => {
                Tensor::from_strings(shape, found.iter().map(|&row| strings.string(row as usize)))
            }
            (DType::I64, _) => Tensor::new(shape, bytemuck::cast_vec::<_, i64>(found)),
            (DType::F32, _) => {
                let floats = found.into_iter().map(|bits| f32::from_bits(bits as u32));
                Tensor::new(shape, Vec::from_iter(floats))
            }
            _ => {
                let low_bytes =
                    |bits: &u64| bits.to_le_bytes().into_iter().take(dtype.bytes_for(1));
                let bytes = Vec::from_iter(found.iter().flat_map(low_bytes));
                Tensor::from_bytes(dtype, shape, &bytes)
            }
        };
        Ok(vec![result?])
    }
}

/// Gives each element a row of `f32`, which is 1 at its category and 0 elsewhere.
pub struct OneHot {
    keys: Keys,
    count: usize,
    allows_unknown: bool,
    spare: Spare,
}

impl OneHot {
    /// An element that is none of the categories gets zeros if that is allowed, and else fails the run.
    pub fn new(categories: &Tensor, allows_unknown: bool) -> Result<Self> {
        Ok(Self {
            keys: Keys::new(categories)?,
            count: categories.len(),
            allows_unknown,
            spare: Spare::default(),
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
        let positions = self.keys.positions(given)?;
        if !self.allows_unknown
            && let Some(row) = positions.iter().position(|&position| position < 0)
        {
            let category = match given.dtype() {
                DType::String => format!("{:?}", given.string(row)),
                _ => map_integers(given, row..row + 1, |key| key.to_string()).concat(),
            };
            bail!(
                InvalidInput,
                "the category {category} is not among the {count} that are known"
            );
        }
        let rows = self.spare.tensor(context.shape(0), |rows| {
            for (row, position) in (0..).zip(positions).filter(|(_, position)| *position >= 0) {
                rows[row * count + position as usize] = 1.0;
            }
            Ok(())
        })?;
        Ok(vec![rows])
    }
}
