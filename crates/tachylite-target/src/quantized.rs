//! Reading the parts of a quantised `[K, N]` weight where they lie, for a target to pack them.
//!
//! Views and concatenated columns become tables of offsets. Only a part that is computed, such as
//! the codes that `--precision int4` rounds from floats, goes to the evaluator that a target passes.

use std::ops::Range;

use bytes::Bytes;
use half::{bf16, f16};
use tachylite_ir::{Blockwise, Constant, Contents, DType, Result, Sizes, Tensor};

/// Computes a lazy constant.
pub type Evaluator = fn(&Constant) -> Result<Tensor>;

/// A matrix that is stored as one or more side by side.
struct Matrix {
    parts: Vec<Part>,
    /// The part that has each column, and the offset of the column's first element there.
    columns: Vec<(usize, i64)>,
}

struct Part {
    bytes: Bytes,
    dtype: DType,
    /// The stored width of an integer.
    bits: usize,
    /// What each row adds to an offset.
    rows: Vec<i64>,
    /// Whether a column's elements are consecutive.
    is_column_major: bool,
}

impl Matrix {
    /// The given rows of a constant.
    fn new(
        constant: &Constant,
        rows: impl Iterator<Item = usize> + Clone,
        evaluate: Evaluator,
    ) -> Result<Self> {
        let stored = |constant: &Constant| match constant.contents() {
            Contents::Stored(bytes) => Ok(bytes.clone()),
            _ => evaluate(constant).map(|tensor| tensor.shared_bytes()),
        };
        let (mut parts, mut columns) = (Vec::new(), Vec::new());
        for part in constant.side_by_side() {
            let (base, layout) = part.beneath_views();
            let along = |axis: usize| layout.regroup(&[[axis]]).evaluate(&Sizes::default());
            let (down, across) = (along(0)?, along(1)?);
            let offsets = (0..part.shape()[1] as i64).map(|column| across.offset_of(column));
            columns.extend(offsets.map(|offset| (parts.len(), offset)));
            let (bytes, bits) = match base.contents() {
                Contents::Packed { bits, bytes } => (stored(bytes)?, *bits as usize),
                _ => (stored(base)?, base.dtype().bits()),
            };
            let rows = (rows.clone()).map(|row| down.offset_of(row as i64) - down.offset);
            let rows = Vec::from_iter(rows);
            parts.push(Part {
                bytes,
                dtype: base.dtype(),
                bits,
                is_column_major: rows.iter().copied().eq(0..rows.len() as i64),
                rows,
            });
        }
        Ok(Self { parts, columns })
    }
}

impl Part {
    /// An integer of at most 8 bits, extended to a byte.
    #[inline]
    fn byte(&self, offset: usize) -> u8 {
        let (start, unused) = (offset * self.bits, 8 - self.bits);
        let at_top = self.bytes[start / 8] << (unused - start % 8);
        match self.dtype {
            DType::I8 => (at_top as i8 >> unused) as u8,
            _ => at_top >> unused,
        }
    }

    #[inline]
    fn float(&self, offset: usize) -> f32 {
        let pair = || self.bytes.as_chunks().0[offset];
        match self.dtype {
            DType::F32 => f32::from_le_bytes(self.bytes.as_chunks().0[offset]),
            DType::F16 => f16::from_le_bytes(pair()).into(),
            DType::BF16 => bf16::from_le_bytes(pair()).into(),
            DType::I16 => i16::from_le_bytes(pair()).into(),
            DType::U16 => u16::from_le_bytes(pair()).into(),
            DType::I8 => (self.byte(offset) as i8).into(),
            _ => self.byte(offset).into(),
        }
    }
}

/// Reads the codes of a quantised matrix as 32-bit words of consecutive rows, the first lowest.
pub struct CodeReader {
    matrix: Matrix,
    bits: usize,
    offset: u8,
}

impl CodeReader {
    /// Each field of a word will have `bits` bits, 4 or 8, and hold the low bits of `code + offset`.
    pub fn new(codes: &Constant, bits: usize, offset: u8, evaluate: Evaluator) -> Result<Self> {
        Ok(Self {
            matrix: Matrix::new(codes, 0..codes.shape()[0], evaluate)?,
            bits,
            offset,
        })
    }

    /// Reads some rows of a column, which must just fill `words`.
    #[inline]
    pub fn read(&self, column: usize, rows: Range<usize>, words: &mut [u32]) {
        let (part, top) = self.matrix.columns[column];
        let (part, bits) = (&self.matrix.parts[part], self.bits);
        let mask = u32::MAX >> (32 - bits);
        let start = (top as usize + rows.start) * bits;
        if part.is_column_major && part.bits == bits && start.is_multiple_of(8) {
            // The words are the stored ones. Adding to all fields at once, with their top bits kept
            // out of the sum, carries nothing from one into the next.
            let lowest = u32::MAX / mask;
            let (offsets, tops) = (
                lowest * (u32::from(self.offset) & mask),
                lowest << (bits - 1),
            );
            let stored = part.bytes[start / 8..][..size_of_val(words)].as_chunks().0;
            for (word, &stored) in words.iter_mut().zip(stored) {
                let codes = u32::from_le_bytes(stored);
                *word = ((codes & !tops) + (offsets & !tops)) ^ ((codes ^ offsets) & tops);
            }
            return;
        }
        for (word, rows) in words.iter_mut().zip(part.rows[rows].chunks(32 / bits)) {
            let field = |row: &i64| part.byte((top + row) as usize).wrapping_add(self.offset);
            let fields = rows.iter().rev().map(|row| u32::from(field(row)) & mask);
            *word = fields.fold(0, |word, field| word << bits | field);
        }
    }
}

/// Reads the scales or the zero points of a quantised matrix, for a target's own blocks of rows.
pub struct ParameterReader(Matrix);

impl ParameterReader {
    /// `shape` is the matrix's. The values must not change within a block of `block_rows`.
    pub fn new(
        Blockwise { values, block }: &Blockwise,
        shape: [usize; 2],
        block_rows: usize,
        evaluate: Evaluator,
    ) -> Result<Self> {
        let rows = (0..shape[0]).step_by(block_rows).map(|row| row / block[0]);
        let mut matrix = Matrix::new(values, rows, evaluate)?;
        let columns = (0..shape[1]).map(|column| matrix.columns[column / block[1]]);
        matrix.columns = columns.collect();
        Ok(Self(matrix))
    }

    /// The value for a block of a column.
    #[inline]
    pub fn get(&self, column: usize, block: usize) -> f32 {
        let (part, top) = self.0.columns[column];
        let part = &self.0.parts[part];
        part.float((top + part.rows[block]) as usize)
    }
}
