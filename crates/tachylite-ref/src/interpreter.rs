//! Modules, control operators and lazy constants.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tachylite_ir::{
    Check, Constant, Contents, Error, Instruction, Module, Op, Result, Sizes, Tensor, ValueId,
    bail, ensure, error,
};

use crate::cancellation;
use crate::compute_type::widened;
use crate::elementwise::checked;
use crate::operator::apply;
use crate::quantized::{dequantize, sums_of_codes, unpack};
use crate::view::{View, scalar};

/// Applies one operator. Gives its result, or the members of its tuple.
///
/// `sizes` gives the symbols in the operator their values. Fails if the inputs do not fit it.
pub fn evaluate(op: &Op, inputs: &[Tensor], sizes: &Sizes) -> Result<Vec<Tensor>> {
    let results = on_tensors(inputs, |inputs| apply(op, inputs, sizes))?;
    results.iter().map(View::to_tensor).collect()
}

/// Runs a module on one input for each parameter, freeing each value after its last use.
pub fn run(module: &Module, inputs: &[Tensor], sizes: &Sizes) -> Result<Vec<Tensor>> {
    let results = on_tensors(inputs, |inputs| call(module, inputs, sizes))?;
    let written = |(view, &output): (&View, _)| view.to_tensor().map_err(at(module, output));
    results.iter().zip(module.outputs()).map(written).collect()
}

/// The elements of a constant. Stored ones are shared where they are aligned, and any other is
/// evaluated.
pub fn materialize(constant: &Constant) -> Result<Tensor> {
    self::constant(constant)?.to_tensor()
}

/// Whether a constant passes a check whose bounds need no sizes.
pub fn always_passes(constant: &Constant, check: &Check) -> bool {
    let elements = self::constant(constant);
    elements.is_ok_and(|elements| checked(&elements, check, &Sizes::default()).is_ok())
}

pub(crate) fn on_tensors(
    inputs: &[Tensor],
    function: impl FnOnce(&[&View]) -> Result<Vec<View>>,
) -> Result<Vec<View>> {
    let inputs: Vec<View> = inputs.iter().cloned().map(View::from).collect();
    function(&inputs.iter().collect::<Vec<_>>())
}

/// Names the node that an instruction came from, or else the instruction, in front of an error.
fn at(module: &Module, value: ValueId) -> impl Fn(Error) -> Error {
    move |error| match &module[value].origin {
        Some(origin) => error.context(origin),
        None => error.context(format_args!("{value} = {}", module[value].op.name())),
    }
}

/// Runs a lazy constant as a module, so that a shared step runs once and its depth takes no stack.
pub(crate) fn constant(root: &Constant) -> Result<View> {
    match root.contents() {
        Contents::Stored(bytes) => return Ok(View::stored(root, bytes)),
        Contents::Packed { bits, bytes } => return Ok(unpack(root, *bits, bytes)?.into()),
        Contents::Quantized(quantized) => return Ok(dequantize(quantized)?.into()),
        Contents::Lazy { .. } => {}
    }
    let mut module = Module::new("constant");
    let mut values: HashMap<&Constant, ValueId> = HashMap::new();
    let mut pending = vec![(root, false)];
    while let Some((constant, is_ready)) = pending.pop() {
        let value = match constant.contents() {
            _ if values.contains_key(constant) => continue,
            Contents::Lazy { op, inputs } if is_ready => {
                let inputs: Vec<_> = inputs.iter().map(|input| values[input]).collect();
                module.add(op.clone(), &inputs)?
            }
            Contents::Lazy { .. } if let Some(sums) = sums_of_codes(constant)? => {
                module.add(Op::Literal(sums.into()), &[])?
            }
            Contents::Lazy { inputs, .. } => {
                pending.push((constant, true));
                pending.extend(inputs.iter().map(|input| (input, false)));
                continue;
            }
            _ => module.add(Op::Literal(constant.clone()), &[])?,
        };
        values.insert(constant, value);
    }
    module.set_outputs(&[values[root]])?;
    Ok(call(&module, &[], &Sizes::default())?.remove(0))
}

fn check_arguments(module: &Module, arguments: &[&View], sizes: &Sizes) -> Result<()> {
    ensure!(
        arguments.len() == module.parameters().len(),
        InvalidInput,
        "the module {:?} has {} parameters, but gets {} inputs",
        module.name(),
        module.parameters().len(),
        arguments.len()
    );
    for (argument, (name, ty)) in arguments.iter().zip(module.parameter_types()) {
        let shape = ty.shape.evaluate(sizes)?;
        ensure!(
            argument.dtype == ty.dtype && argument.shape == shape,
            InvalidInput,
            "the parameter {name:?} is {}{shape:?}, but gets {}",
            ty.dtype,
            argument.ty()
        );
    }
    Ok(())
}

