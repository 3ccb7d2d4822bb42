//! A mock target: two simulated devices, on which the reference evaluator computes.
//!
//! It is the smallest example of a target with memory of its own. The facade registers it for its
//! unit tests, which thus need no driver. It refuses every buffer that a real device could not use.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tachylite_ir::{
    Argument, DType, Module, Op, Result, Sizes, TensorType, element_count, ensure, error,
};
use tachylite_ref::Reference;
use tachylite_target::{
    Allocation, Allocator, Backend, Bound, Cancellation, Data, Destination, Device, DeviceBuffer,
    DeviceId, DeviceProperties, Executable, KernelTime, MemoryUse, OpenRequest, Speed, Target,
};

/// The size that each device reports. Small, so that a small model exceeds its weight budget.
pub const MEMORY_BYTES: u64 = 4096;

/// The backend named `mock`.
pub struct MockBackend;

/// Every mention of a device, in every session, shares its one memory.
static MEMORIES: LazyLock<[Arc<Memory>; 2]> = LazyLock::new(|| {
    [0, 1].map(|index| {
        Arc::new(Memory {
            name: format!("{}:{index}", MockBackend.name()),
            allocated_bytes: AtomicU64::new(0),
        })
    })
});

impl Backend for MockBackend {
    fn name(&self) -> &'static str {
        "mock"
    }

    fn has_devices(&self) -> bool {
        true
    }

    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        let properties = DeviceProperties {
            name: "a simulated device".to_owned(),
            driver: "the reference evaluator".to_owned(),
            is_software: true,
            memory_bytes: MEMORY_BYTES,
            features: Vec::new(),
            unusable: None,
        };
        Ok(vec![properties; MEMORIES.len()])
    }

    fn open(&self, request: &OpenRequest<'_>) -> Result<Arc<dyn Target>> {
        let index = request.device_index;
        let memory = MEMORIES.get(index);
        let memory = memory.ok_or_else(|| error!(Device, "there is no mock device {index}"))?;
        Ok(Arc::new(Mock(memory.clone())))
    }
}

struct Memory {
    name: String,
    allocated_bytes: AtomicU64,
}

#[derive(Clone)]
struct Mock(Arc<Memory>);

impl Target for Mock {
    fn name(&self) -> String {
        self.0.name.clone()
    }

    fn description(&self) -> String {
        "a simulated device".to_owned()
    }

    fn supports(&self, _op: &Op, inputs: &[&TensorType]) -> Result<()> {
        let has_f64 = inputs.iter().any(|input| input.dtype == DType::F64);
        ensure!(!has_f64, Unsupported, "it has no f64");
        Ok(())
    }

    fn speed(&self) -> Speed {
        Speed {
            transfer_bytes_per_second: 1e10,
            ..Reference.speed()
        }
    }

    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>> {
        let (device, inner) = (self.clone(), Reference.compile(module, hints)?);
        Ok(Box::new(OnDevice { device, inner }))
    }

    fn device(&self) -> Option<&dyn Device> {
        Some(self)
    }

    fn is_interpreter(&self) -> bool {
        true
    }
}

impl Device for Mock {
    fn id(&self) -> DeviceId {
        DeviceId::of(&self.0)
    }

    fn capacity_bytes(&self) -> u64 {
        MEMORY_BYTES
    }

    fn memory_use(&self) -> MemoryUse {
        MemoryUse {
            held: self.0.allocated_bytes.load(Ordering::Relaxed),
            ..MemoryUse::default()
        }
    }
}

impl Allocator for Mock {
    fn owns(&self, buffer: &DeviceBuffer) -> bool {
        (buffer.memory::<Block>()).is_some_and(|block| Arc::ptr_eq(&block.memory, &self.0))
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<DeviceBuffer> {
        let length = dtype.bytes_for(element_count(shape));
        (self.0.allocated_bytes).fetch_add(length as u64, Ordering::Relaxed);
        let block = Block {
            bytes: Mutex::new(vec![0; length]),
            memory: self.0.clone(),
        };
        Ok(DeviceBuffer::new(dtype, shape.to_vec(), Arc::new(block)))
    }
}

struct Block {
    bytes: Mutex<Vec<u8>>,
    memory: Arc<Memory>,
}

impl Allocation for Block {
    fn device_name(&self) -> String {
        self.memory.name.clone()
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.bytes.lock()[..bytes.len()]);
        Ok(())
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        self.bytes.lock()[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let length = self.bytes.get_mut().len() as u64;
        (self.memory.allocated_bytes).fetch_sub(length, Ordering::Relaxed);
    }
}

/// The evaluator's [`Executable`] or [`Bound`], with the device that its results go to.
struct OnDevice<Inner> {
    device: Mock,
    inner: Inner,
}

impl Executable for OnDevice<Box<dyn Executable>> {
    fn module(&self) -> &Module {
        self.inner.module()
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        let (device, inner) = (self.device.clone(), self.inner.bind(sizes)?);
        Ok(Box::new(OnDevice { device, inner }))
    }
}

impl Bound for OnDevice<Box<dyn Bound>> {
    fn run(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let check = |buffer: &DeviceBuffer| {
            ensure!(self.device.owns(buffer), Internal, "{buffer:?} is foreign");
            Ok(())
        };
        for input in inputs {
            if let Data::Device(buffer) = input {
                check(buffer)?;
            }
        }
        let deliver = |(result, destination): (Data, &Destination)| match destination {
            Destination::Host => Ok(result),
            Destination::Resident => self.device.upload(&result.contents()?).map(Data::Device),
            Destination::Into(buffer) => {
                check(buffer)?;
                buffer.write(&result.contents()?)?;
                Ok(Data::Device(buffer.clone()))
            }
        };
        let results = self.inner.run(inputs, destinations, cancellation)?;
        results.into_iter().zip(destinations).map(deliver).collect()
    }

    fn profile(&self, inputs: &[Data]) -> Result<Vec<KernelTime>> {
        self.inner.profile(inputs)
    }
}
