//! Weights that are quantised in blocks along a product's depth. They stay so on the device, and
//! kernels work out `(code - zero) * scale` as they load them.
//!
//! All three are stored as `[block, column, ..]`, so that threads that take neighbouring columns read
//! neighbouring memory.

use std::collections::HashMap;
use std::slice;

use parking_lot::Mutex;
use tachylite_ir::{
    Constant, Contents, DType, Dim, Expr, Layout, Op, Operand, Result, Scalar, ScalarOp, Shape,
    Slice,
};
use tachylite_passes::{Factors, LazyOps};
use tachylite_target::Buffer;

use crate::kernel::KernelContext;
use crate::link::{Emitter, Form, Id, Point};

/// The weights that share a scale. A larger block is stored as several.
pub(super) const BLOCK: usize = 32;

pub(super) struct Blocks {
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

/// The bits that the codes of each weight need. It takes their values to tell, so it is found once.
#[derive(Default)]
pub(crate) struct CodeBits(Mutex<HashMap<Constant, usize>>);

impl CodeBits {
    fn of(&self, codes: &Constant) -> Result<usize> {
        if let Some(&bits) = self.0.lock().get(codes) {
            return Ok(bits);
        }
        let offset = offset_to_unsigned(codes.dtype(), 4);
        // A view could only leave some out, and is slow to apply.
        let tensor = tachylite_ref::materialize(beneath_views(codes))?;
        let is_nibble = |byte: &u8| byte.wrapping_add(offset) < 16;
        let bits = if tensor.as_bytes().iter().all(is_nibble) {
            4
        } else {
            8
        };
        self.0.lock().insert(codes.clone(), bits);
        Ok(bits)
    }
}

impl Blocks {
    /// The right operand of a matrix product in this form, if it is such a weight, and the constants
    /// that it reads from [`Emitter::with_weights`].
    pub fn of(context: KernelContext, operand: &Operand) -> Result<Option<(Self, Vec<Constant>)>> {
        let Some(Factors { codes, zero, scale }) = blocked_factors(context, operand) else {
            return Ok(None);
        };
        let (dtype, bits) = (operand.dtype(), context.code_bits.of(&codes)?);
        let offset = f64::from(offset_to_unsigned(codes.dtype(), bits));
        let (blocks, columns) = (codes.shape()[0] / BLOCK, codes.shape()[1]);

        let mut weights = Vec::new();
        let mut load = |constant: Constant, dtype, each: usize| {
            let stored = Layout::contiguous(&Shape::new([blocks, columns, each]));
            let mut expr = Expr::default();
            let input = context.kernel.inputs.len() + weights.len();
            expr.load(input, stored.regroup(&[vec![1], vec![0, 2]]), dtype);
            weights.push(constant);
            expr
        };
        // Rounding these to f16 costs no more than rounding the weights would.
        let factor_type = if dtype == DType::F16 {
            dtype
        } else {
            DType::F32
        };
        let per_block = |factor: &Constant| every(factor, 0, 0, BLOCK)?.cast(factor_type);
        let unsigned = codes.cast(DType::U8)?.with_number(ScalarOp::Add, offset)?;
        let words = load(in_bytes(&unsigned, bits)?, DType::U32, BLOCK * bits / 32);
        let scale = load(per_block(&scale)?, factor_type, 1);
        let zero = match only_number(&zero) {
            Some(number) => {
                let mut expr = Expr::default();
                expr.constant(Scalar::from_f64(DType::F32, number + offset));
                expr
            }
            None => {
                let zero = per_block(&zero)?.with_number(ScalarOp::Add, offset)?;
                load(zero, factor_type, 1)
            }
        };
        let blocks = Self {
            bits,
            dtype,
            words,
            scale,
            zero,
        };
        Ok(Some((blocks, weights)))
    }

    /// `code - zero` for lanes at (batch, column, depth) that lie in one block, and their scale.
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

