//! What the `Target` trait promises of binding, of runs and of buffers.

use std::thread;

use itertools::iproduct;
use tachylite_ir::{Argument, DType, ErrorKind, Sizes};
use tachylite_kernel_tests::{
    Case, Runner, Tolerance, Tuning, VULKAN, module, on_every_target, operator, random, run_on_host,
};
use tachylite_target::{Data, Destination};

on_every_target!(
    kernels_whose_sizes_stay_are_right_beside_those_whose_sizes_change,
    concurrent_runs_of_two_bindings_give_the_same_bits,
    buffers_start_as_zeros_and_hold_what_is_written,
    a_buffer_that_is_rewritten_gives_new_results_and_the_same_bits,
    threads_share_a_module_at_any_sizes_and_with_data_anywhere,
    inputs_of_another_type_are_refused,
    sizes_at_which_a_slice_leaves_its_tensor_are_refused,
    tensors_beyond_the_allocation_limit,
);

/// A GPU runs the first matmul with split-K, and so has scratch memory to get wrong.
fn deep_layers() -> Case {
    module(
        r#"%x = parameter "x" : f32[s0, 2000]
        %first = literal f32[2000, 16] seed=1
        %second = literal f32[16, 8] seed=2
        %hidden = matmul %x, %first
        %normal = normalize rms epsilon=1e-5 %hidden
        %y = matmul %normal, %second
        return %y"#,
    )
}

fn network() -> Case {
    module(
        r#"%x = parameter "x" : f32[s0, 200]
        %w = literal f32[200, 200] seed=1
        %hidden = matmul %x, %w
        %normal = normalize layer epsilon=1e-5 %hidden
        %scores = matmul %normal, %w
        %y = softmax %scores
        return %y"#,
    )
}

fn kernels_whose_sizes_stay_are_right_beside_those_whose_sizes_change(on: &Runner) {
    // On the CPU both matmuls copy their left side into the arena first, unless they are empty.
    module(
        r#"%x = parameter "x" : f16[s0, 9]
        %other = parameter "other" : f16[s1, 9]
        %w = literal f16[9, 4] seed=1
        %y = matmul %x, %w
        %z = matmul %other, %w
        return %y, %z"#,
    )
    .at(&[[3, 5], [4, 5], [0, 5], [700, 5], [700, 2]])
    .sweep(on);
}

fn concurrent_runs_of_two_bindings_give_the_same_bits(on: &Runner) {
    let (network, target) = (network(), on.instance());
    let executable = target.compile(&network.module, &Sizes(vec![9])).unwrap();
    let bindings = [150, 9].map(|rows| {
        let sizes = Sizes(vec![rows]);
        let (bound, inputs) = (executable.bind(&sizes).unwrap(), network.inputs(&sizes));
        let alone = run_on_host(&*bound, &inputs).unwrap();
        (bound, inputs, alone)
    });
    let turns = if on.is_software_gpu() { 2 } else { 20 };
    thread::scope(|scope| {
        for thread in 0..8 {
            let bindings = bindings.iter().cycle().skip(thread);
            scope.spawn(move || {
                for (bound, inputs, alone) in bindings.take(turns) {
                    assert!(run_on_host(&**bound, inputs).unwrap() == *alone);
                }
            });
        }
    });
}

fn buffers_start_as_zeros_and_hold_what_is_written(on: &Runner) {
    let target = on.instance();
    let allocator = target.allocator().unwrap();
    for length in [0, 3, 5_000_001] {
        let tensor = random(DType::U8, &[length], 1);
        assert!(allocator.upload(&tensor).unwrap().contents().unwrap() == tensor);
        let zeros = allocator.allocate(DType::U8, &[length]).unwrap();
        assert!(zeros.contents().unwrap().as_bytes() == vec![0; length]);
    }
    let too_large = allocator.allocate(DType::F32, &[1 << 50]).unwrap_err();
    assert_eq!(too_large.kind(), ErrorKind::OutOfMemory);
}

fn a_buffer_that_is_rewritten_gives_new_results_and_the_same_bits(on: &Runner) {
    let (target, sizes) = (on.instance(), Sizes(vec![3]));
    let executable = target.compile(&deep_layers().module, &sizes).unwrap();
    let (bound, allocator) = (
        executable.bind(&sizes).unwrap(),
        target.allocator().unwrap(),
    );
    let input = allocator.allocate(DType::F32, &[3, 2000]).unwrap();
    let output = allocator.allocate(DType::F32, &[3, 8]).unwrap();
    let (inputs, outputs) = ([Data::Device(input.clone())], [Destination::Into(output)]);
    let [first, second, third] = [1, 2, 1].map(|seed| {
        input.write(&random(DType::F32, &[3, 2000], seed)).unwrap();
        bound.run(&inputs, &outputs, None).unwrap()[0]
            .contents()
            .unwrap()
    });
    assert!(first == third && first != second);
}

