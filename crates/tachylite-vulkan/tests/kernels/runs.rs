//! Buffers, repeated and concurrent runs, and tuning.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use itertools::iproduct;
use tachylite_ir::{Argument, DType, ErrorKind, Sizes};
use tachylite_target::{Allocator, AutotuneProgress, Data, Destination, Target};
use tachylite_vulkan::{VulkanOptions, VulkanTarget};

use crate::check::{Check, module, operator, options, random, target};

fn layers() -> Check {
    module(
        "%x = parameter \"x\" : f32[s0, 2000]
         %first = literal f32[2000, 16] seed=1
         %second = literal f32[16, 8] seed=2
         %hidden = matmul %x, %first
         %normal = normalize rms epsilon=1e-5 %hidden
         %y = matmul %normal, %second
         return %y",
    )
}

#[test]
fn buffers_start_as_zeros_and_hold_what_is_written() {
    let Some(target) = target(&options()) else {
        return;
    };
    for length in [0, 3, 5_000_001] {
        let tensor = random(DType::U8, &[length], 1);
        assert!(target.upload(&tensor).unwrap().contents().unwrap() == tensor);
        let zeros = target.allocate(DType::U8, &[length]).unwrap();
        assert!(zeros.contents().unwrap().as_bytes() == vec![0; length]);
    }
    let too_large = target.allocate(DType::F32, &[1 << 50]).unwrap_err();
    assert_eq!(too_large.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn threads_share_a_module_at_any_sizes_and_with_data_anywhere() {
    let Some(target) = target(&options()) else {
        return;
    };
    let check = layers();
    let compiled = target.compile(&check.module, &Sizes(vec![5])).unwrap();
    let bindings = [5, 8, 7].map(|rows| (rows, compiled.bind(&Sizes(vec![rows])).unwrap()));
    let run_all = |seed: u64| {
        let places = iproduct!([false, true], [false, true], 0..2);
        for ((rows, bound), (uploads, downloads, turn)) in iproduct!(&bindings, places) {
            let input = random(DType::F32, &[*rows as usize, 2000], seed + turn);
            let inputs = std::slice::from_ref(&input);
            let expected = tachylite_ref::run(&check.module, inputs, &Sizes(vec![*rows])).unwrap();
            let input = match uploads {
                true => Data::Host(input),
                false => Data::Device(target.upload(&input).unwrap()),
            };
            let destination = match downloads {
                true => Destination::Host,
                false => Destination::Resident,
            };
            let output = bound.run(&[input], &[destination], None).unwrap().remove(0);
            assert_eq!(matches!(output, Data::Host(_)), downloads);
            (check.compare(&output.contents().unwrap(), &expected[0])).unwrap();
        }
    };
    thread::scope(|scope| {
        for seed in [10, 20, 30] {
            scope.spawn(move || run_all(seed));
        }
    });
}

#[test]
fn a_buffer_that_is_rewritten_gives_new_results_and_the_same_bits() {
    let Some(target) = target(&options()) else {
        return;
    };
    let sizes = Sizes(vec![3]);
    let compiled = target.compile(&layers().module, &sizes).unwrap();
    let bound = compiled.bind(&sizes).unwrap();
    let input = target.allocate(DType::F32, &[3, 2000]).unwrap();
    let output = [Destination::Into(
        target.allocate(DType::F32, &[3, 8]).unwrap(),
    )];
    let [first, second, third] = [1, 2, 1].map(|seed| {
        input.write(&random(DType::F32, &[3, 2000], seed)).unwrap();
        let outputs = bound
            .run(&[Data::Device(input.clone())], &output, None)
            .unwrap();
        outputs[0].contents().unwrap()
    });
    assert!(first == third && first != second);
}

#[test]
fn inputs_of_another_shape_or_device_are_refused() {
    let Some(target) = target(&options()) else {
        return;
    };
    let sizes = Sizes::default();
    let compiled = target.compile(&operator("neg", &["f32[4]"]).module, &sizes);
    let bound = compiled.unwrap().bind(&sizes).unwrap();
    let other = VulkanTarget::new(0, &options()).unwrap();
    for input in [
        Data::Host(random(DType::F32, &[3], 1)),
        Data::Device(target.allocate(DType::F16, &[4]).unwrap()),
        Data::Device(other.allocate(DType::F32, &[4]).unwrap()),
    ] {
        let error = bound.run(&[input], &[Destination::Host], None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn tuning_happens_once_for_each_cache() {
    if target(&options()).is_none() {
        return;
    }
    let (cache, calls) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
    let tuned = || {
        let counter = calls.clone();
        let count = move |_, _| _ = counter.fetch_add(1, Ordering::Relaxed);
        let options = VulkanOptions {
            autotune: true,
            progress: Some(AutotuneProgress(Arc::new(count))),
            cache_directory: Some(cache.path().into()),
            ..options()
        };
        let kernels = operator("softmax", &["f32[6, 200]"]).with([options]).run();
        (kernels, calls.swap(0, Ordering::Relaxed))
    };
    let ((first, first_calls), (second, second_calls)) = (tuned(), tuned());
    assert_eq!(first, second);
    assert!(first_calls > 0 && second_calls == 0);
}
