//! A node with an `OrtCustomOp`, as the facade's kernel. The types of its inputs choose among the
//! overloads, so the caller's kernel is made when the model is first traced.

use std::sync::Arc;

use parking_lot::Mutex;
use tachylite::custom::{Kernel, Node, Type};
use tachylite::{DType, Error, ErrorKind, Result, Tensor};

use super::context::Context;
use super::info::KernelInfo;
use super::operator::{Instance, Operator};
use crate::environment;

pub struct NodeKernel {
    node: Arc<Node>,
    overloads: Vec<Operator>,
    instances: Mutex<Vec<Arc<Instance>>>,
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidModel, message)
}

impl NodeKernel {
    pub fn new(node: &Node, overloads: &[Operator]) -> Result<Self> {
        let version = node.version.unwrap_or(1);
        let mut overloads = overloads.to_vec();
        overloads.retain(|operator| operator.versions.contains(&version));
        // The latest version comes first.
        overloads.sort_by_key(|operator| -operator.versions.start());
        if overloads.is_empty() {
            return Err(invalid(format_args!(
                "the operator has no version {version}"
            )));
        }
        Ok(Self {
            node: node.clone().into(),
            overloads,
            instances: Mutex::default(),
        })
    }

    /// The kernel writes an output as it sees fit, so a wrong guess here would overrun its memory.
    fn output_type(
        &self,
        operator: &Operator,
        inputs: &[Option<DType>],
        position: usize,
    ) -> Result<DType> {
        let name = &self.node.outputs[position];
        let own = (operator.outputs.get(position))
            .ok_or_else(|| invalid(format_args!("the operator has no output for {name:?}")))?;
        match (own.dtype, self.node.output_types[position]) {
            (Some(own), Some(declared)) if own != declared => Err(invalid(format_args!(
                "the output {name:?} is {own}, but is declared as {declared}"
            ))),
            (Some(dtype), _) | (_, Some(dtype)) => Ok(dtype),
            // As in onnxruntime, an output of any type has that of the first input of any type.
            (None, None) => (inputs.iter().enumerate())
                .filter(|_| !(own.is_variadic() && operator.has_mixed_outputs))
                .find_map(|(at, dtype)| {
                    dtype.filter(|_| {
                        operator
                            .inputs
                            .get(at)
                            .is_some_and(|own| own.dtype.is_none())
                    })
                })
                .ok_or_else(|| {
                    invalid(format_args!("the model must declare the type of {name:?}"))
                }),
        }
    }

    fn instance(&self, inputs: Vec<Option<DType>>) -> Result<Arc<Instance>> {
        let mut instances = self.instances.lock();
        if let Some(known) = instances.iter().find(|known| known.info.inputs == inputs) {
            return Ok(known.clone());
        }
        let Some(operator) = (self.overloads.iter()).find(|other| other.inputs.admit(&inputs))
        else {
            let names =
                Vec::from_iter(inputs.iter().map(|dtype| dtype.map_or("none", DType::name)));
            return Err(invalid(format_args!(
                "the operator does not take ({})",
                names.join(", ")
            )));
        };
        let output = |position| self.output_type(operator, &inputs, position);
        let instance = Instance::new(KernelInfo {
            outputs: (0..self.node.outputs.len())
                .map(output)
                .collect::<Result<_>>()?,
            inputs,
            node: self.node.clone(),
            operator: operator.clone(),
            logger: environment::logger(),
        })?;
        Ok(instances.push_mut(instance.into()).clone())
    }
}

impl Kernel for NodeKernel {
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>> {
        let instance = self.instance(self.node.spread(inputs.iter().map(|ty| ty.dtype)))?;
        Ok((instance
            .info
            .outputs
            .iter()
            .copied()
            .map(Type::of_any_shape))
        .collect())
    }

    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let instance = self.instance(self.node.spread(inputs.iter().map(Tensor::dtype)))?;
        let context = Context::new(instance.info.clone(), self.node.spread(inputs.iter()))?;
        instance.compute(&context)?;
        Ok(context.into_outputs()?)
    }
}
