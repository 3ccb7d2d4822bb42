//! Sort keys: numbers of any type as unsigned words that compare in the same order, as for a radix
//! sort.

use tachylite_ir::{DType, Dim, Expr, Operand, Reduction, Result, Scalar, ScalarOp};

use super::{Sort, Sorted};
use crate::kernel::cooperative_group::Arithmetic;
use crate::kernel::{KernelContext, groups, regroup};
use crate::link::{Emitter, Id, Linked, Point};

/// An operand as rows along its last axis, to be put in order.
pub(super) struct Rows {
    pub expr: Expr,
    pub dtype: DType,
    pub count: Dim,
    pub length: Dim,
    largest_first: bool,
}

impl Rows {
    pub fn new(operand: &Operand, largest_first: bool) -> Self {
        let last = operand.shape.len() - 1;
        Self {
            expr: regroup(operand, &groups([0..last, last..last + 1])),
            dtype: operand.dtype(),
            count: operand.shape[..last].iter().product(),
            length: operand.shape[last].clone(),
            largest_first,
        }
    }

    /// The key of each of a point's components.
    pub fn key<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>) -> Vec<Id> {
        let key = |value| key_of(emitter, self.dtype, value, !self.largest_first);
        emitter
            .read(&self.expr, point)
            .into_iter()
            .flat_map(key)
            .collect()
    }

    pub fn sort(&self, context: KernelContext, wanted: &Dim) -> Result<(Vec<Linked>, Sorted)> {
        let sort = Sort {
            rows: self.count.clone(),
            length: self.length.clone(),
            wanted: wanted.clone(),
            key_words: key_words(self.dtype),
        };
        sort.link(context, |emitter, point| self.key(emitter, point))
    }
}

/// The words of the key of a number of this type.
pub(super) fn key_words(dtype: DType) -> usize {
    dtype.bits().div_ceil(32)
}

/// A number's key, most significant word first, for an ascending or a descending sort. The two
/// zeros have one key, and NaN is above every number.
fn key_of(emitter: &Emitter, dtype: DType, value: Id, ascending: bool) -> Vec<Id> {
    use ScalarOp::{And, Equal, Less, Min, Not, Or, Xor};
    const SIGN: u32 = 1 << 31;
    let word = |bits: u32| emitter.constant(Scalar::from(bits));
    let apply = |op, left, right| emitter.apply(op, DType::U32, &[left, right]);
    let select =
        |condition, chosen, otherwise| emitter.select(DType::U32, condition, chosen, otherwise);

    // A prologue may have carried a 16-bit float in more bits than it has.
    let value = emitter.cast(value, dtype, dtype);
    let mut words = Arithmetic::of(Reduction::Max, dtype).pack(emitter, &[value]);
    words.reverse();
    if dtype.is_signed_integer() {
        words[0] = apply(Xor, words[0], word(SIGN));
    } else if dtype.is_float() {
        let infinity = if dtype == DType::F64 {
            0x7ff0_0000
        } else {
            0x7f80_0000
        };
        let has_low_bits = words
            .get(1)
            .map_or(word(0), |&low| apply(Min, low, word(1)));
        let magnitude = apply(Or, apply(And, words[0], word(!SIGN)), has_low_bits);
        let (is_zero, is_nan) = (
            apply(Equal, magnitude, word(0)),
            apply(Less, word(infinity), magnitude),
        );
        let flip = select(apply(Less, words[0], word(SIGN)), word(0), word(u32::MAX));
        let flip = select(is_zero, word(0), flip);
        words[0] = apply(Or, words[0], word(SIGN));
        for part in &mut words {
            *part = select(is_nan, word(u32::MAX), apply(Xor, *part, flip));
        }
    }
    let reverse = |part| {
        if ascending {
            part
        } else {
            emitter.apply(Not, DType::U32, &[part])
        }
    };
    words.into_iter().map(reverse).collect()
}
