//! Operators on scales and zero points, which work on the one value of each block.

use tachylite_ir::ScalarOp::{Cast, Mul};
use tachylite_ir::{
    Blockwise, Constant, Contents, DType, Layout, Mode, Op, Result, Shape, Sizes, permuted,
};

use crate::lazy::{LazyOps, axes_but};
use crate::rewrite::need;

/// The tensor that is [`Blockwise`] values repeated over their blocks.
#[derive(Clone)]
pub(crate) struct Spread {
    pub blockwise: Blockwise,
    shape: Vec<usize>,
}

fn gcd(first: usize, second: usize) -> usize {
    match second {
        0 => first,
        _ => gcd(second, first % second),
    }
}

impl Spread {
    pub fn new(blockwise: &Blockwise, shape: &[usize]) -> Self {
        Self::from_parts(blockwise.values.clone(), blockwise.block.clone(), shape)
    }

    fn from_parts(values: Constant, block: Vec<usize>, shape: &[usize]) -> Self {
        Self {
            blockwise: Blockwise { values, block },
            shape: shape.to_vec(),
        }
    }

    /// A constant in the largest blocks that the broadcasts among its last `steps` steps show.
    pub fn of(constant: &Constant, steps: usize) -> Self {
        let shape = constant.shape();
        let through = || {
            need!(let (Contents::Lazy { op, inputs }, 1..) = (constant.contents(), steps));
            let inner = |input| Self::of(input, steps - 1);
            match (op, &inputs[..]) {
                (Op::Elementwise(Cast(dtype)), [input]) => {
                    let mut spread = inner(input);
                    spread.blockwise.values = spread.blockwise.values.cast(*dtype)?;
                    Ok(Some(spread))
                }
                (Op::Elementwise(Mul), [left, right]) if constant.dtype() == DType::F32 => {
                    inner(left).times(&inner(right)).map(Some)
                }
                _ if op.is_view() || matches!(op, Op::Concat { .. }) => {
                    Self::moved(op, &Vec::from_iter(inputs.iter().map(inner)), shape)
                }
                _ => Ok(None),
            }
        };
        let by_element = || Self::from_parts(constant.clone(), vec![1; shape.len()], shape);
        through().ok().flatten().unwrap_or_else(by_element)
    }

    /// The values change only at multiples of this along an axis. It is 0 if they never do, which
    /// is neutral to [`gcd`].
    fn period(&self, axis: usize) -> usize {
        match self.blockwise.values.shape()[axis] {
            1 => 0,
            _ => self.blockwise.block[axis],
        }
    }

    /// The same tensor, in blocks of `length` along an axis, which must divide its period. Blocks of
    /// 0 leave an axis along which nothing changes as it is.
    pub fn split(mut self, axis: usize, length: usize) -> Result<Self> {
        let (period, Blockwise { values, block }) = (self.period(axis), &mut self.blockwise);
        if length == 0 || length == block[axis] {
            return Ok(self);
        }
        let count = self.shape[axis].div_ceil(length);
        let copies = if period == 0 { count } else { period / length };
        *values = (values.repeat_interleave(axis, copies)?).slice(axis, 0, count, 1)?;
        block[axis] = length;
        Ok(self)
    }

    /// The same tensors in common blocks along the given axes.
    fn in_common_blocks(spreads: &[Self], axes: &[usize]) -> Result<Vec<Self>> {
        let common = |axis: usize| (spreads.iter().map(|each| each.period(axis))).fold(0, gcd);
        let split = |each: Self, &axis: &usize| each.split(axis, common(axis));
        (spreads
            .iter()
            .map(|each| axes.iter().try_fold(each.clone(), split)))
        .collect()
    }

    /// The elementwise product, in `f32`.
    pub fn times(&self, other: &Self) -> Result<Self> {
        let axes = Vec::from_iter(0..self.shape.len());
        let mut both = Self::in_common_blocks(&[self.clone(), other.clone()], &axes)?;
        let [left, right] = [0, 1].map(|side| both[side].blockwise.values.cast(DType::F32));
        both[0].blockwise.values = left?.with(Mul, &right?)?;
        Ok(both.swap_remove(0))
    }

