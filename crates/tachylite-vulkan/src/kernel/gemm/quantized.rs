//! Weight-only quantised GEMM and GEMV: quantised weights stay so on the device, in
//! [panels](crate::kernel::panels), and kernels work out `(code - zero point) * scale` in registers.

use tachylite_ir::{
    Blockwise, Constant, DType, Expr, Layout, Operand, Quantized, Result, Scalar, ScalarOp,
};
use tachylite_passes::stack_as_matrix;

use crate::kernel::panels::{BLOCK, OCTET, Panels, UNIT_COLUMNS, field_offset};
use crate::kernel::{FragmentLayout, KernelContext, Weight};
use crate::link::{Emitter, Field, Form, Id, Index, Point};

/// The largest zero point that the magic numbers of `f16` can take in without rounding.
const MAX_WHOLE_ZERO: f64 = 1024.0;

pub(super) struct QuantizedOperand {
    /// Of a code: 4 or 8.
    pub bits: usize,
    /// The type of the weights.
    dtype: DType,
    /// The codes, without sign, at (block, octet, word, column).
    words: Expr,
    /// The zero points of those codes and the scales, at (block, column).
    parameters: [Expr; 2],
    has_whole_zeros: bool,
    /// Whether to dequantise in `f16`, two codes at a time.
    in_pairs: bool,
    /// The matrices of a batch lie side by side, so many columns apart.
    batch_columns: usize,
}

/// What a thread has loaded of an octet of some neighbouring columns.
struct Codes<'a> {
    operand: &'a QuantizedOperand,
    columns: usize,
    /// For each word of the octet, that of each column.
    words: &'a [Id],
    /// The zero points and the scales, packed.
    parameters: [&'a [Id]; 2],
}

/// The parts of a matrix that kernels can keep compressed: scales change only between blocks.
pub(super) fn compressed(weights: &Constant) -> Option<&Quantized> {
    weights.as_quantized().filter(|quantized| {
        matches!(*weights.shape(), [depth, _] if depth.is_multiple_of(BLOCK))
            && quantized.is_constant_within(0, BLOCK)
            && weights.dtype().bits() <= 32
    })
}

impl QuantizedOperand {
    /// The right operand of a matmul in this form, and what it reads from
    /// [`Emitter::with_weights`].
    pub fn of(
        context: KernelContext,
        operand: &Operand,
        is_interleaved: bool,
    ) -> Result<Option<(Self, Vec<Weight>)>> {
        let (mut weight, mut batch_columns) = (context.weight(operand), 0);
        if let Some(stack) = weight
            .as_ref()
            .filter(|stack| stack.as_quantized().is_some())
            && let &[count, depth, columns] = stack.shape()
            && columns.is_multiple_of(BLOCK)
        {
            weight = Some(stack_as_matrix(stack, [count, depth, columns])?);
            batch_columns = columns;
        }
        let Some(quantized) = weight.as_ref().and_then(compressed) else {
            return Ok(None);
        };
        let (codes, dtype) = (quantized.codes().clone(), quantized.dtype());
        let panels = Panels {
            depth: codes.shape()[0],
            columns: codes.shape()[1],
            is_interleaved,
        };
        let bits = quantized.bits().max(4) as usize;
        let offset = u8::from(quantized.is_signed()) << (bits - 1);

        let mut weights = Vec::new();
        let mut load = |weight: Weight, layout: Layout, dtype| {
            let mut expr = Expr::default();
            expr.load(context.kernel.inputs.len() + weights.len(), layout, dtype);
            weights.push(weight);
            expr
        };
        let stored_codes = Weight::Codes {
            codes,
            panels,
            bits,
            offset,
        };
        let words = load(stored_codes, panels.code_layout(bits), DType::U32);
        let mut parameters = |blockwise: &Blockwise, offset, dtype| {
            let rows = blockwise.block[0];
            let weight = Weight::Parameters {
                blockwise: blockwise.clone(),
                panels,
                offset,
                dtype,
            };
            load(weight, panels.parameter_layout(rows), dtype)
        };

        // Rounding a scale to f16 costs about as much as rounding the weights would. But a subnormal
        // scale has few bits, and an 8-bit code would magnify its error a hundredfold. With one scale
        // to a column, rounding it would save nothing.
        let is_blocked = quantized.scales().block[0] < panels.depth;
        let is_exact = quantized.scales().values.dtype() == DType::F16;
        let scale_type = match dtype {
            DType::F16 if is_exact || (bits == 4 && is_blocked) => dtype,
            _ => DType::F32,
        };
        let scales = parameters(quantized.scales(), 0, scale_type);
        let zero_points = quantized.zero_points();
        let uniform = match zero_points.values.count() {
            1 => Some(tachylite_ref::materialize(&zero_points.values)?.to_f64_vec()[0]),
            _ => None,
        };
        let has_whole_zeros = match uniform {
            Some(zero) => zero.fract() == 0.0 && zero.abs() + f64::from(offset) <= MAX_WHOLE_ZERO,
            None => are_bytes(&zero_points.values),
        };
        let zero_type = match has_whole_zeros && context.hardware.storage_16_bit {
            true => DType::F16,
            false => DType::F32,
        };
        let zeros = match uniform {
            Some(zero) => {
                let mut expr = Expr::default();
                expr.constant(Scalar::from_f64(zero_type, zero + f64::from(offset)));
                expr
            }
            None => parameters(zero_points, offset, zero_type),
        };
        let operand = Self {
            bits,
            dtype,
            words,
            parameters: [zeros, scales],
            has_whole_zeros,
            batch_columns,
            // A device with cooperative matrices has arithmetic in `f16`.
            in_pairs: [zero_type, scale_type] == [DType::F16; 2]
                && context.hardware.fragment.is_some(),
        };
        Ok(Some((operand, weights)))
    }

