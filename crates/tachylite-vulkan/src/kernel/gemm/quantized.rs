//! Weight-only quantised GEMM and GEMV: weights that are quantised in blocks along K stay so on the
//! device, and kernels work out `(code - zero point) * scale` as they load them.
//!
//! All three are stored as `[block, column, ..]`, so that invocations that take neighbouring columns
//! read neighbouring memory.

use tachylite_ir::{Blockwise, DType, Expr, Layout, Operand, Result, Scalar, ScalarOp, Shape};

use crate::kernel::weight::BLOCK;
use crate::kernel::{KernelContext, Weight};
use crate::link::{Emitter, Form, Id, Point};

pub(super) struct QuantizedOperand {
    /// Of a code: 4 or 8.
    pub bits: usize,
    /// The type of the weights.
    dtype: DType,
    /// The codes, without sign, at (column, word).
    words: Expr,
    /// At (column, block). A zero point is that of the unsigned codes.
    scale: Expr,
    zero: Expr,
}

impl QuantizedOperand {
    /// The right operand of a matmul in this form, and what it reads from
    /// [`Emitter::with_weights`].
    ///
    /// The operand must be a quantised matrix whose scales change along K, and only between blocks.
    /// With one scale to a column, floats are as good and are quicker for many rows.
    pub fn of(context: KernelContext, operand: &Operand) -> Result<Option<(Self, Vec<Weight>)>> {
        let weight = context.weight(operand);
        let Some(quantized) = weight.as_ref().and_then(|weight| weight.as_quantized()) else {
            return Ok(None);
        };
        let (codes, dtype) = (quantized.codes().clone(), quantized.dtype());
        let &[depth, columns] = codes.shape() else {
            return Ok(None);
        };
        let is_blocked = depth.is_multiple_of(BLOCK)
            && quantized.is_constant_within(0, BLOCK)
            && quantized.scales().block[0] < depth;
        if !(is_blocked && context.fits_32_bits(dtype)) {
            return Ok(None);
        }
        let bits = quantized.bits().max(4) as usize;
        let offset = u8::from(quantized.is_signed()) << (bits - 1);

        let mut weights = Vec::new();
        let mut load = |weight: Weight, dtype, each: usize| {
            let stored = Layout::contiguous(&Shape::new([depth / BLOCK, columns, each]));
            let mut expr = Expr::default();
            let input = context.kernel.inputs.len() + weights.len();
            expr.load(input, stored.regroup(&[vec![1], vec![0, 2]]), dtype);
            weights.push(weight);
            expr
        };
        // Rounding a scale to f16 costs about as much as rounding the weights would. But a subnormal
        // scale has few bits, and an 8-bit code would magnify its error a hundredfold.
        let is_exact = quantized.scales().values.dtype() == DType::F16;
        let parameter_type = match dtype {
            DType::F16 if is_exact || bits == 4 => dtype,
            _ => DType::F32,
        };
        let parameters = |blockwise: &Blockwise, offset| Weight::Parameters {
            blockwise: blockwise.clone(),
            shape: [depth, columns],
            offset,
            dtype: parameter_type,
        };
        let codes = Weight::Codes {
            codes,
            bits,
            offset,
        };
        let words = load(codes, DType::U32, BLOCK * bits / 32);
        let scale = load(parameters(quantized.scales(), 0), parameter_type, 1);
        let zero_points = quantized.zero_points();
        let zero = if zero_points.values.count() == 1 {
            let zero = tachylite_ref::materialize(&zero_points.values)?.to_f64_vec()[0];
            let mut expr = Expr::default();
            expr.constant(Scalar::from_f64(DType::F32, zero + f64::from(offset)));
            expr
        } else {
            load(parameters(zero_points, offset), parameter_type, 1)
        };
        let operand = Self {
            bits,
            dtype,
            words,
            scale,
            zero,
        };
        Ok(Some((operand, weights)))
    }

    /// `code - zero` for components at (batch, column, depth) that lie in one block, and their scale.
    pub fn read_unscaled<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>) -> (Vec<Id>, Id) {
        let (column, depth) = (point.coordinates[1], point.coordinates[2]);
        let per_word = 32 / self.bits;
        let read = |expr, position, width| {
            let point = Point {
                width,
                ..point.at([column, position])
            };
            emitter.read(expr, &point)
        };
        let mut words = read(
            &self.words,
            depth / per_word,
            point.width.div_ceil(per_word),
        );
        if point.width < per_word {
            let skipped = (depth % per_word * self.bits).id();
            words[0] = emitter.apply(ScalarOp::ShiftRight, DType::U32, &[words[0], skipped]);
        }
        let [zero, scale] = [&self.zero, &self.scale].map(|expr| read(expr, depth / BLOCK, 1)[0]);
        let range = emitter.constant(((1 << self.bits) as f32).into());
        let origin = emitter.apply(ScalarOp::Add, DType::F32, &[zero, range]);
        let centred = |component: usize| {
            let (word, offset) = (
                words[component / per_word],
                component % per_word * self.bits,
            );
            let code = emitter.field_plus_range(word, offset, self.bits);
            emitter.apply(ScalarOp::Sub, DType::F32, &[code, origin])
        };
        ((0..point.width).map(centred).collect(), scale)
    }

    /// The weights themselves, for components that lie in one block.
    pub fn read<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>, form: Form) -> Vec<Id> {
        let (mut components, scale) = self.read_unscaled(emitter, point);
        for component in &mut components {
            *component = emitter.apply(ScalarOp::Mul, DType::F32, &[*component, scale]);
        }
        match form {
            Form::Registers => components,
            Form::Packed => emitter.pack(self.dtype, &components),
        }
    }
}
