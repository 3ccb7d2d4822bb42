//! The CPU under test.

use std::env;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use itertools::iproduct;
use tachylite_cpu::{Cpu, Isa, Options, Side};
use tachylite_target::Target;

use crate::{CPU, Configuration, TestTarget, Tuning};

/// Every instruction set of this processor with one thread and with three, and with guard pages at
/// either end of its buffers; then the narrowest vectors.
pub struct TestCpu;

/// A CPU target with so many threads.
pub fn open(threads: usize, options: Options) -> Cpu {
    let threads = NonZeroUsize::new(threads);
    Cpu::new(Options { threads, ..options }).unwrap()
}

static CONFIGURATIONS: LazyLock<Vec<Configuration>> = LazyLock::new(|| {
    let only_isa = env::var("TACHYLITE_ONLY_ISA").ok();
    let only_isa = only_isa.map(|name| name.parse::<Isa>().unwrap());
    let mut configurations = Vec::new();
    let mut add = |threads, options: Options| {
        let cpu = open(threads, options);
        if only_isa.is_some_and(|isa| isa != cpu.isa()) {
            return;
        }
        configurations.push(Configuration {
            label: format!("{}, {} lanes", cpu.description(), cpu.vector_width()),
            is_typical: configurations.is_empty() && cpu.isa() == Isa::detected()[0],
            target: Arc::new(cpu),
        });
    };
    // Guard pages take the place of the arena, so the runs without them are the test of that.
    let modes = [
        (1, None),
        (3, None),
        (3, Some(Side::Start)),
        (1, Some(Side::End)),
    ];
    for (isa, (threads, guard_pages)) in iproduct!(Isa::detected(), modes) {
        let options = Options {
            isa: Some(isa),
            guard_pages,
            ..Options::default()
        };
        add(threads, options);
    }
    for width in [1, 2] {
        let options = Options {
            vector_width: Some(width),
            ..Options::default()
        };
        add(2, options);
    }
    assert!(
        !configurations.is_empty(),
        "the processor lacks {only_isa:?}"
    );
    configurations
});

impl TestTarget for TestCpu {
    fn name(&self) -> &'static str {
        CPU
    }

    /// What the processor should multiply with instructions of their own, found apart from the target.
    fn has_feature(&self, name: &str) -> bool {
        #[cfg(target_arch = "x86_64")]
        let [bytes, nibbles, bf16] = {
            let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
            let has_avx2 = is_x86_feature_detected!("avx2");
            [
                has_avx2,
                has_avx2,
                is_amd && is_x86_feature_detected!("avx512bf16"),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let [bytes, nibbles, bf16] = [
            std::arch::is_aarch64_feature_detected!("dotprod"),
            std::arch::is_aarch64_feature_detected!("i8mm"),
            std::arch::is_aarch64_feature_detected!("bf16") && cfg!(not(target_vendor = "apple")),
        ];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let [bytes, nibbles, bf16] = [false; 3];
        match name {
            "byte products" => bytes,
            "4-bit products" => nibbles,
            "bf16 products" => bf16,
            _ => false,
        }
    }

    fn instance(&self) -> Arc<dyn Target> {
        Arc::new(open(3, Options::default()))
    }

    fn configurations(&self, _: &[Tuning]) -> Vec<Configuration> {
        CONFIGURATIONS.clone()
    }
}
