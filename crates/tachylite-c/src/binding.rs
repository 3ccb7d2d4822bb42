//! `OrtIoBinding`: named inputs and outputs that last from run to run.

use std::ffi::c_char;

use ort_sys::{OrtIoBinding, OrtValue};
use parking_lot::Mutex;

use crate::Few;
use crate::abi::{Out, handles};
use crate::allocator::Allocator;
use crate::memory_info::{HOST, MemoryInfo};
use crate::run::{Control, Wanted, execute};
use crate::run_options::RunOptions;
use crate::session::Session;
use crate::status::Result;
use crate::value::Value;

#[derive(Default)]
pub struct Binding {
    inputs: Vec<(String, Value)>,
    /// A run, which has only a shared reference, records its results here.
    outputs: Mutex<Vec<(String, Output)>>,
}

handles!(Binding: OrtIoBinding);

struct Output {
    /// What was bound, or else the last run's result.
    value: Value,
    /// Where each run makes a new value, unless one was bound.
    memory: Option<MemoryInfo>,
}

/// Binding a name again keeps its place.
fn bind<T>(list: &mut Vec<(String, T)>, name: &str, item: T) -> Result {
    match list.iter_mut().find(|(known, _)| known == name) {
        Some((_, earlier)) => *earlier = item,
        None => list.push((name.into(), item)),
    }
    Ok(())
}

pub fn bind_input(binding: &mut Binding, name: &str, value: &Value) -> Result {
    bind(&mut binding.inputs, name, value.clone())
}

pub fn bind_output(binding: &mut Binding, name: &str, value: &Value) -> Result {
    let (value, memory) = (value.clone(), None);
    bind(binding.outputs.get_mut(), name, Output { value, memory })
}

pub fn bind_output_to_device(binding: &mut Binding, name: &str, memory: &MemoryInfo) -> Result {
    let (value, memory) = (Value::Nothing, Some(memory.clone()));
    bind(binding.outputs.get_mut(), name, Output { value, memory })
}

pub fn clear_inputs(binding: &mut Binding) -> Result {
    binding.inputs.clear();
    Ok(())
}

pub fn clear_outputs(binding: &mut Binding) -> Result {
    binding.outputs.get_mut().clear();
    Ok(())
}

pub fn run(session: &Session, options: Option<&RunOptions>, binding: &Binding) -> Result {
    let mut outputs = binding.outputs.lock();
    let wanted = outputs.iter().map(|(name, output)| Wanted {
        name,
        into: output.memory.is_none().then_some(&output.value),
        memory: output.memory.as_ref().unwrap_or(&HOST),
    });
    let inputs = (binding.inputs.iter()).map(|(name, value)| (name.as_str(), value));
    let values = execute(
        &session.0,
        &Control::of(options),
        inputs,
        &Few::from_iter(wanted),
    )?;
    for ((_, output), value) in outputs.iter_mut().zip(values) {
        if let Some(value) = value {
            output.value = value;
        }
    }
    Ok(())
}

/// The names come end to end, with no zeros between them.
pub fn output_names(
    binding: &Binding,
    allocator: Allocator,
    text: Out<*mut c_char>,
    lengths: Out<*mut usize>,
) -> Result<usize> {
    let outputs = binding.outputs.lock();
    let names = || outputs.iter().map(|(name, _)| name.as_str());
    text.set(
        allocator
            .array::<u8>(names().flat_map(str::bytes).collect())?
            .cast::<c_char>(),
    );
    lengths.set(allocator.array::<usize>(names().map(str::len).collect())?);
    Ok(outputs.len())
}

pub fn output_values(
    binding: &Binding,
    allocator: Allocator,
    values: Out<*mut *mut OrtValue>,
) -> Result<usize> {
    let outputs = binding.outputs.lock();
    let handles = (outputs.iter()).map(|(_, output)| Box::new(output.value.clone()));
    values.set(allocator.array::<*mut OrtValue>(handles.collect())?);
    Ok(outputs.len())
}
