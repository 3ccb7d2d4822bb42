//! Maps as inputs and outputs, held as a vector of keys and a vector of values.

use std::sync::Arc;

use tachylite_ir::{DType, Result, Tensor, ensure};

/// A map from strings or `i64`s to elements of one type. Cheap to clone.
///
/// ```
/// use tachylite::{Map, Tensor};
///
/// let keys = Tensor::from_strings([2], ["width", "height"])?;
/// let map = Map::new(keys, Tensor::vector([4.0_f32, 3.0]))?;
/// assert_eq!(map.keys().to_strings()?, ["height", "width"]);
/// assert_eq!(map.values().as_slice::<f32>()?, [3.0, 4.0]);
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Map {
    /// The maps that a classifier gives for a batch all share these.
    pub(crate) keys: Arc<Tensor>,
    pub(crate) values: Tensor,
}

impl Map {
    /// A map from two vectors of one length, in any order. A repeated key keeps its first value.
    pub fn new(keys: Tensor, values: Tensor) -> Result<Self> {
        ensure!(
            matches!(keys.dtype(), DType::I64 | DType::String),
            InvalidInput,
            "a map's keys should be strings or i64, not {}",
            keys.dtype()
        );
        ensure!(
            keys.shape().len() == 1 && keys.shape() == values.shape(),
            InvalidInput,
            "a map's keys and values should be vectors of one length, not {:?} and {:?}",
            keys.shape(),
            values.shape()
        );
        let order = match keys.dtype() {
            DType::String => ascending(&keys.to_strings()?),
            _ => ascending(keys.as_slice::<i64>()?),
        };
        Ok(Self {
            keys: Arc::new(gather(&keys, &order)?),
            values: gather(&values, &order)?,
        })
    }

    /// The keys as a vector, in ascending order.
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// The value of each key, as a vector.
    pub fn values(&self) -> &Tensor {
        &self.values
    }
}

/// Where each distinct key first occurs, from the least key to the greatest.
fn ascending<Key: Ord>(keys: &[Key]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..keys.len());
    order.sort_by_key(|&position| &keys[position]);
    order.dedup_by_key(|position| &keys[*position]);
    order
}

fn gather(vector: &Tensor, positions: &[usize]) -> Result<Tensor> {
    let (dtype, shape) = (vector.dtype(), [positions.len()]);
    if dtype == DType::String {
        let strings = vector.to_strings()?;
        return Tensor::from_strings(shape, positions.iter().map(|&position| strings[position]));
    }
    let width = dtype.bytes_for(1);
    let element = |&position: &usize| &vector.as_bytes()[position * width..][..width];
    let bytes = Vec::from_iter(positions.iter().flat_map(element).copied());
    Tensor::from_bytes(dtype, shape, &bytes)
}
