//! `OrtKernelContext`: the inputs and outputs of one call of a kernel.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

use ort_sys::{OrtKernelContext, OrtValue};

use super::exceptions::catching;
use super::info::KernelInfo;
use crate::abi::{Array, handles};
use crate::allocator::Allocator;
use crate::logging::Logger;
use crate::status::{Result, require, status};
use crate::tensor::Tensor;
use crate::value::Value;

pub struct Context {
    pub info: Arc<KernelInfo>,
    inputs: Vec<Option<Value>>,
    outputs: Vec<OnceLock<Value>>,
}

handles!(Context: OrtKernelContext);

impl Context {
    pub fn new(info: Arc<KernelInfo>, inputs: Vec<Option<&tachylite::Tensor>>) -> Result<Self> {
        let view =
            |tensor: &tachylite::Tensor| Ok(Value::Tensor(Tensor::view(tensor.clone())?.into()));
        let inputs = inputs.into_iter().map(|input| input.map(view).transpose());
        Ok(Self {
            inputs: inputs.collect::<Result<_>>()?,
            outputs: info.outputs.iter().map(|_| OnceLock::new()).collect(),
            info,
        })
    }

    pub fn into_outputs(self) -> Result<Vec<tachylite::Tensor>> {
        let declared = self.info.node.outputs.iter().zip(&self.info.outputs);
        let tensor = |(output, (name, &dtype)): (&OnceLock<Value>, (&String, _))| {
            let tensor = match output.get() {
                Some(value) => value.tensor()?.clone(),
                None if name.is_empty() => Tensor::allocate(Allocator::host(), dtype, &[0])?.into(),
                None => {
                    return Err(status!(
                        ORT_FAIL,
                        "the kernel did not make the output {name:?}"
                    ));
                }
            };
            // The view owns the memory, which was never the caller's.
            Ok(tensor.lend()?.to_tensor()?)
        };
        self.outputs.iter().zip(declared).map(tensor).collect()
    }
}

/// Null for an input that the node leaves out.
pub fn input(context: &Context, position: usize) -> Result<Option<&Value>> {
    Ok(context.inputs.get(position).and_then(Option::as_ref))
}

/// Null for an output that the node lacks.
pub fn output(
    context: &Context,
    position: usize,
    dims: Array<*const i64>,
    rank: usize,
) -> Result<*mut OrtValue> {
    let (Some(slot), dims) = (context.outputs.get(position), dims.items(rank)?) else {
        return Ok(ptr::null_mut());
    };
    let value = match slot.get() {
        Some(value) => value,
        None => {
            let tensor = Tensor::allocate(Allocator::host(), context.info.outputs[position], dims)?;
            slot.get_or_init(|| Value::Tensor(tensor.into()))
        }
    };
    let before = &value.tensor()?.dims;
    require!(
        before[..] == *dims,
        "output {position} has the shape {before:?} already, not {dims:?}"
    );
    Ok(ptr::from_ref(value).cast_mut().cast())
}

pub fn logger(context: &Context) -> Result<&Logger> {
    Ok(&context.info.logger)
}

pub type Task = unsafe extern "C" fn(*mut c_void, usize);

/// The tasks run in turn, on the calling thread.
pub fn for_each(
    _: &Context,
    task: Option<Task>,
    count: usize,
    _: usize,
    data: *mut c_void,
) -> Result {
    let task = task.ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "the function is null"))?;
    // SAFETY: the function takes the caller's data, and is only allowed to unwind here.
    unsafe {
        let task: unsafe extern "C-unwind" fn(*mut c_void, usize) = mem::transmute(task);
        catching(|| (0..count).for_each(|number| task(data, number)))
    }
}
