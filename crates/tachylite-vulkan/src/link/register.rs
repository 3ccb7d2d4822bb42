//! How elements are held in registers, and packed into 32-bit words for memory.
//!
//! Integers of up to 32 bits are held in 32, extended as their sign requires; 16-bit floats are held
//! in `f32`. So only 64-bit types need anything of a device beyond storage.

use rspirv::dr::Operand;
use rspirv::spirv::{Capability, GlslStd450Op as BuiltIn, Op};
use tachylite_ir::{DType, Scalar};

use super::Emitter;
use super::writer::{Id, Writer};

impl Writer {
    pub(super) fn integer_type(&self, bits: u32) -> Id {
        let operands = [bits, 0].map(Operand::LiteralBit32);
        self.declare(Op::TypeInt, None, operands.to_vec())
    }

    pub(super) fn word_type(&self) -> Id {
        self.integer_type(32)
    }

    pub(super) fn vector_type(&self, element: Id, count: usize) -> Id {
        let operands = vec![Operand::IdRef(element), Operand::LiteralBit32(count as u32)];
        match count {
            1 => element,
            _ => self.declare(Op::TypeVector, None, operands),
        }
    }

    /// The SPIR-V type of a register. Integers are all unsigned: instructions carry the sign.
    pub(super) fn ty(&self, dtype: DType) -> Id {
        let float = |bits| self.declare(Op::TypeFloat, None, vec![Operand::LiteralBit32(bits)]);
        match dtype {
            DType::Bool => self.declare(Op::TypeBool, None, Vec::new()),
            DType::F64 => {
                self.require(Capability::Float64);
                float(64)
            }
            DType::I64 | DType::U64 => {
                self.require(Capability::Int64);
                self.integer_type(64)
            }
            _ if dtype.is_float() => float(32),
            _ => self.word_type(),
        }
    }

    pub(super) fn word(&self, bits: u32) -> Id {
        let operands = vec![Operand::LiteralBit32(bits)];
        self.declare(Op::Constant, Some(self.word_type()), operands)
    }

    pub fn constant(&self, value: Scalar) -> Id {
        let dtype = value.dtype();
        let (opcode, operands) = match dtype {
            DType::Bool if value.bits() == 0 => (Op::ConstantFalse, None),
            DType::Bool => (Op::ConstantTrue, None),
            _ if dtype.bits() == 64 => (Op::Constant, Some(Operand::LiteralBit64(value.bits()))),
            _ if dtype.is_float() => {
                let bits = (value.to_f64() as f32).to_bits();
                (Op::Constant, Some(Operand::LiteralBit32(bits)))
            }
            _ => return self.word(value.to_i128() as u32),
        };
        self.declare(opcode, Some(self.ty(dtype)), operands.into_iter().collect())
    }

    pub(super) fn number(&self, dtype: DType, value: i64) -> Id {
        self.constant(Scalar::from_i64(dtype, value))
    }

    pub(super) fn test(&self, opcode: Op, operands: &[Id]) -> Id {
        self.op(opcode, self.ty(DType::Bool), operands)
    }

    pub fn select(&self, dtype: DType, condition: Id, chosen: Id, otherwise: Id) -> Id {
        self.op(Op::Select, self.ty(dtype), &[condition, chosen, otherwise])
    }

    /// The integer of type `dtype` that starts at bit `offset` of a word.
    pub(super) fn extract(&self, dtype: DType, word: Id, offset: usize) -> Id {
        let opcode = match dtype.is_signed_integer() {
            true => Op::BitFieldSExtract,
            false => Op::BitFieldUExtract,
        };
        let field = [offset, dtype.bits()].map(|bits| self.word(bits as u32));
        self.op(opcode, self.word_type(), &[word, field[0], field[1]])
    }

    /// The first `count` elements that are packed in `words`.
    pub fn unpack(&self, dtype: DType, words: &[Id], count: usize) -> Vec<Id> {
        let (ty, word_type) = (self.ty(dtype), self.word_type());
        let element = |position: usize| {
            let (first, offset) = (position * dtype.bits() / 32, position * dtype.bits() % 32);
            let word = words[first];
            match dtype {
                DType::Bool => {
                    let byte = self.extract(dtype, word, offset);
                    self.test(Op::INotEqual, &[byte, self.word(0)])
                }
                DType::F16 => {
                    let pair_type = self.vector_type(ty, 2);
                    let pair = self.built_in(BuiltIn::UnpackHalf2x16, pair_type, &[word]);
                    self.flatten(pair, pair_type)[position % 2]
                }
                DType::BF16 => {
                    let (opcode, operand) = match offset {
                        0 => (Op::ShiftLeftLogical, 16),
                        _ => (Op::BitwiseAnd, 0xffff_0000),
                    };
                    let bits = self.op(opcode, word_type, &[word, self.word(operand)]);
                    self.op(Op::Bitcast, ty, &[bits])
                }
                DType::F32 => self.op(Op::Bitcast, ty, &[word]),
                DType::I32 | DType::U32 => word,
                _ if dtype.bits() == 64 => {
                    let pair_type = self.vector_type(word_type, 2);
                    let pair = self.op(Op::CompositeConstruct, pair_type, &words[first..][..2]);
                    self.op(Op::Bitcast, ty, &[pair])
                }
                _ => self.extract(dtype, word, offset),
            }
        };
        (0..count).map(element).collect()
    }
}

