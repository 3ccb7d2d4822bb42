//! What the CPU target accepts and refuses. Its kernels are tested in `tests/kernels`.

use tachylite_cpu::{Cpu, Isa, Options};
use tachylite_ir::{ErrorKind, Sizes};
use tachylite_kernel_tests::cpu::open;
use tachylite_kernel_tests::{module, operator, run_on_host};
use tachylite_target::Target;

#[test]
fn the_vector_width_chooses_the_kernels() {
    let widest = open(1, Options::default()).vector_width();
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
        let pool = format!("window_reduce max size=[{size}] padding=[{size}:0]");
        let module = operator(&pool, &["f32[4]"]).module;
        let (pool, input) = (module.outputs()[0], module.parameters()[0]);
        open(1, Options::default()).supports(&module[pool].op, &[module.ty(input)])
    };
    assert!(supports(1000).is_ok());
    assert_eq!(
        supports(1 << 40).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}

#[test]
fn a_result_beyond_any_memory_is_refused_without_planning_its_bands() {
    let padding = 1_u64 << 45;
    let case = module(&format!(
        r#"%x0 = parameter "x0" : f32[1, 4, 8]
        %x1 = parameter "x1" : f32[1, 4, 8]
        %w = literal f32[2, 1, 8] seed=1
        %x = mul %x0, %x1
        %y = conv channels_last size=[1] padding=[0:{padding}] %x, %w
        return %y"#
    ));
    let (target, sizes) = (open(1, Options::default()), Sizes::default());
    let bound = target.compile(&case.module, &sizes).unwrap().bind(&sizes);
    let output = bound.and_then(|bound| run_on_host(&*bound, &case.inputs(&sizes)));
    assert_eq!(output.unwrap_err().kind(), ErrorKind::OutOfMemory);
}
