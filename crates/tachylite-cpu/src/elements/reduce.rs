//! Reductions and prefix scans over a block, for every element type.

use std::slice;

use tachylite_ir::{DType, Reduction, ScalarOp};

use super::compute_type::{ComputeType, with_numbers};
use super::{Number, apply};
use crate::base::matrix::{AnyMatrixPtr, Extent};
use crate::microkernels::Microkernels;

/// Brings values that were combined in their compute type back to what `dtype` holds.
///
/// # Safety
/// The matrix must hold the extent in that compute type.
unsafe fn narrow(
    microkernels: &dyn Microkernels,
    dtype: DType,
    values: AnyMatrixPtr,
    extent: Extent,
) {
    if !ComputeType::holds_all(dtype) {
        let cast = (ScalarOp::Cast(dtype), ComputeType::of(dtype).dtype());
        // SAFETY: the cast keeps the compute type.
        unsafe { apply(microkernels, cast, [values; 3], values, extent) };
    }
}

/// Reduces each row to one of `results`. A mean is taken as a sum.
///
/// # Safety
/// The matrix must hold the extent, which has columns, in the compute type of `dtype`. `results`
/// must have such a value for each row, apart from the matrix.
pub unsafe fn reduce_rows(
    microkernels: &dyn Microkernels,
    (reduction, dtype): (Reduction, DType),
    values: AnyMatrixPtr,
    results: AnyMatrixPtr,
    extent: Extent,
) {
    // SAFETY: each arm uses the compute type.
    unsafe {
        if ComputeType::of(dtype) == ComputeType::F32 {
            return microkernels.reduce_rows(
                reduction,
                values.cast(),
                results.start.cast(),
                extent,
            );
        }
        let matrices = [values, results];
        match ComputeType::of(dtype) {
            ComputeType::F64 => fold_rows::<f64, 8>(microkernels, reduction, matrices, extent),
            ComputeType::I32 => fold_rows::<i32, 1>(microkernels, reduction, matrices, extent),
            _ if dtype == DType::U64 => {
                fold_rows::<u64, 1>(microkernels, reduction, matrices, extent)
            }
            _ => fold_rows::<i64, 1>(microkernels, reduction, matrices, extent),
        }
        narrow(microkernels, dtype, results, Extent::new(1, extent.rows));
    }
}

/// The compiler cuts a chain of integers into lanes itself, but keeps the order of floats.
///
/// # Safety
/// As for [`reduce_rows`], with values of `N`.
unsafe fn fold_rows<N: Number, const CHAINS: usize>(
    microkernels: &dyn Microkernels,
    reduction: Reduction,
    [values, results]: [AnyMatrixPtr; 2],
    extent: Extent,
) {
    #[inline(always)]
    fn fold<N: Number, const CHAINS: usize>(reduction: Reduction, row: &[N]) -> N {
        let (groups, mut rest) = row.as_chunks::<CHAINS>();
        let mut result = row[0];
        if let [first, groups @ ..] = groups {
            let mut chains = *first;
            for group in groups {
                for (chain, &value) in chains.iter_mut().zip(group) {
                    *chain = chain.combine(reduction, value);
                }
            }
            result = chains[0];
            for &chain in &chains[1..] {
                result = result.combine(reduction, chain);
            }
        } else {
            rest = &rest[1..];
        }
        for &value in rest {
            result = result.combine(reduction, value);
        }
        result
    }

    // SAFETY: there is a result for each row.
    let results = unsafe { slice::from_raw_parts_mut(results.start.cast::<N>(), extent.rows) };
    microkernels.autovectorizer().run(
        results,
        #[inline(always)]
        move |results| {
            for (row, result) in results.iter_mut().enumerate() {
                // SAFETY: the row is within the extent.
                let row =
                    unsafe { slice::from_raw_parts(values.cast().at(row, 0), extent.columns) };
                // Each gets a loop without a choice in it.
                *result = match reduction {
                    Reduction::Sum | Reduction::Mean => fold::<N, CHAINS>(Reduction::Sum, row),
                    Reduction::Product => fold::<N, CHAINS>(Reduction::Product, row),
                    Reduction::Min => fold::<N, CHAINS>(Reduction::Min, row),
                    Reduction::Max => fold::<N, CHAINS>(Reduction::Max, row),
                };
            }
        },
    );
}

/// One block of a prefix scan along some lines, which are the block's rows or its columns.
pub struct ScanBlock {
    pub reduction: Reduction,
    pub downwards: bool,
    /// Whether the lines start in this block.
    pub is_first: bool,
    /// Room for each line's running value, which goes from block to block.
    pub running: *mut u64,
    pub input: AnyMatrixPtr,
    pub output: AnyMatrixPtr,
    pub extent: Extent,
}

impl ScanBlock {
    /// # Safety
    /// The matrices must be apart, and hold the extent in the compute type of `dtype`. It must not
    /// be empty.
    pub unsafe fn run(&self, microkernels: &dyn Microkernels, dtype: DType) {
        // SAFETY: the contract is the same.
        unsafe {
            with_numbers!(dtype, scan(self, microkernels));
            narrow(microkernels, dtype, self.output, self.extent);
        }
    }
}

/// # Safety
/// As for [`ScanBlock::run`], with values of `N`.
unsafe fn scan<N: Number>(block: &ScanBlock, microkernels: &dyn Microkernels) {
    #[inline(always)]
    fn step<N: Number>(reduction: Reduction, running: &mut N::Running, value: N) -> N {
        *running = running.combine(reduction, value.into_running());
        N::from_running(*running)
    }

    let (Extent { rows, columns }, reduction) = (block.extent, block.reduction);
    let lines = if block.downwards { columns } else { rows };
    // SAFETY: no running value is wider than the room for one.
    let running = unsafe { slice::from_raw_parts_mut(block.running.cast::<N::Running>(), lines) };
    for row in 0..rows {
        // SAFETY: the row is within the extent, and the matrices are apart.
        let (mut input, mut output) = unsafe {
            (
                slice::from_raw_parts(block.input.cast::<N>().at(row, 0), columns),
                slice::from_raw_parts_mut(block.output.cast::<N>().at(row, 0), columns),
            )
        };
        // Sums, which are nearly all scans, get loops without a choice in them.
        if !block.downwards {
            let mut line = running[row];
            if block.is_first {
                (line, output[0]) = (input[0].into_running(), input[0]);
                (input, output) = (&input[1..], &mut output[1..]);
            }
            let pairs = output.iter_mut().zip(input);
            match reduction {
                Reduction::Sum => pairs.for_each(|(y, &x)| *y = step(Reduction::Sum, &mut line, x)),
                _ => pairs.for_each(|(y, &x)| *y = step(reduction, &mut line, x)),
            }
            running[row] = line;
        } else if block.is_first && row == 0 {
            output.copy_from_slice(input);
            (running.iter_mut().zip(input)).for_each(|(line, x)| *line = x.into_running());
        } else if reduction == Reduction::Sum {
            microkernels.autovectorizer().run(
                running,
                #[inline(always)]
                move |running| {
                    for ((line, y), &x) in running.iter_mut().zip(output).zip(input) {
                        *y = step(Reduction::Sum, line, x);
                    }
                },
            );
        } else {
            for ((line, y), &x) in running.iter_mut().zip(output).zip(input) {
                *y = step(reduction, line, x);
            }
        }
    }
}