    /// The weights themselves, for lanes that lie in one block.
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

/// The factors of an operand, as `[depth, columns]`, if its scales change along the depth and only
/// between blocks. With one scale to a column, floats are as good and are quicker for many rows.
fn blocked_factors(context: KernelContext, operand: &Operand) -> Option<Factors> {
    let (input, layout) = operand.expr.as_load()?;
    let Buffer::Constant(constant) = &context.kernel.inputs[input] else {
        return None;
    };
    let &[depth, columns] = &operand.shape.as_constant()?[..] else {
        return None;
    };
    let is_whole = constant.count() == depth * columns && constant.count() > 0;
    if !(is_whole && depth.is_multiple_of(BLOCK) && context.fits_32_bits(operand.dtype())) {
        return None;
    }
    let weight = match layout.is_contiguous() {
        true => constant.reshape(&[depth, columns]).ok()?,
        false if layout.transpose(&[1, 0]).is_contiguous() => {
            let turned = constant.reshape(&[columns, depth]).ok()?;
            turned.then(Op::Transpose(vec![1, 0])).ok()?
        }
        false => return None,
    };
    let factors = Factors::of(&weight)?;
    let repeats = |factor, length| repeats_down(factor, &[], length);
    let is_blocked = repeats(&factors.scale, BLOCK)
        && repeats(&factors.zero, BLOCK)
        && !repeats(&factors.scale, depth);
    is_blocked.then_some(factors)
}

/// Whether a recipe's form shows that a matrix is the same for each run of `length` rows. The matrix
/// is `constant` seen through `views`, of which the first is applied first.
fn repeats_down(constant: &Constant, views: &[Op], length: usize) -> bool {
    let seen = |layout| {
        views
            .iter()
            .try_fold(layout, |layout: Layout, view| layout.view(view))
    };
    let down = |layout| seen(layout).map(|layout| layout.axes[0].clone());
    let own = Layout::contiguous(&constant.ty().shape);
    let is_repeated = down(own.clone()).is_some_and(|modes| {
        let repeats = modes.iter().rev().take_while(|mode| mode.stride == 0);
        let repeats: Dim = repeats.map(|mode| &mode.size).product();
        repeats.is_multiple_of(length)
    });
    let Contents::Lazy { op, inputs } = constant.contents() else {
        return is_repeated;
    };
    let all = |views: &[Op]| {
        inputs
            .iter()
            .all(|input| repeats_down(input, views, length))
    };
    is_repeated
        || match op {
            Op::Elementwise(_) => all(views),
            _ if op.is_view() => all(&[slice::from_ref(op), views].concat()),
            // Matrices side by side, as merged projections are.
            Op::Concat { axis } if own.axes.len() == 2 => {
                let turns = views
                    .iter()
                    .filter(|view| **view == Op::Transpose(vec![1, 0]));
                turns.count() == views.len() && *axis != views.len() % 2 && all(views)
            }
            _ => false,
        }
}

/// The number that a recipe's form shows a constant to be throughout.
fn only_number(constant: &Constant) -> Option<f64> {
    let source = beneath_views(constant);
    match source.contents() {
        Contents::Lazy {
            op: Op::Concat { .. },
            inputs,
        } => {
            let first = only_number(&inputs[0]);
            first.filter(|_| inputs.iter().all(|input| only_number(input) == first))
        }
        _ => source.as_scalar().map(Scalar::to_f64),
    }
}

fn beneath_views(constant: &Constant) -> &Constant {
    match constant.contents() {
        Contents::Lazy { op, inputs } if op.is_view() => beneath_views(&inputs[0]),
        _ => constant,
    }
}

fn offset_to_unsigned(dtype: DType, bits: usize) -> u8 {
    u8::from(dtype.is_signed_integer()) << (bits - 1)
}

/// Codes of `[depth, columns]` as the bytes of `[block, column, ..]`, the first code lowest.
fn in_bytes(codes: &Constant, bits: usize) -> Result<Constant> {
    let shape = [codes.shape()[0] / BLOCK, BLOCK, codes.shape()[1]];
    let codes = codes.reshape(&shape)?.then(Op::Transpose(vec![0, 2, 1]))?;
    if bits == 8 {
        return Ok(codes);
    }
    let high = every(&codes, 2, 1, 2)?.with_number(ScalarOp::ShiftLeft, 4.0)?;
    every(&codes, 2, 0, 2)?.with(ScalarOp::Or, &high)
}

/// One position of each `step` along an axis.
fn every(constant: &Constant, axis: usize, start: usize, step: usize) -> Result<Constant> {
    constant.then(Op::Slice(Slice {
        axis,
        start: start.into(),
        length: (constant.shape()[axis] / step).into(),
        step: step as i64,
    }))
}
