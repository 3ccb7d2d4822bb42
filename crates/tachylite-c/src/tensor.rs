//! Tensors that C can write to: over the caller's memory, an allocator's, or a run's result.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use ort_sys::OrtErrorCode::{self, ORT_FAIL, ORT_INVALID_ARGUMENT};
use ort_sys::{ONNXTensorElementDataType, OrtSyncStream, OrtValue};
use parking_lot::Mutex;
use tachylite::{Buffer, DType};

use crate::Few;
use crate::abi::{Array, Out};
use crate::allocator::Allocator;
use crate::element;
use crate::environment::Environment;
use crate::memory_info::MemoryInfo;
use crate::status::{Result, Status, require, status};
use crate::value::Value;

pub struct Tensor {
    pub dtype: DType,
    /// No size is negative, and their product fits in a `usize`.
    pub dims: Few<i64>,
    pub info: MemoryInfo,
    storage: Storage,
}

enum Storage {
    Host(Memory),
    Strings(Mutex<Vec<Vec<u8>>>),
    Gpu(Buffer),
}

struct Memory {
    /// Null if there are no bytes.
    start: *mut u8,
    length: usize,
    owner: Owner,
}

enum Owner {
    Caller,
    Allocator(Allocator),
    /// A result, or the input of a custom operator.
    Engine {
        _result: tachylite::Tensor,
    },
}

// SAFETY: as with any memory of C's, the caller must not write it on one thread while another uses it.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Owner::Allocator(allocator) = self.owner {
            // SAFETY: the memory is the allocator's, and this was its only owner.
            unsafe { allocator.free(self.start.cast()) }
        }
    }
}

/// Lends a tensor's memory to the facade for a run.
struct Lent(Arc<Tensor>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        match &self.0.storage {
            // SAFETY: the caller keeps an input alive and unchanged during a run, and the facade
            // copies whatever it keeps longer.
            Storage::Host(memory) if memory.length > 0 => unsafe {
                slice::from_raw_parts(memory.start, memory.length)
            },
            _ => &[],
        }
    }
}

/// The number of elements, if the sizes are valid.
fn count(dims: &[i64], code: OrtErrorCode) -> Result<usize> {
    let times = |count: usize, &size| count.checked_mul(usize::try_from(size).ok()?);
    let invalid = || Status::new(code, format_args!("no tensor can have the shape {dims:?}"));
    dims.iter().try_fold(1, times).ok_or_else(invalid)
}

fn dims_of(shape: &[usize]) -> Few<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

impl Tensor {
    /// Strings start empty, and numbers as whatever the allocator's memory held.
    pub fn allocate(allocator: Allocator, dtype: DType, dims: &[i64]) -> Result<Self> {
        let (count, info) = (count(dims, ORT_FAIL)?, allocator.info()?.clone());
        let storage = if dtype == DType::String {
            let mut strings = Vec::new();
            (strings.try_reserve_exact(count)).map_err(|cause| status!(ORT_FAIL, "{cause}"))?;
            strings.resize(count, Vec::new());
            Storage::Strings(strings.into())
        } else {
            let length = element::bytes_for(dtype, count);
            Storage::Host(Memory {
                start: allocator.allocate(length)?.cast(),
                length,
                owner: Owner::Allocator(allocator),
            })
        };
        let dims = dims.into();
        Ok(Self {
            dtype,
            dims,
            info,
            storage,
        })
    }

    /// A copy in the allocator's memory.
    pub fn copy_of(tensor: &tachylite::Tensor, allocator: Allocator) -> Result<Self> {
        let copy = Self::allocate(allocator, tensor.dtype(), &dims_of(tensor.shape()))?;
        copy.store(tensor)?;
        Ok(copy)
    }

    /// Takes over the tensor's memory, unless something else refers to it.
    pub fn from_result(tensor: tachylite::Tensor) -> Result<Self> {
        Self::view(tensor.into_exclusive()?)
    }

    /// The tensor in place, if C lays it out alike. It may be written only if nothing else refers to it.
    pub fn view(result: tachylite::Tensor) -> Result<Self> {
        let dtype = result.dtype();
        if dtype == DType::String || element::per_byte(dtype) > 1 || result.is_empty() {
            return Self::copy_of(&result, Allocator::host());
        }
        Ok(Self {
            dtype,
            dims: dims_of(result.shape()),
            info: MemoryInfo::host(),
            storage: Storage::Host(Memory {
                start: result.as_bytes().as_ptr().cast_mut(),
                length: result.as_bytes().len(),
                owner: Owner::Engine { _result: result },
            }),
        })
    }

    pub fn on_gpu(buffer: Buffer, info: MemoryInfo) -> Self {
        Self {
            dtype: buffer.dtype(),
            dims: dims_of(buffer.shape()),
            info,
            storage: Storage::Gpu(buffer),
        }
    }

