//! Index arithmetic, written with Rust's operators and emitted as 32-bit instructions, or as 64-bit
//! ones for a kernel with a very large tensor. Coordinates that shaders see are always 32-bit.
//!
//! Arithmetic wraps, so negative strides and offsets need no special care, and one unsigned
//! comparison tests both ends of a range.

use std::ops::{Add, Div, Mul, Rem, Sub};

use rspirv::spirv::Op;
use tachylite_ir::{DType, Dim, Layout, Window, error};

use super::{Argument, Emitter, Id};

#[derive(Clone, Copy)]
pub(crate) struct Index<'e> {
    emitter: &'e Emitter<'e>,
    id: Id,
}

/// What an [`Index`] can be combined with.
pub(crate) trait ToIndex<'e>: Copy {
    fn to_index(self, emitter: &'e Emitter<'e>) -> Index<'e>;
    /// As an `i32`. A size that does not fit is an error.
    fn to_word(self, emitter: &'e Emitter<'e>) -> Id;
}

impl<'e> ToIndex<'e> for Index<'e> {
    fn to_index(self, _: &'e Emitter<'e>) -> Self {
        self
    }

    fn to_word(self, _: &'e Emitter<'e>) -> Id {
        self.id()
    }
}

impl<'e> ToIndex<'e> for usize {
    fn to_index(self, emitter: &'e Emitter<'e>) -> Index<'e> {
        emitter.index(&Dim::from(self))
    }

    fn to_word(self, emitter: &'e Emitter<'e>) -> Id {
        emitter.size(&Dim::from(self))
    }
}

impl<'e> ToIndex<'e> for &Dim {
    fn to_index(self, emitter: &'e Emitter<'e>) -> Index<'e> {
        emitter.index(self)
    }

    fn to_word(self, emitter: &'e Emitter<'e>) -> Id {
        emitter.size(self)
    }
}

impl<'e> Emitter<'e> {
    /// The value of a dim as an index.
    pub fn index(&'e self, dim: &Dim) -> Index<'e> {
        let id = match (self.index_type, dim.as_constant()) {
            (DType::I32, _) => self.size(dim),
            (_, Some(value)) => self.number(DType::I64, value),
            (_, None) => {
                let words = self.argument(Argument::WideSize(dim.clone()));
                self.op(Op::Bitcast, self.ty(DType::I64), &[words])
            }
        };
        Index { emitter: self, id }
    }

    /// The value of a dim as an `i32`: a constant, or else an argument.
    pub fn size(&self, dim: &Dim) -> Id {
        let Some(value) = dim.as_constant() else {
            return self.argument(Argument::Size(dim.clone()));
        };
        if i32::try_from(value).is_err() {
            self.fail(error!(
                Unsupported,
                "the size {value} exceeds 32-bit indexing"
            ));
        }
        self.word(value as u32)
    }

    fn divide_by_shifting(&self, dividend: Id, divisor: u64) -> [Id; 2] {
        let (ty, mask) = (
            self.ty(DType::I64),
            self.number(DType::I64, divisor as i64 - 1),
        );
        [
            self.op(
                Op::ShiftRightLogical,
                ty,
                &[dividend, self.word(divisor.ilog2())],
            ),
            self.op(Op::BitwiseAnd, ty, &[dividend, mask]),
        ]
    }

    /// The quotient and remainder of a wide index by an `i32`. NVIDIA's driver miscompiles 64-bit
    /// division of indices, so the high bits are divided in 32 and the low ones brought down singly.
    fn divide_long(&self, dividend: Id, divisor: Id) -> [Id; 2] {
        /// Enough for an index below 2^40.
        const LOW_BITS: u32 = 8;
        let (wide, word) = (self.ty(DType::I64), self.word_type());
        let op = |opcode, first, second| self.op(opcode, word, &[first, second]);
        let high = self.op(
            Op::ShiftRightLogical,
            wide,
            &[dividend, self.word(LOW_BITS)],
        );
        let [high, low] = [high, dividend].map(|part| self.op(Op::UConvert, word, &[part]));
        let mut remainder = op(Op::UMod, high, divisor);
        let mut low_quotient = self.word(0);
        for bit in (0..LOW_BITS).rev() {
            let next = op(Op::ShiftRightLogical, low, self.word(bit));
            let next = op(Op::BitwiseAnd, next, self.word(1));
            remainder = op(Op::IAdd, op(Op::IAdd, remainder, remainder), next);
            let subtracts = self.test(Op::UGreaterThanEqual, &[remainder, divisor]);
            let if_subtracts = |amount| self.select(DType::U32, subtracts, amount, self.word(0));
            remainder = op(Op::ISub, remainder, if_subtracts(divisor));
            low_quotient = op(Op::IAdd, low_quotient, if_subtracts(self.word(1 << bit)));
        }
        let [quotient, low_quotient, remainder] =
            [op(Op::UDiv, high, divisor), low_quotient, remainder]
                .map(|part| self.op(Op::UConvert, wide, &[part]));
        let quotient = self.op(Op::ShiftLeftLogical, wide, &[quotient, self.word(LOW_BITS)]);
        [
            self.op(Op::IAdd, wide, &[quotient, low_quotient]),
            remainder,
        ]
    }

    /// The element that a layout gives a coordinate.
    pub(super) fn offset(&'e self, layout: &Layout, coordinates: &[Index<'e>]) -> Index<'e> {
        let mut offset = self.index(&layout.offset);
        for (modes, coordinate) in layout.axes.iter().zip(coordinates) {
            let positions = coordinate.delinearize(modes.iter().map(|mode| &mode.size));
            for (position, mode) in positions.into_iter().zip(modes) {
                offset = offset + position * &mode.stride;
            }
        }
        offset
    }
}

