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
use tachylite_ir::{ErrorKind, Result, bail};
use tachylite_target::Cancellation;

use super::adapter::DeviceKind;
use super::buffer::Buffer;
use super::device::Device;
use super::error::During;
use super::pipeline::Pipeline;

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
            raw: Mutex::new(raw.during("vkCreateCommandPool")?),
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
    device: Arc<Device>,
    pool: Arc<CommandPool>,
    fence: vk::Fence,
    /// Command buffers from the pool, of which the first `recorded` hold the current commands.
    buffers: Vec<vk::CommandBuffer>,
    recorded: usize,
}

impl Commands {
    pub fn new(pool: Arc<CommandPool>) -> Result<Self> {
        let device = pool.device.clone();
        // SAFETY: the call has no preconditions.
        let fence = unsafe { device.raw.create_fence(&Default::default(), None) };
        Ok(Self {
            fence: fence.during("vkCreateFence")?,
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
        self.run_while(|| {})
    }

    /// As [`Self::run`], with something for the host to do before it waits.
    pub fn run_while(&mut self, meanwhile: impl FnOnce()) -> Result<()> {
        self.run_submissions(0..self.recorded, meanwhile)
    }

    /// As [`Self::run_while`], but one submission at a time, so that none is made after a cancellation.
    pub fn run_cancellable(
        &mut self,
        cancellation: &Cancellation,
        mut meanwhile: impl FnMut(),
    ) -> Result<()> {
        (0..self.recorded).try_for_each(|index| {
            cancellation.check()?;
            self.run_submissions(index..index + 1, &mut meanwhile)
        })
    }

    fn run_submissions(&mut self, range: Range<usize>, meanwhile: impl FnOnce()) -> Result<()> {
        let device = &self.device.raw;
        let submitted = self.submit(&self.buffers[range]);
        let finished = match submitted {
            Ok(()) => {
                meanwhile();
                self.wait()
            }
            Err(_) => Ok(()),
        };
        if submitted.is_err() || finished.is_err() {
            // Buffers may be freed as soon as this returns, so nothing may be left running. If this
            // fails too, the device is lost and runs nothing.
            // SAFETY: the lock gives exclusive use of the queue.
            let _ = unsafe { device.queue_wait_idle(*self.device.queue.lock()) };
        }
        // SAFETY: no submission is pending on the fence.
        let reset = unsafe { device.reset_fences(&[self.fence]) }.during("vkResetFences");
        submitted.and(finished).and(reset).inspect_err(|error| {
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
                .during("vkQueueSubmit")?;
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
                if unsafe { device.get_fence_status(self.fence) }.during("vkGetFenceStatus")? {
                    return Ok(());
                }
                std::hint::spin_loop();
            }
        }
        // SAFETY: the fence was submitted, so it is signalled or the device is lost in finite time.
        unsafe { device.wait_for_fences(&[self.fence], true, u64::MAX) }.during("vkWaitForFences")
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

/// What waits for what.
#[derive(Clone, Copy)]
pub(crate) enum Barrier {
    /// Later dispatches wait for earlier ones.
    Kernels,
    /// Later dispatches and copies wait for earlier ones.
    Everything,
    /// The host sees what copies and kernels wrote.
    Host,
}

pub(crate) struct Recorder<'a> {
    commands: &'a mut Commands,
    pool: vk::CommandPool,
    current: usize,
}

impl Recorder<'_> {
    fn parts(&self) -> (&ash::Device, vk::CommandBuffer) {
        let commands = &*self.commands;
        (&commands.device.raw, commands.buffers[self.current])
    }

    fn begin(&mut self) -> Result<()> {
        let commands = &mut *self.commands;
        if self.current == commands.buffers.len() {
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(self.pool)
                .command_buffer_count(1);
            // SAFETY: the pool is locked.
            let allocated = unsafe { commands.device.raw.allocate_command_buffers(&info) };
            (commands.buffers).extend(allocated.during("vkAllocateCommandBuffers")?);
        }
        let (device, buffer) = self.parts();
        // SAFETY: `run` waits, so the buffer is not pending; and its pool is locked.
        unsafe { device.reset_command_buffer(buffer, Default::default()) }
            .during("vkResetCommandBuffer")?;
        // SAFETY: the buffer was just reset.
        unsafe { device.begin_command_buffer(buffer, &Default::default()) }
            .during("vkBeginCommandBuffer")
    }

    fn end(&self) -> Result<()> {
        let (device, buffer) = self.parts();
        // SAFETY: the buffer is recording.
        unsafe { device.end_command_buffer(buffer) }.during("vkEndCommandBuffer")
    }

    /// Puts what follows in a submission of its own. Barriers reach across submissions.
    pub fn next_submission(&mut self) -> Result<()> {
        self.end()?;
        self.current += 1;
        self.begin()
    }

    pub fn barrier(&mut self, barrier: Barrier) {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let kernels = (
            Stage::COMPUTE_SHADER,
            Access::SHADER_READ | Access::SHADER_WRITE,
        );
        let copies = (
            Stage::TRANSFER,
            Access::TRANSFER_READ | Access::TRANSFER_WRITE,
        );
        let both = (kernels.0 | copies.0, kernels.1 | copies.1);
        let (before, after) = match barrier {
            // A write needs only that earlier ones have landed, and asking for no more is quicker.
            Barrier::Kernels => (kernels, (kernels.0, Access::SHADER_READ)),
            Barrier::Everything => (both, both),
            Barrier::Host => (both, (Stage::HOST, Access::HOST_READ)),
        };
        let memory = [vk::MemoryBarrier::default()
            .src_access_mask(before.1 & (Access::SHADER_WRITE | Access::TRANSFER_WRITE))
            .dst_access_mask(after.1)];
        let (device, buffer) = self.parts();
        let flags = vk::DependencyFlags::empty();
        // SAFETY: the buffer is recording, and each access belongs to its stage.
        unsafe { device.cmd_pipeline_barrier(buffer, before.0, after.0, flags, &memory, &[], &[]) };
    }

    /// Copies between two buffers, each given with an offset.
    pub fn copy(&mut self, from: (&Buffer, u64), to: (&Buffer, u64), bytes: u64) {
        assert!(from.1 + bytes <= from.0.bytes() && to.1 + bytes <= to.0.bytes());
        if bytes > 0 {
            let region = vk::BufferCopy {
                src_offset: from.1,
                dst_offset: to.1,
                size: bytes,
            };
            let (device, buffer) = self.parts();
            // SAFETY: the buffer is recording, and the region was checked above.
            unsafe { device.cmd_copy_buffer(buffer, from.0.raw, to.0.raw, &[region]) };
        }
    }

    /// Fills a whole buffer with zeros.
    pub fn clear(&mut self, target: &Buffer) {
        let (device, buffer) = self.parts();
        // SAFETY: the buffer is recording.
        unsafe { device.cmd_fill_buffer(buffer, target.raw, 0, vk::WHOLE_SIZE, 0) };
    }

    /// Launches a kernel. The grid is folded as `begin_workgroup` in the shaders expects.
    pub fn dispatch(&mut self, pipeline: &Pipeline, arguments: &[u32], workgroups: u32) {
        self.dispatch_part(pipeline, arguments, workgroups, (0, 1));
    }

    /// Launches one of so many equal parts of a kernel, each some rows of its grid. If there are
    /// several, its shader must be [divisible](super::Shader::is_divisible).
    pub fn dispatch_part(
        &mut self,
        pipeline: &Pipeline,
        arguments: &[u32],
        workgroups: u32,
        (part, parts): (u16, u16),
    ) {
        let (part, parts) = (u32::from(part), u32::from(parts));
        let owner = &self.commands.device;
        let rows = workgroups.div_ceil(owner.adapter.hardware.workgroups_per_axis);
        let rows_in_part = rows.div_ceil(parts);
        let columns = workgroups.div_ceil((rows_in_part * parts).max(1));
        let (device, buffer) = self.parts();
        // SAFETY: the buffer is recording, the arguments fit the layout's push constants, and the
        // kernel stays within the buffers that they point to.
        unsafe {
            device.cmd_bind_pipeline(buffer, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            if !arguments.is_empty() {
                let (layout, stage) = (owner.raw.pipeline_layout, vk::ShaderStageFlags::COMPUTE);
                device.cmd_push_constants(
                    buffer,
                    layout,
                    stage,
                    0,
                    bytemuck::cast_slice(arguments),
                );
            }
            match part * rows_in_part {
                0 => device.cmd_dispatch(buffer, columns, rows_in_part, 1),
                first => device.cmd_dispatch_base(buffer, 0, first, 0, columns, rows_in_part, 1),
            }
        }
    }

    pub fn reset_timestamps(&mut self, timestamps: &Timestamps) {
        let (device, buffer) = self.parts();
        // SAFETY: the buffer is recording, and the range is the whole pool.
        unsafe { device.cmd_reset_query_pool(buffer, timestamps.pool, 0, timestamps.count) };
    }

    /// Notes the time at which everything recorded so far has finished.
    pub fn timestamp(&mut self, timestamps: &Timestamps, index: u32) {
        assert!(index < timestamps.count);
        let (device, buffer) = self.parts();
        let stage = vk::PipelineStageFlags::BOTTOM_OF_PIPE;
        // SAFETY: the buffer is recording, and the index was checked above.
        unsafe { device.cmd_write_timestamp(buffer, stage, timestamps.pool, index) };
    }
}

pub(crate) struct Timestamps {
    device: Arc<Device>,
    pool: vk::QueryPool,
    count: u32,
    nanoseconds_per_tick: f32,
    mask: u64,
}

impl Timestamps {
    pub fn new(device: &Arc<Device>, count: u32) -> Result<Self> {
        let Some((nanoseconds_per_tick, mask)) = device.adapter.hardware.timestamps else {
            let name = &device.adapter.info.name;
            bail!(Unsupported, "{name} has no timestamps to profile with");
        };
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(count.max(1));
        // SAFETY: the count is not zero.
        let pool =
            unsafe { device.raw.create_query_pool(&info, None) }.during("vkCreateQueryPool")?;
        Ok(Self {
            device: device.clone(),
            pool,
            count: info.query_count,
            nanoseconds_per_tick,
            mask,
        })
    }

    /// The time from each timestamp to the next, once all of them have been written.
    pub fn intervals(&self) -> Result<Vec<Duration>> {
        let mut ticks = vec![0u64; self.count as usize];
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: there is one 64-bit slot for each query of the pool.
        unsafe { (self.device.raw).get_query_pool_results(self.pool, 0, &mut ticks, flags) }
            .during("vkGetQueryPoolResults")?;
        let intervals = ticks.windows(2).map(|pair| {
            let elapsed = (pair[1].wrapping_sub(pair[0]) & self.mask) as f64;
            Duration::from_nanos((elapsed * f64::from(self.nanoseconds_per_tick)) as u64)
        });
        Ok(intervals.collect())
    }
}

impl Drop for Timestamps {
    fn drop(&mut self) {
        // SAFETY: `Commands::run` waits, so the pool is not in use.
        unsafe { self.device.raw.destroy_query_pool(self.pool, None) };
    }
}
