//! Tests of concurrency, which need a target or a source that waits.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tachylite_ir::{
    Argument, Builder, ErrorKind, Module, Op, Result, Sizes, Source, Stage, Tensor, TensorType,
    ensure,
};
use tachylite_passes::Pipeline;
use tachylite_ref::Reference;
use tachylite_target::{
    Bound, Cancellation, Data, Destination, Executable, KernelTime, Speed, Target,
};

use super::{CompiledPlan, Compiler, Engine};
use crate::execute::{Context, Counters, RuntimeTensor};
use crate::open_target::OpenTarget;
use crate::placement::Pins;
use crate::precision::PrecisionOptions;
use crate::{Plan, Port};

/// The reference evaluator, except that no run ends until two have begun.
#[derive(Clone)]
struct Rendezvous<Inner> {
    inner: Inner,
    arrivals: Arc<(Mutex<usize>, Condvar)>,
}

impl<Inner> Rendezvous<Inner> {
    fn around<Other>(&self, inner: Other) -> Box<Rendezvous<Other>> {
        let arrivals = self.arrivals.clone();
        Box::new(Rendezvous { inner, arrivals })
    }
}

impl Target for Rendezvous<Reference> {
    fn name(&self) -> String {
        "rendezvous".to_owned()
    }

    fn description(&self) -> String {
        self.name()
    }

    fn supports(&self, op: &Op, inputs: &[&TensorType]) -> Result<()> {
        self.inner.supports(op, inputs)
    }

    fn speed(&self) -> Speed {
        self.inner.speed()
    }

    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>> {
        Ok(self.around(self.inner.compile(module, hints)?))
    }
}

impl Executable for Rendezvous<Box<dyn Executable>> {
    fn module(&self) -> &Module {
        self.inner.module()
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        Ok(self.around(self.inner.bind(sizes)?))
    }
}

impl Bound for Rendezvous<Box<dyn Bound>> {
    fn run(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let (count, changed) = &*self.arrivals;
        let mut count = count.lock();
        *count += 1;
        changed.notify_all();
        changed.wait_while_for(&mut count, |count| *count < 2, Duration::from_secs(60));
        ensure!(*count >= 2, Internal, "the other region never began");
        self.inner.run(inputs, destinations, cancellation)
    }

    fn profile(&self, inputs: &[Data]) -> Result<Vec<KernelTime>> {
        self.inner.profile(inputs)
    }
}

/// Two independent regions, on two targets that wait for each other.
fn two_regions() -> Result<CompiledPlan> {
    let module: Module = r#"
        module negate { %x = parameter "x" : f32[] %y = neg %x return %y }
        module square { %x = parameter "x" : f32[] %y = mul %x, %x return %y }
        module main {
            %x = parameter "x" : f32[]
            %first = run_on_target 0 @negate %x
            %second = run_on_target 1 @square %x
            %negated = get_tuple_elem 0 %first
            %squared = get_tuple_elem 0 %second
            return %negated, %squared
        }"#
    .parse()?;
    let rendezvous = Rendezvous {
        inner: Reference,
        arrivals: Arc::default(),
    };
    let compiler = Compiler {
        targets: vec![OpenTarget::new(Arc::new(rendezvous)); 2],
        pipeline: Pipeline::default(),
        numerics: PrecisionOptions::default(),
        pins: Pins::default(),
    };
    let stage = Builder::new("main").finish(&[])?;
    compiler.compile(Stage { module, ..stage })
}

#[test]
fn independent_regions_run_at_the_same_time() -> Result<()> {
    let counters = Counters::default();
    let input = RuntimeTensor::new(Data::Host(Tensor::scalar(3.0_f32)));
    let block = two_regions()?.block;
    let results = block.run(
        vec![input],
        &Sizes::default(),
        &[],
        &Context::new(&counters),
    )?;
    let results = results
        .into_iter()
        .map(|result| result.into_tensor(&counters));
    assert_eq!(
        results.collect::<Result<Vec<_>>>()?,
        [-3.0_f32, 9.0].map(Tensor::scalar)
    );
    Ok(())
}

#[test]
fn an_instruction_that_is_not_a_kernel_fails_the_check() -> Result<()> {
    let error = Plan(Arc::new(two_regions()?)).check_lowering().unwrap_err();
    assert_eq!(
        error.to_string(),
        "%1 = neg of region_0 is not lowered for rendezvous: it is not a kernel"
    );
    Ok(())
}

/// Gives its input back. As it is specialised it cancels the run, and waits at the gate.
struct Stalling {
    cancellation: Cancellation,
    gate: Barrier,
    /// What it read of its input before and after the wait.
    reads: Mutex<Vec<Result<Tensor>>>,
}

impl Source for Stalling {
    fn specialize(&self, arguments: &[&dyn Argument]) -> Result<Stage> {
        self.reads.lock().push(arguments[0].contents());
        self.cancellation.cancel();
        self.gate.wait();
        self.reads.lock().push(arguments[1].contents());
        let mut builder = Builder::new("main");
        let first = builder.input("x", arguments[0], &[])?;
        builder.input("y", arguments[1], &[])?;
        builder.finish(&[first])
    }
}

#[test]
fn an_interrupted_run_leaves_its_plan_to_be_finished_without_its_inputs() -> Result<()> {
    let source = Arc::new(Stalling {
        cancellation: Cancellation::new(),
        gate: Barrier::new(2),
        reads: Mutex::default(),
    });
    let compiler = Compiler {
        targets: vec![OpenTarget::new(Arc::new(Reference))],
        pipeline: Pipeline::default(),
        numerics: PrecisionOptions::default(),
        pins: Pins::default(),
    };
    let engine = Engine::new(compiler, source.clone(), Arc::<[Port]>::default());
    let (counters, input) = (Counters::default(), Tensor::scalar(3.0_f32));
    let run = |cancellation| {
        let mut context = Context::new(&counters);
        context.cancellation = cancellation;
        context.compiles_in_background = true;
        let inputs = vec![RuntimeTensor::new(Data::Host(input.clone())); 2];
        engine.run(inputs, None, &[], &context)
    };
    let error = run(Some(&source.cancellation)).err();
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Cancelled));
    assert!(!crate::background::is_idle());

    source.gate.wait();
    assert_eq!(run(None)?.remove(0).into_tensor(&counters)?, input);
    assert_eq!(counters.read().plans_compiled, 1);
    let [Ok(before), Err(_)] = &source.reads.lock()[..] else {
        panic!("only the read during the run may succeed");
    };
    assert_eq!(*before, input);
    assert_ne!(before.as_bytes().as_ptr(), input.as_bytes().as_ptr());
    Ok(())
}
