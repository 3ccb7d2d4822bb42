//! Symbolic shape inference through values: small integer tensors are followed as dims.
//!
//! Exporters compute shapes with ordinary operators. The operators here emit ordinary instructions
//! for them too, and this module interprets those instructions over [`Dim`]s, so no operator needs
//! a second, symbolic definition. Moving elements is left to the reference evaluator, which is
//! given their positions in place of the elements themselves.

mod contents;
mod mask_lengths;
mod ratios;

use std::rc::Rc;

use tachylite_ir::{
    Atom, DType, Dim, Module, Op, Reduction, Result, Scalar, ScalarOp, Sizes, Tensor, TensorType,
    Type, ValueId, ensure, error,
};

use crate::Tracer;

/// The most elements of a tracked tensor: two pads for each axis of any real tensor, with room.
const MAX_TRACKED: usize = 64;

/// The most elements of an input that is read on account of something derived from it. Longer
/// ones are more likely data than sizes, and guarding on data would recompile at every run.
const MAX_TRACKED_INPUT: usize = 16;

/// The most elements of a constant that is computed while tracing.
const MAX_EVALUATED: usize = 1 << 22;

/// The most atoms in a tracked dim. Repeated products grow without bound, so beyond this the
/// value is compiled in.
const MAX_ATOMS: usize = 48;

/// What it takes to know a value, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dependence {
    /// Nothing but the model.
    Constants,
    /// The sizes of the inputs.
    Sizes,
    /// The elements of small integer inputs.
    SmallInputs,
    /// Running the module.
    Data,
}

/// The elements of a value that does not depend on data.
#[derive(Clone)]
pub(crate) enum Known {
    Tensor(Tensor),
    Dims(Rc<[Dim]>),
}

impl Known {
    pub fn dims(&self) -> Vec<Dim> {
        match self {
            Self::Dims(dims) => dims.to_vec(),
            Self::Tensor(tensor) => (Scalar::elements_of(tensor))
                .map(|element| element.to_i64().into())
                .collect(),
        }
    }
}

pub(crate) fn is_trackable(ty: &TensorType) -> bool {
    matches!(ty.dtype, DType::I64 | DType::I32 | DType::Bool) && is_small(ty)
}

pub(crate) fn is_small(ty: &TensorType) -> bool {
    has_at_most(ty, MAX_TRACKED)
}

fn has_at_most(ty: &TensorType, limit: usize) -> bool {
    let is_small = |dim: &Dim| dim.as_constant().is_some_and(|size| size <= limit as i64);
    ty.shape.iter().all(is_small) && is_small(&ty.shape.count())
}

fn has_symbols(op: &Op) -> bool {
    !op.symbols().is_empty()
}

/// Whether the operator has a meaning over dims that does not compile their values in.
fn keeps_symbols(op: &Op) -> bool {
    use ScalarOp as S;
    match op {
        Op::Elementwise(op) => !matches!(op, S::Pow | S::ShiftLeft | S::ShiftRight),
        Op::DimValue(_) | Op::Check(_) => true,
        Op::Concat { .. } | Op::Gather { .. } | Op::Reduce { .. } => true,
        op => op.is_view() && !has_symbols(op),
    }
}

impl Dependence {
    pub(crate) fn of(module: &Module, value: ValueId, earlier: &[Self]) -> Self {
        let instruction = &module[value];
        let Type::Tensor(ty) = &instruction.ty else {
            return Self::Data;
        };
        let inputs = instruction.inputs.iter();
        let most = inputs.clone().map(|input| earlier[input.index()]).max();
        match (&instruction.op, most.unwrap_or(Self::Constants)) {
            (Op::Parameter { .. }, _) => {
                match is_trackable(ty) && ty.rank() <= 1 && has_at_most(ty, MAX_TRACKED_INPUT) {
                    true => Self::SmallInputs,
                    false => Self::Data,
                }
            }
            (_, Self::Data) => Self::Data,
            (op, Self::Constants) if !has_symbols(op) => Self::Constants,
            (op, most) => {
                let mut types = inputs.map(|&input| module.ty(input)).chain([ty]);
                match keeps_symbols(op) && types.all(is_trackable) {
                    true => most.max(Self::Sizes),
                    false => Self::Data,
                }
            }
        }
    }
}

