//! The execution modes by which a kernel asks for IEEE 754 arithmetic, where Vulkan's is looser.

use ash::vk::{self, ShaderFloatControlsIndependence as Independence};

/// For each mode, the widths of the floats for which a kernel can ask for it.
#[derive(Debug, Clone, Default)]
pub(crate) struct FloatControls {
    /// Infinities, NaNs and the signs of zeros are respected.
    pub special_values: Vec<u32>,
    /// Subnormals are not flushed to zero.
    pub subnormals: Vec<u32>,
    /// Results are rounded to nearest, ties to even.
    pub nearest_even: Vec<u32>,
}

impl FloatControls {
    /// Those of a device that has floats of these widths.
    pub(super) fn new(offer: &vk::PhysicalDeviceVulkan12Properties, widths: &[u32]) -> Self {
        let mut controls = Self {
            special_values: settable(
                widths,
                Independence::ALL,
                [
                    offer.shader_signed_zero_inf_nan_preserve_float16,
                    offer.shader_signed_zero_inf_nan_preserve_float32,
                    offer.shader_signed_zero_inf_nan_preserve_float64,
                ],
            ),
            subnormals: settable(
                widths,
                offer.denorm_behavior_independence,
                [
                    offer.shader_denorm_preserve_float16,
                    offer.shader_denorm_preserve_float32,
                    offer.shader_denorm_preserve_float64,
                ],
            ),
            nearest_even: settable(
                widths,
                offer.rounding_mode_independence,
                [
                    offer.shader_rounding_mode_rte_float16,
                    offer.shader_rounding_mode_rte_float32,
                    offer.shader_rounding_mode_rte_float64,
                ],
            ),
        };
        // This driver rounds to nearest unasked. Asking slows it: attention in `f32` by an eighth.
        if offer.driver_id == vk::DriverId::NVIDIA_PROPRIETARY
            && offer.rounding_mode_independence == Independence::ALL
        {
            controls.nearest_even.retain(|&width| width == 16);
        }
        controls
    }

    /// Whether the device's own conversion to `f16` is bound to be IEEE 754's.
    pub fn converts_to_f16(&self) -> bool {
        let modes = [&self.special_values, &self.subnormals, &self.nearest_even];
        modes.iter().all(|widths| widths.contains(&16))
    }
}

/// The widths that offer a mode, as do all that must share their setting. `offered` is for 16, 32
/// and 64 bits.
fn settable(widths: &[u32], independence: Independence, offered: [vk::Bool32; 3]) -> Vec<u32> {
    let are_tied = |first: u32, second: u32| match independence {
        Independence::ALL => first == second,
        Independence::TYPE_32_ONLY => (first == 32) == (second == 32),
        _ => true,
    };
    let is_settable = |&width: &u32| {
        let mut tied = widths.iter().filter(|&&other| are_tied(width, other));
        tied.all(|other| offered[*other as usize / 32] == vk::TRUE)
    };
    widths.iter().copied().filter(is_settable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widths_that_share_a_setting_get_a_mode_together_or_not_at_all() {
        let (all, offered) = ([16, 32, 64], [vk::TRUE, vk::TRUE, vk::FALSE]);
        assert_eq!(settable(&all, Independence::ALL, offered), [16, 32]);
        assert_eq!(settable(&all, Independence::TYPE_32_ONLY, offered), [32]);
        assert!(settable(&all, Independence::NONE, offered).is_empty());
        assert_eq!(settable(&[16, 32], Independence::NONE, offered), [16, 32]);
    }
}
