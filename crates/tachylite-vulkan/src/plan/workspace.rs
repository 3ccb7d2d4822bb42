//! The memory and the recorded commands that one run at a time uses.

use std::sync::Arc;

use tachylite_ir::Result;

use super::arenas::Placement;
use super::binding::{Binding, BoundArgument, Launch};
use super::staging::{ADDRESS_BYTES, DIRECT_FRONT_BYTES, StagingLayout};
use crate::driver::{
    Barrier, Buffer, CommandPool, Commands, Device, PUSH_CONSTANT_WORDS, Recorder, StagingBuffer,
    Timestamps, address_words,
};
use crate::link::PUSHED_BEFORE_OVERFLOW;

/// Recording again takes about a tenth of a millisecond, so there is little gain in keeping more.
/// And on NVIDIA's driver a pool of over 1,500 launches or so stalls a run for milliseconds to grow.
const MAX_RECORDINGS: usize = 8;

/// Operating systems reset a GPU that spends two seconds on one submission. This leaves room for a
/// device ten times slower than was guessed.
pub(super) const SUBMISSION_SECONDS: f64 = 0.1;

pub(super) struct Workspace {
    pub memory: WorkspaceMemory,
    /// What the latest run needed of it.
    pub needed_bytes: usize,
    pool: Arc<CommandPool>,
    /// The most recently used comes last. All of them point into the present memory.
    recordings: Vec<Recording>,
}

pub(super) struct WorkspaceMemory {
    arenas: Vec<Buffer>,
    /// The two copies of the staging buffer, as [`StagingLayout`] describes it.
    pub staging: StagingBuffer,
    device_staging: Buffer,
    /// Stands in for the front of the device's copy, if that fits.
    mapped_front: Option<StagingBuffer>,
}

pub(super) struct Recording {
    binding: u64,
    on_host: Vec<bool>,
    pub layout: StagingLayout,
    /// The argument table, without the addresses of the ports.
    pub table: Vec<u32>,
    pub commands: Commands,
}

impl Workspace {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let memory = WorkspaceMemory {
            arenas: Vec::new(),
            staging: StagingBuffer::new(device, 0)?,
            device_staging: Buffer::new(device, 0, "inputs and outputs")?,
            mapped_front: None,
        };
        Ok(Self {
            memory,
            needed_bytes: 0,
            pool: CommandPool::new(device)?,
            recordings: Vec::new(),
        })
    }

    /// The commands that run a binding with these ports on the host, recorded if they are not yet.
    /// They are the caller's until it hands them to [`Self::keep`], and the memory must not grow
    /// meanwhile.
    pub fn take(&mut self, binding: &Binding, on_host: &[bool]) -> Result<Recording> {
        let mut recordings = self.recordings.iter();
        let known =
            recordings.rposition(|known| known.binding == binding.id && known.on_host == on_host);
        let recording = match known {
            Some(position) => self.recordings.remove(position),
            None => self.record(binding, on_host, None)?,
        };
        let arenas: usize = binding.arenas.bytes.iter().sum();
        self.needed_bytes = arenas + recording.layout.outputs.end;
        Ok(recording)
    }

    pub fn keep(&mut self, recording: Recording) {
        self.recordings.push(recording);
    }

    /// Records a binding afresh. With timestamps, kernels run one at a time between them.
    pub fn record(
        &mut self,
        binding: &Binding,
        on_host: &[bool],
        timestamps: Option<&Timestamps>,
    ) -> Result<Recording> {
        let layout = StagingLayout::new(binding, on_host);
        self.grow(binding, &layout)?;
        let mut commands = match self.recordings.len() {
            MAX_RECORDINGS.. => self.recordings.remove(0).commands,
            _ => Commands::new(self.pool.clone())?,
        };
        let mut table = vec![0; layout.overflow_start / size_of::<u32>()];
        let memory = &self.memory;
        commands.record(|recorder| {
            let (staging, outputs) = (memory.staging.buffer(), &layout.outputs);
            let start = outputs.start as u64;
            if memory.mapped_front(&layout).is_none() {
                recorder.copy((staging, 0), (&memory.device_staging, 0), start);
                recorder.barrier(Barrier::Everything);
            }
            record_launches(recorder, binding, timestamps, |launch| {
                memory.push_constants(binding, &layout, launch, &mut table)
            })?;
            if !outputs.is_empty() && !layout.has_direct_outputs {
                recorder.barrier(Barrier::Everything);
                recorder.copy(
                    (&memory.device_staging, start),
                    (staging, start),
                    outputs.len() as u64,
                );
            }
            Ok(())
        })?;
        Ok(Recording {
            binding: binding.id,
            on_host: on_host.to_vec(),
            layout,
            table,
            commands,
        })
    }

    /// Replaces whatever memory is too small, which makes all recordings stale. Nothing shrinks
    /// here, so every binding that has fitted still does.
    pub fn grow(&mut self, binding: &Binding, layout: &StagingLayout) -> Result<()> {
        let device = &binding.shared.gpu.device;
        let memory = &mut self.memory;
        // Growing by at least a fifth keeps a run of ever longer inputs from allocating for each.
        let larger = |held: u64, needed: usize| {
            (needed as u64).max((held + held / 5).min(device.adapter.hardware.allocation_bytes))
        };
        for (position, &needed) in binding.arenas.bytes.iter().enumerate() {
            let held = memory.arenas.get(position).map(Buffer::bytes);
            if held.is_none_or(|held| held < needed as u64) {
                self.recordings.clear();
                // Freed first, so that the old and the new arena need not both fit.
                if held.is_some() {
                    memory.arenas.remove(position);
                }
                let bytes = larger(held.unwrap_or(0), needed);
                let arena = Buffer::new(device, bytes, "intermediate results")?;
                memory.arenas.insert(position, arena);
            }
        }
        if memory.device_staging.bytes() < layout.outputs.end as u64 {
            self.recordings.clear();
            let bytes = larger(memory.device_staging.bytes(), layout.outputs.end);
            memory.staging = StagingBuffer::new(device, bytes)?;
            memory.device_staging = Buffer::new(device, bytes, "inputs and outputs")?;
            memory.mapped_front = StagingBuffer::on_device(device, bytes.min(DIRECT_FRONT_BYTES));
        }
        Ok(())
    }
}

