//! Copies between host memory and device buffers, outside of any run.

use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;
use tachylite_ir::Result;

use super::buffer::{Buffer, StagingBuffer};
use super::commands::{CommandPool, Commands};
use super::device::Device;

/// Large enough that a submission is a small part of a chunk's time, and small enough that every
/// thread can have one.
const CHUNK_BYTES: usize = 2 << 20;

pub(crate) struct Transfers {
    device: Arc<Device>,
    idle: Mutex<Vec<Channel>>,
}

struct Channel {
    commands: Commands,
    staging: StagingBuffer,
}

impl Transfers {
    pub fn new(device: &Arc<Device>) -> Self {
        Self {
            device: device.clone(),
            idle: Mutex::default(),
        }
    }

    pub fn clear(&self, buffer: &Buffer) -> Result<()> {
        self.with_channel(|channel| channel.commands.run_once(|recorder| recorder.clear(buffer)))
    }

    /// Copies `bytes` into `buffer`, from `start` on.
    pub fn upload(&self, bytes: &[u8], buffer: &Buffer, start: u64) -> Result<()> {
        let chunks = bytes.par_chunks(CHUNK_BYTES).enumerate();
        chunks.try_for_each(|(index, chunk)| {
            self.with_channel(|channel| {
                channel.staging.contents()[..chunk.len()].copy_from_slice(chunk);
                let to = (buffer, start + (index * CHUNK_BYTES) as u64);
                let from = (channel.staging.buffer(), 0);
                (channel.commands).run_once(|recorder| recorder.copy(from, to, chunk.len() as u64))
            })
        })
    }

    /// Fills `bytes` from the start of `buffer`.
    pub fn download(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()> {
        let chunks = bytes.par_chunks_mut(CHUNK_BYTES).enumerate();
        chunks.try_for_each(|(index, chunk)| {
            self.with_channel(|channel| {
                let from = (buffer, (index * CHUNK_BYTES) as u64);
                let to = (channel.staging.buffer(), 0);
                (channel.commands)
                    .run_once(|recorder| recorder.copy(from, to, chunk.len() as u64))?;
                chunk.copy_from_slice(&channel.staging.contents()[..chunk.len()]);
                Ok(())
            })
        })
    }

    /// Copies the start of one buffer to the start of another.
    pub fn copy(&self, from: &Buffer, to: &Buffer, bytes: u64) -> Result<()> {
        self.with_channel(|channel| {
            channel
                .commands
                .run_once(|recorder| recorder.copy((from, 0), (to, 0), bytes))
        })
    }

    fn with_channel(&self, transfer: impl FnOnce(&mut Channel) -> Result<()>) -> Result<()> {
        let idle = self.idle.lock().pop();
        let mut channel = match idle {
            Some(channel) => channel,
            None => Channel {
                commands: Commands::new(CommandPool::new(&self.device)?)?,
                staging: StagingBuffer::new(&self.device, CHUNK_BYTES as u64)?,
            },
        };
        transfer(&mut channel)?;
        self.idle.lock().push(channel);
        Ok(())
    }
}
