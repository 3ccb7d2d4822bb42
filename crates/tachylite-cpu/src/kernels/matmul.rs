//! Matmul as a contraction, and the steps that convolution shares with it.

use tachylite_ir::{DType, Expr, Op, Result, Scalar, element_count};

use super::binder::Binder;
use super::contraction::{Contraction, Weights};
use super::gemm::{self, PendingInput, input_words};
use super::{elementwise, pairwise};
use crate::base::axis::Axis;
use crate::base::view::{Access, Grouping};
use crate::base::window::{Window, Windowed};
use crate::elements::ComputeType;
use crate::microkernels::{GemmConfig, Term};
use crate::weights::is_exact_in_floats;

fn compute_type(binder: &Binder<'_>) -> ComputeType {
    ComputeType::of(binder.fused.operands[0].dtype())
}

/// For fewer rows than this, turning decompressed weights into `bf16` takes longer than it saves.
const MIN_PAIRED_ROWS: usize = 24;

/// The microkernel for a sum of so many terms, if there is one.
pub fn choose_gemm(binder: &Binder<'_>, terms: usize) -> Option<GemmConfig> {
    let (gemms, dtype) = (
        binder.microkernels.gemms(),
        binder.fused.operands[0].dtype(),
    );
    let right = binder.operand_shape(1).ok()?;
    match binder.weight {
        // Compressed weights suit any microkernel for floats, so the rows decide.
        Some(_) if binder.compression.is_some() => {
            let matrices = element_count(&right[..right.len() - 2]);
            let rows = element_count(&binder.shape[..binder.shape.len() - 1]) / matrices;
            Some(gemms.for_floats(if rows < MIN_PAIRED_ROWS {
                DType::F32
            } else {
                dtype
            }))
        }
        Some((_, format)) => Some(format.gemm(binder.microkernels)),
        None if is_exact_in_floats(binder.fused, terms) => Some(gemms.for_floats(DType::F32)),
        None if compute_type(binder) != ComputeType::F32 => None,
        None => Some(match binder.fused.anchor {
            Some(Op::Conv(_)) => gemms.for_rows_of(dtype, right[right.len() - 1]),
            _ => gemms.for_rows_of(dtype, terms),
        }),
    }
}

pub fn input<'a>(
    binder: &mut Binder<'a>,
    config: Option<GemmConfig>,
    suits: impl Fn(&Access) -> bool,
) -> Result<(Access, Option<PendingInput<'a>>)> {
    match config {
        Some(config) => input_words(binder, config, suits),
        None => Ok((
            binder.operand_as(0, pairwise::operand_type(binder), suits)?,
            None,
        )),
    }
}

pub fn weights(
    binder: &mut Binder<'_>,
    config: Option<GemmConfig>,
    grouping: &Grouping,
) -> Result<Weights> {
    let access = match (binder.weight, config) {
        (Some((place, _)), _) => return Ok(Weights::Packed(place)),
        // The driver packs the weights, which it can do from floats in any layout.
        (None, Some(_)) if compute_type(binder) == ComputeType::F32 => {
            binder.operand(1, |_| true)?
        }
        (None, Some(_)) => binder.stage(1, DType::F32)?,
        (None, None) => binder.operand_as(1, pairwise::operand_type(binder), |_| true)?,
    };
    Ok(Weights::Unpacked(access.view(grouping)))
}

/// The microkernel for a matmul of two computed matrices of narrow integers. It must read its
/// operands as they come, with none of the corrections that packing weights prepares.
fn integer_gemm(binder: &Binder<'_>) -> Option<GemmConfig> {
    let (gemms, dtypes) = (
        binder.microkernels.gemms(),
        [0, 1].map(|at| binder.fused.operands[at].dtype()),
    );
    let is_narrow = |dtype: &DType| matches!(dtype, DType::U8 | DType::I8 | DType::I16);
    if binder.weight.is_some()
        || binder.anchor_dtype() != DType::I32
        || !dtypes.iter().all(is_narrow)
    {
        return None;
    }
    let choices = [dtypes, [DType::I16; 2]].map(|dtypes| gemms.choose(dtypes, DType::I32));
    (choices.into_iter().flatten())
        .find(|config| !config.is_shifted && !config.spec.saturates && !config.spec.needs_packing())
}

