//! Checks on a block of integer values.

use std::slice;

use tachylite_ir::{BoundCheck, Check, DType, Origin, Result, Sizes};

use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};
use crate::elements::ComputeType;
use crate::kernels::worker::Worker;
use crate::simd::autovectorizer::Autovectorizer;

/// A check at actual sizes, and the node of the model that its fault is reported for.
#[derive(Clone)]
pub struct Checker {
    check: BoundCheck,
    origin: Option<Origin>,
}

impl Checker {
    pub fn new(check: &Check, origin: Option<&Origin>, sizes: &Sizes) -> Result<Self> {
        Ok(Self {
            check: check.bind(sizes)?,
            origin: origin.cloned(),
        })
    }

    /// Reports the first value of a block that does not pass.
    ///
    /// # Safety
    /// The matrix must hold the extent in the compute type of `dtype`, an integer type.
    pub unsafe fn run(
        &self,
        worker: &Worker<'_>,
        dtype: DType,
        values: AnyMatrixPtr,
        extent: Extent,
    ) {
        let autovectorizer = worker.microkernels.autovectorizer();
        // SAFETY: integers have one of these two compute types.
        let refused = unsafe {
            match ComputeType::of(dtype) {
                ComputeType::I32 => {
                    self.first_refused::<i32>(autovectorizer, values.cast(), extent)
                }
                _ => self.first_refused::<i64>(autovectorizer, values.cast(), extent),
            }
        };
        if let Some(value) = refused {
            (worker.frame.fault).get_or_init(|| self.check.fault(value).at(self.origin.as_ref()));
        }
    }

    /// # Safety
    /// The matrix must hold the extent.
    unsafe fn first_refused<L: Copy + Into<i64>>(
        &self,
        autovectorizer: Autovectorizer,
        values: MatrixPtr<L>,
        extent: Extent,
    ) -> Option<i64> {
        let extent = extent.flattened([values.stride]);
        let admits = self.check.test();
        (0..extent.rows).find_map(|row| {
            // SAFETY: the row is within the extent.
            let row = unsafe { slice::from_raw_parts(values.at(row, 0), extent.columns) };
            let is_refused = autovectorizer.any(row, move |value| !admits(value.into()));
            let mut row = row.iter().map(|&value| value.into());
            is_refused.then(|| row.find(|&value| !admits(value)))?
        })
    }
}
