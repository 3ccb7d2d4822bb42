//! The scalar operators, with the outcomes that the IR defines where SPIR-V defines none.

use rspirv::spirv::{Capability, Op, PackedVectorFormat};
use tachylite_ir::{DType, ScalarOp, error};

use super::float::library_function;
use super::writer::ids;
use super::{Emitter, Id};

/// Whether an operator can be emitted for operands of a type. Vulkan has no transcendental
/// functions on `f64`.
pub(crate) fn is_emitted(op: ScalarOp, dtype: DType) -> bool {
    let needs_f32 = op == ScalarOp::Exp || library_function(op).is_some();
    !(needs_f32 && dtype == DType::F64)
}

impl Emitter<'_> {
    /// Applies an operator to operands of type `dtype` (for `Select`, to a condition and those).
    pub fn apply(&self, op: ScalarOp, dtype: DType, operands: &[Id]) -> Id {
        let result = match (op, operands) {
            _ if !is_emitted(op, dtype) => None,
            (ScalarOp::Cast(target), &[value]) => Some(self.cast(value, dtype, target)),
            (ScalarOp::Select, &[condition, chosen, otherwise]) => {
                Some(self.select(dtype, condition, chosen, otherwise))
            }
            _ if dtype == DType::Bool => self.apply_to_bools(op, operands),
            _ if dtype.is_float() => self.apply_to_floats(op, dtype, operands),
            _ => self.apply_to_integers(op, dtype, operands),
        };
        result.unwrap_or_else(|| {
            self.fail(error!(Unsupported, "Vulkan has no {op} on {dtype}"));
            operands[0]
        })
    }

    /// The sum of the products of the bytes of two words, each of `i8`s or of `u8`s.
    pub fn dot(&self, dtypes: [DType; 2], [left, right]: [Id; 2]) -> Id {
        self.require_extension("SPV_KHR_integer_dot_product");
        self.require(Capability::DotProduct);
        self.require(Capability::DotProductInput4x8BitPacked);
        let (opcode, words) = match dtypes.map(DType::is_signed_integer) {
            [true, true] => (Op::SDot, [left, right]),
            [true, false] => (Op::SUDot, [left, right]),
            [false, true] => (Op::SUDot, [right, left]),
            [false, false] => (Op::UDot, [left, right]),
        };
        let mut operands = ids(&words);
        operands.push(PackedVectorFormat::PackedVectorFormat4x8Bit.into());
        self.instruction(opcode, self.word_type(), operands)
    }

    fn apply_to_bools(&self, op: ScalarOp, operands: &[Id]) -> Option<Id> {
        let opcode = match op {
            ScalarOp::Not => Op::LogicalNot,
            ScalarOp::And => Op::LogicalAnd,
            ScalarOp::Or => Op::LogicalOr,
            ScalarOp::Xor => Op::LogicalNotEqual,
            ScalarOp::Equal => Op::LogicalEqual,
            _ => return None,
        };
        Some(self.test(opcode, operands))
    }

    fn apply_to_integers(&self, op: ScalarOp, dtype: DType, operands: &[Id]) -> Option<Id> {
        let (ty, signed) = (self.ty(dtype), dtype.is_signed_integer());
        let native = |opcode| self.op(opcode, ty, operands);
        let less = if signed { Op::SLessThan } else { Op::ULessThan };
        let (x, y) = (operands[0], operands[operands.len() - 1]);
        let zero = self.number(dtype, 0);
        let unwrapped = match op {
            ScalarOp::Equal => return Some(self.test(Op::IEqual, operands)),
            ScalarOp::Less => return Some(self.test(less, operands)),
            ScalarOp::LessEqual => {
                return Some(self.test(Op::LogicalNot, &[self.test(less, &[y, x])]));
            }
            ScalarOp::Neg => native(Op::SNegate),
            ScalarOp::Not => native(Op::Not),
            ScalarOp::Add => native(Op::IAdd),
            ScalarOp::Sub => native(Op::ISub),
            ScalarOp::Mul => native(Op::IMul),
            ScalarOp::And => native(Op::BitwiseAnd),
            ScalarOp::Or => native(Op::BitwiseOr),
            ScalarOp::Xor => native(Op::BitwiseXor),
            ScalarOp::Abs => {
                self.select(dtype, self.test(less, &[x, zero]), native(Op::SNegate), x)
            }
            ScalarOp::Sign => {
                let is_negative = self.test(less, &[x, zero]);
                let below = self.select(dtype, is_negative, self.number(dtype, -1), zero);
                self.select(
                    dtype,
                    self.test(less, &[zero, x]),
                    self.number(dtype, 1),
                    below,
                )
            }
            ScalarOp::Min => self.select(dtype, self.test(less, operands), x, y),
            ScalarOp::Max => self.select(dtype, self.test(less, operands), y, x),
            ScalarOp::Div => self.quotient(dtype, x, y),
            // Vulkan leaves `OpSRem` undefined for negative operands.
            ScalarOp::Rem => {
                let whole = self.op(Op::IMul, ty, &[self.quotient(dtype, x, y), y]);
                let rest = self.op(Op::ISub, ty, &[x, whole]);
                self.select(dtype, self.test(Op::IEqual, &[y, zero]), zero, rest)
            }
            ScalarOp::Pow => self.power(dtype, x, y),
            ScalarOp::ShiftLeft => self.shift(Op::ShiftLeftLogical, dtype, x, y),
            ScalarOp::ShiftRight if signed => self.shift(Op::ShiftRightArithmetic, dtype, x, y),
            ScalarOp::ShiftRight => self.shift(Op::ShiftRightLogical, dtype, x, y),
            _ => return None,
        };
        Some(self.round(dtype, unwrapped))
    }

    /// Rounds towards 0, and is 0 for a divisor of 0. The hardware divides only magnitudes, and so
    /// never overflows.
    fn quotient(&self, dtype: DType, dividend: Id, divisor: Id) -> Id {
        let (ty, zero) = (self.ty(dtype), self.number(dtype, 0));
        let by_zero = self.test(Op::IEqual, &[divisor, zero]);
        let divisor = self.select(dtype, by_zero, self.number(dtype, 1), divisor);
        let is_negative = |value| self.apply(ScalarOp::Less, dtype, &[value, zero]);
        let negate_if = |condition, value| {
            self.select(dtype, condition, self.op(Op::SNegate, ty, &[value]), value)
        };
        let magnitudes = [dividend, divisor].map(|value| negate_if(is_negative(value), value));
        let magnitude = if dtype.bits() == 64 {
            let pair = self.vector_type(self.word_type(), 2);
            let pairs = magnitudes.map(|value| self.op(Op::Bitcast, pair, &[value]));
            let quotient = self.call("math_divide_wide", pair, &pairs);
            self.op(Op::Bitcast, ty, &[quotient])
        } else {
            self.op(Op::UDiv, ty, &magnitudes)
        };
        let signs_differ = self.test(Op::LogicalNotEqual, &[dividend, divisor].map(is_negative));
        self.select(dtype, by_zero, zero, negate_if(signs_differ, magnitude))
    }

    /// Square and multiply, over every bit of the exponent.
    fn power(&self, dtype: DType, base: Id, exponent: Id) -> Id {
        let ty = self.ty(dtype);
        let (zero, one) = (self.number(dtype, 0), self.number(dtype, 1));
        let (mut result, mut square) = (one, base);
        for bit in 0..dtype.bits() {
            let masked = self.op(
                Op::BitwiseAnd,
                ty,
                &[exponent, self.number(dtype, 1 << bit)],
            );
            let factor = self.select(dtype, self.test(Op::IEqual, &[masked, zero]), one, square);
            result = self.op(Op::IMul, ty, &[result, factor]);
            square = self.op(Op::IMul, ty, &[square, square]);
        }
        if !dtype.is_signed_integer() {
            return result;
        }
        // The bits of a negative exponent still have the right parity for a base of 1 or −1.
        let magnitude = self.apply(ScalarOp::Abs, dtype, &[base]);
        let inverse = self.select(
            dtype,
            self.test(Op::IEqual, &[magnitude, one]),
            result,
            zero,
        );
        self.select(
            dtype,
            self.test(Op::SLessThan, &[exponent, zero]),
            inverse,
            result,
        )
    }

    fn shift(&self, opcode: Op, dtype: DType, value: Id, count: Id) -> Id {
        let highest = self.number(dtype, dtype.bits() as i64 - 1);
        let in_range = self.test(Op::ULessThanEqual, &[count, highest]);
        let count = self.select(dtype, in_range, count, highest);
        let shifted = self.op(opcode, self.ty(dtype), &[value, count]);
        match opcode {
            Op::ShiftRightArithmetic => shifted,
            _ => self.select(dtype, in_range, shifted, self.number(dtype, 0)),
        }
    }

    pub fn cast(&self, value: Id, source: DType, target: DType) -> Id {
        let ty = self.ty(target);
        let opcode = match (source.is_float(), target.is_float()) {
            _ if source == DType::Bool => {
                return self.select(
                    target,
                    value,
                    self.number(target, 1),
                    self.number(target, 0),
                );
            }
            (is_float, _) if target == DType::Bool => {
                let differs = if is_float {
                    Op::FUnordNotEqual
                } else {
                    Op::INotEqual
                };
                return self.test(differs, &[value, self.number(source, 0)]);
            }
            (_, true) => return self.cast_to_float(value, source, target),
            (true, false) => return self.truncate(value, source, target),
            _ if ty == self.ty(source) => return self.round(target, value),
            // Mesa 22 compares the result of a widening `OpSConvert` with a constant as unsigned.
            (false, false) if source.is_signed_integer() && target.bits() == 64 => {
                let operands = [value, self.word(31)];
                let sign = self.op(Op::ShiftRightArithmetic, self.word_type(), &operands);
                return self.unpack(target, &[value, sign], 1)[0];
            }
            (false, false) if source.is_signed_integer() => Op::SConvert,
            (false, false) => Op::UConvert,
        };
        self.round(target, self.op(opcode, ty, &[value]))
    }
}
