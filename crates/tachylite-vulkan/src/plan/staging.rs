//! The layout of a run's staging buffer.
//!
//! The buffer exists twice: mapped on the host, and on the device. A run copies the front of it to
//! the device before its first kernel, and the back to the host after its last.
//!
//! Each of those copies takes the device about 5 µs with its barrier, however small it is. So the host
//! writes a small front straight into device memory, and kernels write a small back straight to the host.
//!
//! ```text
//! | port addresses | status | arrival counters | overflowing arguments | inputs | outputs |
//! |<------------------------ the argument table ---------------------->|
//! ```

use std::ops::Range;

use tachylite_target::Buffer;

use super::arenas::ALIGNMENT;
use super::binding::{Binding, BoundArgument, Launch};
use crate::driver::PUSH_CONSTANT_WORDS;
use crate::link::{PUSHED_BEFORE_OVERFLOW, Status};

const WORD_BYTES: usize = size_of::<u32>();
pub(super) const ADDRESS_BYTES: usize = size_of::<u64>();

/// The largest front that the host writes to the device, and the largest back that kernels write to
/// the host. Stores cross the bus one by one, so beyond these a copy is quicker.
pub(super) const DIRECT_FRONT_BYTES: u64 = 32 << 10;
const DIRECT_BACK_BYTES: usize = 1 << 10;

pub(super) struct StagingLayout {
    pub status: Range<usize>,
    pub arrivals_start: usize,
    pub overflow_start: usize,
    /// Where each port lies, if it is a tensor on the host.
    pub ports: Vec<Option<Range<usize>>>,
    pub outputs: Range<usize>,
    /// Whether kernels write the outputs to the host's copy.
    pub has_direct_outputs: bool,
}

impl StagingLayout {
    /// `on_host` says for each port whether it is a host tensor.
    pub fn new(binding: &Binding, on_host: &[bool]) -> Self {
        let status_start = ADDRESS_BYTES * binding.ports.len();
        let arrivals_start = status_start + size_of::<Status>();
        let overflow_start = arrivals_start + WORD_BYTES * binding.arrivals;
        let overflow: usize = binding.launches.iter().map(overflowing_words).sum();
        let mut end = (overflow_start + WORD_BYTES * overflow).next_multiple_of(ALIGNMENT);
        let mut outputs_start = end;

        let mut ports = Vec::with_capacity(on_host.len());
        for (port, &on_host) in binding.ports.iter().zip(on_host) {
            ports.push(on_host.then(|| end..end + port.bytes));
            if on_host {
                end += port.bytes.next_multiple_of(ALIGNMENT);
            }
            if ports.len() <= binding.shared.schedule.inputs.len() {
                outputs_start = end;
            }
        }
        let schedule = &binding.shared.schedule;
        let mut reads = schedule.kernels.iter().flat_map(|kernel| &kernel.inputs);
        let is_host_output = |buffer: &Buffer| matches!(buffer, Buffer::Output(output) if on_host[schedule.inputs.len() + output]);
        Self {
            has_direct_outputs: end - outputs_start <= DIRECT_BACK_BYTES
                && !reads.any(is_host_output),
            status: status_start..arrivals_start,
            arrivals_start,
            overflow_start,
            ports,
            outputs: outputs_start..end,
        }
    }
}

fn overflowing_words(launch: &Launch) -> usize {
    let words = |value: &BoundArgument| match value {
        BoundArgument::Size(_) => 1,
        _ => 2,
    };
    match launch.arguments.iter().map(words).sum() {
        ..=PUSH_CONSTANT_WORDS => 0,
        words => words - PUSHED_BEFORE_OVERFLOW,
    }
}
