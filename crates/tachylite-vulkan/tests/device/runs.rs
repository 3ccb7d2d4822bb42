//! Buffers of other devices, and autotuning.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tachylite_ir::{DType, ErrorKind, Sizes};
use tachylite_kernel_tests::vulkan::options;
use tachylite_kernel_tests::{Tolerance, operator, run_on_host};
use tachylite_target::{Allocator, AutotuneProgress, Data, Destination, Target};
use tachylite_vulkan::VulkanOptions;

use crate::open;

#[test]
fn a_buffer_of_another_device_is_refused() {
    let [Some(target), Some(other)] = [open(&options()), open(&options())] else {
        return;
    };
    let sizes = Sizes::default();
    let executable = target.compile(&operator("neg", &["f32[4]"]).module, &sizes);
    let bound = executable.unwrap().bind(&sizes).unwrap();
    let input = Data::Device(other.allocate(DType::F32, &[4]).unwrap());
    let error = bound.run(&[input], &[Destination::Host], None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn autotuning_happens_once_for_each_cache() {
    let Some(device) = open(&options()) else {
        return;
    };
    let (case, sizes) = (operator("softmax", &["f32[6, 200]"]), Sizes::default());
    let inputs = case.inputs(&sizes);
    let expected = tachylite_ref::run(&case.module, &inputs, &sizes).unwrap();
    let (cache, trials) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
    let autotune = || {
        let counter = trials.clone();
        let count = move |_, _| _ = counter.fetch_add(1, Ordering::Relaxed);
        let target = device.share(&VulkanOptions {
            autotune: true,
            progress: Some(AutotuneProgress(Arc::new(count))),
            cache_directory: Some(cache.path().into()),
            ..options()
        });
        let executable = target.compile(&case.module, &sizes).unwrap();
        let bound = executable.bind(&sizes).unwrap();
        let output = run_on_host(&*bound, &inputs).unwrap();
        Tolerance::OfLargest.compare(&output, &expected[0]).unwrap();
        let mut profile = bound.profile(&[Data::Host(inputs[0].clone())]).unwrap();
        (profile.remove(0).name, trials.swap(0, Ordering::Relaxed))
    };
    let ((first, first_trials), (second, second_trials)) = (autotune(), autotune());
    assert_eq!(first, second);
    assert!(first_trials > 0 && second_trials == 0);
}
