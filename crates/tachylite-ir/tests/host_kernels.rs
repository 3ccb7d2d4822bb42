//! The contract between a host kernel and the instruction that calls it.

use tachylite_ir::{
    DType, Dim, Host, HostContext, Module, Op, Result, ScalarOp, SharedKernel, Sizes, Symbol,
    Tensor, TensorType, bail, host_function,
};

type Function = fn(&[Tensor], &HostContext<'_>) -> Result<Vec<Tensor>>;

/// A call that gives `u8[s0]`.
fn call(function: Function, is_unranked: bool) -> Host {
    Host {
        kernel: SharedKernel(host_function("test", function)),
        results: vec![TensorType::new(DType::U8, [Dim::from(Symbol(0))])],
        is_unranked,
    }
}

fn run(host: &Host) -> Result<Vec<Tensor>> {
    host.run(&[], &Sizes(vec![2]), None, &|| Ok(()))
}

fn three_bytes(_: &[Tensor], _: &HostContext<'_>) -> Result<Vec<Tensor>> {
    Ok(vec![Tensor::vector([1_u8, 2, 3])])
}

#[test]
fn results_must_have_the_stated_types() {
    let failure = |function| run(&call(function, false)).unwrap_err().to_string();
    assert_eq!(
        failure(three_bytes),
        "the kernel's result 0 is u8[3], not u8[2]"
    );
    assert_eq!(
        failure(|_, _| Ok(Vec::new())),
        "the kernel gave 0 results, not 1"
    );
    assert_eq!(
        failure(|_, context| panic!("at {:?}", context.shape(0))),
        "a panic: at [2]"
    );
}

#[test]
fn an_unranked_result_has_any_shape_and_no_user() {
    let host = call(three_bytes, true);
    assert_eq!(run(&host).unwrap()[0].shape(), [3]);
    let mut module = Module::new("main");
    let tuple = module.add(Op::Host(host), &[]).unwrap();
    let result = module.add(Op::GetTupleElem { index: 0 }, &[tuple]).unwrap();
    let refusal = module.add(ScalarOp::Not, &[result]).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "an unranked result can only be an output"
    );
    let refusal = format!("{module:#}").parse::<Module>().unwrap_err();
    assert!(refusal.to_string().contains("cannot be read back"));
}

#[test]
fn cancelling_stops_the_work() {
    let host = call(
        |_, context| {
            context.for_each(0..3, |_| panic!("the work went on"))?;
            Ok(Vec::new())
        },
        false,
    );
    let cancelled = || bail!(Cancelled, "stop");
    let outcome = host.run(&[], &Sizes(vec![2]), None, &cancelled);
    assert_eq!(outcome.unwrap_err().to_string(), "stop");
}

#[test]
fn targets_never_see_strings() {
    let strings = TensorType::new(DType::String, [2]);
    let refusal = Op::Transpose(vec![0]).infer(&[&strings]).unwrap_err();
    assert_eq!(refusal.to_string(), "transpose does not compute in string");
}