impl<'e> Index<'e> {
    /// The index that an `i32` stands for.
    pub fn new(emitter: &'e Emitter<'e>, word: Id) -> Self {
        let id = emitter.cast(word, DType::I32, emitter.index_type);
        Self { emitter, id }
    }

    /// As an `i32`, which it must fit.
    pub fn id(self) -> Id {
        (self.emitter).cast(self.id, self.emitter.index_type, DType::I32)
    }

    /// The index 0, in the same kernel.
    #[must_use]
    pub fn zero(self) -> Self {
        self.emitter.index(&Dim::ZERO)
    }

    /// In the emitter's index type.
    pub(super) fn position(self) -> Id {
        self.id
    }

    /// Whether the index is at least 0 and less than `limit`.
    pub fn is_below(self, limit: &Dim) -> Id {
        let limit = self.emitter.index(limit);
        self.emitter.test(Op::ULessThan, &[self.id, limit.id])
    }

    /// The lesser of two indices that are not negative.
    #[must_use]
    pub fn min(self, limit: &Dim) -> Self {
        let emitter = self.emitter;
        let other = emitter.index(limit).id;
        let id = emitter.select(emitter.index_type, self.is_below(limit), self.id, other);
        Self { emitter, id }
    }

    /// The coordinates that have this row-major index. The outermost size is never needed, so a
    /// symbolic batch costs no division.
    pub fn delinearize<'d>(self, sizes: impl IntoIterator<Item = &'d Dim>) -> Vec<Self> {
        let sizes = Vec::from_iter(sizes);
        let mut coordinates = vec![self.zero(); sizes.len()];
        let Some(outermost) = sizes.iter().position(|&size| *size != 1) else {
            return coordinates;
        };
        coordinates[sizes.len() - 1] = self;
        for axis in (outermost + 1..sizes.len()).rev() {
            coordinates[axis - 1] = coordinates[axis] / sizes[axis];
            coordinates[axis] = coordinates[axis] % sizes[axis];
        }
        coordinates
    }

    /// Emits an operation, unless a constant operand makes it trivial.
    fn combine(self, opcode: Op, operand: impl ToIndex<'e>) -> Self {
        let emitter = self.emitter;
        let other = operand.to_index(emitter);
        let constant = |index: Self| emitter.constant_bits(index.id);
        let id = match (opcode, constant(self), constant(other)) {
            (Op::IAdd, Some(0), _) => other.id,
            (Op::IAdd | Op::ISub, _, Some(0)) | (Op::IMul | Op::UDiv, _, Some(1)) => self.id,
            // Only code that never runs divides by a size of 0.
            (Op::IMul | Op::UDiv | Op::UMod, _, Some(0))
            | (Op::IMul | Op::UDiv | Op::UMod, Some(0), _)
            | (Op::UMod, _, Some(1)) => emitter.number(emitter.index_type, 0),
            (Op::UDiv | Op::UMod, _, divisor) if emitter.index_type == DType::I64 => {
                let [quotient, remainder] = match divisor.filter(|size| size.is_power_of_two()) {
                    Some(size) => emitter.divide_by_shifting(self.id, size),
                    None => emitter.divide_long(self.id, operand.to_word(emitter)),
                };
                if opcode == Op::UDiv {
                    quotient
                } else {
                    remainder
                }
            }
            _ => emitter.op(opcode, emitter.ty(emitter.index_type), &[self.id, other.id]),
        };
        Self { emitter, id }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $opcode:ident,)*) => {$(
        impl<'e, Other: ToIndex<'e>> $operator<Other> for Index<'e> {
            type Output = Self;

            fn $method(self, other: Other) -> Self {
                self.combine(Op::$opcode, other)
            }
        }
    )*};
}