fn atom_count(dim: &Dim) -> usize {
    let size = |atom: &Atom| match atom {
        Atom::Symbol(_) => 1,
        Atom::Quotient(left, right) | Atom::Min(left, right) | Atom::Max(left, right) => {
            1 + atom_count(left) + atom_count(right)
        }
    };
    (dim.terms().iter().flat_map(|term| &term.factors).map(size)).sum()
}

fn evaluate(op: &Op, inputs: &[Tensor]) -> Result<Tensor> {
    tachylite_ref::evaluate(op, inputs, &Sizes::default())?
        .pop()
        .ok_or_else(|| error!(Internal, "{} gave no result", op.name()))
}

/// Constant dims as a tensor of a type whose shape is constant.
fn tensor_of(ty: &TensorType, elements: Vec<i64>) -> Result<Tensor> {
    let tensor = Tensor::new(ty.shape.evaluate(&Sizes::default())?, elements)?;
    evaluate(&ScalarOp::Cast(ty.dtype).into(), &[tensor])
}

impl<'a> Tracer<'a> {
    /// The elements of a value that does not depend on data.
    pub(crate) fn know(&'a self, value: ValueId) -> Result<Known> {
        // Not recursive, since a chain may be as long as the model.
        let mut wanted = vec![value];
        while let Some(&next) = wanted.last() {
            let is_missing = |value: &ValueId| !self.known.borrow().contains_key(value);
            if is_missing(&next) {
                let inputs = self.env.borrow().module()[next].inputs.clone();
                if inputs.iter().any(is_missing) {
                    wanted.extend(inputs.into_iter().filter(is_missing));
                    continue;
                }
                let known = self.interpret(next)?;
                self.known.borrow_mut().insert(next, known);
            }
            wanted.pop();
        }
        Ok(self.known.borrow()[&value].clone())
    }

    /// The elements of a known value, with any symbols among them compiled in.
    pub(crate) fn pinned(&'a self, value: ValueId) -> Result<Tensor> {
        match self.know(value)? {
            Known::Tensor(tensor) => Ok(tensor),
            Known::Dims(dims) => {
                let elements = dims.iter().map(|dim| self.pin(dim)).collect();
                tensor_of(&self.value(value).ty(), elements)
            }
        }
    }

    fn interpret(&'a self, value: ValueId) -> Result<Known> {
        let instruction = self.env.borrow().module()[value].clone();
        let (op, inputs) = (&instruction.op, &instruction.inputs[..]);
        let ty = self.value(value).ty();
        let is_symbolic = |input: &ValueId| matches!(self.known.borrow()[input], Known::Dims(_));
        let dims = match op {
            Op::Parameter { .. } => Some(self.env.borrow_mut().hinted()?.input_extents(value)?),
            Op::DimValue(dim) => Some(vec![dim.clone()]),
            Op::Check(check) if is_trackable(&ty) => {
                let dims = self.known.borrow()[&inputs[0]].dims();
                let guarded = dims.iter().try_for_each(|dim| self.guard(check, dim));
                guarded.map_err(|error| error.at(instruction.origin.as_ref()))?;
                Some(dims)
            }
            _ if inputs.iter().any(is_symbolic) => self.over_dims(op, inputs, &ty)?,
            _ => None,
        };
        let Some(dims) = dims else {
            ensure!(
                has_at_most(&ty, MAX_EVALUATED),
                Unsupported,
                "a size depends on a constant as large as {ty}"
            );
            let inputs: Result<Vec<_>> = inputs.iter().map(|&input| self.pinned(input)).collect();
            return evaluate(op, &inputs?).map(Known::Tensor);
        };
        let dims: Vec<_> = dims.iter().map(|dim| self.resolve(dim)).collect();
        match dims.iter().map(Dim::as_constant).collect() {
            Some(constants) => tensor_of(&ty, constants).map(Known::Tensor),
            None => Ok(Known::Dims(dims.into())),
        }
    }

