//! One program on several targets.

mod automatic;
mod buffers;
mod by_hand;
mod control;
mod errors;
mod models;
mod operators;
mod random;
mod reduction;
mod split_batch;

use tachylite::{
    DType, Extent, ModuleId, Operator, Options, Program, Result, Session, Target, Tensor, ValueId,
};
use tachylite_tests::{compile, run};

/// Ends a test early, and loudly, on a machine with no Vulkan device.
macro_rules! need_gpu {
    () => {
        if tachylite_tests::gpu().is_none() {
            return Ok(());
        }
    };
}
use need_gpu;

/// Options for a list such as `gpu,cpu`.
fn on(targets: &str) -> Options {
    Options::new().targets(Target::parse_list(targets).unwrap())
}

fn shape(sizes: &[usize]) -> Vec<Extent> {
    sizes.iter().copied().map(Extent::from).collect()
}

fn filled(sizes: &[usize], value: f32) -> Tensor {
    Tensor::new(sizes, vec![value; sizes.iter().product()]).unwrap()
}

/// 0, 1, 2, ... in row-major order.
fn counting(sizes: &[usize]) -> Tensor {
    let elements: Vec<_> = (0..sizes.iter().product())
        .map(|index: usize| index as f32)
        .collect();
    Tensor::new(sizes, elements).unwrap()
}

/// The only output of a run on inputs in order.
fn run_one(session: &Session, inputs: &[Tensor]) -> Result<Tensor> {
    let [output] = &run(session, inputs)?[..] else {
        panic!("there is not exactly one output");
    };
    Ok(output.clone())
}

/// The id of each region's target, in the session's first plan.
fn region_targets(session: &Session) -> Vec<usize> {
    let plan = &session.plans()[0];
    plan.regions()
        .iter()
        .map(|region| region.target_id)
        .collect()
}

/// Shorthands for building programs over `f32`.
trait Build {
    fn input(&mut self, module: ModuleId, name: &str, sizes: &[usize]) -> Result<ValueId>;

    /// Adds `operator(value, constant)`.
    fn with_constant(
        &mut self,
        module: ModuleId,
        operator: Operator,
        value: ValueId,
        constant: f32,
    ) -> Result<ValueId>;

    /// Adds a control instruction, and gives the first member of its tuple.
    fn call(
        &mut self,
        module: ModuleId,
        operator: Operator,
        inputs: &[ValueId],
        modules: &[ModuleId],
    ) -> Result<ValueId>;

    /// A module that only runs `body`, which has no parameters, on a target.
    fn placed(&mut self, name: &str, body: ModuleId, target_id: usize) -> Result<ModuleId>;
}

impl Build for Program {
    fn input(&mut self, module: ModuleId, name: &str, sizes: &[usize]) -> Result<ValueId> {
        self.add_parameter(module, name, DType::F32, &shape(sizes))
    }

    fn with_constant(
        &mut self,
        module: ModuleId,
        operator: Operator,
        value: ValueId,
        constant: f32,
    ) -> Result<ValueId> {
        let constant = self.add_literal(module, Tensor::scalar(constant))?;
        self.add_instruction(module, operator, &[value, constant])
    }

    fn call(
        &mut self,
        module: ModuleId,
        operator: Operator,
        inputs: &[ValueId],
        modules: &[ModuleId],
    ) -> Result<ValueId> {
        let tuple = self.add_control(module, operator, inputs, modules)?;
        self.add_instruction(module, Operator::get_tuple_elem(0), &[tuple])
    }

    fn placed(&mut self, name: &str, body: ModuleId, target_id: usize) -> Result<ModuleId> {
        let module = self.add_module(name);
        self.call(module, Operator::run_on_target(target_id), &[], &[body])?;
        Ok(module)
    }
}
