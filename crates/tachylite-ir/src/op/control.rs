//! Control flow: the operators that run nested modules. Each gives the tuple of its results.

use std::sync::Arc;

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use super::infer::{exactly, typed};
use crate::{DType, Module, Result, Shape, TensorType, Type, bail};

/// `(condition, inputs..)`: runs the first module on the inputs if the condition, one `bool`, is
/// true, and else the second.
pub const IF: Definition<(Arc<Module>, Arc<Module>)> = Definition {
    name: "if",
    attributes: |visit| {
        let then_branch = visit.named("then", |(branch, _)| branch)?;
        Ok((then_branch, visit.named("else", |(_, branch)| branch)?))
    },
    infer: |(then_branch, else_branch), inputs| {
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
    },
    kind: OpKind::Host,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// `(trip limit, condition, carried.., invariant..)`: runs the body while the condition holds, at
/// most `trip limit` times, and gives the last carried values.
///
/// The body maps `(trip number, carried.., invariant..)` to `(condition, carried..)`. The limit and
/// the trip number are `i64`s with no axes.
pub const LOOP: Definition<Arc<Module>> = Definition {
    name: "loop",
    attributes: |visit| visit.positional(|body| body),
    infer: |body, inputs| {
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
    },
    kind: OpKind::Host,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// Runs the first module whose parameters have the inputs' actual shapes.
///
/// A module's shapes are constant wherever the inputs' differ from them. The types of the results are
/// stated in terms of the inputs' symbols.
pub const SELECT_MODULE: Definition<(Vec<Arc<Module>>, Vec<TensorType>)> = Definition {
    name: "select_module",
    attributes: |visit| {
        let modules = visit.positional(|(modules, _)| modules)?;
        Ok((modules, visit.named("results", |(_, results)| results)?))
    },
    infer: |(modules, results), inputs| {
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
    },
    kind: OpKind::Host,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// Runs a module on the target that has the given position in the session's list.
pub const RUN_ON_TARGET: Definition<(usize, Arc<Module>)> = Definition {
    name: "run_on_target",
    attributes: |visit| {
        let target_id = visit.positional(|(target_id, _)| target_id)?;
        Ok((target_id, visit.positional(|(_, body)| body)?))
    },
    infer: |(_, body), inputs| call(inputs, body).map(Type::Tuple),
    kind: OpKind::Host,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// The member of a tuple at the given position. No other operator takes a tuple, so
/// [`Module::result_type`] gives this one its type, and the rule here meets only a misuse.
pub const GET_TUPLE_ELEM: Definition<usize> = Definition {
    name: "get_tuple_elem",
    attributes: |visit| visit.positional(|index| index),
    infer: |_, inputs| {
        let [input] = exactly(inputs)?;
        bail!(InvalidModel, "the input is {input}, not a tuple")
    },
    kind: OpKind::Host,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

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

fn call(inputs: &[&TensorType], module: &Module) -> Result<Vec<TensorType>> {
    call_if(inputs, module, TensorType::eq)
}

fn check_condition(condition: &TensorType) -> Result<()> {
    require!(
        condition.dtype == DType::Bool && condition.shape.count() == 1,
        "the condition is {condition}, not one bool"
    );
    Ok(())
}

/// Whether some sizes could make the two types equal.
fn may_agree(left: &TensorType, right: &TensorType) -> bool {
    left.dtype == right.dtype && left.shape.may_equal(&right.shape)
}
