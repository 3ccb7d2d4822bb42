//! `OrtKernelInfo`: what an operator may ask about its node.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use ort_sys::{OrtKernelInfo, OrtValue};
use tachylite::DType;
use tachylite::custom::{Attribute, Node};

use super::operator::Operator;
use crate::abi::{Array, Give, Out, Returned, give_text, handles};
use crate::allocator::Allocator;
use crate::logging::Logger;
use crate::status::{Result, require, status};
use crate::tensor::Tensor;
use crate::type_info::{TensorInfo, TypeInfo};
use crate::value::Value;

#[derive(Clone)]
pub struct KernelInfo {
    pub node: Arc<Node>,
    pub operator: Operator,
    /// `None` for an input that is left out.
    pub inputs: Vec<Option<DType>>,
    pub outputs: Vec<DType>,
    pub logger: Arc<Logger>,
}

handles!(KernelInfo: OrtKernelInfo);

type Buffer<'call> = Array<'call, *mut c_char>;

/// The contents of an attribute that must be of one kind.
macro_rules! attribute {
    ($info:ident, $name:ident, $kind:ident) => {
        match $info.node.attributes.get($name) {
            Some(Attribute::$kind(value)) => value,
            Some(_) => {
                return Err(status!(
                    ORT_FAIL,
                    "the attribute {:?} is of another type",
                    $name
                ))
            }
            None => return Err(status!(ORT_FAIL, "there is no attribute {:?}", $name)),
        }
    };
}

pub fn int(info: &KernelInfo, name: &str) -> Result<i64> {
    Ok(*attribute!(info, name, Int))
}

pub fn float(info: &KernelInfo, name: &str) -> Result<f32> {
    Ok(*attribute!(info, name, Float))
}

pub fn text(info: &KernelInfo, name: &str, buffer: Buffer, size: Out<usize>) -> Result {
    give_text(attribute!(info, name, String), buffer, size)
}

pub fn ints(info: &KernelInfo, name: &str, buffer: Array<*mut i64>, size: Out<usize>) -> Result {
    give_numbers(attribute!(info, name, Ints), buffer, size)
}

pub fn floats(info: &KernelInfo, name: &str, buffer: Array<*mut f32>, size: Out<usize>) -> Result {
    give_numbers(attribute!(info, name, Floats), buffer, size)
}

/// As with text, `size` comes back as what is needed, and a null buffer asks only for that.
fn give_numbers<T: Copy + Returned + Give<T>>(
    numbers: &[T],
    buffer: Array<*mut T>,
    size: Out<usize>,
) -> Result {
    let room = (!buffer.is_null()).then(|| size.get());
    size.set(numbers.len());
    let Some(room) = room else { return Ok(()) };
    require!(
        room >= numbers.len(),
        "the buffer has room for {room} of {} numbers",
        numbers.len()
    );
    buffer.fill(numbers.len(), numbers.iter().copied())
}

pub fn texts(
    info: &KernelInfo,
    name: &str,
    allocator: Allocator,
    array: Option<Out<*mut *mut c_char>>,
) -> Result<usize> {
    let texts = attribute!(info, name, Strings);
    if let Some(array) = array {
        array.set(allocator.texts(texts)?);
    }
    Ok(texts.len())
}

pub fn tensor(info: &KernelInfo, name: &str, allocator: Allocator) -> Result<Box<Value>> {
    Ok(Tensor::copy_of(attribute!(info, name, Tensor), allocator)?.into())
}

fn at<T>(items: &[T], position: usize) -> Result<&T> {
    let missing = || {
        status!(
            ORT_INVALID_ARGUMENT,
            "the node has no value {position} among {}",
            items.len()
        )
    };
    items.get(position).ok_or_else(missing)
}

pub fn input_name(info: &KernelInfo, position: usize, buffer: Buffer, size: Out<usize>) -> Result {
    give_text(at(&info.node.inputs, position)?.as_bytes(), buffer, size)
}

pub fn output_name(info: &KernelInfo, position: usize, buffer: Buffer, size: Out<usize>) -> Result {
    give_text(at(&info.node.outputs, position)?.as_bytes(), buffer, size)
}

/// A kernel serves every shape, so a type has none.
pub fn input_type(info: &KernelInfo, position: usize) -> Result<Box<TypeInfo>> {
    Ok(TypeInfo::Tensor(TensorInfo::new(*at(&info.inputs, position)?, None)).into())
}

pub fn output_type(info: &KernelInfo, position: usize) -> Result<Box<TypeInfo>> {
    Ok(TypeInfo::Tensor(TensorInfo::new(*at(&info.outputs, position)?, None)).into())
}

/// No input is said to be constant, so a kernel reads each as it runs.
pub fn constant_input(
    _: &KernelInfo,
    _: usize,
    is_constant: Out<c_int>,
) -> Result<*const OrtValue> {
    is_constant.set(false);
    Ok(std::ptr::null())
}

pub fn node_name(info: &KernelInfo, buffer: Buffer, size: Out<usize>) -> Result {
    give_text(info.node.name.as_bytes(), buffer, size)
}

pub fn operator_name(info: &KernelInfo, buffer: Buffer, size: Out<usize>) -> Result {
    give_text(info.operator.name.as_bytes(), buffer, size)
}

pub fn operator_domain(info: &KernelInfo, buffer: Buffer, size: Out<usize>) -> Result {
    give_text(info.operator.domain.as_bytes(), buffer, size)
}

pub fn logger(info: &KernelInfo) -> Result<&Logger> {
    Ok(&info.logger)
}
