//! Moving and comparing strings.
//!
//! No target has kernels for strings. An operator that only moves elements is applied to their
//! positions instead, and a host kernel then takes the string at each position. So everything in the
//! vocabulary that moves elements works on strings too.

use std::sync::{Arc, LazyLock};

use tachylite_ir::{
    DType, Dim, HostContext, HostKernel, Op, Result, Scalar, ScalarOp, Shape, Tensor, TensorType,
    host_function,
};

use crate::{Tracer, Value};

/// One of each, so that equal calls are merged.
type Kernel = LazyLock<Arc<dyn HostKernel>>;

static RESHAPE: Kernel = Kernel::new(|| host_function("reshape_strings", reshape));
static TAKE: Kernel = Kernel::new(|| host_function("take_strings", take));
static EQUAL: Kernel = Kernel::new(|| host_function("equal_strings", equal));

fn reshape(inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
    Ok(vec![inputs[0].reshape(context.shape(0))?])
}

/// `(positions, sources..)`. The sources' strings are numbered from 1, so that the zeros with which
/// operators fill gaps stand for the empty string.
fn take(inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
    let (positions, sources) = (inputs[0].as_slice::<i64>()?, &inputs[1..]);
    let mut next = 1;
    let starts = Vec::from_iter(sources.iter().map(|source| {
        next += source.len();
        next - source.len()
    }));
    let strings = positions.iter().map(|&position| {
        let position = position as usize;
        let source = starts.partition_point(|&start| start <= position);
        (source.checked_sub(1)).map_or("", |last| sources[last].string(position - starts[last]))
    });
    Ok(vec![Tensor::from_strings(context.shape(0), strings)?])
}

fn equal(inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
    let pairs = inputs[0].strings()?.zip(inputs[1].strings()?);
    let answers = Vec::from_iter(pairs.map(|(left, right)| left == right));
    Ok(vec![Tensor::new(context.shape(0), answers)?])
}

impl<'a> Tracer<'a> {
    /// An operator on strings as a call of a host kernel, if it has a meaning for these inputs.
    pub(crate) fn add_on_strings(&'a self, op: &Op, inputs: &[Value<'a>]) -> Option<Value<'a>> {
        let moved: Vec<_> = match op {
            Op::Concat { .. } | Op::Elementwise(ScalarOp::Equal) => (0..inputs.len()).collect(),
            Op::Elementwise(ScalarOp::Select) => vec![1, 2],
            Op::Scatter { combine: None } | Op::ScatterInPlace => vec![0, 2],
            Op::Gather { .. } | Op::Pad { .. } => vec![0],
            _ if op.is_view() => vec![0],
            _ => return None,
        };
        let is_string = |position| {
            inputs
                .get(position)
                .map(|x: &Value| x.dtype() == DType::String)
        };
        if !(0..inputs.len()).all(|position| is_string(position) == Some(moved.contains(&position)))
        {
            return None;
        }
        let call = |kernel: &Kernel, inputs: &[Value<'a>], dtype, shape| {
            let shape = Shape(shape);
            Some(self.call(Arc::clone(kernel), inputs, &[TensorType { dtype, shape }])[0])
        };
        let op = match op.clone() {
            Op::Reshape(Shape(shape)) => return call(&RESHAPE, inputs, DType::String, shape),
            Op::Elementwise(ScalarOp::Equal) => {
                return call(&EQUAL, inputs, DType::Bool, inputs[0].shape());
            }
            Op::Pad { padding, .. } => Op::Pad {
                padding,
                value: Scalar::from(0_i64),
            },
            Op::ScatterInPlace => Op::Scatter { combine: None },
            other => other,
        };
        let (mut operands, mut sources, mut next) = (inputs.to_vec(), Vec::new(), Dim::ONE);
        for position in moved {
            let strings = inputs[position];
            let positions = self.iota(DType::I64, strings.count()) + &next;
            operands[position] = positions.reshape(&strings.shape());
            next = next + strings.count();
            sources.push(strings);
        }
        let positions = self.add(op, &operands);
        sources.insert(0, positions);
        call(&TAKE, &sources, DType::String, positions.shape())
    }
}
