//! Lowering a program's tensor operators to the IR, whose broadcasts and attributes are explicit.

use tachylite_ir::{
    Check, Conv, ConvLayout, DType, Dim, Module, Op, Origin, Padding, Reduction, Result, Scalar,
    ScalarOp, Shape, Slice, TensorType, ValueId, Window, bail, ensure, error,
};

use super::operator::TensorOp;
use super::{ModuleId, Program, Windows};
use crate::Extent;

impl Program {
    pub(super) fn append_tensor_op(
        &mut self,
        module: ModuleId,
        origin: &Origin,
        op: TensorOp,
        inputs: &[ValueId],
    ) -> Result<ValueId> {
        let mut dims = |extents: &[Extent]| -> Vec<_> {
            let known = |extent| (extent != &Extent::Unknown).then(|| self.dim(extent));
            extents.iter().map(known).collect()
        };
        let dims = match &op {
            TensorOp::Reshape(extents) | TensorOp::Broadcast(extents) => dims(extents),
            TensorOp::NonMaxSuppression => vec![Some(self.dim(&Extent::Unknown))],
            _ => Vec::new(),
        };
        let module = &mut self.drafts[module.index].module;
        Writer { module, origin }.lower(op, dims, inputs)
    }
}

/// Appends the instructions of one node.
struct Writer<'a> {
    module: &'a mut Module,
    origin: &'a Origin,
}

impl Writer<'_> {
    fn add(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Result<ValueId> {
        self.module
            .add_from(Some(self.origin.clone()), op.into(), inputs)
    }

    fn ty(&self, inputs: &[ValueId], position: usize) -> Result<TensorType> {
        match inputs.get(position) {
            Some(&input) => self.module.checked_type(input).cloned(),
            None => bail!(InvalidModel, "has too few inputs: it gets {}", inputs.len()),
        }
    }

    /// `dims` are the operator's own: a shape with `None` where it is unknown, or a new symbol.
    fn lower(
        &mut self,
        op: TensorOp,
        dims: Vec<Option<Dim>>,
        inputs: &[ValueId],
    ) -> Result<ValueId> {
        let op = match op {
            TensorOp::Plain(op @ Op::Gather { axis }) if let &[data, indices] = inputs => {
                self.module.result_type(&op, inputs)?;
                let check = Check::index(&self.module.ty(data).shape[axis]);
                let indices = self.add(Op::Check(check), &[indices])?;
                return self.add(op, &[data, indices]);
            }
            TensorOp::Plain(op) => op,
            TensorOp::Elementwise(op @ (ScalarOp::Div | ScalarOp::Rem))
                if let &[dividend, divisor] = inputs
                    && self.ty(inputs, 1)?.dtype.is_integer() =>
            {
                let divisor = self.add(Op::Check(Check::divisor()), &[divisor])?;
                return self.elementwise(op, &[dividend, divisor]);
            }
            TensorOp::Elementwise(op) => return self.elementwise(op, inputs),
            TensorOp::Reshape(_) => Op::Reshape(complete(&dims, &self.ty(inputs, 0)?)?),
            TensorOp::Broadcast(_) => {
                let (Some(shape), &[input]) = (dims.into_iter().collect::<Option<Shape>>(), inputs)
                else {
                    bail!(
                        InvalidModel,
                        "takes one input, and a shape with no unknown axis"
                    );
                };
                return self.broadcast(input, &shape);
            }
            TensorOp::Slice { axis, range } => Op::Slice(Slice {
                axis,
                start: range.start.into(),
                length: Dim::from(range.end) - range.start,
                step: 1,
            }),
            TensorOp::Pad { padding, value } => Op::Pad {
                padding: padding.into_iter().map(to_padding).collect(),
                value: Scalar::from_f64(self.ty(inputs, 0)?.dtype, value),
            },
            TensorOp::MatMul => Op::MatMul {
                accumulator: accumulator(self.ty(inputs, 0)?.dtype),
            },
            TensorOp::Conv { windows, groups } => {
                let weights = self.ty(inputs, 1)?;
                let taps = Shape::new(weights.shape.iter().skip(2)).as_constant();
                let taps = taps.ok_or_else(|| {
                    error!(InvalidModel, "the windows of {weights} have no fixed size")
                })?;
                Op::Conv(Conv {
                    windows: windows.of_sizes(&taps)?,
                    groups,
                    layout: ConvLayout::ChannelsFirst,
                    accumulator: accumulator(weights.dtype),
                })
            }
            TensorOp::MaxPool { sizes, windows } => {
                let leading = self.ty(inputs, 0)?.rank().saturating_sub(sizes.len());
                Op::WindowReduce {
                    reduction: Reduction::Max,
                    windows: [vec![Window::UNIT; leading], windows.of_sizes(&sizes)?].concat(),
                }
            }
            TensorOp::NonMaxSuppression => {
                let count = dims.into_iter().flatten().product();
                return self.non_max_suppression(inputs, count);
            }
        };
        self.add(op, inputs)
    }

    fn broadcast(&mut self, mut value: ValueId, shape: &Shape) -> Result<ValueId> {
        let own = self.module.checked_type(value)?.shape.clone();
        if own.len() < shape.len() {
            let leading = vec![Dim::ONE; shape.len() - own.len()];
            value = self.add(Op::Reshape(Shape([leading, own.0].concat())), &[value])?;
        }
        match self.module.ty(value).shape == *shape {
            true => Ok(value),
            false => self.add(Op::Broadcast(shape.clone()), &[value]),
        }
    }

    fn elementwise(&mut self, op: ScalarOp, inputs: &[ValueId]) -> Result<ValueId> {
        let types = (0..inputs.len()).map(|position| self.ty(inputs, position));
        let types = types.collect::<Result<Vec<_>>>()?;
        let mut shape = Shape(vec![
            Dim::ONE;
            types.iter().map(TensorType::rank).max().unwrap_or(0)
        ]);
        for ty in &types {
            for (common, own) in shape.0.iter_mut().rev().zip(ty.shape.iter().rev()) {
                if *common == 1 {
                    *common = own.clone();
                } else if *own != 1 && own != common {
                    let types: Vec<_> = types.iter().map(ToString::to_string).collect();
                    bail!(
                        InvalidModel,
                        "the shapes do not broadcast: {}",
                        types.join(", ")
                    );
                }
            }
        }
        let inputs = inputs.iter().map(|&input| self.broadcast(input, &shape));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        self.add(op, &inputs)
    }

    /// Lists `(image, class, box)` for every place in the padded result, and keeps those in use.
    fn non_max_suppression(&mut self, inputs: &[ValueId], count: Dim) -> Result<ValueId> {
        let chosen = self.add(Op::NonMaxSuppression, inputs)?;
        let shape = self.module.ty(chosen).shape.clone();
        let mut columns = Vec::new();
        for axis in [0, 1] {
            let (dtype, length) = (DType::I64, shape[axis].clone());
            let upright = Shape::new([1, 1, 1]).with(axis, &length);
            let numbers = self.add(Op::Iota { dtype, length }, &[])?;
            let numbers = self.add(Op::Reshape(upright), &[numbers])?;
            columns.push(self.broadcast(numbers, &shape)?);
        }
        columns.push(chosen);
        for column in &mut columns {
            *column = self.add(
                Op::Reshape(Shape::new([shape.count(), Dim::ONE])),
                &[*column],
            )?;
        }
        let rows = self.add(Op::Concat { axis: 1 }, &columns)?;
        let chosen = self.add(Op::Reshape(Shape::new([shape.count()])), &[chosen])?;
        let zero = self.add(Op::Literal(Scalar::from(0_i64).into()), &[])?;
        let is_used = self.elementwise(ScalarOp::LessEqual, &[zero, chosen])?;
        self.add(Op::Compress { length: count }, &[rows, is_used])
    }
}

