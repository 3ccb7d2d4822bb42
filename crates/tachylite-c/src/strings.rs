//! Reading and writing tensors of strings. They hold any bytes; a run needs UTF-8.

use std::ffi::{CStr, c_char, c_void};

use crate::abi::Array;
use crate::pairs::Texts;
use crate::status::{Result, require, status};
use crate::value::Value;

fn with_element<T>(
    value: &Value,
    index: usize,
    action: impl FnOnce(&mut Vec<u8>) -> Result<T>,
) -> Result<T> {
    let mut strings = value.tensor()?.strings()?.lock();
    let count = strings.len();
    require!(index < count, "there is no string {index} among {count}");
    action(&mut strings[index])
}

fn check_room(room: usize, needed: usize) -> Result {
    match room >= needed {
        true => Ok(()),
        false => Err(status!(
            ORT_FAIL,
            "the buffer has {room} bytes, but needs {needed}"
        )),
    }
}

pub fn fill(value: &Value, texts: Texts, count: usize) -> Result {
    let mut strings = value.tensor()?.strings()?.lock();
    require!(
        count == strings.len(),
        "the tensor holds {} strings, not {count}",
        strings.len()
    );
    let texts = texts.read::<&CStr>(count)?;
    *strings = texts.iter().map(|text| text.to_bytes().into()).collect();
    Ok(())
}

pub fn fill_element(value: &Value, text: &CStr, index: usize) -> Result {
    with_element(value, index, |string| {
        *string = text.to_bytes().into();
        Ok(())
    })
}

pub fn resize_element(value: &Value, index: usize, length: usize) -> Result<*mut c_char> {
    with_element(value, index, |string| {
        // One byte more, as a C++ string has, which some callers write a zero to.
        (string.try_reserve(length.saturating_add(1)))
            .map_err(|cause| status!(ORT_FAIL, "{cause}"))?;
        string.resize(length, 0);
        Ok(string.as_mut_ptr().cast())
    })
}

pub fn total_length(value: &Value) -> Result<usize> {
    Ok(value.tensor()?.strings()?.lock().iter().map(Vec::len).sum())
}

pub fn element_length(value: &Value, index: usize) -> Result<usize> {
    with_element(value, index, |string| Ok(string.len()))
}

pub fn read_element(
    value: &Value,
    room: usize,
    index: usize,
    buffer: Array<*mut c_void>,
) -> Result {
    with_element(value, index, |string| {
        check_room(room, string.len())?;
        buffer.of_bytes().fill(string.len(), string.iter().copied())
    })
}

pub fn read_all(
    value: &Value,
    buffer: Array<*mut c_void>,
    room: usize,
    offsets: Array<*mut usize>,
    count: usize,
) -> Result {
    let strings = value.tensor()?.strings()?.lock();
    if count != strings.len() {
        return Err(status!(
            ORT_FAIL,
            "there are {} strings, but {count} offsets",
            strings.len()
        ));
    }
    let length = strings.iter().map(Vec::len).sum();
    check_room(room, length)?;
    let starts = (strings.iter()).scan(0, |end, string| {
        Some(std::mem::replace(end, *end + string.len()))
    });
    offsets.fill(count, starts)?;
    buffer
        .of_bytes()
        .fill(length, strings.iter().flatten().copied())
}