    fn octet_words(&self) -> usize {
        OCTET * self.bits / 32
    }

    fn parameter_type(&self, which: usize) -> DType {
        self.parameters[which].dtype(self.parameters[which].last())
    }

    /// The words of [`Codes`], for the components of a point at (block, octet, column).
    fn load<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>) -> Vec<Id> {
        let [block, octet, column] = [0, 1, 2].map(|axis| point.coordinates[axis]);
        let read = |expr, at: &[Index<'e>]| {
            emitter.read_runs(expr, &[point.at(at)], point.width, Form::Packed)
        };
        let words = (0..self.octet_words())
            .flat_map(|word| read(&self.words, &[block, octet, block.zero() + word, column]));
        let parameters = (self.parameters.iter()).flat_map(|expr| read(expr, &[block, column]));
        words.chain(parameters).collect()
    }

    /// Names the words that [`Self::load`] gave for so many columns.
    fn codes<'a>(&'a self, loaded: &'a [Id], columns: usize) -> Codes<'a> {
        let (words, parameters) = loaded.split_at(self.octet_words() * columns);
        let zero_words = self.parameter_type(0).bytes_for(columns).div_ceil(4);
        Codes {
            operand: self,
            columns,
            words,
            parameters: parameters.split_at(zero_words).into(),
        }
    }

    fn fill_load_hook<'e>(&self, emitter: &'e Emitter<'e>) {
        emitter.hook("hook_load_unit", |_, [batch, column, block, octet]| {
            let column = batch * self.batch_columns + column;
            self.load(emitter, &Point::new([block, octet, column], UNIT_COLUMNS))
        });
    }

    /// Fills the hooks of `gemv.comp`, which scales the sum of each octet and not each weight.
    pub fn fill_float_hooks<'e>(&self, emitter: &'e Emitter<'e>) {
        self.fill_load_hook(emitter);
        emitter.hook("hook_widen_unit", |loaded, []| {
            let codes = self.codes(loaded, UNIT_COLUMNS);
            let centred = (0..UNIT_COLUMNS).flat_map(|column| codes.centred(emitter, column));
            let scales = (0..UNIT_COLUMNS).map(|column| codes.scale(emitter, column));
            centred.chain(scales).collect()
        });
    }

    /// Fills the hooks of a shader that dequantises units into right fragments.
    pub fn fill_fragment_hooks<'e>(&self, emitter: &'e Emitter<'e>, layout: &FragmentLayout) {
        self.fill_load_hook(emitter);
        emitter.hook("hook_dequantize", |loaded, []| {
            let codes = self.codes(loaded, UNIT_COLUMNS);
            let octets = Vec::from_iter((0..UNIT_COLUMNS).map(|at| codes.packed(emitter, at)));
            let places = layout.unit_order.iter().flatten();
            Vec::from_iter(places.map(|&[column, pair]| octets[column][pair]))
        });
    }

    /// The weights themselves, for components at (batch, column, depth) that lie in one octet.
    pub fn read<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>, form: Form) -> Vec<Id> {
        let [batch, column, depth] = [0, 1, 2].map(|axis| point.coordinates[axis]);
        let column = batch * self.batch_columns + column;
        let octet = Point {
            width: 1,
            ..point.at([depth / BLOCK, depth % BLOCK / OCTET, column])
        };
        let mut loaded = self.load(emitter, &octet);
        if point.width < OCTET {
            // The second half of an octet takes the place of the first.
            let is_first = (depth % OCTET).is_below(&(OCTET / 2).into());
            let distance = emitter.constant((field_offset(OCTET / 2, self.bits) as u32).into());
            let second = match self.octet_words() {
                1 => emitter.apply(ScalarOp::ShiftRight, DType::U32, &[loaded[0], distance]),
                _ => loaded[1],
            };
            loaded[0] = emitter.select(DType::U32, is_first, loaded[0], second);
        }
        let codes = self.codes(&loaded, 1);
        match form {
            Form::Registers => codes.weights(emitter, 0)[..point.width].to_vec(),
            Form::Packed => {
                codes.packed(emitter, 0)[..self.dtype.bytes_for(point.width) / 4].to_vec()
            }
        }
    }
}