    /// The result as dims, if the operator can be applied to them.
    fn over_dims(
        &'a self,
        op: &Op,
        inputs: &[ValueId],
        ty: &TensorType,
    ) -> Result<Option<Vec<Dim>>> {
        let elements: Vec<_> = (inputs.iter())
            .map(|input| self.known.borrow()[input].dims())
            .collect();
        Ok(match op {
            Op::Elementwise(op) => {
                let element = |position: usize| {
                    let operands = elements.iter().map(|operand| &operand[position]);
                    self.scalar_over_dims(*op, ty.dtype, &operands.collect::<Vec<_>>())
                };
                (0..elements[0].len()).map(element).collect()
            }
            Op::Reduce { reduction, .. } if ty.shape.count() == 1 => {
                let combine = |left: Dim, right: &Dim| {
                    self.scalar_over_dims(reduction.combiner(), ty.dtype, &[&left, right])
                };
                let parts = elements[0].split_first();
                let parts = parts.filter(|_| *reduction != Reduction::Mean);
                let total =
                    parts.and_then(|(first, rest)| rest.iter().try_fold(first.clone(), combine));
                total.map(|total| vec![total])
            }
            Op::Reduce { .. } => None,
            _ => self.moved(op, inputs, elements)?,
        })
    }

    /// Where an operator that only moves elements puts the given ones of each input.
    pub(crate) fn moved<T: Clone>(
        &'a self,
        op: &Op,
        inputs: &[ValueId],
        elements: Vec<Vec<T>>,
    ) -> Result<Option<Vec<T>>> {
        let (mut pool, mut labels) = (Vec::new(), Vec::new());
        for (position, (&input, elements)) in inputs.iter().zip(elements).enumerate() {
            if matches!(op, Op::Gather { .. }) && position == 1 {
                labels.push(self.pinned(input)?);
                continue;
            }
            let shape = self.value(input).ty().shape.evaluate(&Sizes::default())?;
            let positions = (pool.len() as i64..).take(elements.len());
            labels.push(Tensor::new(shape, positions.collect::<Vec<_>>())?);
            pool.extend(elements);
        }
        let moved = evaluate(op, &labels)?;
        let element = |&label: &i64| pool.get(label as usize).cloned();
        Ok(moved.as_slice::<i64>()?.iter().map(element).collect())
    }

    fn scalar_over_dims(&'a self, op: ScalarOp, result: DType, operands: &[&Dim]) -> Option<Dim> {
        let truth = |answer: bool| Dim::from(i64::from(answer));
        let sign = |dim: &Dim| if self.less(dim, 0) { -1 } else { 1 };
        // Integer division rounds towards zero, and that of dims rounds down.
        let quotient = |left: &Dim, right: &Dim| {
            let (left_sign, right_sign) = (sign(left), sign(right));
            (left * left_sign).div_floor(right * right_sign) * (left_sign * right_sign)
        };
        let dim = match (op, operands) {
            (ScalarOp::Cast(_), [x]) if result == DType::Bool => truth(!self.equal(*x, 0)),
            (ScalarOp::Cast(_), [x]) if result == DType::I32 && self.less(i32::MAX, *x) => {
                return None;
            }
            (ScalarOp::Cast(_), [x]) => (*x).clone(),
            (ScalarOp::Neg, [x]) => -*x,
            (ScalarOp::Abs, [x]) => *x * sign(x),
            (ScalarOp::Add, [x, y]) => *x + *y,
            (ScalarOp::Sub, [x, y]) => *x - *y,
            (ScalarOp::Mul, [x, y]) => *x * *y,
            (ScalarOp::Div, [x, y]) => quotient(x, y),
            (ScalarOp::Rem, [x, y]) if !self.equal(*y, 0) => *x - quotient(x, y) * *y,
            (ScalarOp::Min, [x, y]) => Dim::clone(if self.less(*y, *x) { y } else { x }),
            (ScalarOp::Max, [x, y]) => Dim::clone(if self.less(*x, *y) { y } else { x }),
            (ScalarOp::Equal, [x, y]) => truth(self.equal(*x, *y)),
            (ScalarOp::Less, [x, y]) => truth(self.less(*x, *y)),
            (ScalarOp::LessEqual, [x, y]) => truth(!self.less(*y, *x)),
            (ScalarOp::Select, [condition, x, y]) => {
                Dim::clone(if **condition == 0 { y } else { x })
            }
            _ => return None,
        };
        (atom_count(&dim) <= MAX_ATOMS).then_some(dim)
    }
}
