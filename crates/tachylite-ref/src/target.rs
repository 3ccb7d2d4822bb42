//! The evaluator as a target.

use std::sync::Arc;

use tachylite_ir::{Argument, Module, Op, Result, Sizes, Tensor, TensorType, Type, ValueId};
use tachylite_target::{
    Backend, Bound, Cancellation, Data, Destination, Executable, KernelTime, OpenRequest, Speed,
    Target, Work,
};

use crate::cancellation;
use crate::interpreter::{call_timed, on_tensors, run};

/// The backend named `ref`.
pub struct ReferenceBackend;

impl Backend for ReferenceBackend {
    fn name(&self) -> &'static str {
        "ref"
    }

    fn open(&self, _request: &OpenRequest<'_>) -> Result<Arc<dyn Target>> {
        Ok(Arc::new(Reference))
    }
}

/// The target that runs every operator, slowly, exactly as it is written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Target for Reference {
    fn name(&self) -> String {
        ReferenceBackend.name().to_owned()
    }

    fn description(&self) -> String {
        "the reference evaluator".to_owned()
    }

    fn supports(&self, _op: &Op, _inputs: &[&TensorType]) -> Result<()> {
        Ok(())
    }

    fn speed(&self) -> Speed {
        // One core, widening every element.
        Speed {
            flops_per_second: 4e9,
            bytes_per_second: 1e9,
            transfer_bytes_per_second: f64::INFINITY,
            seconds_per_run: 1e-5,
        }
    }

    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Interpreted {
            module: Arc::new(module.clone()),
            sizes: hints.clone(),
        }))
    }

    fn is_interpreter(&self) -> bool {
        true
    }
}

/// A module and the sizes that it runs at. Neither compiling nor binding has more to do.
struct Interpreted {
    module: Arc<Module>,
    sizes: Sizes,
}

impl Executable for Interpreted {
    fn module(&self) -> &Module {
        &self.module
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        Ok(Box::new(Self {
            module: Arc::clone(&self.module),
            sizes: sizes.clone(),
        }))
    }
}

fn host_tensors(inputs: &[Data]) -> Result<Vec<Tensor>> {
    inputs.iter().map(Data::contents).collect()
}

impl Interpreted {
    fn work(&self, value: ValueId) -> Result<Work> {
        let instruction = &self.module[value];
        let inputs = instruction.inputs.iter();
        let inputs: Vec<_> = inputs.map(|&input| self.module.ty(input)).collect();
        match (&instruction.op, &instruction.ty) {
            (Op::Fused(kernel), _) => Work::of_fused(kernel, &[], &self.sizes),
            (op, Type::Tensor(result)) => Work::of_op(op, &inputs, result, &self.sizes),
            (_, Type::Tuple(_)) => Ok(Work::default()),
        }
    }
}

impl Bound for Interpreted {
    fn run(
        &self,
        inputs: &[Data],
        _destinations: &[Destination],
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let evaluate = || run(&self.module, &host_tensors(inputs)?, &self.sizes);
        let results = match cancellation {
            Some(cancellation) => cancellation::cancellable(cancellation, evaluate),
            None => evaluate(),
        };
        Ok(results?.into_iter().map(Data::Host).collect())
    }

    fn profile(&self, inputs: &[Data]) -> Result<Vec<KernelTime>> {
        let mut durations = Vec::new();
        on_tensors(&host_tensors(inputs)?, |inputs| {
            let report = &mut |value, duration| durations.push((value, duration));
            call_timed(&self.module, inputs, &self.sizes, report)
        })?;
        let mut times = Vec::new();
        for (value, duration) in durations {
            let instruction = &self.module[value];
            if !matches!(instruction.op, Op::Literal(_)) {
                let name = format!("{} {}", instruction.op.name(), instruction.ty);
                let origin = instruction.origin.as_ref().map(ToString::to_string);
                let work = self.work(value)?;
                times.push(KernelTime::new(
                    name,
                    origin.unwrap_or_default(),
                    duration,
                    work,
                ));
            }
        }
        Ok(times)
    }
}
