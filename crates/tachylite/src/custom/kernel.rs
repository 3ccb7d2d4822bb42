//! A custom operator that runs on the host.

use std::sync::Arc;

use tachylite_frontend::{Tracer, Value};
use tachylite_ir::{HostContext, HostKernel, Result, Tensor, TensorType};
use tachylite_onnx::{CustomLowering, Lowered};

use super::axes::{Axes, Type};
use super::without_panic;

/// The code of one node. Its inputs are those that the node does not leave out. An error or a panic
/// becomes the error of the run, with the node's name.
///
/// ```
/// use tachylite::custom::{Kernel, Operators, Type};
/// use tachylite::{DType, Result, Tensor};
///
/// struct Lengths;
///
/// impl Kernel for Lengths {
///     fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>> {
///         Ok(vec![Type::new(DType::I64, inputs[0].shape.clone())])
///     }
///
///     fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
///         let lengths = inputs[0].strings()?.map(|text| text.len() as i64);
///         Ok(vec![Tensor::new(inputs[0].shape(), Vec::from_iter(lengths))?])
///     }
/// }
///
/// let operators = Operators::new().kernel("org.example", "Lengths", |_| Ok(Lengths));
/// ```
pub trait Kernel: Send + Sync {
    /// The shape function: the types of the outputs, for inputs of these. It is called whenever a plan is
    /// compiled, and as a [function](super::Operators::function) is if it fails.
    ///
    /// An output's axis may have a size, or the name of an input's axis. If one has neither, all the outputs
    /// may have any shapes, and the model has a graph break here.
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>>;

    /// Computes the outputs. It is called in every run that needs one of them, and may be called by several
    /// threads at once.
    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;
}

pub(super) struct KernelCall<K>(Arc<Named<K>>);

struct Named<K> {
    name: String,
    kernel: K,
}

impl<K> KernelCall<K> {
    pub fn new(name: String, kernel: K) -> Self {
        Self(Arc::new(Named { name, kernel }))
    }
}

impl<K: Kernel> HostKernel for Named<K> {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_pure(&self) -> bool {
        false
    }

    fn run(&self, inputs: &[Tensor], _: &HostContext<'_>) -> Result<Vec<Tensor>> {
        without_panic(|| self.kernel.run(inputs))
    }
}

impl<K: Kernel + 'static> CustomLowering for KernelCall<K> {
    fn lower<'a>(&self, tracer: &'a Tracer<'a>, inputs: &[Value<'a>]) -> Result<Lowered<'a>> {
        let (axes, types) = Axes::attempt(tracer, inputs, |types| self.0.kernel.infer(types))?;
        let known = |ty: &Type| {
            let dims = ty.shape.iter().map(|extent| axes.dim(extent));
            Some(TensorType::new(ty.dtype, dims.collect::<Option<Vec<_>>>()?))
        };
        Ok(match types.iter().map(known).collect::<Option<Vec<_>>>() {
            Some(types) => Lowered::Values(tracer.call(self.0.clone(), inputs, &types)),
            None => Lowered::Unranked(self.0.clone(), types.iter().map(|ty| ty.dtype).collect()),
        })
    }
}
