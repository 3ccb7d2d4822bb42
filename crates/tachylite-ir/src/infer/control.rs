//! Types of the operators that run other modules.

use std::sync::Arc;

use super::typed;
use crate::{DType, Module, Result, Shape, TensorType, Type, bail};

fn check_input_count(inputs: &[&TensorType], module: &Module) -> Result<()> {
    require!(
        inputs.len() == module.parameters().len(),
        "the module {:?} has {} parameters, but gets {} inputs",
        module.name(),
        module.parameters().len(),
        inputs.len()
    );
    Ok(())
}

/// The results of a module whose parameters accept the inputs.
fn call_if(
    inputs: &[&TensorType],
    module: &Module,
    accepts: fn(&TensorType, &TensorType) -> bool,
) -> Result<Vec<TensorType>> {
    check_input_count(inputs, module)?;
    for (input, (name, parameter)) in inputs.iter().zip(module.parameter_types()) {
        require!(
            accepts(parameter, input),
            "the parameter {name:?} of the module {:?} is {parameter}, but gets {input}",
            module.name()
        );
    }
    Ok(module.output_types().cloned().collect())
}

pub(super) fn call(inputs: &[&TensorType], module: &Module) -> Result<Vec<TensorType>> {
    call_if(inputs, module, TensorType::eq)
}

fn check_condition(condition: &TensorType) -> Result<()> {
    require!(
        condition.dtype == DType::Bool && condition.shape.count() == 1,
        "the condition is {condition}, not one bool"
    );
    Ok(())
}

pub(super) fn branch(
    inputs: &[&TensorType],
    then_branch: &Module,
    else_branch: &Module,
) -> Result<Type> {
    let [condition, inputs @ ..] = inputs else {
        bail!(InvalidModel, "takes a condition");
    };
    check_condition(condition)?;
    let then_type = Type::Tuple(call(inputs, then_branch)?);
    let else_type = Type::Tuple(call(inputs, else_branch)?);
    require!(
        then_type == else_type,
        "the branches disagree: {:?} gives {then_type}, but {:?} gives {else_type}",
        then_branch.name(),
        else_branch.name()
    );
    Ok(then_type)
}

pub(super) fn repeat(inputs: &[&TensorType], body: &Module) -> Result<Type> {
    let [limit, condition, values @ ..] = inputs else {
        bail!(InvalidModel, "takes a trip limit and a condition");
    };
    require!(
        **limit == typed(DType::I64, Shape::default()),
        "the trip limit is {limit}, not i64[]"
    );
    check_condition(condition)?;
    let results = call(&[&[*limit], values].concat(), body)?;
    let [proceed, carried @ ..] = &results[..] else {
        bail!(InvalidModel, "the body gives no condition");
    };
    check_condition(proceed)?;
    let carried = Type::Tuple(carried.to_vec());
    let initial = values.iter().take(results.len() - 1);
    let initial = Type::Tuple(initial.copied().cloned().collect());
    require!(
        carried == initial,
        "the body carries {carried}, but starts from {initial}"
    );
    Ok(carried)
}

/// Whether some sizes could make the two types equal.
fn may_agree(left: &TensorType, right: &TensorType) -> bool {
    left.dtype == right.dtype && left.shape.may_equal(&right.shape)
}

pub(super) fn select(
    inputs: &[&TensorType],
    modules: &[Arc<Module>],
    results: &[TensorType],
) -> Result<Type> {
    require!(!modules.is_empty(), "takes at least one module");
    let declared = Type::Tuple(results.to_vec());
    for module in modules {
        let actual = call_if(inputs, module, may_agree)?;
        let mut pairs = actual.iter().zip(results);
        require!(
            actual.len() == results.len() && pairs.all(|(left, right)| may_agree(left, right)),
            "the modules disagree: {:?} gives {}, not {declared}",
            module.name(),
            Type::Tuple(actual.clone())
        );
    }
    Ok(declared)
}
