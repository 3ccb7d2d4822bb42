use tachylite_cpu::{Cpu, Isa, Options};
use tachylite_ir::{ErrorKind, Sizes, Tensor};
use tachylite_target::{Data, Target};

use crate::harness::{check_at, cpu, parse, random_inputs, run};

const NETWORK: &str = r#"%x = parameter "x" : f32[s0, 200]
    %w = literal f32[200, 200] seed=1
    %hidden = matmul %x, %w
    %normal = normalize layer epsilon=1e-5 %hidden
    %scores = matmul %normal, %w
    %y = softmax %scores
    return %y"#;

#[test]
fn concurrent_runs_of_two_plans_give_the_same_bits() {
    let (module, target) = (parse(NETWORK), cpu(3, Options::default()));
    let executable = target.compile(&module, &Sizes(vec![9])).unwrap();
    let cases = [150, 9].map(|rows| {
        let sizes = Sizes(vec![rows]);
        let (bound, inputs) = (
            executable.bind(&sizes).unwrap(),
            random_inputs(&module, &sizes),
        );
        let alone = run(&*bound, &inputs);
        (bound, inputs, alone)
    });
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let cases = &cases;
            scope.spawn(move || {
                for turn in thread..thread + 20 {
                    let (bound, inputs, alone) = &cases[turn % 2];
                    assert_eq!(run(&**bound, inputs), *alone);
                }
            });
        }
    });
}

#[test]
fn kernels_whose_sizes_stay_are_right_beside_those_whose_sizes_change() {
    // Both products copy their left side into the arena first, unless they are empty.
    check_at(
        r#"%x = parameter "x" : f16[s0, 9]
        %other = parameter "other" : f16[s1, 9]
        %w = literal f16[9, 4] seed=1
        %y = matmul %x, %w
        %z = matmul %other, %w
        return %y, %z"#,
        &[[3, 5], [4, 5], [0, 5], [700, 5], [700, 2]],
    );
}

#[test]
fn inputs_of_another_shape_are_refused() {
    let sizes = Sizes(vec![2]);
    let executable = cpu(1, Options::default())
        .compile(&parse(NETWORK), &sizes)
        .unwrap();
    let bound = executable.bind(&sizes).unwrap();
    let short = Data::Host(Tensor::new([1, 200], [0.0_f32; 200]).unwrap());
    for inputs in [&[short][..], &[]] {
        assert_eq!(
            bound.run(inputs, &[], None).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
}

#[test]
fn sizes_at_which_a_slice_leaves_its_tensor_are_refused() {
    let module =
        parse(r#"%x = parameter "x" : f32[s0] %y = slice axis=0 start=2 length=4 %x return %y"#);
    let executable = cpu(1, Options::default())
        .compile(&module, &Sizes(vec![6]))
        .unwrap();
    assert!(executable.bind(&Sizes(vec![6])).is_ok());
    assert!(executable.bind(&Sizes(vec![5])).is_err());
}

#[test]
fn the_vector_width_chooses_the_kernels() {
    let widest = cpu(1, Options::default()).vector_width();
    let with_width = |width, isa| {
        Cpu::new(Options {
            vector_width: Some(width),
            isa,
            ..Options::default()
        })
    };
    for width in [1, 2, 4, 8, 16] {
        assert_eq!(
            with_width(width, None).unwrap().vector_width(),
            width.min(widest)
        );
    }
    assert_eq!(with_width(2, None).unwrap().isa(), Isa::Portable);
    for width in [0, 3, 32] {
        assert!(with_width(width, None).is_err());
    }
    assert!(with_width(2, Some(Isa::Avx2)).is_err());
}

#[test]
fn an_instruction_set_that_the_processor_lacks_is_refused() {
    let missing = [Isa::Neon, Isa::Avx2]
        .into_iter()
        .find(|isa| !Isa::detected().contains(isa));
    let error = Cpu::new(Options {
        isa: missing,
        ..Options::default()
    })
    .err()
    .unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[test]
fn a_window_too_large_for_a_table_is_declined() {
    let supports = |size: usize| {
        let module = parse(&format!(
            r#"%x = parameter "x" : f32[4]
            %y = window_reduce max size=[{size}] padding=[{size}:0] %x
            return %y"#
        ));
        let (pool, input) = (module.outputs()[0], module.parameters()[0]);
        cpu(1, Options::default()).supports(&module[pool].op, &[module.ty(input)])
    };
    assert!(supports(1000).is_ok());
    assert_eq!(
        supports(1 << 40).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}
