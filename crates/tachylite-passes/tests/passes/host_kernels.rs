//! What passes may do with the call of a host kernel.

use std::sync::Arc;

use tachylite_ir::{
    DType, Host, HostContext, HostKernel, Module, Op, Result, SharedKernel, Tensor, TensorType,
};
use tachylite_passes::{Scope, convert_to_f32, optimize};

struct Echo {
    is_pure: bool,
}

impl HostKernel for Echo {
    fn name(&self) -> &str {
        "echo"
    }

    fn is_pure(&self) -> bool {
        self.is_pure
    }

    fn run(&self, inputs: &[Tensor], _: &HostContext<'_>) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }
}

/// Gives the results of two equal calls. A third is unused.
fn calls(is_pure: bool, input: Op) -> Module {
    let mut module = Module::new("main");
    let input = module.add(input, &[]).unwrap();
    let call = Op::Host(Host {
        kernel: SharedKernel(Arc::new(Echo { is_pure })),
        results: vec![module.ty(input).clone()],
        is_unranked: false,
    });
    let results = [(); 3].map(|()| {
        let tuple = module.add(call.clone(), &[input]).unwrap();
        module.add(Op::GetTupleElem { index: 0 }, &[tuple]).unwrap()
    });
    module.set_outputs(&results[..2]).unwrap();
    module
}

fn parameter(dtype: DType, length: usize) -> Op {
    let (name, ty) = ("x".into(), TensorType::new(dtype, [length]));
    Op::Parameter { name, ty }
}

fn calls_left(module: &Module) -> usize {
    let text = optimize(module).unwrap().to_string();
    text.matches("host \"echo\"").count()
}

#[test]
fn only_pure_calls_are_merged_and_folded() {
    let strings = Tensor::from_strings([2], ["a", "\"é"]).unwrap();
    let literal = || Op::Literal(strings.clone().into());
    assert_eq!(calls_left(&calls(true, parameter(DType::String, 2))), 1);
    assert_eq!(calls_left(&calls(false, parameter(DType::String, 2))), 2);
    assert_eq!(calls_left(&calls(false, literal())), 2);
    insta::assert_snapshot!(optimize(&calls(true, literal())).unwrap(), @r#"
    module main {
      %0 = literal string[2] {"a", "\"é"}
      return %0, %0
    }
    "#);
}

#[test]
fn an_empty_tensor_of_strings_survives() {
    assert_eq!(calls_left(&calls(true, parameter(DType::String, 0))), 1);
}

#[test]
fn a_kernel_gets_the_types_that_it_was_made_for() {
    let module = calls(false, parameter(DType::F16, 2));
    let widened = convert_to_f32(&module, Scope::ALL).unwrap().to_string();
    assert!(!widened.contains("f32"), "{widened}");
}
