//! Embedding lookups in quantised tables, which need never be dequantised or unpacked whole.

use tachylite_ir::ScalarOp::{Add, And, Cast, Div, Less, Max, Mul, Select, ShiftRight, Sub, Xor};
use tachylite_ir::{
    Blockwise, Constant, Contents, DType, Dim, Op, Quantized, Result, Slice, ValueId,
};

use crate::fold::SMALL;
use crate::lazy::LazyOps;
use crate::quantized::to_quantized;
use crate::rewrite::{Rewriter, Rewritten, Rule, need};

pub(super) const RULES: &[Rule] = &[gather_quantized, gather_packed, slice_quantized];

/// A gather from a large constant.
struct Lookup {
    table: Constant,
    axis: usize,
    indices: ValueId,
}

impl Lookup {
    fn find(rewriter: &Rewriter<'_>, value: ValueId) -> Option<Self> {
        let (&Op::Gather { axis }, [table, indices]) = rewriter.parts(value)? else {
            return None;
        };
        let Op::Literal(table) = rewriter.op(table) else {
            return None;
        };
        (table.count() > SMALL).then(|| Self {
            table: table.clone(),
            axis,
            indices,
        })
    }

    /// The same lookup in another table.
    fn in_table(&self, rewriter: &mut Rewriter<'_>, table: &Constant) -> Result<ValueId> {
        let table = rewriter.literal(table)?;
        rewriter.emit(Op::Gather { axis: self.axis }, &[table, self.indices])
    }

    /// The scale or zero point of each element that a vector of indices gathers, as `f32`.
    fn parameters(&self, rewriter: &mut Rewriter<'_>, all: &Blockwise) -> Result<ValueId> {
        let (axis, Blockwise { values, block }) = (self.axis, all);
        let shape = (self.table.ty().shape).with(axis, rewriter.shape(self.indices).count());
        let mut taken = rewriter.literal(values)?;
        if values.shape()[axis] > 1 {
            let blocks = self.blocks_of_indices(rewriter, block[axis])?;
            taken = rewriter.emit(Op::Gather { axis }, &[taken, blocks])?;
        }
        taken = rewriter.cast(taken, DType::F32)?;
        for other in (0..shape.len()).filter(|&other| other != axis) {
            if values.shape()[other] > 1 && block[other] > 1 {
                taken = repeat_interleave(rewriter, taken, other, block[other], &shape[other])?;
            }
        }
        rewriter.broadcast(taken, &shape)
    }

    fn blocks_of_indices(&self, rewriter: &mut Rewriter<'_>, length: usize) -> Result<ValueId> {
        if length == 1 {
            return Ok(self.indices);
        }
        let (indices, size) = (self.indices, self.table.shape()[self.axis]);
        let is_negative = rewriter.with_scalar(Less, indices, 0.0)?;
        let from_end = rewriter.with_scalar(Add, indices, size as f64)?;
        let from_end = rewriter.with_scalar(Max, from_end, 0.0)?;
        let positions = rewriter.emit(Select, &[is_negative, from_end, indices])?;
        rewriter.with_scalar(Div, positions, length as f64)
    }
}

/// The first `size` positions of an axis whose every element is repeated.
fn repeat_interleave(
    rewriter: &mut Rewriter<'_>,
    value: ValueId,
    axis: usize,
    copies: usize,
    size: &Dim,
) -> Result<ValueId> {
    let shape = rewriter.shape(value);
    let mut split = shape.clone();
    split.0.insert(axis + 1, Dim::ONE);
    let once = rewriter.reshape(value, &split)?;
    let repeated = rewriter.broadcast(once, &split.with(axis + 1, copies))?;
    let merged = rewriter.reshape(repeated, &shape.with(axis, &shape[axis] * copies))?;
    let first = Slice::run(axis, Dim::ZERO, size.clone());
    rewriter.emit(Op::Slice(first), &[merged])
}

