//! Timestamp queries, which time kernels for profiles and autotuning.

use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use tachylite_ir::{Result, bail};

use super::Device;
use super::error::VkResultExt;

pub(crate) struct Timestamps {
    device: Arc<Device>,
    pub(super) pool: vk::QueryPool,
    pub(super) count: u32,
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
            unsafe { device.raw.create_query_pool(&info, None) }.in_call("vkCreateQueryPool")?;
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
            .in_call("vkGetQueryPoolResults")?;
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
