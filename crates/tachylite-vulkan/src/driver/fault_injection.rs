//! Fault injection: failing the driver's calls when a test asks for it.
//!
//! It replaces entries in a device's table of functions, so the allocator and every wrapper meet
//! the same results that a failing driver would give them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use ash::vk::{self, Handle};
use parking_lot::{Mutex, MutexGuard};

use super::Instance;

/// Control over the devices that are opened while it is alive. There is one at a time.
pub struct FaultInjector {
    _turn: MutexGuard<'static, ()>,
}

struct InjectorState {
    is_on: bool,
    /// The allocations that will succeed before all fail.
    allocations_left: Option<usize>,
    /// The submissions and waits that will succeed before a device is lost.
    calls_left: Option<usize>,
    /// The size of each live allocation.
    allocations: BTreeMap<u64, u64>,
    devices_of_queues: BTreeMap<u64, u64>,
    lost: BTreeSet<u64>,
    submissions: usize,
}

static STATE: Mutex<InjectorState> = Mutex::new(InjectorState {
    is_on: false,
    allocations_left: None,
    calls_left: None,
    allocations: BTreeMap::new(),
    devices_of_queues: BTreeMap::new(),
    lost: BTreeSet::new(),
    submissions: 0,
});

/// The loader's functions, which pass a call on to the driver of whichever device it names.
static REAL: OnceLock<ash::DeviceFnV1_0> = OnceLock::new();

impl FaultInjector {
    /// Waits for any other to end. Nothing fails until it is asked to.
    pub fn begin() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock();
        STATE.lock().is_on = true;
        Self { _turn: turn }
    }

    /// Memory runs out after so many more allocations, or never.
    pub fn run_out_of_memory_after(&self, allocations: Option<usize>) {
        STATE.lock().allocations_left = allocations;
    }

    /// After so many more submissions and waits, the device that makes the next is lost for good.
    pub fn lose_a_device_after(&self, calls: Option<usize>) {
        STATE.lock().calls_left = calls;
    }

    /// The bytes that the driver has handed out and not had back, staging memory included.
    pub fn allocated_bytes(&self) -> u64 {
        STATE.lock().allocations.values().sum()
    }

    /// The calls of `vkQueueSubmit` so far.
    pub fn submissions(&self) -> usize {
        STATE.lock().submissions
    }
}

impl Drop for FaultInjector {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        (state.is_on, state.allocations_left, state.calls_left) = (false, None, None);
    }
}

/// The device with the injector's functions, if a [`FaultInjector`] is alive.
pub(super) fn intercept(instance: &Instance, device: ash::Device) -> ash::Device {
    let mut state = STATE.lock();
    if !state.is_on {
        return device;
    }
    // A new device may get the handle of one that is gone.
    state.lost.remove(&device.handle().as_raw());
    REAL.get_or_init(|| {
        ash::DeviceFnV1_0::load(|name: &CStr| {
            let (entry, handle) = (&instance.entry, instance.raw.handle());
            // SAFETY: the instance is alive, and a function or its absence is a pointer.
            unsafe {
                let function = entry.get_instance_proc_addr(handle, name.as_ptr());
                transmute::<vk::PFN_vkVoidFunction, *const c_void>(function)
            }
        })
    });
    let functions = ash::DeviceFnV1_0 {
        allocate_memory,
        free_memory,
        get_device_queue,
        queue_submit,
        wait_for_fences,
        ..device.fp_v1_0().clone()
    };
    let (later, latest) = (device.fp_v1_2().clone(), device.fp_v1_3().clone());
    ash::Device::from_parts_1_3(
        device.handle(),
        functions,
        device.fp_v1_1().clone(),
        later,
        latest,
    )
}

fn real() -> &'static ash::DeviceFnV1_0 {
    REAL.get()
        .expect("it is set before any call is intercepted")
}

impl InjectorState {
    /// Counts a submission or a wait.
    fn is_lost(&mut self, device: u64) -> bool {
        if self.calls_left == Some(0) {
            self.lost.insert(device);
        }
        self.calls_left = self.calls_left.and_then(|left| left.checked_sub(1));
        self.lost.contains(&device)
    }
}

unsafe extern "system" fn allocate_memory(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    memory: *mut vk::DeviceMemory,
) -> vk::Result {
    let mut state = STATE.lock();
    match &mut state.allocations_left {
        Some(0) => return vk::Result::ERROR_OUT_OF_DEVICE_MEMORY,
        Some(left) => *left -= 1,
        None => {}
    }
    // SAFETY: the caller keeps to the contract of the real function, which fills `memory` in.
    unsafe {
        let result = (real().allocate_memory)(device, info, callbacks, memory);
        if result == vk::Result::SUCCESS {
            (state.allocations).insert((*memory).as_raw(), (*info).allocation_size);
        }
        result
    }
}

unsafe extern "system" fn free_memory(
    device: vk::Device,
    memory: vk::DeviceMemory,
    callbacks: *const vk::AllocationCallbacks<'_>,
) {
    STATE.lock().allocations.remove(&memory.as_raw());
    // SAFETY: the caller keeps to the contract of the real function.
    unsafe { (real().free_memory)(device, memory, callbacks) }
}

unsafe extern "system" fn get_device_queue(
    device: vk::Device,
    family: u32,
    index: u32,
    queue: *mut vk::Queue,
) {
    // SAFETY: the caller keeps to the contract of the real function, which fills `queue` in.
    let queue = unsafe {
        (real().get_device_queue)(device, family, index, queue);
        *queue
    };
    (STATE.lock().devices_of_queues).insert(queue.as_raw(), device.as_raw());
}

unsafe extern "system" fn queue_submit(
    queue: vk::Queue,
    count: u32,
    submissions: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    let mut state = STATE.lock();
    state.submissions += 1;
    let device = state.devices_of_queues[&queue.as_raw()];
    if state.is_lost(device) {
        return vk::Result::ERROR_DEVICE_LOST;
    }
    drop(state);
    // SAFETY: the caller keeps to the contract of the real function.
    unsafe { (real().queue_submit)(queue, count, submissions, fence) }
}

unsafe extern "system" fn wait_for_fences(
    device: vk::Device,
    count: u32,
    fences: *const vk::Fence,
    for_all: vk::Bool32,
    timeout: u64,
) -> vk::Result {
    // The work is waited for in any case, since a lost device would have stopped it.
    // SAFETY: the caller keeps to the contract of the real function.
    let result = unsafe { (real().wait_for_fences)(device, count, fences, for_all, timeout) };
    match STATE.lock().is_lost(device.as_raw()) {
        true => vk::Result::ERROR_DEVICE_LOST,
        false => result,
    }
}