/// A copy of the second operand in which each column is whole words, filled up with zeros.
fn weights_in_words(binder: &mut Binder<'_>, config: GemmConfig) -> Result<Weights> {
    let (dtype, per_word) = (config.spec.rhs, config.spec.per_word());
    let mut shape = binder.operand_shape(1)?;
    let (rank, depth) = (shape.len(), shape[shape.len() - 2]);
    let (mut stored, padded) = (shape.clone(), depth.next_multiple_of(per_word));
    (stored[rank - 2], stored[rank - 1]) = (shape[rank - 1], padded);
    let mut copy = binder.temporary(dtype, &stored);
    stored[rank - 1] /= per_word;
    let mut words = Access::contiguous(copy.place, DType::I32, &stored);
    copy.axes.swap(rank - 2, rank - 1);
    words.axes.swap(rank - 2, rank - 1);

    copy.axes[rank - 2] = Axis::linear(depth, 1);
    binder.write_operand(1, copy.clone())?;
    let mut zero = Expr::default();
    zero.constant(Scalar::from_i64(dtype, 0));
    (copy.offset, shape[rank - 2]) = (depth as isize, padded - depth);
    copy.axes[rank - 2] = Axis::linear(padded - depth, 1);
    elementwise::write(binder, &zero, &shape, copy)?;
    Ok(Weights::Unpacked(words.view(&Grouping::by_last_axis(rank))))
}

/// Adds the launch of a contraction: a GEMM if there is a microkernel for its types.
pub fn contract(binder: &mut Binder<'_>, contraction: Contraction) -> Result<()> {
    match contraction.config {
        Some(config) => gemm::bind(binder, contraction, config),
        None => pairwise::bind(binder, contraction, Term::Product),
    }
}

pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    let (last, right_rank) = (binder.shape.len() - 1, binder.fused.operands[1].shape.len());
    if binder.shape[last] == 1 && compute_type(binder) == ComputeType::F32 {
        return bind_single_column(binder);
    }
    let (integers, depth) = (integer_gemm(binder), binder.operand_shape(0)?[last]);
    let config = integers.or_else(|| choose_gemm(binder, depth));
    let (left, pending) = input(binder, config, |access| access.axes[last].is_dense())?;
    pending.map_or(Ok(()), |pending| pending.write(binder))?;
    // When there is one matrix on the right, the batch is only more rows.
    let first_row = right_rank - 2;
    let window = Window::over_rows(&left.join(first_row..last));
    let contraction = Contraction {
        input: Windowed {
            place: left.place,
            offset: left.offset,
            window,
        },
        batch: left.join(0..first_row),
        grouped: false,
        depth: left.axes[last].len(),
        columns: binder.shape[last],
        first_column: last,
        weights: match integers {
            Some(config) => weights_in_words(binder, config)?,
            None => weights(binder, config, &Grouping::by_last_axis(right_rank))?,
        },
        config,
    };
    contract(binder, contraction)
}

/// A matmul whose right side is one column would use one lane of each vector. Its transpose, a row
/// times a matrix, has the same results in the same order.
fn bind_single_column(binder: &mut Binder<'_>) -> Result<()> {
    let (last, batch_axes) = (
        binder.shape.len() - 1,
        binder.fused.operands[1].shape.len() - 2,
    );
    let matrix = binder.operand(0, |_| true)?.view(&Grouping {
        rows: (0..batch_axes).chain([last]).collect(),
        columns: (batch_axes..last).collect(),
    });
    let column = binder.native_operand(1, |access| access.axes[batch_axes].is_dense())?;
    let contraction = Contraction {
        input: Windowed {
            place: column.place,
            offset: column.offset,
            window: Window::new(Vec::new()),
        },
        batch: column.join(0..batch_axes),
        grouped: false,
        depth: column.axes[batch_axes].len(),
        columns: matrix.columns.len(),
        weights: Weights::Unpacked(matrix),
        first_column: batch_axes,
        config: Some(binder.microkernels.gemms().for_floats(DType::F32)),
    };
    contract(binder, contraction)
}