operators! {
    Add add IAdd,
    Sub sub ISub,
    Mul mul IMul,
    Div div UDiv,
    Rem rem UMod,
}

/// The largest power of two, up to `limit`, that divides `size` whatever its symbols are.
pub(crate) fn width_dividing(size: &Dim, limit: usize) -> usize {
    let powers = (0..=limit.ilog2()).map(|exponent| 1 << exponent);
    let dividing = powers.rev().find(|&width| size.is_multiple_of(width));
    dividing.unwrap_or(1)
}

/// The place of a vector: `width` neighbours along the last axis, which are evaluated together.
///
/// The first is a multiple of every power of two that divides `width`. All are in range wherever the
/// guard holds; where it does not, memory is left alone.
#[derive(Clone)]
pub(crate) struct Point<'e> {
    pub coordinates: Vec<Index<'e>>,
    pub width: usize,
    pub guard: Option<Id>,
}

impl<'e> Point<'e> {
    pub fn new(coordinates: impl Into<Vec<Index<'e>>>, width: usize) -> Self {
        Self {
            coordinates: coordinates.into(),
            width,
            guard: None,
        }
    }

    /// The same width and guard at other coordinates.
    #[must_use]
    pub fn at(&self, coordinates: impl Into<Vec<Index<'e>>>) -> Self {
        Self {
            coordinates: coordinates.into(),
            ..*self
        }
    }

    /// The coordinates of one component.
    pub fn component(&self, component: usize) -> Vec<Index<'e>> {
        let mut coordinates = self.coordinates.clone();
        if let Some(last) = coordinates.last_mut() {
            *last = *last + component;
        }
        coordinates
    }

    /// Adds to the guard that `index` is in `0..limit`.
    pub fn require_below(&mut self, index: Index<'e>, limit: &Dim) {
        let (emitter, condition) = (index.emitter, index.is_below(limit));
        let both = |guard| emitter.test(Op::LogicalAnd, &[guard, condition]);
        self.guard = Some(self.guard.map_or(condition, both));
    }

    /// As [`Point::require_below`], for a shader that covers `size` with one or more whole tiles. If
    /// they fit exactly there is nothing to check.
    pub fn require_covered(&mut self, index: Index<'e>, size: &Dim, tile: usize) {
        if !(size.is_multiple_of(tile) && size.as_constant().is_some_and(|size| size > 0)) {
            self.require_below(index, size);
        }
    }

    /// Moves the coordinate along `axis` from a window to the input under one of its taps, and guards
    /// against the padding around an input of the given size.
    pub fn apply_window(&mut self, axis: usize, window: &Window, tap: Index<'e>, size: &Dim) {
        let start = self.coordinates[axis] * window.stride - &window.padding.before;
        self.coordinates[axis] = start + tap * window.dilation;
        if window.padding.before != 0 || window.padding.after != 0 {
            self.require_below(self.coordinates[axis], size);
        }
    }

    /// Divides a hook's components into runs that are each wholly inside or outside an axis of `size`.
    ///
    /// Runs divide `factor`, which divides `size`. `tile` is as for [`Point::require_covered`].
    pub fn runs(&self, size: &Dim, factor: &Dim, tile: usize) -> Vec<Self> {
        let width = width_dividing(factor, self.width);
        let run = |first: usize| {
            let mut run = self.at(self.component(first));
            run.width = width;
            if let Some(&position) = run.coordinates.last() {
                run.require_covered(position, size, tile);
            }
            run
        };
        (0..self.width).step_by(width).map(run).collect()
    }
}