impl Emitter<'_> {
    /// Rounds elements to their type, and packs them into words.
    pub fn pack(&self, dtype: DType, elements: &[Id]) -> Vec<Id> {
        let word_type = self.word_type();
        if dtype.bits() >= 32 {
            let words_type = self.vector_type(word_type, dtype.bits() / 32);
            let words = |&element| match dtype {
                DType::I32 | DType::U32 => vec![element],
                _ => self.flatten(self.op(Op::Bitcast, words_type, &[element]), words_type),
            };
            return elements.iter().flat_map(words).collect();
        }
        let words = elements.chunks(32 / dtype.bits()).map(|chunk| match dtype {
            DType::F16 => self.pack_f16(chunk),
            // This rounds `bf16` with integer operations, since NVIDIA's conversion to it truncates.
            _ => chunk
                .iter()
                .zip(0..)
                .fold(self.word(0), |word, (&element, position)| {
                    let field = [position * dtype.bits(), dtype.bits()];
                    let [offset, bits] = field.map(|bits| self.word(bits as u32));
                    let operands = [word, self.narrow_bits(dtype, element), offset, bits];
                    self.op(Op::BitFieldInsert, word_type, &operands)
                }),
        });
        words.collect()
    }

    /// The bits of registers of a type of up to 32 bits.
    pub fn registers_to_words(&self, dtype: DType, registers: &[Id]) -> Vec<Id> {
        match dtype.is_float() {
            true => self.pack(DType::F32, registers),
            false => registers.to_vec(),
        }
    }

    /// The registers of a type whose bits are `words`. Integers wrap.
    pub fn registers_from_words(&self, dtype: DType, words: &[Id]) -> Vec<Id> {
        match dtype.is_float() {
            true => self.unpack(DType::F32, words, words.len()),
            false => words.iter().map(|&word| self.round(dtype, word)).collect(),
        }
    }

    /// `PackHalf2x16` may round either way whatever the execution mode, so it is given nothing to
    /// round.
    fn pack_f16(&self, elements: &[Id]) -> Id {
        let pair_type = self.vector_type(self.ty(DType::F32), 2);
        if !self.hardware.float_controls.converts_to_f16() {
            let mut rounded = elements
                .iter()
                .map(|&element| self.round(DType::F16, element));
            let pair = self.compose(pair_type, &mut rounded);
            return self.built_in(BuiltIn::PackHalf2x16, self.word_type(), &[pair]);
        }
        self.require(Capability::Float16);
        let half = self.declare(Op::TypeFloat, None, vec![Operand::LiteralBit32(16)]);
        let pair = self.compose(pair_type, &mut elements.iter().copied());
        let halves = self.op(Op::FConvert, self.vector_type(half, 2), &[pair]);
        self.op(Op::Bitcast, self.word_type(), &[halves])
    }

    /// A word whose low bits are an element as memory holds it.
    fn narrow_bits(&self, dtype: DType, element: Id) -> Id {
        match dtype {
            DType::Bool => self.select(DType::U32, element, self.word(1), self.word(0)),
            DType::BF16 => {
                let bits = self.op(Op::Bitcast, self.word_type(), &[self.round(dtype, element)]);
                self.extract(DType::U16, bits, 16)
            }
            _ => element,
        }
    }

    /// Brings a register back to a value that its type can hold: rounds floats and wraps integers.
    pub fn round(&self, dtype: DType, value: Id) -> Id {
        match dtype {
            // NVIDIA's driver drops the two conversions if it sees one lead to the other.
            DType::F16 if self.hardware.float_controls.converts_to_f16() => {
                self.unpack(dtype, &[self.opaque_word(self.pack_f16(&[value]))], 1)[0]
            }
            DType::F16 => self.call("math_round_to_f16", self.ty(dtype), &[value]),
            DType::BF16 => self.call("math_round_to_bf16", self.ty(dtype), &[value]),
            _ if dtype.is_integer() && dtype.bits() < 32 => self.extract(dtype, value, 0),
            _ => value,
        }
    }
}
