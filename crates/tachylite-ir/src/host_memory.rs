//! The limit on one allocation in host memory.

/// A vector of zeros, or `None` if there is too little memory for it.
pub fn zeroed_vec<T: bytemuck::Zeroable>(count: usize) -> Option<Vec<T>> {
    if !fits_in_memory(count.saturating_mul(size_of::<T>())) {
        return None;
    }
    bytemuck::try_zeroed_vec(count).ok()
}

/// Whether the machine could ever hold so many bytes.
///
/// Linux refuses an allocation larger than its memory and swap, but not where it is set to overcommit
/// always, as many container hosts are. It then kills the process that fills the allocation.
#[cfg(target_os = "linux")]
pub fn fits_in_memory(bytes: usize) -> bool {
    static TOTAL: std::sync::LazyLock<u128> = std::sync::LazyLock::new(|| {
        let system = rustix::system::sysinfo();
        (u128::from(system.totalram) + u128::from(system.totalswap)) * u128::from(system.mem_unit)
    });
    bytes as u128 <= *TOTAL
}

/// Whether the machine could ever hold so many bytes, which is left to its allocator.
#[cfg(not(target_os = "linux"))]
pub fn fits_in_memory(_bytes: usize) -> bool {
    true
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_mebibyte_fits_and_sixty_four_tebibytes_do_not() {
        assert!(fits_in_memory(1 << 20));
        assert!(!fits_in_memory(1 << 46));
    }
}