/// Whether zero points are bytes, beneath any casts and views.
fn are_bytes(values: &Constant) -> bool {
    let is_made_of_bytes = |part: &Constant| part.beneath_views().0.dtype().bits() == 8;
    values.side_by_side().iter().all(is_made_of_bytes)
}

impl Codes<'_> {
    fn field(&self, column: usize, depth: usize) -> Field {
        let bits = self.operand.bits;
        Field {
            word: self.words[depth * bits / 32 * self.columns + column],
            offset: field_offset(depth % (32 / bits), bits),
            bits,
        }
    }

    fn parameter(&self, emitter: &Emitter, which: usize, column: usize) -> Id {
        let dtype = self.operand.parameter_type(which);
        emitter.unpack(dtype, self.parameters[which], self.columns)[column]
    }

    fn scale(&self, emitter: &Emitter, column: usize) -> Id {
        self.parameter(emitter, 1, column)
    }

    /// `code - zero point` for the octet of a column.
    fn centred(&self, emitter: &Emitter, column: usize) -> [Id; OCTET] {
        let (zero, is_whole) = (
            self.parameter(emitter, 0, column),
            self.operand.has_whole_zeros,
        );
        std::array::from_fn(|depth| emitter.centred_code(self.field(column, depth), zero, is_whole))
    }

    fn weights(&self, emitter: &Emitter, column: usize) -> [Id; OCTET] {
        let scale = self.scale(emitter, column);
        let scaled = |centred| emitter.apply(ScalarOp::Mul, DType::F32, &[centred, scale]);
        self.centred(emitter, column).map(scaled)
    }

    /// The weights of a column's octet, as memory would hold them.
    fn packed(&self, emitter: &Emitter, column: usize) -> Vec<Id> {
        if !self.operand.in_pairs {
            return emitter.pack(self.operand.dtype, &self.weights(emitter, column));
        }
        let parameters = self.parameters.map(|words| words[column / 2]);
        let pair =
            |depth| emitter.dequantize_pair(self.field(column, depth), parameters, column % 2);
        (0..OCTET).step_by(2).map(pair).collect()
    }
}
