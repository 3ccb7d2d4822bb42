//! Physical devices: what each can do, and which is best.

use std::cmp::Reverse;
use std::ffi::{CStr, FromBytesUntilNulError};
use std::fmt;

use ash::vk::ComponentTypeKHR as Component;
use ash::{amd, ext, khr, nv, vk};
use tachylite_ir::Result;

use super::bfloat16;
use super::error::VkResultExt;
use super::float_controls::FloatControls;
use super::hardware::{FragmentShape, Hardware};
use super::instance::{Instance, no_driver, offers};

/// What sort of hardware a device is. Better kinds sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DeviceKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A GPU passed into a virtual machine, or of no stated kind.
    Virtual,
    /// An emulation on the CPU, such as lavapipe.
    Software,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Virtual => "virtual",
            Self::Software => "software",
        })
    }
}

/// A Vulkan device, as [`devices`](crate::devices) lists it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that the driver gives the device.
    pub name: String,
    /// What sort of hardware it is.
    pub kind: DeviceKind,
    /// The driver's name and version.
    pub driver: String,
    /// The newest Vulkan version that it supports.
    pub api_version: String,
    /// The size of its largest memory heap.
    pub memory_bytes: u64,
    /// The optional features that it has and Tachylite uses.
    pub features: Vec<&'static str>,
    /// Why Tachylite cannot use it, if it cannot.
    pub unusable: Option<String>,
}

pub(crate) struct Adapter {
    pub info: DeviceInfo,
    pub hardware: Hardware,
    pub(super) instance: &'static Instance,
    pub(super) raw: vk::PhysicalDevice,
    pub(super) queue_family: u32,
    /// Whether the device implements only a subset of Vulkan, which must be acknowledged.
    pub(super) portability_subset: bool,
    pub pipeline_cache_uuid: [u8; vk::UUID_SIZE],
    uuid: Option<[u8; vk::UUID_SIZE]>,
}

impl Adapter {
    /// All devices, best first. A device that two drivers offer is listed once.
    pub fn enumerate(instance: &'static Instance) -> Result<Vec<Self>> {
        // SAFETY: the instance is alive.
        let found = match unsafe { instance.raw.enumerate_physical_devices() } {
            // What the loader says when drivers are installed but none has its hardware.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
            found => found.in_call("vkEnumeratePhysicalDevices")?,
        };
        let mut adapters = found
            .into_iter()
            .map(|raw| Self::query(instance, raw))
            .collect::<Result<Vec<_>>>()?;
        adapters.sort_by_key(|adapter| {
            let info = &adapter.info;
            let merits = (adapter.hardware.fragment.is_some(), info.memory_bytes);
            (info.unusable.is_some(), info.kind, Reverse(merits))
        });
        let mut seen = std::collections::HashSet::new();
        adapters.retain(|adapter| adapter.uuid.is_none_or(|uuid| seen.insert(uuid)));
        if adapters.is_empty() {
            return Err(no_driver());
        }
        Ok(adapters)
    }

    fn query(instance: &'static Instance, raw: vk::PhysicalDevice) -> Result<Self> {
        // SAFETY: `raw` came from this instance.
        let (core, memory, families) = unsafe {
            (
                instance.raw.get_physical_device_properties(raw),
                instance.raw.get_physical_device_memory_properties(raw),
                instance
                    .raw
                    .get_physical_device_queue_family_properties(raw),
            )
        };
        let heaps = memory.memory_heaps_as_slice().iter();
        let local = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let version = core.api_version;
        let mut adapter = Self {
            info: DeviceInfo {
                name: text(core.device_name_as_c_str()),
                kind: match core.device_type {
                    vk::PhysicalDeviceType::DISCRETE_GPU => DeviceKind::Discrete,
                    vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceKind::Integrated,
                    vk::PhysicalDeviceType::CPU => DeviceKind::Software,
                    _ => DeviceKind::Virtual,
                },
                driver: format!("version {:#x}", core.driver_version),
                api_version: format!(
                    "{}.{}.{}",
                    vk::api_version_major(version),
                    vk::api_version_minor(version),
                    vk::api_version_patch(version)
                ),
                memory_bytes: local.map(|heap| heap.size).max().unwrap_or(0),
                features: Vec::new(),
                unusable: None,
            },
            hardware: Hardware::default(),
            instance,
            raw,
            queue_family: 0,
            portability_subset: false,
            pipeline_cache_uuid: core.pipeline_cache_uuid,
            uuid: None,
        };

        let computes = |family: &vk::QueueFamilyProperties| {
            family.queue_flags.contains(vk::QueueFlags::COMPUTE)
        };
        // Barriers cost less in a queue that cannot draw.
        let only_computes = |family: &vk::QueueFamilyProperties| {
            computes(family) && !family.queue_flags.contains(vk::QueueFlags::GRAPHICS)
        };
        let dedicated = families.iter().position(only_computes);
        match dedicated.or_else(|| families.iter().position(computes)) {
            _ if version < vk::API_VERSION_1_2 => adapter.reject("it is older than Vulkan 1.2"),
            None => adapter.reject("it has no compute queue"),
            Some(family) => {
                adapter.queue_family = family as u32;
                adapter.query_hardware(&core.limits, &families[family])?;
            }
        }
        Ok(adapter)
    }