/// Gathers codes, scales and zero points, and dequantises only those.
fn gather_quantized(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some(mut lookup) = Lookup::find(rewriter, value));
    need!(let Some(quantized) = to_quantized(&lookup.table));
    // A cast that is done afterwards keeps the rounding before it.
    if let Contents::Lazy { op, inputs } = lookup.table.contents()
        && matches!(op, Op::Elementwise(Cast(_)))
    {
        let rows = lookup.in_table(rewriter, &inputs[0])?;
        return rewriter.emit(op.clone(), &[rows]).map(Some);
    }
    let count = rewriter.shape(lookup.indices).count();
    lookup.indices = rewriter.reshape(lookup.indices, &[count])?;
    // The codes come last, so that the arithmetic is the epilogue of their kernel.
    let zero_points = lookup.parameters(rewriter, quantized.zero_points())?;
    let scales = lookup.parameters(rewriter, quantized.scales())?;
    let codes = lookup.in_table(rewriter, quantized.codes())?;
    let mut rows = rewriter.cast(codes, DType::F32)?;
    for (op, parameters) in [(Sub, zero_points), (Mul, scales)] {
        rows = rewriter.emit(op, &[rows, parameters])?;
    }
    let rows = rewriter.cast(rows, quantized.dtype())?;
    rewriter.reshape(rows, &rewriter.shape(value)).map(Some)
}

/// Gathers bytes, and unpacks only those, if each row is whole bytes.
fn gather_packed(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some(lookup) = Lookup::find(rewriter, value));
    need!(let Some((bytes, bits)) = rows_of_bytes(&lookup.table, lookup.axis)?);
    let rows = lookup.in_table(rewriter, &bytes)?;

    // Each position in a byte is unpacked by itself, so that kernels read long runs.
    let count = rewriter.shape(rows).count();
    let rows = rewriter.reshape(rows, &[count, Dim::ONE])?;
    let (dtype, sign_bit) = (lookup.table.dtype(), f64::from(1 << (bits - 1)));
    let mut planes = Vec::new();
    for shift in (0..8).step_by(bits as usize) {
        let mut field = rows;
        if shift > 0 {
            field = rewriter.with_scalar(ShiftRight, field, f64::from(shift))?;
        }
        if shift + bits < 8 {
            field = rewriter.with_scalar(And, field, f64::from((1 << bits) - 1))?;
        }
        field = rewriter.cast(field, dtype)?;
        if dtype == DType::I8 {
            let biased = rewriter.with_scalar(Xor, field, sign_bit)?;
            field = rewriter.with_scalar(Sub, biased, sign_bit)?;
        }
        planes.push(field);
    }
    let integers = rewriter.emit(Op::Concat { axis: 1 }, &planes)?;
    rewriter.reshape(integers, &rewriter.shape(value)).map(Some)
}

/// A lookup at known indices has become a slice, which moves into the codes, scales and zero points.
fn slice_quantized(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((op @ Op::Slice(slice), [table])) = rewriter.parts(value));
    need!(let Op::Literal(table) = rewriter.op(table));
    need!(let Some(whole) = table.as_quantized());
    need!(table.count() > SMALL && op.symbols().is_empty());
    need!(let Some(part) = to_quantized(&table.then(op.clone())?));
    let codes = match rows_of_bytes(whole.codes(), slice.axis)? {
        Some((bytes, bits)) => {
            let (dtype, shape) = (part.codes().dtype(), part.codes().shape().to_vec());
            Constant::packed(dtype, shape, bits, bytes.then(op.clone())?)?
        }
        None => part.codes().clone(),
    };
    let (scales, zero_points) = (part.scales().clone(), part.zero_points().clone());
    let part = Quantized::new(part.dtype(), codes, scales, zero_points)?;
    rewriter.literal(&Constant::quantized(part)?).map(Some)
}

/// The bytes of packed codes and the bits of each code, if each position of `axis` is whole bytes.
/// The bytes have the codes' axes up to that one, and then one more.
fn rows_of_bytes(codes: &Constant, axis: usize) -> Result<Option<(Constant, u32)>> {
    need!(let &Contents::Packed { bits, ref bytes } = codes.contents());
    let (outer, inner) = codes.shape().split_at(axis + 1);
    let (row, per_byte) = (inner.iter().product::<usize>(), 8 / bits as usize);
    need!(row.is_multiple_of(per_byte));
    let bytes = bytes.reshape(&[outer, &[row / per_byte]].concat())?;
    Ok(Some((bytes, bits)))
}
