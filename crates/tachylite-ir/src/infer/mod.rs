//! The typing rules: what each operator takes and gives.
//!
//! Dims are compared by structure. A source that knows two different dims to be equal must say so
//! first, with [`Builder::equal`](crate::Builder::equal).

/// Refuses an instruction unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        $crate::ensure!($condition, InvalidModel, $($message)+)
    };
}

mod compute;
mod control;
mod kernel;
mod movement;
mod ranking;

use crate::{DType, Dim, Op, Result, Shape, TensorType, Type, error};

/// Keeps a tensor's size in bits, and any offset into it, well inside `i64`.
const MAX_ELEMENTS: i64 = 1 << 48;

impl Op {
    /// The type of the result for tensor inputs of the given types, or why they do not fit.
    pub fn infer(&self, inputs: &[&TensorType]) -> Result<Type> {
        let ty = self.result_type(inputs)?;
        ty.tensors().iter().try_for_each(check_sizes)?;
        Ok(ty)
    }

    fn result_type(&self, inputs: &[&TensorType]) -> Result<Type> {
        if self.is_leaf() {
            exactly::<0>(inputs)?;
        }
        let only = || exactly(inputs).map(|[input]| input);
        Ok(Type::Tensor(match self {
            Self::Parameter { ty, .. } => ty.clone(),
            Self::Literal(constant) => constant.ty().clone(),
            Self::Iota { dtype, length } => {
                require!(*dtype != DType::Bool, "iota cannot count in bool");
                TensorType::new(*dtype, [length])
            }
            Self::DimValue(_) => typed(DType::I64, Shape::default()),
            Self::Reshape(shape) => movement::reshape(only()?, shape)?,
            Self::Transpose(permutation) => movement::transpose(only()?, permutation)?,
            Self::Broadcast(shape) => movement::broadcast(only()?, shape)?,
            Self::Slice(slice) => movement::slice(only()?, slice)?,
            Self::Concat { axis } => movement::concat(inputs, *axis)?,
            Self::Append => movement::concat(&exactly::<2>(inputs)?, 0)?,
            Self::Pad { padding, value } => movement::pad(only()?, padding, *value)?,
            Self::Gather { axis } => movement::gather(exactly(inputs)?, *axis)?,
            Self::Scatter { combine } => movement::scatter(exactly(inputs)?, *combine)?,
            Self::Compress { length } => movement::compress(exactly(inputs)?, length)?,
            Self::BitCast(dtype) => movement::bit_cast(only()?, *dtype)?,
            Self::Elementwise(op) => compute::elementwise(inputs, *op)?,
            Self::Check(check) => {
                let input = only()?;
                check.takes(input.dtype)?;
                input.clone()
            }
            Self::Reduce { reduction, axes } => compute::reduce(only()?, *reduction, axes)?,
            Self::WindowReduce { reduction, windows } => {
                compute::window_reduce(only()?, *reduction, windows)?
            }
            Self::Scan { reduction } => compute::scan(only()?, *reduction)?,
            Self::TopK { count, .. } => ranking::top_k(only()?, count)?,
            Self::NonMaxSuppression => ranking::non_max_suppression(exactly(inputs)?)?,
            Self::MatMul { accumulator } => compute::matmul(exactly(inputs)?, *accumulator)?,
            Self::Conv(conv) => compute::conv(exactly(inputs)?, conv)?,
            Self::Softmax | Self::Normalize { .. } => compute::along_rows(only()?)?,
            Self::Attention(_) => compute::attention(inputs)?,
            Self::If {
                then_branch,
                else_branch,
            } => return control::branch(inputs, then_branch, else_branch),
            Self::Loop { body } => return control::repeat(inputs, body),
            Self::SelectModule { modules, results } => {
                return control::select(inputs, modules, results);
            }
            Self::RunOnTarget { body, .. } => return control::call(inputs, body).map(Type::Tuple),
            Self::GetTupleElem { .. } => {
                return Err(error!(
                    InvalidModel,
                    "the input is {}, not a tuple",
                    only()?
                ));
            }
            Self::Assemble => kernel::assemble(inputs)?,
            Self::Fused(fused) => return kernel::fused(inputs, fused),
        }))
    }
}

fn typed(dtype: DType, shape: Shape) -> TensorType {
    TensorType { dtype, shape }
}

fn exactly<'a, const COUNT: usize>(inputs: &[&'a TensorType]) -> Result<[&'a TensorType; COUNT]> {
    let given = inputs.len();
    (inputs.try_into()).map_err(|_| error!(InvalidModel, "takes {COUNT} inputs, not {given}"))
}

fn may_be_a_size(dim: &Dim) -> bool {
    dim.as_constant().is_none_or(|size| size >= 0)
}

fn check_sizes(ty: &TensorType) -> Result<()> {
    require!(!ty.dtype.is_storage(), "nothing computes in {}", ty.dtype);
    require!(
        ty.shape.iter().all(may_be_a_size),
        "{ty} has a negative size"
    );
    // An empty axis must not hide the others, whose product still makes strides.
    let constants = ty.shape.iter().filter_map(Dim::as_constant);
    let count = constants.fold(1_i64, |count, size| count.saturating_mul(size.max(1)));
    require!(count <= MAX_ELEMENTS, "{ty} has too many elements");
    // Counts are compared by their formulas.
    let symbolic = ty.shape.iter().filter(|dim| dim.as_constant().is_none());
    symbolic.product::<Dim>().check_length()
}

fn check_axis(ty: &TensorType, axis: usize) -> Result<()> {
    require!(axis < ty.rank(), "{ty} has no axis {axis}");
    Ok(())
}
