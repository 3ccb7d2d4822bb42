//! Writing command buffers: dispatches, copies, barriers and timestamps.

use ash::vk;
use tachylite_ir::Result;

use super::error::VkResultExt;
use super::{Buffer, Commands, Pipeline, Timestamps};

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
    pub(super) commands: &'a mut Commands,
    pub(super) pool: vk::CommandPool,
    pub(super) current: usize,
}

impl Recorder<'_> {
    fn parts(&self) -> (&ash::Device, vk::CommandBuffer) {
        let commands = &*self.commands;
        (&commands.device.raw, commands.buffers[self.current])
    }

    pub(super) fn begin(&mut self) -> Result<()> {
        let commands = &mut *self.commands;
        if self.current == commands.buffers.len() {
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(self.pool)
                .command_buffer_count(1);
            // SAFETY: the pool is locked.
            let allocated = unsafe { commands.device.raw.allocate_command_buffers(&info) };
            (commands.buffers).extend(allocated.in_call("vkAllocateCommandBuffers")?);
        }
        let (device, buffer) = self.parts();
        // SAFETY: `run` waits, so the buffer is not pending; and its pool is locked.
        unsafe { device.reset_command_buffer(buffer, Default::default()) }
            .in_call("vkResetCommandBuffer")?;
        // SAFETY: the buffer was just reset.
        unsafe { device.begin_command_buffer(buffer, &Default::default()) }
            .in_call("vkBeginCommandBuffer")
    }

    pub(super) fn end(&self) -> Result<()> {
        let (device, buffer) = self.parts();
        // SAFETY: the buffer is recording.
        unsafe { device.end_command_buffer(buffer) }.in_call("vkEndCommandBuffer")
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

    /// Launches a kernel. The grid has two axes, as `begin_workgroup` in the shaders expects.
    pub fn dispatch(&mut self, pipeline: &Pipeline, arguments: &[u32], workgroups: u32) {
        self.dispatch_part(pipeline, arguments, workgroups, (0, 1));
    }

    /// Launches one of so many equal parts of a kernel, each some rows of its grid. If there are
    /// several, its shader must [allow that](super::Shader::allows_dispatch_base).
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
