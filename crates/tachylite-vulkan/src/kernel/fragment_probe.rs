//! Measuring a device's [`FragmentLayout`] with small probe kernels.

use std::sync::OnceLock;

use tachylite_ir::{DType, Dim, Layout, Result, Shape};
use tachylite_target::Buffer;

use super::fragment_layout::{ELEMENTS_PER_INVOCATION, USES};
use super::{FragmentLayout, coopmat};
use crate::driver::{self, CommandPool, Commands, address_words};
use crate::gpu::Gpu;
use crate::link::{Emitter, Point, template};

/// The types that there may be cooperative matrices of.
const FRAGMENT_TYPES: [DType; 3] = [DType::F16, DType::BF16, DType::I8];
/// The one output of a probe.
pub(super) const REPORT: &[Buffer] = &[Buffer::Temporary(0)];

/// A device's layout for each type, measured on first use.
#[derive(Default)]
pub(crate) struct FragmentLayouts([OnceLock<Option<FragmentLayout>>; FRAGMENT_TYPES.len()]);

impl Gpu {
    /// The layout of cooperative matrices of a type, if kernels can make use of it.
    pub fn fragment_layout(&self, dtype: DType) -> Result<Option<&FragmentLayout>> {
        let Some(position) = FRAGMENT_TYPES.iter().position(|&known| known == dtype) else {
            return Ok(None);
        };
        let layout = &self.fragment_layout.0[position];
        // Nothing waits on the cell while the probe runs: a waiting rayon thread may come here again.
        if layout.get().is_none() {
            let _ = layout.set(match dtype {
                DType::I8 => probe_int8(self)?,
                _ => probe_floats(self, dtype)?,
            });
        }
        Ok(layout.get().and_then(Option::as_ref))
    }
}

/// `None` unless fragments are square, with eight elements for each invocation.
fn probe_floats(gpu: &Gpu, dtype: DType) -> Result<Option<FragmentLayout>> {
    let subgroup_size = gpu.hardware.subgroup_size as usize;
    let elements = ELEMENTS_PER_INVOCATION * subgroup_size;
    let Some(fragment) = gpu.hardware.fragment_for(dtype).filter(|shape| {
        [shape.columns, shape.depth] == [shape.rows; 2] && shape.rows.pow(2) as usize == elements
    }) else {
        return Ok(None);
    };
    let emitter = Emitter::new(template!("fragment_probe"), &[], REPORT, &gpu.hardware);
    let shared_bytes = elements * (size_of::<u16>() + size_of::<f32>());
    coopmat::specialize(&emitter, fragment, dtype, shared_bytes);
    emitter.hook("hook_report", |positions, [fragment, invocation]| {
        let shape = Shape::new([USES, subgroup_size, ELEMENTS_PER_INVOCATION]);
        let at = [fragment, invocation, invocation.zero()];
        let point = Point::new(at, ELEMENTS_PER_INVOCATION);
        emitter.store(
            0,
            &Layout::contiguous(&shape),
            DType::F32,
            &point,
            positions,
        );
        Vec::new()
    });
    let report = run_probe(gpu, emitter, subgroup_size, USES * elements)?;
    Ok(FragmentLayout::from_report(&report))
}

/// The layout of `f16`, if each invocation holds pairs of bytes where it holds those.
fn probe_int8(gpu: &Gpu) -> Result<Option<FragmentLayout>> {
    let hardware = &gpu.hardware;
    let fragment = hardware.fragment.filter(|_| hardware.int8_fragments);
    let (Some(layout), Some(fragment)) = (gpu.fragment_layout(DType::F16)?, fragment) else {
        return Ok(None);
    };
    let subgroup_size = hardware.subgroup_size as usize;
    let emitter = Emitter::new(template!("fragment_probe_int8"), &[], REPORT, hardware);
    let shared_bytes = ELEMENTS_PER_INVOCATION * subgroup_size * size_of::<u16>();
    coopmat::specialize(&emitter, fragment, DType::I8, shared_bytes);
    emitter.hook("hook_report", |agrees, [invocation]| {
        let word = emitter.cast(agrees[0], DType::Bool, DType::U32);
        let layout = Layout::contiguous(&Shape::new([subgroup_size]));
        emitter.store(
            0,
            &layout,
            DType::U32,
            &Point::new([invocation], 1),
            &[word],
        );
        Vec::new()
    });
    let report: Vec<u32> = run_probe(gpu, emitter, subgroup_size, subgroup_size)?;
    Ok(report.iter().all(|&word| word == 1).then(|| layout.clone()))
}

/// Runs one workgroup of a kernel that writes `length` elements to [`REPORT`].
pub(super) fn run_probe<T: bytemuck::Pod>(
    gpu: &Gpu,
    emitter: Emitter,
    threads: usize,
    length: usize,
) -> Result<Vec<T>> {
    let linked = emitter.finish(String::new(), threads, Dim::ONE)?;
    let pipeline = gpu.pipelines.get(&[&linked.shader])?.remove(0);
    let mut report = vec![T::zeroed(); length];
    let buffer = driver::Buffer::new(&gpu.device, size_of_val(&report[..]) as u64, "a probe")?;
    Commands::new(CommandPool::new(&gpu.device)?)?
        .run_once(|recorder| recorder.dispatch(&pipeline, &address_words(buffer.address()), 1))?;
    (gpu.transfers).download(&buffer, bytemuck::cast_slice_mut(&mut report))?;
    Ok(report)
}
