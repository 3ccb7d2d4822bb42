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
        // An output of any type has that of the first input of any type.
        let is_open = |&(at, _): &(usize, _)| {
            operator
                .inputs
                .get(at)
                .is_some_and(|own| own.dtype.is_none())
        };
        let open = inputs
            .iter()
            .enumerate()
            .filter(is_open)
            .find_map(|(_, dtype)| *dtype);
        let output = |position| {
            let dtype = operator
                .outputs
                .get(position)
                .and_then(|own| own.dtype.or(open));
            dtype.ok_or_else(|| {
                invalid(format_args!(
                    "the operator gives no type for output {position}"
                ))
            })
        };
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