    /// The result of a view or a concatenation, which has the given shape, unless it cuts the blocks
    /// unevenly.
    pub fn moved(op: &Op, inputs: &[Self], shape: &[usize]) -> Result<Option<Self>> {
        need!(!shape.contains(&0) && inputs.iter().all(|each| !each.shape.contains(&0)));
        let first = &inputs[0];
        let Blockwise { values, block } = &first.blockwise;
        if values.count() == 1 && inputs.iter().all(|each| each.blockwise.values == *values) {
            let values = values.reshape(&vec![1; shape.len()])?;
            return Ok(Some(Self::from_parts(values, shape.to_vec(), shape)));
        }
        let (values, block) = match op {
            Op::Transpose(order) => (values.then(op.clone())?, permuted(block, order)),
            Op::Broadcast(_) => {
                let along = |axis: usize| match first.period(axis) {
                    0 => shape[axis],
                    period => period,
                };
                (values.clone(), (0..shape.len()).map(along).collect())
            }
            Op::Slice(slice) if first.period(slice.axis) == 0 => {
                let mut block = block.clone();
                block[slice.axis] = shape[slice.axis];
                (values.clone(), block)
            }
            Op::Slice(slice) => {
                let (axis, start) = (slice.axis, slice.start.length(&Sizes::default())?);
                let length = match slice.step {
                    1 => gcd(block[axis], start),
                    _ => 1,
                };
                let Blockwise { values, block } = first.clone().split(axis, length)?.blockwise;
                let count = shape[axis].div_ceil(length);
                (
                    values.slice(axis, start / length, count, slice.step)?,
                    block,
                )
            }
            Op::Reshape(_) => return first.reshape(shape),
            Op::Concat { axis } => return Self::concat(inputs, *axis, shape).map(Some),
            _ => return Ok(None),
        };
        Ok(Some(Self::from_parts(values, block, shape)))
    }

    /// Reshapes the layout that repeats the values. The repeats that end a new axis are its block.
    fn reshape(&self, shape: &[usize]) -> Result<Option<Self>> {
        let in_whole_blocks = |spread: Self, axis| {
            let length = gcd(spread.period(axis), spread.shape[axis]);
            spread.split(axis, length)
        };
        let Blockwise { values, block } =
            ((0..self.shape.len()).try_fold(self.clone(), in_whole_blocks)?).blockwise;
        let counts = values.shape().iter().zip(&block);
        let once = Shape::new(counts.clone().flat_map(|(&count, _)| [count, 1]));
        let repeated = Shape::new(counts.flat_map(|(&count, &length)| [count, length]));
        let layout = Layout::contiguous(&once).broadcast(&repeated);
        need!(let Some(layout) = layout.reshape(&Shape::new(shape.iter().copied())));

        let mut axes = layout.evaluate(&Sizes::default())?.axes;
        let is_repeat = |mode: &Mode<i64>| mode.stride == 0;
        let size = |mode: &Mode<i64>| mode.size as usize;
        let block = (axes.iter_mut())
            .map(|modes| {
                modes
                    .pop_if(|mode| is_repeat(mode))
                    .as_ref()
                    .map_or(1, size)
            })
            .collect();
        let modes = axes.iter().flatten();
        let distinct = (modes.clone()).map(|mode| if is_repeat(mode) { 1 } else { size(mode) });
        let counts = axes.iter().map(|modes| modes.iter().map(size).product());
        let values = (values.reshape(&Vec::from_iter(distinct))?)
            .broadcast(&Vec::from_iter(modes.map(size)))?
            .reshape(&Vec::from_iter(counts))?;
        Ok(Some(Self::from_parts(values, block, shape)))
    }

    fn concat(inputs: &[Self], axis: usize, shape: &[usize]) -> Result<Self> {
        let inputs = Self::in_common_blocks(inputs, &axes_but(axis, shape.len()))?;
        let boundaries = (inputs.iter()).flat_map(|each| [each.period(axis), each.shape[axis]]);
        let length = boundaries.fold(0, gcd);
        let mut block = inputs[0].blockwise.block.clone();
        block[axis] = length;

        let own = inputs[0].blockwise.values.dtype();
        let is_mixed = (inputs.iter()).any(|each| each.blockwise.values.dtype() != own);
        let dtype = if is_mixed { DType::F32 } else { own };
        let values = |each: Self| each.split(axis, length)?.blockwise.values.cast(dtype);
        let values = inputs.into_iter().map(values).collect::<Result<_>>()?;
        let values = Constant::lazy(Op::Concat { axis }, values)?;
        Ok(Self::from_parts(values, block, shape))
    }
}
