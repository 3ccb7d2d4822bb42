//! Scalar operators on floats, in forms that give IEEE 754's results on any driver.
//!
//! Vulkan lets a driver rearrange arithmetic as if it were exact, drop a conversion there and back,
//! and be a few ulps out in a quotient or a root. So arithmetic is marked `NoContraction`, values
//! that must not be folded are [made opaque](Emitter::opaque), and `rounding.glsl` does the rest.

use rspirv::spirv::{GlslStd450Op as BuiltIn, Op};
use tachylite_ir::{DType, Scalar, ScalarOp};

use super::{Emitter, Id};

/// The function of `math.glsl` that computes an operator on `f32`, if none is built in for `f64`.
pub(super) fn library_function(op: ScalarOp) -> Option<&'static str> {
    Some(match op {
        ScalarOp::Log => "math_log",
        ScalarOp::Sin => "math_sin",
        ScalarOp::Cos => "math_cos",
        ScalarOp::Atan => "math_atan",
        ScalarOp::Tanh => "math_tanh",
        ScalarOp::Erf => "math_erf",
        ScalarOp::Sigmoid => "math_sigmoid",
        ScalarOp::Gelu => "math_gelu",
        ScalarOp::GeluTanh => "math_gelu_tanh",
        ScalarOp::Rem => "math_remainder",
        ScalarOp::Pow => "math_pow",
        _ => return None,
    })
}

