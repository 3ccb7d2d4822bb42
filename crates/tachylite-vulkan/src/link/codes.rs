//! Dequantisation by magic numbers: a code that is masked into the mantissa of a power of two makes
//! that power plus the code, with no conversion. One subtraction then takes off the power and the
//! zero point together. In `f16` each instruction serves two codes, 16 bits apart.

use half::f16;
use rspirv::dr::Operand;
use rspirv::spirv::{Capability, Op};
use tachylite_ir::{DType, ScalarOp};

use super::{Emitter, Id};

/// Where a code lies in a word.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub word: Id,
    pub offset: usize,
    pub bits: usize,
}

impl Emitter<'_> {
    /// `code - zero` as an `f32`. A whole zero point can be added to the power without rounding.
    pub fn centred_code(&self, field: Field, zero: Id, is_whole: bool) -> Id {
        let (word, offset) = self.in_low_bits(field, 16);
        let power = (1 << (f32::MANTISSA_DIGITS as usize - 1 - offset)) as f32;
        let bits = self.with_magic(word, ((1 << field.bits) - 1) << offset, power.to_bits());
        let float = self.op(Op::Bitcast, self.ty(DType::F32), &[bits]);
        let apply = |op, left, right| self.apply(op, DType::F32, &[left, right]);
        let power = self.constant(power.into());
        match is_whole {
            true => apply(ScalarOp::Sub, float, apply(ScalarOp::Add, power, zero)),
            false => apply(ScalarOp::Sub, apply(ScalarOp::Sub, float, power), zero),
        }
    }

    /// `(code - zero) * scale` as a word of two `f16`, for a field and the one 16 bits above it. The
    /// zero point is whole. It and the scale are the `f16` in one `half` of their words.
    pub fn dequantize_pair(&self, field: Field, [zeros, scales]: [Id; 2], half: usize) -> Id {
        self.require(Capability::Float16);
        let float = self.declare(Op::TypeFloat, None, vec![Operand::LiteralBit32(16)]);
        let pair_type = self.vector_type(float, 2);
        let pair = |word| self.op(Op::Bitcast, pair_type, &[word]);
        let twice = |word| {
            let chosen = self.flatten(pair(word), pair_type)[half];
            self.op(Op::CompositeConstruct, pair_type, &[chosen; 2])
        };
        let apply = |opcode, left, right| {
            let result = self.op(opcode, pair_type, &[left, right]);
            self.forbid_contraction(result);
            result
        };
        let (word, offset) = self.in_low_bits(field, 8);
        let power = f16::from_f32((1 << (f16::MANTISSA_DIGITS as usize - 1 - offset)) as f32);
        let in_both = |bits: u32| bits * 0x1_0001;
        let powers = in_both(power.to_bits().into());
        let floats = self.with_magic(word, in_both(((1 << field.bits) - 1) << offset), powers);
        let origins = apply(Op::FAdd, pair(self.word(powers)), twice(zeros));
        let centred = apply(Op::FSub, pair(floats), origins);
        let weights = apply(Op::FMul, centred, twice(scales));
        self.op(Op::Bitcast, self.word_type(), &[weights])
    }

    /// The word, shifted so that the field is within its lowest bits, and the field's offset then.
    /// The fields of a word share their shifts.
    fn in_low_bits(&self, Field { word, offset, .. }: Field, bits: usize) -> (Id, usize) {
        let operands = [word, self.word((offset - offset % bits) as u32)];
        let shifted = self.op(Op::ShiftRightLogical, self.word_type(), &operands);
        (shifted, offset % bits)
    }

    /// `word & mask | magic`. That is one instruction if only one of the two is an immediate.
    fn with_magic(&self, word: Id, mask: u32, magic: u32) -> Id {
        let ty = self.word_type();
        let masked = self.op(Op::BitwiseAnd, ty, &[word, self.word(mask)]);
        let magic = self.opaque_word(self.word(magic));
        self.op(Op::BitwiseOr, ty, &[masked, magic])
    }
}
