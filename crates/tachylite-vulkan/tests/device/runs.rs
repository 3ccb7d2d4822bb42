//! Buffers of other devices, autotuning and buckets.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tachylite_ir::{DType, ErrorKind, Sizes};
use tachylite_kernel_tests::vulkan::options;
use tachylite_kernel_tests::{Tolerance, module, operator, run_on_host};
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

#[test]
fn a_paged_kv_cache_grows_within_one_bucket() {
    let Some(device) = open(&options()) else {
        return;
    };
    let layer = module(
        r#"%pool = parameter "pool" : f32[64*s0, 1, 8]
        %table = parameter "table" : i32[1, s1]
        %lengths = parameter "lengths" : i32[1]
        %rows = parameter "rows" : f32[s2, 1, 8]
        %places = parameter "places" : i32[s2]
        %entries = reshape [s1] %table
        %slots = gather axis=0 %entries, %places
        %written = scatter_in_place %pool, %slots, %rows
        %query = reshape [1, 1, s2, 8] %rows
        %y = paged_attention scale=1 block_size=64 %query, %written, %written, %table, %lengths
        return %y, %written"#,
    );
    let compiled = device
        .compile(&layer.module, &Sizes(vec![4, 4, 2, 9]))
        .unwrap();
    let will_compile = |sizes: [i64; 4]| compiled.bind_will_compile(&Sizes(sizes.into())).unwrap();
    // The last symbol is of another part of the model.
    assert!(!will_compile([1000, 512, 2, 30_000]));
    assert!(will_compile([4, 4, 3, 9]));
}
