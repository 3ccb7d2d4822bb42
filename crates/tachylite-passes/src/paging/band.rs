//! Abstract interpretation of attention masks, which proves that one is causal or a sliding window.
//!
//! The analysis evaluates a single element, for query `i` and key `j` as symbols. An integer is then a
//! polynomial. A comparison of two becomes a step function of the distance from the key to the query, and
//! so does all that is computed from it.

use tachylite_ir::ScalarOp::{Add, Cast, Equal, Less, LessEqual, Mul, Neg, Sub};
use tachylite_ir::{
    Constant, DType, Dim, Module, Op, Scalar, ScalarOp, Sizes, Symbol, Tensor, ValueId,
};

/// The positions of the query and the key. No module has these symbols.
const QUERY: Symbol = Symbol(u32::MAX);
const KEY: Symbol = Symbol(u32::MAX - 1);

/// How many instructions are looked through for one mask.
const BUDGET: usize = 400;

/// A key with a bias this low gets no weight. The lowest `f16` is just below it.
const HIDDEN: f64 = -6.5e4;

/// The keys that a query sees, as [`PagedAttention`](tachylite_ir::PagedAttention) states them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Band {
    pub causal: bool,
    pub window: Option<usize>,
}

/// The band in which a `[.., rows, keys]` mask is 0, if it hides everything else. The queries are at
/// the last positions. If there is just one, every row must be the same.
pub(super) fn find_band(module: &Module, mask: ValueId, queries: &Dim, keys: &Dim) -> Option<Band> {
    let query = (*queries != 1).then(|| Dim::from(QUERY));
    let mut index = vec![None; module.ty(mask).rank() - 2];
    index.extend([query.clone(), Some(KEY.into())]);
    let mut analysis = Analysis {
        module,
        distance: keys - queries + query.unwrap_or(Dim::ZERO) - Dim::from(KEY),
        queries,
        keys,
        budget: BUDGET,
    };
    let Element::Steps(Steps(mut steps)) = analysis.element(mask, index)? else {
        return None;
    };
    // Only some distances occur.
    steps.retain(|&(start, _)| keys.as_constant().is_none_or(|keys| start < keys));
    if *queries == 1 {
        steps.drain(..steps.iter().rposition(|&(start, _)| start <= 0)?);
        steps[0].0 = i64::MIN;
    }
    let is_seen = |(start, bias): (i64, Scalar)| {
        let bias = bias.to_f64();
        (bias == 0.0 || bias <= HIDDEN).then_some((start, bias == 0.0))
    };
    let mut runs: Vec<_> = steps.into_iter().map(is_seen).collect::<Option<_>>()?;
    runs.dedup_by_key(|(_, is_seen)| *is_seen);
    let (causal, end) = match runs[..] {
        [(_, true)] => (false, None),
        [(_, true), (end @ 1.., false)] => (false, Some(end)),
        [(_, false), (0, true)] => (true, None),
        [(_, false), (0, true), (end, false)] => (true, Some(end)),
        _ => return None,
    };
    let window = end.map(|end| end as usize);
    Some(Band { causal, window })
}

/// A step function of the distance: each value holds from its start. The first start is `i64::MIN`.
#[derive(Clone)]
struct Steps(Vec<(i64, Scalar)>);

impl Steps {
    fn uniform(value: Scalar) -> Self {
        Self(vec![(i64::MIN, value)])
    }

    fn at(&self, distance: i64) -> Scalar {
        self.0[self.0.partition_point(|&(start, _)| start <= distance) - 1].1
    }

    /// Every distance at which any of the functions has a step.
    fn starts<'a>(functions: impl IntoIterator<Item = &'a Self>) -> Vec<i64> {
        let steps = functions.into_iter().flat_map(|function| &function.0);
        let mut starts = Vec::from_iter(steps.map(|&(start, _)| start));
        starts.sort_unstable();
        starts.dedup();
        starts
    }

    fn apply(op: ScalarOp, operands: &[Self]) -> Option<Self> {
        let step = |start: i64| {
            let tensor = |operand: &Self| Constant::from(operand.at(start)).stored().ok()?;
            let inputs: Vec<Tensor> = operands.iter().map(tensor).collect::<Option<_>>()?;
            let result = tachylite_ref::evaluate(&op.into(), &inputs, &Sizes::default()).ok()?;
            Some((start, Scalar::elements_of(&result[0]).next()?))
        };
        let starts = Self::starts(operands).into_iter();
        let mut steps: Vec<_> = starts.map(step).collect::<Option<_>>()?;
        steps.dedup_by_key(|(_, value)| *value);
        Some(Self(steps))
    }
}