impl WorkspaceMemory {
    /// What it takes of the device's memory.
    pub fn bytes(&self) -> usize {
        let buffers = self.arenas.iter().chain([&self.device_staging]);
        buffers.map(|buffer| buffer.bytes() as usize).sum()
    }

    fn mapped_front(&self, layout: &StagingLayout) -> Option<&Buffer> {
        let front = self.mapped_front.as_ref()?.buffer();
        (layout.outputs.start as u64 <= front.bytes()).then_some(front)
    }

    /// Where kernels find the buffer's start: for what lies in its front, and in its back.
    pub fn staging_addresses(&self, layout: &StagingLayout) -> [u64; 2] {
        let front = self.mapped_front(layout).unwrap_or(&self.device_staging);
        let back = match layout.has_direct_outputs {
            true => self.staging.buffer(),
            false => &self.device_staging,
        };
        [front, back].map(Buffer::address)
    }

    /// Writes the front to the device, unless the commands are to copy it.
    pub fn send_front(&mut self, layout: &StagingLayout) {
        let (is_mapped, front) = (self.mapped_front(layout).is_some(), ..layout.outputs.start);
        if let Some(mapped) = self.mapped_front.as_mut().filter(|_| is_mapped) {
            mapped.contents()[front].copy_from_slice(&self.staging.contents()[front]);
        }
    }

    /// A launch's push constants. Arguments that do not fit in them are appended to the table.
    fn push_constants(
        &self,
        binding: &Binding,
        layout: &StagingLayout,
        launch: &Launch,
        table: &mut Vec<u32>,
    ) -> Vec<u32> {
        let [front, _] = self.staging_addresses(layout);
        let in_table = |offset: usize| front + offset as u64;
        let mut words = Vec::with_capacity(PUSH_CONSTANT_WORDS);
        for value in &launch.arguments {
            words.extend(address_words(match *value {
                BoundArgument::Size(size) => {
                    words.push(size as u32);
                    continue;
                }
                BoundArgument::Wide(value) => value,
                BoundArgument::Placement(placement) => {
                    let Placement { arena, offset, .. } = binding.arenas.placements[placement];
                    self.arenas[arena].address() + offset as u64
                }
                BoundArgument::Status => in_table(layout.status.start),
                BoundArgument::Port(port) => in_table(port * ADDRESS_BYTES),
                BoundArgument::Arrivals(first) => {
                    in_table(layout.arrivals_start + first * size_of::<u32>())
                }
            }));
        }
        if words.len() > PUSH_CONSTANT_WORDS {
            let address = in_table(size_of_val(&table[..]));
            table.extend(words.drain(PUSHED_BEFORE_OVERFLOW..));
            words.extend(address_words(address));
        }
        words
    }
}

/// Records every launch, with one barrier between each level of the schedule and the next.
fn record_launches(
    recorder: &mut Recorder,
    binding: &Binding,
    timestamps: Option<&Timestamps>,
    mut push_constants: impl FnMut(&Launch) -> Vec<u32>,
) -> Result<()> {
    if let Some(timestamps) = timestamps {
        recorder.reset_timestamps(timestamps);
        recorder.timestamp(timestamps, 0);
    }
    let mut level = None;
    let mut seconds = 0.0;
    for (launch, number) in binding.launches.iter().zip(1..) {
        let pass = &binding.bucket.passes[launch.pass];
        if level
            .replace(pass.level)
            .is_some_and(|earlier| earlier != pass.level || timestamps.is_some())
        {
            recorder.barrier(Barrier::Kernels);
        }
        // A kernel that is too long for one submission is spread over several.
        let whole =
            (pass.seconds).unwrap_or_else(|| binding.shared.seconds(pass.kernel, &binding.sizes));
        let parts = (whole / SUBMISSION_SECONDS).ceil() as u32;
        let parts = parts.min(launch.workgroups).clamp(1, u16::MAX.into()) as u16;
        let (arguments, each) = (push_constants(launch), whole / f64::from(parts));
        for part in 0..parts {
            if seconds > 0.0 && seconds + each > SUBMISSION_SECONDS {
                recorder.next_submission()?;
                seconds = 0.0;
            }
            seconds += each;
            recorder.dispatch_part(&pass.pipeline, &arguments, launch.workgroups, (part, parts));
        }
        if let Some(timestamps) = timestamps {
            recorder.timestamp(timestamps, number);
        }
    }
    Ok(())
}
