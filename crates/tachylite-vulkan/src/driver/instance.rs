//! The instance.
//!
//! An instance lives as long as the process. Creating one takes a tenth of a second on some
//! drivers, and unloading a driver whose threads still run crashes on others.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use ash::{ext, khr, vk};
use parking_lot::Mutex;
use tachylite_ir::{Error, Result, bail, error};

use super::error::VkResultExt;
use super::loader;

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// The first message of the validation layer. It is never cleared: once the API has been misused,
/// nothing that follows can be trusted.
static VALIDATION_MESSAGE: Mutex<Option<String>> = Mutex::new(None);

pub(crate) struct Instance {
    pub(super) entry: ash::Entry,
    pub(super) raw: ash::Instance,
    validated: bool,
}

impl Instance {
    /// The process's instance with, or without, the validation layer.
    pub fn shared(validated: bool) -> Result<&'static Self> {
        static INSTANCES: [OnceLock<Result<Instance>>; 2] = [OnceLock::new(), OnceLock::new()];
        let instance = INSTANCES[usize::from(validated)].get_or_init(|| Self::create(validated));
        instance.as_ref().map_err(Clone::clone)
    }

    fn create(validated: bool) -> Result<Self> {
        let entry = loader::open()?;
        // SAFETY: the call has no preconditions.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }
            .in_call("vkEnumerateInstanceExtensionProperties")?;

        let mut flags = vk::InstanceCreateFlags::empty();
        let mut extensions = Vec::new();
        // Without this the loader hides MoltenVK.
        if offers(&offered, khr::portability_enumeration::NAME) {
            flags |= vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
        }
        let mut layers = Vec::new();
        if validated {
            layers.push(VALIDATION_LAYER.as_ptr());
            extensions.push(ext::debug_utils::NAME.as_ptr());
        }
        let application = vk::ApplicationInfo::default()
            .engine_name(c"Tachylite")
            .api_version(vk::API_VERSION_1_2);
        let info = vk::InstanceCreateInfo::default()
            .flags(flags)
            .application_info(&application)
            .enabled_layer_names(&layers)
            .enabled_extension_names(&extensions);
        // SAFETY: `info` and everything it points to outlive the call.
        let raw = match unsafe { entry.create_instance(&info, None) } {
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => Err(no_driver()),
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => {
                Err(error!(Device, "the Vulkan loader could not start a driver"))
            }
            Err(vk::Result::ERROR_LAYER_NOT_PRESENT) => Err(error!(
                Device,
                "validation is on, but the layer {VALIDATION_LAYER:?} could not be loaded"
            )),
            created => created.in_call("vkCreateInstance"),
        }?;

        if validated {
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(
                    vk::DebugUtilsMessageSeverityFlagsEXT::WARNING
                        | vk::DebugUtilsMessageSeverityFlagsEXT::ERROR,
                )
                .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
                .pfn_user_callback(Some(keep_message));
            let debug_utils = ext::debug_utils::Instance::new(&entry, &raw);
            // SAFETY: the extension was enabled above, and the messenger lives with the instance.
            unsafe { debug_utils.create_debug_utils_messenger(&info, None) }
                .in_call("vkCreateDebugUtilsMessengerEXT")?;
        }
        Ok(Self {
            entry,
            raw,
            validated,
        })
    }

    /// Fails if the validation layer has objected to anything so far.
    pub fn check_validation(&self) -> Result<()> {
        match self.validated.then(|| VALIDATION_MESSAGE.lock().clone()) {
            Some(Some(message)) => bail!(Internal, "Vulkan validation failed: {message}"),
            _ => Ok(()),
        }
    }
}

pub(super) fn no_driver() -> Error {
    error!(Device, "the Vulkan loader found no driver with a device")
}

pub(super) fn offers(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions
        .iter()
        .any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

unsafe extern "system" fn keep_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes data whose strings are valid for the length of this call.
    let message = unsafe { (*data).message_as_c_str() }.unwrap_or_default();
    let message = message.to_string_lossy();
    tracing::error!("{message}");
    VALIDATION_MESSAGE
        .lock()
        .get_or_insert_with(|| message.into_owned());
    vk::FALSE
}