    fn reject(&mut self, reason: &str) {
        self.info.unusable = Some(reason.to_owned());
    }

    fn query_hardware(
        &mut self,
        limits: &vk::PhysicalDeviceLimits,
        queue: &vk::QueueFamilyProperties,
    ) -> Result<()> {
        // SAFETY: the device came from this instance.
        let extensions = unsafe {
            self.instance
                .raw
                .enumerate_device_extension_properties(self.raw)
        }
        .in_call("vkEnumerateDeviceExtensionProperties")?;
        let has = |name| offers(&extensions, name);

        let properties_11: vk::PhysicalDeviceVulkan11Properties = self.properties(true);
        let properties_12: vk::PhysicalDeviceVulkan12Properties = self.properties(true);
        let sizes: vk::PhysicalDeviceSubgroupSizeControlProperties =
            self.properties(has(ext::subgroup_size_control::NAME));
        let nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV =
            self.properties(has(nv::shader_sm_builtins::NAME));
        let amd: vk::PhysicalDeviceShaderCoreProperties2AMD =
            self.properties(has(amd::shader_core_properties2::NAME));
        // SAFETY: the device came from this instance.
        let features = unsafe { self.instance.raw.get_physical_device_features(self.raw) };
        let features_11: vk::PhysicalDeviceVulkan11Features = self.features(true);
        let features_12: vk::PhysicalDeviceVulkan12Features = self.features(true);
        let size_control: vk::PhysicalDeviceSubgroupSizeControlFeatures =
            self.features(has(ext::subgroup_size_control::NAME));
        let matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR =
            self.features(has(khr::cooperative_matrix::NAME));
        let bf16: bfloat16::Features = self.features(has(bfloat16::NAME));
        let dots: vk::PhysicalDeviceShaderIntegerDotProductFeatures =
            self.features(has(khr::shader_integer_dot_product::NAME));

        let subgroup_size = properties_11.subgroup_size;
        let can_require_subgroup_size =
            (sizes.required_subgroup_size_stages).contains(vk::ShaderStageFlags::COMPUTE);
        let fixed_subgroups =
            can_require_subgroup_size || sizes.min_subgroup_size == sizes.max_subgroup_size;
        let has_shuffles = (properties_11.subgroup_supported_operations)
            .contains(vk::SubgroupFeatureFlags::SHUFFLE);
        let cooperative = [
            matrices.cooperative_matrix,
            features_11.storage_buffer16_bit_access,
            features.shader_int16,
            features_12.shader_float16,
            features_12.vulkan_memory_model,
            features_12.vulkan_memory_model_device_scope,
            size_control.subgroup_size_control,
            size_control.compute_full_subgroups,
            fixed_subgroups.into(),
            has_shuffles.into(),
        ];
        let shapes = match cooperative.contains(&vk::FALSE) {
            true => Vec::new(),
            false => self.matrix_shapes()?,
        };
        let offered = |operands, sums| {
            let of_types = shapes
                .iter()
                .filter(move |shape| shape.0 == [operands, sums]);
            of_types.map(|&(_, fragment)| fragment)
        };
        let fragment = offered(Component::FLOAT16, Component::FLOAT32)
            .filter(|shape| shape.is_usable(subgroup_size))
            .max_by_key(|shape| shape.rows * shape.columns * shape.depth);
        let bf16_fragments = bf16.has_matrices()
            && offered(bfloat16::COMPONENT_TYPE, Component::FLOAT32)
                .any(|shape| Some(shape) == fragment);
        let int8_fragments = features_12.shader_int8 & features_12.storage_buffer8_bit_access
            == vk::TRUE
            && offered(Component::SINT8, Component::SINT32).any(|shape| {
                fragment
                    == Some(FragmentShape {
                        depth: shape.depth / 2,
                        ..shape
                    })
            });
        let floats = [
            (16, features_12.shader_float16),
            (32, vk::TRUE),
            (64, features.shader_float64),
        ];
        let widths = floats
            .iter()
            .filter(|float| float.1 == vk::TRUE)
            .map(|float| float.0);
        let float_controls = FloatControls::new(&properties_12, &Vec::from_iter(widths));
        let timestamp_bits = queue.timestamp_valid_bits;
        self.hardware = Hardware {
            is_software: self.info.kind == DeviceKind::Software,
            storage_8_bit: features_12.storage_buffer8_bit_access & features_12.shader_int8
                == vk::TRUE,
            storage_16_bit: features_11.storage_buffer16_bit_access & features.shader_int16
                == vk::TRUE,
            int64: features.shader_int64 == vk::TRUE,
            float64: features.shader_float64 == vk::TRUE,
            float_controls,
            fragment,
            bf16_fragments,
            int8_fragments,
            dot_products: dots.shader_integer_dot_product == vk::TRUE,
            subgroup_size,
            can_require_subgroup_size,
            smallest_subgroup: if has_shuffles {
                sizes.min_subgroup_size.max(1)
            } else {
                1
            },
            compute_units: match nvidia.shader_sm_count.max(amd.active_compute_unit_count) {
                0 => typical_compute_units(self.info.kind),
                reported => reported,
            },
            shared_bytes: limits.max_compute_shared_memory_size,
            workgroup_threads: (limits.max_compute_work_group_invocations)
                .min(limits.max_compute_work_group_size[0]),
            workgroups_per_axis: limits.max_compute_work_group_count[0],
            allocation_bytes: properties_11.max_memory_allocation_size,
            sparse_binding: features.sparse_binding == vk::TRUE
                && queue.queue_flags.contains(vk::QueueFlags::SPARSE_BINDING),
            vector_width: None,
            timestamps: (timestamp_bits > 0)
                .then(|| (limits.timestamp_period, u64::MAX >> (64 - timestamp_bits))),
        };
        self.portability_subset = has(khr::portability_subset::NAME);
        self.uuid = Some(properties_11.device_uuid);
        self.info.driver = format!(
            "{} {}",
            text(properties_12.driver_name_as_c_str()),
            text(properties_12.driver_info_as_c_str())
        );
        self.info.features = self.hardware.feature_names();

        if features_12.buffer_device_address == vk::FALSE {
            self.reject("it lacks buffer device addresses");
        }
        Ok(())
    }