/// The type that products of this type are summed in.
fn accumulator(dtype: DType) -> DType {
    match dtype.is_integer() && dtype.bits() < 32 {
        true => DType::I32,
        false => dtype.accumulator(),
    }
}

/// The shape with its unknown axis, if it has one, sized to hold all of `input`.
fn complete(dims: &[Option<Dim>], input: &TensorType) -> Result<Shape> {
    ensure!(
        dims.iter().filter(|dim| dim.is_none()).count() <= 1,
        InvalidModel,
        "only one axis may be unknown"
    );
    let known: Dim = dims.iter().flatten().product();
    let rest = input.shape.count().div_exact(&known);
    let shape: Option<Shape> = dims
        .iter()
        .map(|dim| dim.clone().or(rest.clone()))
        .collect();
    shape.ok_or_else(|| {
        error!(
            InvalidModel,
            "{input} does not divide into parts of {known}"
        )
    })
}

fn to_padding((before, after): (usize, usize)) -> Padding {
    Padding {
        before: before.into(),
        after: after.into(),
    }
}

impl Windows {
    fn of_sizes(&self, sizes: &[usize]) -> Result<Vec<Window>> {
        fn per_axis<T: Clone>(
            given: &Option<Vec<T>>,
            default: T,
            count: usize,
            what: &str,
        ) -> Result<Vec<T>> {
            let values = given.clone().unwrap_or_else(|| vec![default; count]);
            ensure!(
                values.len() == count,
                InvalidModel,
                "{what} are given for {} axes, but the windows have {count}",
                values.len()
            );
            Ok(values)
        }
        let strides = per_axis(&self.strides, 1, sizes.len(), "strides")?;
        let dilations = per_axis(&self.dilations, 1, sizes.len(), "dilations")?;
        let padding = per_axis(&self.padding, (0, 0), sizes.len(), "paddings")?;
        let window = |axis: usize| Window {
            size: sizes[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            padding: to_padding(padding[axis]),
        };
        Ok((0..sizes.len()).map(window).collect())
    }
}
