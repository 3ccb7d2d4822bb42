//! The CPU under test.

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
    let mut configurations = Vec::new();
    let mut add = |threads, options: Options| {
        let guard_pages = options.guard_pages;
        let cpu = open(threads, options);
        let (description, lanes) = (cpu.description(), cpu.vector_width());
        configurations.push(Configuration {
            label: format!("{description}, {lanes} lanes, guard pages at {guard_pages:?}"),
            target: Arc::new(cpu),
            runs_named_kernels: configurations.is_empty(),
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
    configurations
});

impl TestTarget for TestCpu {
    fn name(&self) -> &'static str {
        CPU
    }

    fn instance(&self) -> Arc<dyn Target> {
        Arc::new(open(3, Options::default()))
    }

    fn configurations(&self, _: &[Tuning]) -> Vec<Configuration> {
        CONFIGURATIONS.clone()
    }
}