    pub fn len(&self) -> usize {
        self.dims.iter().map(|&size| size as usize).product()
    }

    pub fn strings(&self) -> Result<&Mutex<Vec<Vec<u8>>>> {
        match &self.storage {
            Storage::Strings(strings) => Ok(strings),
            _ => Err(status!(
                ORT_FAIL,
                "the tensor holds {}, not strings",
                self.dtype
            )),
        }
    }

    /// The facade's view of the elements, which reads them in place if it can. It must not outlive
    /// the call.
    pub fn lend(self: &Arc<Self>) -> Result<tachylite::Value> {
        let shape: Vec<_> = self.dims.iter().map(|&size| size as usize).collect();
        let tensor = match &self.storage {
            Storage::Gpu(buffer) => return Ok(buffer.into()),
            Storage::Strings(strings) => {
                let strings = strings.lock();
                let texts: Result<Vec<_>, _> =
                    strings.iter().map(|bytes| str::from_utf8(bytes)).collect();
                let texts = texts.map_err(|_| {
                    status!(ORT_INVALID_ARGUMENT, "a string of the tensor is not UTF-8")
                })?;
                tachylite::Tensor::from_strings(shape, texts)
            }
            Storage::Host(_) if element::per_byte(self.dtype) > 1 => {
                let elements = element::unpack(self.dtype, Lent(self.clone()).as_ref(), self.len());
                tachylite::Tensor::from_owner(self.dtype, shape, elements)
            }
            Storage::Host(_) => {
                tachylite::Tensor::from_owner(self.dtype, shape, Lent(self.clone()))
            }
        };
        Ok(tensor?.into())
    }

    /// A copy of the elements, which may be kept.
    pub fn snapshot(self: &Arc<Self>) -> Result<tachylite::Tensor> {
        let tensor = self.lend()?.to_tensor()?;
        Ok(tensor.into_exclusive()?)
    }

    /// Fails unless [`Tensor::store`] would take this.
    pub fn check_fits(&self, tensor: &tachylite::Tensor) -> Result {
        let sizes = self.dims.iter().map(|&size| size as usize);
        require!(
            self.dtype == tensor.dtype() && sizes.eq(tensor.shape().iter().copied()),
            "a tensor of {}{:?} cannot take a result of {}{:?}",
            self.dtype,
            self.dims,
            tensor.dtype(),
            tensor.shape()
        );
        Ok(())
    }

    /// Overwrites the elements with those of a tensor that lies elsewhere.
    pub fn store(&self, tensor: &tachylite::Tensor) -> Result {
        self.check_fits(tensor)?;
        match &self.storage {
            Storage::Gpu(buffer) => buffer.upload(tensor)?,
            Storage::Strings(strings) => {
                *strings.lock() = tensor.to_strings()?.into_iter().map(Vec::from).collect();
            }
            Storage::Host(memory) => {
                let packed = (element::per_byte(self.dtype) > 1)
                    .then(|| element::pack(self.dtype, tensor.as_bytes()));
                let bytes = packed.as_deref().unwrap_or(tensor.as_bytes());
                // SAFETY: both have the same type and shape, and so the same length.
                unsafe { ptr::copy(bytes.as_ptr(), memory.start, memory.length) }
            }
        }
        Ok(())
    }

    /// Whether the tensor is like this one, but for being shorter along an axis.
    pub fn has_room_for(&self, part: &tachylite::Tensor) -> bool {
        let (whole, sizes) = (self.shape(), part.shape());
        (self.dtype, whole.len()) == (part.dtype(), sizes.len())
            && sizes.iter().zip(&whole).all(|(size, room)| size <= room)
            && sizes
                .iter()
                .zip(&whole)
                .filter(|(size, room)| size < room)
                .count()
                <= 1
            && element::per_byte(self.dtype) == 1
    }

    /// Overwrites the start of one axis with a tensor that lies elsewhere.
    pub fn store_part(&self, part: &tachylite::Tensor) -> Result {
        require!(self.has_room_for(part), "the result does not fit");
        let (memory, whole) = (self.memory()?, self.shape());
        let axis = (whole.iter().zip(part.shape())).position(|(room, size)| room != size);
        let bytes =
            |shape: &[usize]| (self.dtype).bytes_for(shape[axis.unwrap_or(0)..].iter().product());
        let rows = part.as_bytes().chunks(bytes(part.shape()).max(1));
        for (row, offset) in rows.zip((0..).map(|number| number * bytes(&whole))) {
            // SAFETY: there are as many rows here, and none is shorter.
            unsafe { ptr::copy(row.as_ptr(), memory.start.add(offset), row.len()) }
        }
        Ok(())
    }

    pub fn shape(&self) -> Few<usize> {
        self.dims.iter().map(|&size| size as usize).collect()
    }

