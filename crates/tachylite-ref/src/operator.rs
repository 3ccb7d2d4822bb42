//! Dispatch: from an operator to the function that evaluates it.

use tachylite_ir::{DType, Dim, Layout, Op, Result, Sizes, TensorMut, Type, bail, element_count};

use crate::compute_type::dispatch_dtype;
use crate::elementwise::{checked, elementwise};
use crate::elimination::eliminate;
use crate::view::{View, scalar};
use crate::{
    attention, cancellation, composite, contraction, fused, interpreter, movement, projection,
    recurrent, reduction, sorting,
};

/// The operator's result, or the members of its tuple.
pub(crate) fn apply(op: &Op, inputs: &[&View], sizes: &Sizes) -> Result<Vec<View>> {
    if !op.modules().is_empty() {
        return interpreter::control(op, inputs, sizes);
    }
    // The typing rules, applied at the actual sizes, make every check that the kernels rely on.
    let actual = op.map_dims(&|dim| dim.evaluate(sizes).map_or_else(|_| dim.clone(), Dim::from));
    let types: Vec<_> = inputs.iter().map(|input| input.ty()).collect();
    match (op, actual.infer(&types.iter().collect::<Vec<_>>())?) {
        (Op::Fused(kernel), _) => fused::fused(kernel, inputs, sizes),
        (Op::Literal(constant), _) if constant.dtype() == DType::String => {
            Ok(vec![interpreter::constant(constant)?])
        }
        (Op::Host(host), _) => {
            let inputs = inputs.iter().map(|input| input.to_tensor());
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let results = host.run(&inputs, sizes, None, &cancellation::check)?;
            Ok(results.into_iter().map(View::from).collect())
        }
        (_, Type::Tensor(ty)) => {
            let shape = ty.shape.evaluate(sizes)?;
            Ok(vec![match element_count(&shape) {
                0 => TensorMut::zeroed(ty.dtype, shape)?.into(),
                _ => tensor(op, inputs, ty.dtype, &shape, sizes)?,
            }])
        }
        (_, Type::Tuple(_)) => bail!(Internal, "{} does not give a tuple", op.name()),
    }
}

/// The result of an operator that gives one non-empty tensor of the given type.
fn tensor(op: &Op, inputs: &[&View], dtype: DType, shape: &[usize], sizes: &Sizes) -> Result<View> {
    match op {
        Op::Literal(constant) => interpreter::constant(constant),
        Op::Iota { length, .. } => {
            let layout = Layout::contiguous(std::slice::from_ref(length));
            fused::offsets(&layout.evaluate(sizes)?, dtype, shape)
        }
        Op::DimValue(dim) => Ok(scalar(dim.evaluate(sizes)?.into())),
        Op::Reshape(_) => inputs[0].reshape(shape),
        Op::Transpose(permutation) => Ok(inputs[0].transpose(permutation)),
        Op::Broadcast(_) => Ok(inputs[0].broadcast(shape)),
        Op::Slice(slice) => inputs[0].slice(slice, sizes),
        Op::Elementwise(op) => elementwise(*op, inputs, shape),
        Op::Check(check) => checked(inputs[0], check, sizes),
        Op::Concat { axis } => movement::concat(inputs, *axis, shape),
        Op::Append => movement::concat(inputs, 0, shape),
        Op::Assemble => movement::assemble(inputs, shape),
        Op::Pad { padding, value } => movement::pad(inputs[0], padding, *value, shape, sizes),
        Op::Gather { axis } => movement::gather(inputs[0], inputs[1], *axis, shape),
        Op::GatherElements => movement::gather_elements(inputs[0], inputs[1], shape),
        &Op::GatherReduce { reduction, axis } => {
            composite::gather_reduce(inputs, reduction, axis, shape)
        }
        Op::Determinant | Op::Inverse => eliminate(inputs[0], *op == Op::Inverse, shape),
        Op::NonZero => composite::nonzero(inputs[0]),
        Op::Compress { .. } => movement::compress(inputs[0], inputs[1], shape),
        Op::BitCast(_) => Ok(View {
            dtype,
            ..inputs[0].clone()
        }),
        Op::Scatter { combine: None } | Op::ScatterInPlace => movement::scatter(inputs),
        Op::Scatter {
            combine: Some(reduction),
        } => dispatch_dtype!(dtype, reduction::scatter_combining(inputs, *reduction)),
        Op::Scan { reduction } => dispatch_dtype!(dtype, reduction::scan(inputs[0], *reduction)),
        &Op::ArgReduce(wanted) => {
            dispatch_dtype!(
                inputs[0].dtype,
                sorting::arg_reduce(inputs[0], wanted, shape)
            )
        }
        Op::TopK { largest, .. } => {
            dispatch_dtype!(inputs[0].dtype, sorting::top_k(inputs[0], *largest, shape))
        }
        Op::NonMaxSuppression => sorting::non_max_suppression(inputs),
        Op::Reduce { reduction, axes } => reduction::reduce(inputs[0], *reduction, axes, shape),
        Op::WindowReduce { reduction, windows } => {
            dispatch_dtype!(
                dtype,
                reduction::window_reduce(inputs[0], *reduction, windows, shape, sizes)
            )
        }
        Op::MatMul { .. } => dispatch_dtype!(
            dtype,
            contraction::matmul(inputs[0], inputs[1], dtype, shape)
        ),
        Op::Projection(attributes) => projection::projection(inputs, attributes, shape),
        Op::GatherMatMul => contraction::gather_matmul(inputs, shape),
        Op::Conv(attributes) => {
            dispatch_dtype!(
                dtype,
                contraction::conv([inputs[0], inputs[1]], attributes, dtype, shape, sizes)
            )
        }
        Op::Softmax => composite::map_rows(inputs[0], composite::softmax),
        Op::LogSoftmax => composite::map_rows(inputs[0], composite::log_softmax),
        Op::Normalize { norm, epsilon } => composite::map_rows(inputs[0], |row| {
            composite::normalize(row, *norm, epsilon.to_f64())
        }),
        Op::Attention(attributes) => attention::attention(inputs, attributes, shape),
        Op::PagedAttention(attributes) => attention::paged_attention(inputs, attributes, shape),
        Op::Recurrent(layer) => recurrent::recurrent(inputs, layer, shape),
        Op::Parameter { .. }
        | Op::GetTupleElem { .. }
        | Op::Fused(_)
        | Op::Host(_)
        | Op::If { .. }
        | Op::Loop { .. }
        | Op::SelectModule { .. }
        | Op::RunOnTarget { .. } => {
            bail!(InvalidModel, "{} has no value outside a module", op.name())
        }
    }
}