fn threads_share_a_module_at_any_sizes_and_with_data_anywhere(on: &Runner) {
    let (module, target) = (deep_layers().module, on.instance());
    let executable = target.compile(&module, &Sizes(vec![5])).unwrap();
    let bindings = [5, 8, 7].map(|rows| (rows, executable.bind(&Sizes(vec![rows])).unwrap()));
    let run_all = |seed: u64| {
        let places = iproduct!([false, true], [false, true], 0..2);
        for ((rows, bound), (uploads, downloads, turn)) in iproduct!(&bindings, places) {
            let input = random(DType::F32, &[*rows as usize, 2000], seed + turn);
            let inputs = std::slice::from_ref(&input);
            let expected = tachylite_ref::run(&module, inputs, &Sizes(vec![*rows])).unwrap();
            let input = match uploads {
                true => Data::Device(target.allocator().unwrap().upload(&input).unwrap()),
                false => Data::Host(input),
            };
            let destination = match downloads {
                true => Destination::Host,
                false => Destination::Resident,
            };
            let output = bound.run(&[input], &[destination], None).unwrap().remove(0);
            let is_on_host = downloads || target.device().is_none();
            assert_eq!(matches!(output, Data::Host(_)), is_on_host);
            let output = output.contents().unwrap();
            Tolerance::OfLargest.compare(&output, &expected[0]).unwrap();
        }
    };
    thread::scope(|scope| {
        for seed in [10, 20, 30] {
            scope.spawn(move || run_all(seed));
        }
    });
}

fn inputs_of_another_type_are_refused(on: &Runner) {
    let (target, sizes) = (on.instance(), Sizes::default());
    let executable = target.compile(&operator("neg", &["f32[4]"]).module, &sizes);
    let bound = executable.unwrap().bind(&sizes).unwrap();
    for inputs in [
        vec![],
        vec![Data::Host(random(DType::F32, &[3], 1))],
        vec![Data::Device(
            target
                .allocator()
                .unwrap()
                .allocate(DType::F16, &[4])
                .unwrap(),
        )],
    ] {
        let error = bound.run(&inputs, &[Destination::Host], None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

fn sizes_at_which_a_slice_leaves_its_tensor_are_refused(on: &Runner) {
    let slice = operator("slice axis=0 start=2 length=4", &["f32[s0]"]);
    let executable = on
        .instance()
        .compile(&slice.module, &Sizes(vec![6]))
        .unwrap();
    assert!(executable.bind(&Sizes(vec![6])).is_ok());
    assert!(executable.bind(&Sizes(vec![5])).is_err());
}

fn tensors_beyond_the_allocation_limit(on: &Runner) {
    const LIMIT: usize = 128 << 10;
    let limited = Tuning {
        allocation_limit: Some(LIMIT as u64),
        ..Tuning::default()
    };
    if on.name() == VULKAN && !on.has_feature("sparse binding") {
        let target = on.configurations(&[limited]).remove(0).target;
        let error = target
            .allocator()
            .unwrap()
            .allocate(DType::U8, &[LIMIT + 1])
            .unwrap_err();
        return assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    }
    let sparse = "conv channels_first size=[3, 3] stride=[30, 30] dilation=[3, 3] \
        padding=[1:1, 1:1] groups=2";
    let strided = "conv channels_last size=[2, 2] stride=[6, 6]";
    for case in [
        operator(
            sparse,
            &["f32[s0, 16, 64, 40]", "literal f32[8, 8, 3, 3] seed=1"],
        ),
        operator(
            sparse,
            &["f32[s0, 14, 400, 35]", "literal f32[8, 7, 3, 3] seed=1"],
        ),
        operator(
            strided,
            &["f32[8, 6, 6, 192]", "literal f32[4, 2, 2, 192] seed=1"],
        ),
        operator("matmul", &["f16[s0, 300]", "literal f16[300, 256] seed=1"]),
        operator("scan sum", &["i32[s0, 40000]"]),
        module(
            r#"%x = parameter "x" : f32[s0, 200, 300]
            %turned = transpose [0, 2, 1] %x
            %back = slice axis=1 start=299 length=300 step=-1 %turned
            %count = iota f32 60000*s0
            %counts = reshape [s0, 300, 200] %count
            %scaled = mul %back, %counts
            %weights = softmax %x
            %sums = reduce sum axes=[1] %weights
            return %scaled, %sums"#,
        ),
    ] {
        case.at(&[[2]]).with([limited]).check(on);
    }
}
