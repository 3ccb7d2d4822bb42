//! `OrtModelMetadata`: a copy of what the model says about itself.

use std::ffi::c_char;

use ort_sys::OrtModelMetadata;
use tachylite::Metadata;

use crate::abi::{Out, handles};
use crate::allocator::Allocator;
use crate::status::Result;

handles!(Metadata: OrtModelMetadata);

pub fn producer_name(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.producer_name)
}

pub fn graph_name(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.graph_name)
}

pub fn graph_description(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.graph_description)
}

pub fn domain(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.domain)
}

pub fn description(metadata: &Metadata, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&metadata.description)
}

pub fn property(
    metadata: &Metadata,
    allocator: Allocator,
    key: &str,
) -> Result<Option<*mut c_char>> {
    let found = metadata.properties.get(key);
    found.map(|text| allocator.text(text)).transpose()
}

pub fn property_keys(
    metadata: &Metadata,
    allocator: Allocator,
    keys: Out<*mut *mut c_char>,
) -> Result<i64> {
    keys.set(allocator.texts(metadata.properties.keys())?);
    Ok(metadata.properties.len() as i64)
}

/// onnxruntime answers the largest number for a model that has no version.
pub fn version(metadata: &Metadata) -> Result<i64> {
    Ok(metadata.version.unwrap_or(i64::MAX))
}
