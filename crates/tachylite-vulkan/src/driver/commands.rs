//! Recording commands once, and running them any number of times.
//!
//! Recorded commands refer to buffers and pipelines without owning them. Whoever keeps a
//! [`Commands`] keeps those alive beside it, and records again when one of them is replaced.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ash::vk;
use parking_lot::Mutex;
use tachylite_ir::{ErrorKind, Result};
use tachylite_target::Cancellation;

use super::adapter::DeviceKind;
use super::device::Device;
use super::error::VkResultExt;
use super::recorder::{Barrier, Recorder};

/// How long to poll a fence before sleeping on it. Waking from sleep takes about 0.1 ms, which is
/// no longer worth a core once a run has taken this long.
const POLLING_TIME: Duration = Duration::from_millis(5);

/// Where recorded commands are kept. A new pool asks the operating system for memory when it is first
/// used, which takes longer than recording a whole model.
pub(crate) struct CommandPool {
    device: Arc<Device>,
    /// Locked while any of its buffers is made, recorded or freed.
    raw: Mutex<vk::CommandPool>,
}

impl CommandPool {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(device.adapter.queue_family);
        // SAFETY: the device has a queue of this family.
        let raw = unsafe { device.raw.create_command_pool(&info, None) };
        Ok(Arc::new(Self {
            device: device.clone(),
            raw: Mutex::new(raw.in_call("vkCreateCommandPool")?),
        }))
    }
}

impl Drop for CommandPool {
    fn drop(&mut self) {
        // SAFETY: all commands hold their pool, so none is left.
        unsafe { (self.device.raw).destroy_command_pool(*self.raw.get_mut(), None) };
    }
}

pub(crate) struct Commands {
    pub(super) device: Arc<Device>,
    pool: Arc<CommandPool>,
    fence: vk::Fence,
    /// Command buffers from the pool, of which the first `recorded` hold the current commands.
    pub(super) buffers: Vec<vk::CommandBuffer>,
    recorded: usize,
}

impl Commands {
    pub fn new(pool: Arc<CommandPool>) -> Result<Self> {
        let device = pool.device.clone();
        // SAFETY: the call has no preconditions.
        let fence = unsafe { device.raw.create_fence(&Default::default(), None) };
        Ok(Self {
            fence: fence.in_call("vkCreateFence")?,
            device,
            pool,
            buffers: Vec::new(),
            recorded: 0,
        })
    }

    /// Replaces the commands with what `write` records. They start after all earlier submissions,
    /// and what they write is visible to the host once they have run.
    pub fn record(&mut self, write: impl FnOnce(&mut Recorder) -> Result<()>) -> Result<()> {
        self.recorded = 0;
        let pool = self.pool.clone();
        let pool = pool.raw.lock();
        let mut recorder = Recorder {
            commands: self,
            pool: *pool,
            current: 0,
        };
        recorder.begin()?;
        recorder.barrier(Barrier::Everything);
        write(&mut recorder)?;
        recorder.barrier(Barrier::Host);
        recorder.end()?;
        self.recorded = recorder.current + 1;
        Ok(())
    }

    /// Records commands in place of any earlier ones, and runs them.
    pub fn run_once(&mut self, write: impl FnOnce(&mut Recorder)) -> Result<()> {
        self.record(|recorder| {
            write(recorder);
            Ok(())
        })?;
        self.run()
    }

    /// Submits the commands and waits for them.
    pub fn run(&mut self) -> Result<()> {
        self.run_submissions(0..self.recorded)
    }

    /// As [`Self::run`], but one submission at a time, so that none is made after a cancellation.
    pub fn run_cancellable(&mut self, cancellation: &Cancellation) -> Result<()> {
        (0..self.recorded).try_for_each(|index| {
            cancellation.check()?;
            self.run_submissions(index..index + 1)
        })
    }

    fn run_submissions(&mut self, range: Range<usize>) -> Result<()> {
        let device = &self.device.raw;
        let finished = self.submit(&self.buffers[range]).and_then(|()| self.wait());
        if finished.is_err() {
            // Buffers may be freed as soon as this returns, so nothing may be left running. If this
            // fails too, the device is lost and runs nothing.
            // SAFETY: the lock gives exclusive use of the queue.
            let _ = unsafe { device.queue_wait_idle(*self.device.queue.lock()) };
        }
        // SAFETY: no submission is pending on the fence.
        let reset = unsafe { device.reset_fences(&[self.fence]) }.in_call("vkResetFences");
        finished.and(reset).inspect_err(|error| {
            let is_lost = error.kind() == ErrorKind::Device;
            self.device.is_lost.fetch_or(is_lost, Ordering::Relaxed);
        })?;
        self.device.check_validation()
    }

    fn submit(&self, buffers: &[vk::CommandBuffer]) -> Result<()> {
        for (index, buffer) in buffers.iter().enumerate() {
            let submission =
                vk::SubmitInfo::default().command_buffers(std::slice::from_ref(buffer));
            let is_last = index + 1 == buffers.len();
            let fence = if is_last {
                self.fence
            } else {
                vk::Fence::null()
            };
            let queue = self.device.queue.lock();
            // SAFETY: the buffer is recorded and not pending, the fence is unsignalled, and the lock
            // gives exclusive use of the queue.
            unsafe { self.device.raw.queue_submit(*queue, &[submission], fence) }
                .in_call("vkQueueSubmit")?;
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        let device = &self.device.raw;
        if self.recorded == 0 {
            return Ok(());
        }
        // A software device needs the core that polling would take.
        if self.device.adapter.info.kind != DeviceKind::Software {
            let start = Instant::now();
            while start.elapsed() < POLLING_TIME {
                // SAFETY: the fence belongs to this device.
                if unsafe { device.get_fence_status(self.fence) }.in_call("vkGetFenceStatus")? {
                    return Ok(());
                }
                std::hint::spin_loop();
            }
        }
        // SAFETY: the fence was submitted, so it is signalled or the device is lost in finite time.
        unsafe { device.wait_for_fences(&[self.fence], true, u64::MAX) }.in_call("vkWaitForFences")
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        let pool = self.pool.raw.lock();
        // SAFETY: `run` waits, so none of these is in use; and the pool is locked.
        unsafe {
            self.device.raw.destroy_fence(self.fence, None);
            if !self.buffers.is_empty() {
                self.device.raw.free_command_buffers(*pool, &self.buffers);
            }
        }
    }
}