enum Element {
    Integer(Dim),
    Steps(Steps),
}

impl Element {
    fn integer(&self) -> Option<Dim> {
        match self {
            Self::Integer(dim) => Some(dim.clone()),
            Self::Steps(Steps(steps)) => match steps[..] {
                [(_, value)] if value.to_f64() == f64::from(value.to_i64() as i32) => {
                    Some(value.to_i64().into())
                }
                _ => None,
            },
        }
    }

    fn steps(self, dtype: DType) -> Option<Steps> {
        match self {
            Self::Integer(dim) => Some(Steps::uniform(Scalar::from_i64(dtype, dim.as_constant()?))),
            Self::Steps(steps) => Some(steps),
        }
    }
}

/// A coordinate. The element may not depend on an axis whose position is `None`.
type Index = Vec<Option<Dim>>;

struct Analysis<'a> {
    module: &'a Module,
    /// How far the key lies before the query.
    distance: Dim,
    queries: &'a Dim,
    keys: &'a Dim,
    budget: usize,
}

/// Whether positions are exact in the type.
fn counts_exactly(dtype: DType) -> bool {
    dtype.bits() >= 32
}

impl Analysis<'_> {
    fn element(&mut self, value: ValueId, mut index: Index) -> Option<Element> {
        self.budget = self.budget.checked_sub(1)?;
        let module = self.module;
        let (inputs, ty) = (&module[value].inputs, module.checked_type(value).ok()?);
        for (position, _) in (index.iter_mut().zip(&ty.shape[..])).filter(|(_, size)| **size == 1) {
            *position = Some(Dim::ZERO);
        }
        match &module[value].op {
            Op::Literal(constant) => self.literal(constant, &index).map(Element::Steps),
            Op::Iota { dtype, .. } if counts_exactly(*dtype) => index.pop()?.map(Element::Integer),
            Op::DimValue(dim) => Some(Element::Integer(dim.clone())),
            Op::Broadcast(_) => self.element(inputs[0], index),
            Op::Transpose(permutation) => {
                let inverse = tachylite_ir::inverse_permutation(permutation);
                self.element(inputs[0], tachylite_ir::permuted(&index, &inverse))
            }
            Op::Slice(slice) => {
                let position = &mut index[slice.axis];
                *position = (position.take()).map(|position| position * slice.step + &slice.start);
                self.element(inputs[0], index)
            }
            Op::Reshape(shape) => {
                let before = &module.ty(inputs[0]).shape;
                let inner = |shape: &[Dim], axis: usize| shape[axis..].iter().product::<Dim>();
                let position = |axis: usize| {
                    let is_same = |&new: &usize| {
                        shape[new] == before[axis] && inner(shape, new) == inner(before, axis)
                    };
                    index[(0..shape.len()).find(is_same)?].clone()
                };
                self.element(inputs[0], (0..before.len()).map(position).collect())
            }
            // Any element will do, if all are the same.
            Op::Gather { .. } | Op::GatherElements => {
                self.element(inputs[0], vec![None; module.ty(inputs[0]).rank()])
            }
            &Op::Concat { axis } => self.after_past(inputs, axis, index),
            &Op::Elementwise(op) => self.elementwise(op, inputs, &index),
            _ => None,
        }
    }

    fn steps(&mut self, value: ValueId, index: Index) -> Option<Steps> {
        (self.element(value, index)?).steps(self.module.ty(value).dtype)
    }

    /// An element of a constant whose diagonals each have one value, as a triangle of ones does.
    fn literal(&self, constant: &Constant, index: &Index) -> Option<Steps> {
        if let Some(value) = constant.as_scalar() {
            return Some(Steps::uniform(value));
        }
        let mut positions = index.iter().cloned().rev().chain([Some(Dim::ZERO)]);
        let (column, row) = (positions.next()??, positions.next()??);
        let shift = (row - column - &self.distance).as_constant()?;
        let (shape, count) = (constant.shape(), constant.count());
        if count == 0 || shape.iter().rev().take(2).product::<usize>() != count {
            return None;
        }
        let (tensor, columns) = (
            tachylite_ref::materialize(constant).ok()?,
            shape[shape.len() - 1],
        );
        let width = constant.dtype().bytes_for(1);
        let rows = Vec::from_iter(tensor.as_bytes().chunks(columns * width));
        if (rows.windows(2)).any(|pair| pair[1][width..] != pair[0][..(columns - 1) * width]) {
            return None;
        }
        // From the top right corner to the bottom left one, `row - column` rises by 1 each time.
        let top = rows[0].chunks(width).rev();
        let edge = top.chain(rows[1..].iter().map(|row| &row[..width]));
        let step = |(start, bytes): (i64, &[u8])| {
            let element = Tensor::from_bytes(constant.dtype(), [], bytes).ok()?;
            Some((start, Scalar::elements_of(&element).next()?))
        };
        let mut edge = Vec::from_iter((1 - columns as i64 - shift..).zip(edge));
        edge.dedup_by_key(|(_, bytes)| *bytes);
        edge[0].0 = i64::MIN;
        edge.into_iter().map(step).collect::<Option<_>>().map(Steps)
    }

    /// An element of a mask for the past keys followed by one for the new ones. Every past key lies at a
    /// distance of 1 or more, so the second serves for all if the two agree there.
    fn after_past(&mut self, parts: &[ValueId], axis: usize, mut index: Index) -> Option<Element> {
        let &[past, new] = parts else {
            return None;
        };
        let boundary = self.keys - self.queries;
        if index[axis] != Some(KEY.into()) || self.module.ty(past).shape[axis] != boundary {
            return None;
        }
        let past = self.steps(past, index.clone())?;
        index[axis] = Some(Dim::from(KEY) - boundary);
        let new = self.steps(new, index)?;
        let mut distances = Steps::starts([&past, &new])
            .into_iter()
            .map(|start| start.max(1));
        (distances.all(|distance| past.at(distance) == new.at(distance)))
            .then_some(Element::Steps(new))
    }

    fn elementwise(&mut self, op: ScalarOp, inputs: &[ValueId], index: &Index) -> Option<Element> {
        let operands = inputs
            .iter()
            .map(|&input| self.element(input, index.clone()));
        let operands: Vec<_> = operands.collect::<Option<_>>()?;
        let is_varying = |operand: &Element| matches!(operand, Element::Integer(dim) if dim.as_constant().is_none());
        if !operands.iter().any(is_varying) {
            let steps =
                |(operand, &input): (Element, _)| operand.steps(self.module.ty(input).dtype);
            let operands: Option<Vec<_>> = operands.into_iter().zip(inputs).map(steps).collect();
            return Steps::apply(op, &operands?).map(Element::Steps);
        }
        let operands: Vec<_> = operands
            .iter()
            .map(Element::integer)
            .collect::<Option<_>>()?;
        Some(match (op, &operands[..]) {
            (Cast(dtype), [x]) if counts_exactly(dtype) => Element::Integer(x.clone()),
            (Neg, [x]) => Element::Integer(-x),
            (Add, [x, y]) => Element::Integer(x + y),
            (Sub, [x, y]) => Element::Integer(x - y),
            (Mul, [x, y]) => Element::Integer(x * y),
            (Less, [x, y]) => Element::Steps(self.is_non_negative(y - x - 1)?),
            (LessEqual, [x, y]) => Element::Steps(self.is_non_negative(y - x)?),
            (Equal, [x, y]) => {
                let sides = [self.is_non_negative(y - x)?, self.is_non_negative(x - y)?];
                Element::Steps(Steps::apply(ScalarOp::And, &sides)?)
            }
            _ => return None,
        })
    }

    fn is_non_negative(&self, dim: Dim) -> Option<Steps> {
        let step = |start: i64, after: bool| {
            Steps(vec![(i64::MIN, (!after).into()), (start, after.into())])
        };
        if let Some(offset) = (&dim - &self.distance).as_constant() {
            return Some(step(offset.checked_neg()?, true));
        }
        if let Some(last) = (&dim + &self.distance).as_constant() {
            return Some(step(last.checked_add(1)?, false));
        }
        // A linear function has its extremes at the corners.
        let holds_everywhere = |dim: Dim| {
            let corners = [Dim::ZERO, self.queries - 1]
                .into_iter()
                .flat_map(|query| [Dim::ZERO, self.keys - 1].map(|key| (query.clone(), key)));
            let at = |(query, key): (Dim, Dim)| {
                dim.substitute(&|symbol| match symbol {
                    QUERY => Some(query.clone()),
                    KEY => Some(key.clone()),
                    _ => None,
                })
            };
            let is_linear = (dim.terms().iter())
                .all(|term| term.factors.is_empty() || term.as_symbol().is_some());
            is_linear && corners.map(at).all(|corner| corner.is_never_negative())
        };
        let (always, never) = (holds_everywhere(dim.clone()), holds_everywhere(-dim - 1));
        (always || never).then(|| Steps::uniform(always.into()))
    }
}