fn call(module: &Module, arguments: &[&View], sizes: &Sizes) -> Result<Vec<View>> {
    call_timed(module, arguments, sizes, &mut |_, _| {})
}

/// Runs a module, and reports how long each operator took.
pub(crate) fn call_timed(
    module: &Module,
    arguments: &[&View],
    sizes: &Sizes,
    report: &mut dyn FnMut(ValueId, Duration),
) -> Result<Vec<View>> {
    check_arguments(module, arguments, sizes)?;
    let mut uses = vec![0_usize; module.len()];
    let inputs = module
        .iter()
        .flat_map(|(_, instruction)| &instruction.inputs);
    for value in inputs.chain(module.outputs()) {
        uses[value.index()] += 1;
    }
    let mut values: Vec<Vec<View>> = vec![Vec::new(); module.len()];
    for (parameter, &argument) in module.parameters().iter().zip(arguments) {
        values[parameter.index()] = vec![argument.clone()];
    }
    for (value, instruction) in module.iter() {
        cancellation::check()?;
        let Instruction { op, inputs, .. } = instruction;
        values[value.index()] = match op {
            Op::Parameter { .. } => continue,
            Op::GetTupleElem { index } => vec![values[inputs[0].index()][*index].clone()],
            _ => {
                let started = Instant::now();
                let inputs: Vec<_> = inputs
                    .iter()
                    .map(|input| &values[input.index()][0])
                    .collect();
                let results = apply(op, &inputs, sizes).map_err(at(module, value))?;
                report(value, started.elapsed());
                results
            }
        };
        inputs.iter().for_each(|input| uses[input.index()] -= 1);
        for spent in inputs.iter().chain([&value]) {
            if uses[spent.index()] == 0 {
                values[spent.index()].clear();
            }
        }
    }
    let output = |output: &ValueId| values[output.index()][0].clone();
    Ok(module.outputs().iter().map(output).collect())
}

/// The value of an integer or truth value with one element.
fn only_integer(view: &View) -> Result<i128> {
    ensure!(
        !view.dtype.is_float() && view.count() == 1,
        InvalidInput,
        "{} is not one integer or truth value",
        view.ty()
    );
    Ok(widened(view)?[0])
}

/// Applies an operator that has nested modules.
pub(crate) fn control(op: &Op, inputs: &[&View], sizes: &Sizes) -> Result<Vec<View>> {
    match (op, inputs) {
        (Op::RunOnTarget { body, .. }, _) => call(body, inputs, sizes),
        (Op::If { .. }, [condition, inputs @ ..]) => {
            let branch = usize::from(only_integer(condition)? == 0);
            call(op.modules()[branch], inputs, sizes)
        }
        (Op::Loop { body }, [limit, condition, inputs @ ..]) => {
            run_loop(body, only_integer(limit)?, condition, inputs, sizes)
        }
        (Op::SelectModule { modules, .. }, _) => {
            let mut candidates = modules.iter();
            let chosen = candidates.find(|module| check_arguments(module, inputs, sizes).is_ok());
            let chosen = chosen.ok_or_else(|| {
                let types: Vec<_> = inputs.iter().map(|input| input.ty().to_string()).collect();
                error!(InvalidInput, "no module takes ({})", types.join(", "))
            })?;
            call(chosen, inputs, sizes)
        }
        _ => bail!(InvalidModel, "{} has too few inputs", op.name()),
    }
}

fn run_loop(
    body: &Module,
    limit: i128,
    condition: &View,
    inputs: &[&View],
    sizes: &Sizes,
) -> Result<Vec<View>> {
    let carried_count = body.outputs().len().checked_sub(1);
    let Some((carried, invariant)) = carried_count.and_then(|count| inputs.split_at_checked(count))
    else {
        bail!(InvalidModel, "the body's results do not fit the loop");
    };
    let mut carried: Vec<View> = carried.iter().copied().cloned().collect();
    let (mut condition, mut trip) = (condition.clone(), 0_i64);
    while i128::from(trip) < limit && only_integer(&condition)? != 0 {
        let number = scalar(trip.into());
        let arguments = [&number].into_iter().chain(&carried);
        let arguments: Vec<_> = arguments.chain(invariant.iter().copied()).collect();
        carried = call(body, &arguments, sizes)?;
        condition = carried.remove(0);
        trip += 1;
    }
    Ok(carried)
}
