//! How much memory a module takes.

use std::num::NonZeroU32;

use tachylite_ir::{Argument, DType, Sizes};
use tachylite_kernel_tests::vulkan::options;
use tachylite_kernel_tests::{module, operator, random};
use tachylite_target::{Allocator, Data, Destination, Device, Target};
use tachylite_vulkan::VulkanOptions;

use crate::open;

#[test]
fn a_module_takes_little_more_than_its_weights_and_live_results() {
    let Some(device) = open(&options()) else {
        return;
    };
    const TENSOR_BYTES: u64 = 3 << 18;
    let chain = module(
        "%x = parameter \"x\" : f32[1, 1024]
         %w = literal f32[192, 1024] seed=1
         %rows = broadcast [192, 1024] %x
         %0 = add %rows, %w
         %1 = softmax %0
         %2 = softmax %1
         %3 = softmax %2
         %4 = softmax %3
         %y = reduce max axes=[1] %4
         return %y",
    );
    let sizes = Sizes::default();
    let compiled = device.compile(&chain.module, &sizes).unwrap();
    let input = Data::Host(random(DType::F32, &[1, 1024], 1));
    let bound = compiled.bind(&sizes).unwrap();
    bound.run(&[input], &[Destination::Host], None).unwrap();
    let (memory, live) = (device.memory_use(), 2 * TENSOR_BYTES + 4 * (1024 + 192));
    assert_eq!((memory.weights, memory.activations), (TENSOR_BYTES, live));
    let allowed = TENSOR_BYTES + live..=TENSOR_BYTES + live + live / 5;
    assert!(allowed.contains(&memory.held));
    drop((bound, compiled));
    assert_eq!(
        (device.memory_use().held, device.memory_use().weights),
        (0, 0)
    );
}

#[test]
fn tensors_that_stay_on_the_device_take_little_more_than_their_size() {
    let Some(device) = open(&options()) else {
        return;
    };
    let negate = operator("neg", &["f32[s0, 256]"]);
    let compiled = device.compile(&negate.module, &Sizes(vec![128])).unwrap();
    for rows in [65, 80, 100, 120, 128, 65, 120] {
        let input = device.upload(&random(DType::F32, &[rows, 256], 1)).unwrap();
        let bound = compiled.bind(&Sizes(vec![rows as i64])).unwrap();
        (bound.run(&[Data::Device(input)], &[Destination::Resident], None)).unwrap();
    }
    let memory = device.memory_use();
    assert_eq!(memory.activations, 2 * 4 * 128 * 256);
    assert!(memory.held <= memory.activations + memory.activations / 5);
}

#[test]
fn live_tensors_never_share_memory_and_a_new_one_is_zero() {
    let Some(device) = open(&options()) else {
        return;
    };
    let tensors = Vec::from_iter((0..20).map(|seed| random(DType::F32, &[64], seed)));
    let buffers = Vec::from_iter(tensors.iter().map(|tensor| device.upload(tensor).unwrap()));
    for (buffer, tensor) in buffers.into_iter().zip(&tensors) {
        assert_eq!(buffer.contents().unwrap().as_bytes(), tensor.as_bytes());
    }
    let fresh = device.allocate(DType::F32, &[60]).unwrap();
    assert_eq!(fresh.contents().unwrap().as_bytes(), [0; 240]);
}

#[test]
fn partial_sums_add_little_to_the_arena() {
    let large = VulkanOptions {
        compute_units: NonZeroU32::new(132),
        ..options()
    };
    let Some(device) = open(&large) else { return };
    let layer = module(
        "%x = parameter \"x\" : f32[128, 256]
         %up = literal f32[256, 1024] seed=1
         %down = literal f32[1024, 256] seed=2
         %wide = matmul %x, %up
         %y = matmul %wide, %down
         return %y",
    );
    let sizes = Sizes::default();
    let compiled = device.compile(&layer.module, &sizes).unwrap();
    let input = Data::Host(random(DType::F32, &[128, 256], 1));
    let bound = compiled.bind(&sizes).unwrap();
    bound.run(&[input], &[Destination::Host], None).unwrap();
    let memory = device.memory_use();
    assert!(memory.held - memory.weights <= memory.activations + memory.activations / 5);
}

#[test]
fn a_convolution_makes_no_copy_of_its_windows() {
    let Some(device) = open(&options()) else {
        return;
    };
    let conv = operator(
        "conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=2",
        &["f32[1, 128, 128, 8]", "literal f32[8, 3, 3, 4] seed=1"],
    );
    let sizes = Sizes::default();
    let compiled = device.compile(&conv.module, &sizes).unwrap();
    let input = conv.inputs(&sizes).remove(0);
    let image_bytes = input.as_bytes().len() as u64;
    let bound = compiled.bind(&sizes).unwrap();
    bound
        .run(&[Data::Host(input)], &[Destination::Host], None)
        .unwrap();
    // The input and the result are two images, and the windows would be nine more.
    assert!(device.memory_use().held < 3 * image_bytes);
}
