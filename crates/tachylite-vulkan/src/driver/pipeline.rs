//! Compute pipelines, built once for each distinct shader.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Weak};

use ash::vk;
use parking_lot::Mutex;
use rayon::prelude::*;
use tachylite_ir::Result;

use super::device::Device;
use super::error::VkResultExt;
use crate::disk_cache::DiskCache;

/// The 128 bytes of push constants that every device has.
pub(crate) const PUSH_CONSTANT_WORDS: usize = 32;

/// Everything that a pipeline is built from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    pub spirv: Vec<u32>,
    /// The id and the value of each specialisation constant.
    pub constants: Vec<[u32; 2]>,
    /// Whether subgroups must be full, and of the device's usual size.
    pub full_subgroups: bool,
    /// Whether its grid may be launched in parts.
    pub allows_dispatch_base: bool,
}

pub(crate) struct Pipeline {
    device: Arc<Device>,
    pub(super) raw: vk::Pipeline,
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: commands are submitted only while their pipelines are held.
        unsafe { self.device.raw.destroy_pipeline(self.raw, None) };
    }
}

/// A device's pipelines. Each lives as long as some plan uses it.
pub(crate) struct Pipelines {
    device: Arc<Device>,
    files: Option<DiskCache>,
    live: Mutex<HashMap<Shader, Weak<Pipeline>>>,
}

impl Pipelines {
    pub fn new(device: &Arc<Device>, cache_directory: Option<&Path>) -> Self {
        let driver = device.adapter.pipeline_cache_uuid;
        Self {
            device: device.clone(),
            files: cache_directory.map(|directory| DiskCache::new(directory, "pipelines", driver)),
            live: Mutex::default(),
        }
    }

    /// A pipeline for each shader. Those that do not exist yet are built in parallel.
    pub fn get(&self, shaders: &[&Shader]) -> Result<Vec<Arc<Pipeline>>> {
        self.live.lock().retain(|_, weak| weak.strong_count() > 0);
        let distinct: HashSet<&Shader> = shaders.iter().copied().collect();
        let distinct = Vec::from_iter(distinct).into_par_iter().with_max_len(1);
        let pipelines = distinct
            .map(|shader| Ok((shader, self.find_or_build(shader)?)))
            .collect::<Result<HashMap<_, _>>>()?;
        if let Some(files) = &self.files {
            files.trim();
        }
        Ok(shaders.iter().map(|s| pipelines[s].clone()).collect())
    }

    fn find_or_build(&self, shader: &Shader) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = self.live.lock().get(shader).and_then(Weak::upgrade) {
            return Ok(pipeline);
        }
        let pipeline = Arc::new(self.build_through_cache(shader)?);
        self.device.check_validation()?;
        (self.live.lock()).insert(shader.clone(), Arc::downgrade(&pipeline));
        Ok(pipeline)
    }

    fn build_through_cache(&self, shader: &Shader) -> Result<Pipeline> {
        let Some(files) = &self.files else {
            return self.build(shader, vk::PipelineCache::null());
        };
        let device = &self.device.raw;
        let saved = files.read(shader).unwrap_or_default();
        let info = vk::PipelineCacheCreateInfo::default().initial_data(&saved);
        // SAFETY: the data is empty, or passed its checksum and so came from this driver.
        let cache = unsafe { device.create_pipeline_cache(&info, None) }
            .in_call("vkCreatePipelineCache")?;
        let pipeline = self.build(shader, cache);
        // SAFETY: the cache belongs to this call alone.
        unsafe {
            if pipeline.is_ok()
                && let Ok(data) = device.get_pipeline_cache_data(cache)
                && data.len() != saved.len()
            {
                files.write(shader, &data);
            }
            device.destroy_pipeline_cache(cache, None);
        }
        pipeline
    }

    fn build(&self, shader: &Shader, cache: vk::PipelineCache) -> Result<Pipeline> {
        let device = &self.device.raw;
        let info = vk::ShaderModuleCreateInfo::default().code(&shader.spirv);
        // SAFETY: the linker writes valid SPIR-V that needs only the device's features.
        let module =
            unsafe { device.create_shader_module(&info, None) }.in_call("vkCreateShaderModule")?;

        let entries: Vec<_> = (shader.constants.iter().zip(0..))
            .map(|(&[constant_id, _], index)| vk::SpecializationMapEntry {
                constant_id,
                offset: index * 8 + 4,
                size: 4,
            })
            .collect();
        let specialization = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(&shader.constants));
        let hardware = &self.device.adapter.hardware;
        let mut subgroup_size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(hardware.subgroup_size);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&specialization);
        if shader.full_subgroups {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
            if hardware.can_require_subgroup_size {
                stage = stage.push_next(&mut subgroup_size);
            }
        }
        let info = vk::ComputePipelineCreateInfo::default()
            .flags(match shader.allows_dispatch_base {
                true => vk::PipelineCreateFlags::DISPATCH_BASE,
                false => vk::PipelineCreateFlags::empty(),
            })
            .stage(stage)
            .layout(device.pipeline_layout);
        // SAFETY: `info` and all it points to outlive the call, and a pipeline does not need its
        // module once it is built.
        let built = unsafe {
            let built = device.create_compute_pipelines(cache, &[info], None);
            device.destroy_shader_module(module, None);
            built
        };
        let built = built.map_err(|(_, result)| result);
        Ok(Pipeline {
            device: self.device.clone(),
            raw: built.in_call("vkCreateComputePipelines")?[0],
        })
    }
}