impl Emitter<'_> {
    /// As [`Emitter::apply`], for a step of a sum or of a product of many terms. The driver may
    /// reorder such steps, and fuse a multiplication with an addition.
    pub fn accumulate(&self, op: ScalarOp, dtype: DType, operands: &[Id]) -> Id {
        match op {
            ScalarOp::Add if dtype.is_float() => self.op(Op::FAdd, self.ty(dtype), operands),
            ScalarOp::Mul if dtype.is_float() => self.op(Op::FMul, self.ty(dtype), operands),
            _ => self.apply(op, dtype, operands),
        }
    }

    /// A total divided by the number of its terms.
    pub fn mean(&self, dtype: DType, total: Id, count: Id) -> Id {
        match dtype {
            DType::F32 => self.call("math_mean", self.ty(dtype), &[total, count]),
            _ => self.apply(ScalarOp::Div, dtype, &[total, count]),
        }
    }

    pub(super) fn apply_to_floats(
        &self,
        op: ScalarOp,
        dtype: DType,
        operands: &[Id],
    ) -> Option<Id> {
        let ty = self.ty(dtype);
        let (x, y) = (operands[0], operands[operands.len() - 1]);
        let built_in = |function| self.built_in(function, ty, operands);
        // A fraction that rounds to zero keeps its sign, which Vulkan does not promise.
        let whole = |function| self.with_sign_of(dtype, built_in(function), x);
        let less = |left, right| self.test(Op::FOrdLessThan, &[left, right]);
        let second_if = |is_better| {
            let is_chosen = self.test(Op::LogicalOr, &[is_better, self.test(Op::IsNan, &[y])]);
            self.select(dtype, is_chosen, y, x)
        };
        Some(match op {
            ScalarOp::Neg => self.exactly(Op::FNegate, dtype, operands),
            ScalarOp::Add => self.exactly(Op::FAdd, dtype, operands),
            ScalarOp::Sub => self.exactly(Op::FSub, dtype, operands),
            ScalarOp::Mul => self.exactly(Op::FMul, dtype, operands),
            ScalarOp::Div if dtype == DType::F64 => {
                self.exactly(Op::FDiv, dtype, &[x, self.opaque(dtype, y)])
            }
            ScalarOp::Div => self.call("math_divide", ty, operands),
            ScalarOp::Sqrt if dtype == DType::F64 => self.opaque(dtype, built_in(BuiltIn::Sqrt)),
            ScalarOp::Sqrt => self.call("math_sqrt", ty, operands),
            ScalarOp::Rsqrt => {
                let root = self.apply(ScalarOp::Sqrt, dtype, operands);
                self.apply(ScalarOp::Div, dtype, &[self.number(dtype, 1), root])
            }
            ScalarOp::Gelu if dtype == DType::F16 => self.call("math_gelu_f16", ty, operands),
            ScalarOp::Abs => built_in(BuiltIn::FAbs),
            ScalarOp::Floor => whole(BuiltIn::Floor),
            ScalarOp::Ceil => whole(BuiltIn::Ceil),
            ScalarOp::Round => whole(BuiltIn::RoundEven),
            ScalarOp::Exp => built_in(BuiltIn::Exp),
            ScalarOp::Sign => {
                let (zero, one) = (self.number(dtype, 0), self.number(dtype, 1));
                let is_zero = self.test(Op::FOrdEqual, &[x, zero]);
                let sign = self.select(dtype, is_zero, zero, self.with_sign_of(dtype, one, x));
                self.select(dtype, self.test(Op::IsNan, &[x]), x, sign)
            }
            // The built-in ones may lose a NaN, and take either of two zeros.
            ScalarOp::Min => second_if(less(y, x)),
            ScalarOp::Max => second_if(less(x, y)),
            ScalarOp::Equal => self.test(Op::FOrdEqual, operands),
            ScalarOp::Less => less(x, y),
            ScalarOp::LessEqual => self.test(Op::FOrdLessThanEqual, operands),
            _ => self.call(library_function(op)?, ty, operands),
        })
    }

    /// An instruction that is rounded by itself. Mesa folds it even so if an operand is 0, so no
    /// constant shows that it is.
    fn exactly(&self, opcode: Op, dtype: DType, operands: &[Id]) -> Id {
        let sign = 1 << (dtype.accumulator().bits() - 1);
        let opaque_zero = |&operand: &Id| match self.constant_bits(operand) {
            Some(bits) if bits & !sign == 0 => self.opaque(dtype, operand),
            _ => operand,
        };
        let operands = Vec::from_iter(operands.iter().map(opaque_zero));
        let result = self.op(opcode, self.ty(dtype), &operands);
        self.forbid_contraction(result);
        result
    }

    /// The same word, behind an optimisation barrier that the driver cannot see through.
    pub(super) fn opaque_word(&self, word: Id) -> Id {
        let zero = self.call("math_unknown_zero", self.word_type(), &[]);
        self.op(Op::BitwiseXor, self.word_type(), &[word, zero])
    }

    /// The same float, of which the driver knows neither the value nor the origin.
    fn opaque(&self, dtype: DType, value: Id) -> Id {
        self.map_high_word(dtype, value, |word| self.opaque_word(word))
    }

    /// A float with another in place of the word that holds its sign and exponent.
    fn map_high_word(&self, dtype: DType, value: Id, map: impl FnOnce(Id) -> Id) -> Id {
        let mut words = self.pack(dtype.accumulator(), &[value]);
        let high = words.len() - 1;
        words[high] = map(words[high]);
        self.unpack(dtype.accumulator(), &words, 1)[0]
    }

    /// Makes `value` negative if `signed` is.
    fn with_sign_of(&self, dtype: DType, value: Id, signed: Id) -> Id {
        let (ty, words) = (self.word_type(), self.pack(dtype.accumulator(), &[signed]));
        let sign = self.op(
            Op::BitwiseAnd,
            ty,
            &[words[words.len() - 1], self.word(1 << 31)],
        );
        self.map_high_word(dtype, value, |word| {
            self.op(Op::BitwiseOr, ty, &[word, sign])
        })
    }

    /// The float that is nearest to a number. A 16-bit one is reached through `f32`, but rounded once.
    pub(super) fn cast_to_float(&self, value: Id, source: DType, target: DType) -> Id {
        let (ty, is_narrow) = (self.ty(target), target.bits() == 16);
        let converted = match source {
            _ if ty == self.ty(source) => value,
            DType::F64 if is_narrow => self.op(Op::FConvert, ty, &[self.shorten_double(value)]),
            _ if source.is_float() => self.op(Op::FConvert, ty, &[value]),
            _ => {
                let opcode = match source.is_signed_integer() {
                    true => Op::ConvertSToF,
                    false => Op::ConvertUToF,
                };
                // What `f32` cannot hold overflows `f16` either way.
                match target {
                    DType::BF16 => self.op(opcode, ty, &[self.shorten_integer(source, value)]),
                    _ => self.op(opcode, ty, &[value]),
                }
            }
        };
        // Drivers have been seen to drop a conversion that another undoes.
        let may_round = source.bits() >= target.bits() && source != target;
        match may_round && !is_narrow {
            true => self.opaque(target, converted),
            false => self.round(target, converted),
        }
    }

    /// Clears an integer's lowest bits, and sets the next if any was set. With two bits to spare
    /// above those, a later rounding then gives what it would have given before.
    fn round_to_odd(&self, dtype: DType, value: Id, bits: usize) -> Id {
        let op = |opcode, left, right| self.op(opcode, self.ty(dtype), &[left, right]);
        let mask = (1 << bits) - 1;
        let low = op(Op::BitwiseAnd, value, self.number(dtype, mask));
        let carried = op(Op::IAdd, low, self.number(dtype, mask));
        op(
            Op::BitwiseAnd,
            op(Op::BitwiseOr, value, carried),
            self.number(dtype, !mask),
        )
    }

    /// An `f64` of 13 bits, which rounds to the same 16-bit floats.
    fn shorten_double(&self, value: Id) -> Id {
        let words = self.pack(DType::F64, &[value]);
        let sticky = self.apply(ScalarOp::Min, DType::U32, &[words[0], self.word(1)]);
        let high = self.apply(ScalarOp::Or, DType::U32, &[words[1], sticky]);
        let high = self.round_to_odd(DType::U32, high, 8);
        self.unpack(DType::F64, &[self.word(0), high], 1)[0]
    }

    /// An integer of 10 to 24 significant bits, or a small one as it is. It rounds to the same `bf16`.
    fn shorten_integer(&self, dtype: DType, value: Id) -> Id {
        let unsigned = if dtype.bits() == 64 {
            DType::U64
        } else {
            DType::U32
        };
        let magnitude = self.apply(ScalarOp::Abs, dtype, &[value]);
        (24..dtype.bits())
            .step_by(14)
            .fold(value, |shortened, power| {
                let is_below = self.test(
                    Op::ULessThan,
                    &[magnitude, self.number(unsigned, 1 << power)],
                );
                self.select(
                    dtype,
                    is_below,
                    shortened,
                    self.round_to_odd(dtype, value, power - 10),
                )
            })
    }

    /// Float to integer, clamped, with NaN as 0.
    pub(super) fn truncate(&self, value: Id, source: DType, target: DType) -> Id {
        let (lowest, highest) = (Scalar::lowest(target), Scalar::highest(target));
        // Both bounds are 0 or powers of two, and so exact.
        let bound =
            |bound: i128| self.constant(Scalar::from_f64(source.accumulator(), bound as f64));
        let too_low = self.test(Op::FOrdLessThanEqual, &[value, bound(lowest.to_i128())]);
        let too_high = self.test(
            Op::FOrdGreaterThanEqual,
            &[value, bound(highest.to_i128() + 1)],
        );
        let opcode = match target.is_signed_integer() {
            true => Op::ConvertFToS,
            false => Op::ConvertFToU,
        };
        let exceptions = [
            (too_low, self.constant(lowest)),
            (too_high, self.constant(highest)),
            (self.test(Op::IsNan, &[value]), self.number(target, 0)),
        ];
        let converted = self.op(opcode, self.ty(target), &[value]);
        (exceptions.into_iter()).fold(converted, |result, (condition, exception)| {
            self.select(target, condition, exception, result)
        })
    }
}