    /// Whether the value is a view of this very memory, in the same shape.
    pub fn is_lent_as(&self, value: &tachylite::Value) -> bool {
        matches!((&self.storage, value), (Storage::Host(memory), tachylite::Value::Tensor(view))
            if view.as_bytes().as_ptr() == memory.start && *view.shape() == *self.shape())
    }

    fn memory(&self) -> Result<&Memory> {
        match &self.storage {
            Storage::Host(memory) => Ok(memory),
            Storage::Strings(_) => Err(status!(
                ORT_NOT_IMPLEMENTED,
                "a tensor of strings has no address"
            )),
            Storage::Gpu(_) => Err(status!(
                ORT_NOT_IMPLEMENTED,
                "a tensor on a Vulkan device has no address: copy it with CopyTensors"
            )),
        }
    }
}

pub fn create(
    allocator: Allocator,
    dims: Array<*const i64>,
    rank: usize,
    element: c_int,
) -> Result<Box<Value>> {
    Ok(Tensor::allocate(allocator, element::dtype(element)?, dims.items(rank)?)?.into())
}

pub fn create_over(
    info: &MemoryInfo,
    data: *mut c_void,
    bytes: usize,
    dims: Array<*const i64>,
    rank: usize,
    element: c_int,
) -> Result<Box<Value>> {
    over(
        info,
        (data, bytes),
        dims.items(rank)?,
        element,
        Owner::Caller,
    )
}

pub fn create_owning(
    deleter: Allocator,
    data: *mut c_void,
    bytes: usize,
    dims: Array<*const i64>,
    rank: usize,
    element: c_int,
) -> Result<Box<Value>> {
    over(
        deleter.info()?,
        (data, bytes),
        dims.items(rank)?,
        element,
        Owner::Allocator(deleter),
    )
}

fn over(
    info: &MemoryInfo,
    (data, bytes): (*mut c_void, usize),
    dims: &[i64],
    element: c_int,
    owner: Owner,
) -> Result<Box<Value>> {
    let dtype = element::dtype(element)?;
    require!(
        dtype != DType::String,
        "a tensor of strings cannot use the caller's memory"
    );
    require!(
        info.is_host_accessible(),
        "Vulkan cannot read the memory of {:?}",
        info.name
    );
    let length = element::bytes_for(dtype, count(dims, ORT_INVALID_ARGUMENT)?);
    require!(
        bytes >= length,
        "{dtype}{dims:?} takes {length} bytes, but the data has {bytes}"
    );
    require!(length == 0 || !data.is_null(), "the data is null");
    let start = data.cast();
    let tensor = Tensor {
        dtype,
        dims: dims.into(),
        info: info.clone(),
        storage: Storage::Host(Memory {
            start,
            length,
            owner,
        }),
    };
    Ok(tensor.into())
}

pub fn data(value: &Value) -> Result<*mut c_void> {
    Ok(value.tensor()?.memory()?.start.cast())
}

pub fn element_at(value: &Value, indices: Array<*const i64>, rank: usize) -> Result<*mut c_void> {
    let (tensor, indices) = (value.tensor()?, indices.items(rank)?);
    let axes = indices.iter().zip(&tensor.dims);
    require!(
        rank == tensor.dims.len() && axes.clone().all(|(index, &size)| (0..size).contains(index)),
        "{indices:?} is outside the shape {:?}",
        tensor.dims
    );
    let position = axes.fold(0, |position, (index, size)| position * size + index) as usize;
    let offset = tensor
        .dtype
        .bytes_for(position / element::per_byte(tensor.dtype));
    Ok(tensor.memory()?.start.wrapping_add(offset).cast())
}

pub fn size_in_bytes(value: &Value) -> Result<usize> {
    let tensor = value.tensor()?;
    require!(
        tensor.dtype != DType::String,
        "strings have no fixed size in bytes"
    );
    Ok(element::bytes_for(tensor.dtype, tensor.len()))
}

pub fn memory_info(value: &Value) -> Result<&MemoryInfo> {
    Ok(&value.tensor()?.info)
}

pub fn type_and_dims(
    value: &Value,
    element: Out<ONNXTensorElementDataType>,
    dims: Out<*const i64>,
    rank: Out<usize>,
) -> Result {
    let tensor = value.tensor()?;
    element.set(element::number(tensor.dtype));
    dims.set(tensor.dims.first().map(|_| tensor.dims.as_ptr()));
    rank.set(tensor.dims.len());
    Ok(())
}

pub fn copy_all(
    _: &Environment,
    sources: Array<*const *const OrtValue>,
    destinations: Array<*mut *const OrtValue>,
    _: Array<*mut OrtSyncStream>,
    count: usize,
) -> Result {
    let pairs =
        (sources.read::<&Value>(count)?.into_iter()).zip(destinations.read::<&Value>(count)?);
    for (source, destination) in pairs {
        destination.tensor()?.store(&source.tensor()?.snapshot()?)?;
    }
    Ok(())
}
