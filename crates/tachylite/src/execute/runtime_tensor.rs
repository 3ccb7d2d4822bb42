//! A tensor during a run, with the copies that have been made of it.
//!
//! Every use of a value shares one [`RuntimeTensor`], so it crosses to each device, or to the host, once.

use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Argument, DType, Result, Tensor, TensorType, ensure, error};
use tachylite_target::{Allocator, Data, DeviceBuffer};

use super::Counters;
use crate::open_target::OpenTarget;

#[derive(Clone)]
pub(crate) struct RuntimeTensor(Arc<Inner>);

struct Inner {
    original: Data,
    /// Whether the original belongs to the caller of the run.
    is_borrowed: bool,
    copies: Mutex<Copies>,
}

#[derive(Default)]
struct Copies {
    host: Option<Tensor>,
    devices: Vec<DeviceBuffer>,
}

impl RuntimeTensor {
    pub fn new(data: Data) -> Self {
        Self::with_owner(data, false)
    }

    /// Data that the caller of the run keeps, and may overwrite later.
    pub fn borrowed(data: Data) -> Self {
        Self::with_owner(data, true)
    }

    fn with_owner(original: Data, is_borrowed: bool) -> Self {
        Self(Arc::new(Inner {
            original,
            is_borrowed,
            copies: Mutex::default(),
        }))
    }

    /// The tensor where it was made.
    pub fn original(&self) -> Data {
        self.0.original.clone()
    }

    pub fn shape(&self) -> &[usize] {
        self.0.original.shape()
    }

    pub fn dtype(&self) -> DType {
        self.0.original.dtype()
    }

    pub fn ty(&self) -> TensorType {
        TensorType::of(&self.0.original)
    }

    fn is_last_use(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Whether nothing else refers to the original.
    pub fn is_exclusive(&self) -> bool {
        self.is_last_use() && !self.0.is_borrowed
    }

    /// The tensor on the host.
    pub fn tensor(&self, counters: &Counters) -> Result<Tensor> {
        let buffer = match &self.0.original {
            Data::Host(tensor) => return Ok(tensor.clone()),
            Data::Device(buffer) => buffer,
        };
        let mut copies = self.0.copies.lock();
        if let Some(tensor) = &copies.host {
            return Ok(tensor.clone());
        }
        counters.count_copy(buffer);
        Ok(copies.host.insert(buffer.contents()?).clone())
    }

    /// As [`RuntimeTensor::tensor`], without cloning where that can be avoided.
    pub fn into_tensor(self, counters: &Counters) -> Result<Tensor> {
        match Arc::try_unwrap(self.0) {
            Ok(Inner {
                original: Data::Host(tensor),
                ..
            }) => Ok(tensor),
            Ok(inner) => Self(Arc::new(inner)).tensor(counters),
            Err(shared) => Self(shared).tensor(counters),
        }
    }

    /// The tensor as an input of a region on the target.
    pub fn into_input(self, target: &OpenTarget, counters: &Counters) -> Result<Data> {
        let is_there = |buffer: &&DeviceBuffer| target.owns(buffer);
        if let Data::Device(buffer) = &self.0.original
            && is_there(&buffer)
        {
            return Ok(self.original());
        }
        let Some(device) = target.device() else {
            return self.into_tensor(counters).map(Data::Host);
        };
        // The host has a copy already if any other device does.
        let tensor = self.tensor(counters)?;
        let mut copies = self.0.copies.lock();
        if let Some(buffer) = copies.devices.iter().find(is_there) {
            return Ok(Data::Device(buffer.clone()));
        }
        counters.count_copy(&tensor);
        if self.is_last_use() {
            // The device copies it as part of the run, which saves a submission.
            return Ok(Data::Host(tensor));
        }
        let buffer = device.upload(&tensor)?;
        copies.devices.push(buffer.clone());
        Ok(Data::Device(buffer))
    }

    /// A buffer of the allocator that begins with this state and has the given longer shape: the state's
    /// own memory if that has room, and else more, with rows to spare. A state that keeps its shape is
    /// about to be overwritten, so it is copied if a later step of the run will read it.
    pub fn extended(
        &self,
        shape: &[usize],
        spare_rows: usize,
        allocator: &dyn Allocator,
        counters: &Counters,
    ) -> Result<DeviceBuffer> {
        let own = match &self.0.original {
            Data::Device(buffer) if allocator.owns(buffer) => Some(buffer),
            _ => None,
        };
        let grows = shape != self.shape();
        let is_writable = grows || self.0.is_borrowed || self.is_last_use();
        if let Some(longer) = own.and_then(|buffer| buffer.resized(shape).filter(|_| is_writable)) {
            return Ok(longer);
        }
        let mut capacity = shape.to_vec();
        capacity[0] += if grows { spare_rows } else { 0 };
        let memory = allocator.allocate(self.dtype(), &capacity)?;
        match own {
            _ if self.shape().contains(&0) => {}
            Some(buffer) => allocator.copy(buffer, &prefix_of(&memory, self.shape())?)?,
            None => self.store(&prefix_of(&memory, self.shape())?, counters)?,
        }
        prefix_of(&memory, shape)
    }

    /// Puts the tensor in a buffer, unless it was made there.
    pub fn store(&self, buffer: &DeviceBuffer, counters: &Counters) -> Result<()> {
        if matches!(&self.0.original, Data::Device(original) if original.aliases(buffer)) {
            return Ok(());
        }
        ensure!(
            (self.dtype(), self.shape()) == (buffer.dtype(), buffer.shape()),
            InvalidInput,
            "it is {}, but its buffer is {}",
            self.ty(),
            TensorType::of(buffer)
        );
        counters.count_copy(buffer);
        buffer.write(&self.tensor(counters)?)
    }

    /// The tensor as a source or a signature sees it.
    pub fn as_argument<'a>(&'a self, counters: &'a Counters) -> impl Argument + 'a {
        Counted(self, counters)
    }
}

/// The start of a buffer, under a shape that is no larger.
pub(super) fn prefix_of(buffer: &DeviceBuffer, shape: &[usize]) -> Result<DeviceBuffer> {
    (buffer.resized(shape)).ok_or_else(|| error!(Internal, "{buffer:?} has no room for {shape:?}"))
}

struct Counted<'a>(&'a RuntimeTensor, &'a Counters);

impl Argument for Counted<'_> {
    fn dtype(&self) -> DType {
        self.0.dtype()
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn contents(&self) -> Result<Tensor> {
        self.0.tensor(self.1)
    }
}
