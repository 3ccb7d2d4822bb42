//! How much memory a module takes, and tensors larger than one allocation.

use std::num::NonZeroU32;

use tachylite_ir::{Argument, DType, ErrorKind, Sizes};
use tachylite_target::{Allocator, Data, Destination, Device, Target};
use tachylite_vulkan::{VulkanOptions, VulkanTarget};

use crate::check::{module, operator, options, random, target};

const LIMIT: u64 = 128 << 10;

#[test]
fn tensors_beyond_the_allocation_limit() {
    let limited = VulkanOptions {
        allocation_limit: Some(LIMIT),
        ..options()
    };
    let Some(device) = target(&limited) else {
        return;
    };
    if !device.info().features.contains(&"sparse binding") {
        let error = device
            .allocate(DType::U8, &[LIMIT as usize + 1])
            .unwrap_err();
        return assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    }
    let conv = "conv channels_first size=[3, 3] stride=[30, 30] dilation=[3, 3] \
                padding=[1:1, 1:1] groups=2";
    for check in [
        operator(
            conv,
            &["f32[s0, 16, 64, 40]", "literal f32[8, 8, 3, 3] seed=1"],
        ),
        operator("matmul", &["f16[s0, 300]", "literal f16[300, 256] seed=1"]),
        operator(
            conv,
            &["f32[s0, 14, 400, 35]", "literal f32[8, 7, 3, 3] seed=1"],
        ),
        operator(
            "conv channels_last size=[2, 2] stride=[6, 6]",
            &["f32[8, 6, 6, 192]", "literal f32[4, 2, 2, 192] seed=1"],
        ),
        operator("scan sum", &["i32[s0, 40000]"]),
        module(
            "%x = parameter \"x\" : f32[s0, 200, 300]
             %turned = transpose [0, 2, 1] %x
             %back = slice axis=1 start=299 length=300 step=-1 %turned
             %count = iota f32 60000*s0
             %counts = reshape [s0, 300, 200] %count
             %product = mul %back, %counts
             %weights = softmax %x
             %sums = reduce sum axes=[1] %weights
             return %product, %sums",
        ),
    ] {
        check.at(&[[2]]).with([limited.clone()]).run();
    }
}

#[test]
fn a_module_takes_little_more_than_its_weights_and_live_results() {
    if target(&options()).is_none() {
        return;
    }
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
    let (device, sizes) = (VulkanTarget::new(0, &options()).unwrap(), Sizes::default());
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
    if target(&options()).is_none() {
        return;
    }
    let negate = operator("neg", &["f32[s0, 256]"]);
    let device = VulkanTarget::new(0, &options()).unwrap();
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
    let Some(device) = target(&options()) else {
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
    if target(&large).is_none() {
        return;
    }
    let layer = module(
        "%x = parameter \"x\" : f32[128, 256]
         %up = literal f32[256, 1024] seed=1
         %down = literal f32[1024, 256] seed=2
         %wide = matmul %x, %up
         %y = matmul %wide, %down
         return %y",
    );
    let (device, sizes) = (VulkanTarget::new(0, &large).unwrap(), Sizes::default());
    let compiled = device.compile(&layer.module, &sizes).unwrap();
    let input = Data::Host(random(DType::F32, &[128, 256], 1));
    let bound = compiled.bind(&sizes).unwrap();
    bound.run(&[input], &[Destination::Host], None).unwrap();
    let memory = device.memory_use();
    assert!(memory.held - memory.weights <= memory.activations + memory.activations / 5);
}

#[test]
fn a_convolution_makes_no_copy_of_its_windows() {
    if target(&options()).is_none() {
        return;
    }
    let conv = operator(
        "conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=2",
        &["f32[1, 128, 128, 8]", "literal f32[8, 3, 3, 4] seed=1"],
    );
    let (device, sizes) = (VulkanTarget::new(0, &options()).unwrap(), Sizes::default());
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
