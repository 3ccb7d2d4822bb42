//! A custom operator that builds a program, which is inlined.

use std::sync::Arc;

use tachylite_frontend::{Tracer, Value};
use tachylite_ir::{Dim, Op, Result, Symbol, error};
use tachylite_onnx::{CustomLowering, Lowered};

use super::Node;
use super::axes::{Axes, Type};
use crate::{Program, ValueId};

pub(super) struct Function<Build> {
    pub node: Node,
    pub build: Arc<Build>,
}

impl<Build> CustomLowering for Function<Build>
where
    Build: Fn(&Node, &mut Program, &[ValueId]) -> Result<Vec<ValueId>> + Send + Sync,
{
    fn lower<'a>(&self, tracer: &'a Tracer<'a>, inputs: &[Value<'a>]) -> Result<Lowered<'a>> {
        let (axes, (module, symbols)) = Axes::attempt(tracer, inputs, |types| {
            let mut program = Program::new();
            let main = program.main();
            let parameters = (types.iter().zip(0..)).map(|(Type { dtype, shape }, number)| {
                program.add_parameter(main, &format!("input_{number}"), *dtype, shape)
            });
            let parameters = parameters.collect::<Result<Vec<_>>>()?;
            let outputs = (self.build)(&self.node, &mut program, &parameters)?;
            program.add_return(main, &outputs)?;
            program.into_main()
        })?;

        let dims: Option<Vec<Dim>> = symbols.iter().map(|extent| axes.dim(extent)).collect();
        let dims = dims.ok_or_else(|| {
            error!(
                Unsupported,
                "a function's sizes must follow from those of its inputs; make it a kernel"
            )
        })?;
        let substitute =
            |dim: &Dim| dim.substitute(&|Symbol(number)| dims.get(number as usize).cloned());
        let (mut arguments, mut values) = (inputs.iter(), Vec::<Value>::new());
        for (_, instruction) in module.iter() {
            let operands =
                Vec::from_iter(instruction.inputs.iter().map(|input| values[input.index()]));
            values.push(match instruction.op {
                Op::Parameter { .. } => *(arguments.next())
                    .ok_or_else(|| error!(InvalidModel, "a function cannot add parameters"))?,
                _ => tracer.add(instruction.op.map_dims(&substitute), &operands),
            });
        }
        let outputs = module.outputs().iter().map(|output| values[output.index()]);
        Ok(Lowered::Values(outputs.collect()))
    }
}
