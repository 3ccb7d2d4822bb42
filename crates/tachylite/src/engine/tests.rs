//! What only a stand-in for a target can show.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tachylite_ir::{Builder, Module, Op, Result, Sizes, Stage, Tensor, TensorType, ensure};
use tachylite_passes::Pipeline;
use tachylite_ref::Reference;
use tachylite_target::{Bound, Data, Destination, Executable, KernelTime, Speed, Target};

use super::{Compiled, Compiler};
use crate::Plan;
use crate::execute::{Context, Counters, Held};
use crate::placement::Pins;
use crate::precision::Numerics;
use crate::site::Site;

/// The reference evaluator, except that no run ends until two have begun.
#[derive(Clone)]
struct Meeting<Inner> {
    inner: Inner,
    arrivals: Arc<(Mutex<usize>, Condvar)>,
}

impl<Inner> Meeting<Inner> {
    fn around<Other>(&self, inner: Other) -> Box<Meeting<Other>> {
        let arrivals = self.arrivals.clone();
        Box::new(Meeting { inner, arrivals })
    }
}

impl Target for Meeting<Reference> {
    fn name(&self) -> String {
        "meeting".to_owned()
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

impl Executable for Meeting<Box<dyn Executable>> {
    fn module(&self) -> &Module {
        self.inner.module()
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        Ok(self.around(self.inner.bind(sizes)?))
    }
}

impl Bound for Meeting<Box<dyn Bound>> {
    fn run(&self, inputs: &[Data], destinations: &[Destination]) -> Result<Vec<Data>> {
        let (count, changed) = &*self.arrivals;
        let mut count = count.lock();
        *count += 1;
        changed.notify_all();
        changed.wait_while_for(&mut count, |count| *count < 2, Duration::from_secs(60));
        ensure!(*count >= 2, Internal, "the other region never began");
        self.inner.run(inputs, destinations)
    }

    fn profile(&self, inputs: &[Data]) -> Result<Vec<KernelTime>> {
        self.inner.profile(inputs)
    }
}

/// Two independent regions, on two targets that wait for each other.
fn two_regions() -> Result<Compiled> {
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
    let meeting = Meeting {
        inner: Reference,
        arrivals: Arc::default(),
    };
    let compiler = Compiler {
        sites: vec![Site::on_host(meeting.clone()), Site::on_host(meeting)],
        pipeline: Pipeline::default(),
        numerics: Numerics::default(),
        pins: Pins::default(),
    };
    let stage = Builder::new("main").finish(&[])?;
    compiler.compile(Stage { module, ..stage })
}

#[test]
fn independent_regions_run_at_the_same_time() -> Result<()> {
    let counters = Counters::default();
    let input = Held::new(Data::Host(Tensor::scalar(3.0_f32)));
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
        "%1 = neg of region_0 is not lowered for meeting: it is not a kernel"
    );
    Ok(())
}