    /// One structure of properties, or all zeros if the device does not offer it.
    fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self, offered: bool) -> T {
        let mut properties = T::default();
        if offered {
            let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut properties);
            let instance = &self.instance.raw;
            // SAFETY: the device supports Vulkan 1.2 and the chained structure.
            unsafe { instance.get_physical_device_properties2(self.raw, &mut chain) };
        }
        properties
    }

    /// One structure of features, or all false if the device does not offer it.
    fn features<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self, offered: bool) -> T {
        let mut features = T::default();
        if offered {
            let mut chain = vk::PhysicalDeviceFeatures2::default().push_next(&mut features);
            let instance = &self.instance.raw;
            // SAFETY: the device supports Vulkan 1.2 and the chained structure.
            unsafe { instance.get_physical_device_features2(self.raw, &mut chain) };
        }
        features
    }

    /// The multiplications that a subgroup can do: the types of the operands and of the sums, and the
    /// shape.
    fn matrix_shapes(&self) -> Result<Vec<([Component; 2], FragmentShape)>> {
        let extension =
            khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: the device offers the extension.
        let shapes =
            unsafe { extension.get_physical_device_cooperative_matrix_properties(self.raw) }
                .in_call("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")?;
        let plain = shapes.iter().filter(|shape| {
            (shape.a_type, shape.c_type) == (shape.b_type, shape.result_type)
                && shape.scope == vk::ScopeKHR::SUBGROUP
                && shape.saturating_accumulation == vk::FALSE
        });
        let described = plain.map(|shape| {
            let (rows, columns, depth) = (shape.m_size, shape.n_size, shape.k_size);
            (
                [shape.a_type, shape.c_type],
                FragmentShape {
                    rows,
                    columns,
                    depth,
                },
            )
        });
        Ok(described.collect())
    }
}

/// Only NVIDIA's and AMD's drivers say. These are mid-range figures for the rest.
fn typical_compute_units(kind: DeviceKind) -> u32 {
    match kind {
        DeviceKind::Discrete | DeviceKind::Virtual => 32,
        DeviceKind::Integrated => 8,
        DeviceKind::Software => 4,
    }
}

fn text(name: Result<&CStr, FromBytesUntilNulError>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}
