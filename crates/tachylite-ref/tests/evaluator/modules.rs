//! Control operators, kernels, lazy constants and the target.

use tachylite_ir::{
    Argument, Constant, DType, ErrorKind, Module, Op, ScalarOp, Shape, Sizes, Tensor,
};
use tachylite_ref::{Reference, evaluate, materialize};
use tachylite_target::{Data, Destination, Target};

use crate::check::{check, run};

#[test]
fn control_operators() {
    let results = run(r#"
        module step {
          %trip = parameter "trip" : i64[]
          %sum = parameter "sum" : i64[]
          %bound = parameter "bound" : i64[]
          %next = add %sum, %trip
          %go = less %next, %bound
          return %go, %next
        }
        module same { %x = parameter "x" : i64[] return %x }
        module negated { %x = parameter "x" : i64[] %y = neg %x return %y }
        module three { %x = parameter "x" : i64[3] %y = literal i64[] {3} return %y }
        module two { %x = parameter "x" : i64[2] %y = literal i64[] {2} return %y }
        module main {
          %yes = literal bool[] {true}
          %no = literal bool[] {false}
          %four = literal i64[] {4}
          %many = literal i64[] {100}
          %vector = iota i64 s0
          %0 = loop @step %four, %yes, %four, %many
          %1 = loop @step %many, %yes, %four, %many
          %2 = loop @step %many, %no, %four, %many
          %3 = if then=@same else=@negated %no, %four
          %4 = select_module [@three, @two] results=[i64[]] %vector
          %5 = run_on_target 7 @negated %many
          %limited = get_tuple_elem 0 %0
          %stopped = get_tuple_elem 0 %1
          %skipped = get_tuple_elem 0 %2
          %branch = get_tuple_elem 0 %3
          %selected = get_tuple_elem 0 %4
          %placed = get_tuple_elem 0 %5
          return %limited, %stopped, %skipped, %branch, %selected, %placed
        }"#);
    assert_eq!(
        results.unwrap(),
        [10_i64, 109, 4, -4, 2, -100].map(Tensor::scalar)
    );
}

#[test]
fn a_kernel_loads_and_stores_through_its_layouts() {
    let kernel = "
        %x = literal f32[6] {1, 2, 3, 4, 5, 6}
        %k = fused %x over [2, 2] {
          operand [2, 2, 2] {
            $0 = load %x [2:-2, 2:0, 2:1] offset=4
            $1 = neg $0
          }
          reduce sum axes=[2]
          $sums = anchor f32
          $index = index f32 [2:0, 2:100]
          $both = add $sums, $index
          store $both [2:1, 2:2]
          store $sums shape=[4]
        }";
    check(
        &format!("{kernel} %r = get_tuple_elem 0 %k"),
        "f32[2, 2] {-11, -7, 89, 93}",
    );
    check(
        &format!("{kernel} %r = get_tuple_elem 1 %k"),
        "f32[4] {-11, -11, -7, -7}",
    );
}

#[test]
fn misfits_at_actual_sizes_are_errors() {
    let cases = [
        (
            "slice axis=0 start=s0 length=1 %x",
            "%1 = slice: 1 positions from 2 by 1 leave axis 0 of f32[2]",
        ),
        ("iota f32 s1 - 1", "%1 = iota: f32[-1] has a negative size"),
        ("iota f32 s7", "%1 = iota: no input gives the size s7"),
        (
            "fused %x over [2] { $0 = load %x offset=s0 store $0 }",
            "%1 = fused: an access to the elements 2..=3 leaves f32[2]",
        ),
    ];
    for (instruction, message) in cases {
        let text =
            format!("module m {{ %x = literal f32[2] {{1, 2}} %r = {instruction} return %r }}");
        assert_eq!(run(&text).unwrap_err().to_string(), message);
    }
}

#[test]
fn too_large_a_result_is_an_error() {
    let huge = Op::Broadcast(Shape::new([1_i64 << 48]));
    let error = evaluate(&huge, &[Tensor::vector([0.0])], &Sizes::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);

    let text = r#"module m {
        %x = literal f32[1] {0} %r = broadcast [281474976710656] %x from Expand "all" return %r
    }"#;
    assert_eq!(
        run(text).unwrap_err().to_string(),
        r#"Expand "all": too little memory for f32[281474976710656]"#
    );
}

#[test]
fn a_view_of_ever_more_views_can_be_dropped() {
    let reshape = Op::Reshape(Shape::new([2]));
    let view = |last: Vec<_>, _| evaluate(&reshape, &last, &Sizes::default()).unwrap();
    let first = vec![Tensor::vector([1, 2])];
    assert_eq!((0..100_000).fold(first.clone(), view), first);
}

/// The sizes cross tiles and blocks unevenly.
#[test]
fn a_lazy_constant_reads_misaligned_weights() {
    let (rows, columns) = (37, 70);
    let elements = (0..rows * columns).flat_map(|index| (index as f32).to_le_bytes());
    let bytes = bytes::Bytes::from_iter([0].into_iter().chain(elements)).slice(1..);
    let weights = Constant::from_shared(DType::F32, vec![rows, columns], bytes).unwrap();
    let scales = Tensor::new([1, rows], Vec::from_iter((0..rows).map(|row| row as f32))).unwrap();
    let lazy = |op: Op, inputs: &[Constant]| Constant::lazy(op, inputs.to_vec()).unwrap();
    let transposed = lazy(Op::Transpose(vec![1, 0]), &[weights]);
    let scales = lazy(Op::Broadcast(Shape::new([columns, rows])), &[scales.into()]);
    let scaled = lazy(ScalarOp::Mul.into(), &[transposed, scales]);

    let element = |index: usize| ((index % rows * columns + index / rows) * (index % rows)) as f32;
    let expected = Tensor::new(
        [columns, rows],
        Vec::from_iter((0..rows * columns).map(element)),
    );
    assert_eq!(materialize(&scaled).unwrap(), expected.unwrap());
}

#[test]
fn a_step_that_a_lazy_constant_shares_runs_once() {
    let double = |half: Constant| Constant::lazy(ScalarOp::Add.into(), vec![half; 2]).unwrap();
    let power = (0..62).fold(Tensor::scalar(1_i64).into(), |half, _| double(half));
    assert_eq!(materialize(&power).unwrap(), Tensor::scalar(1_i64 << 62));
}

#[test]
fn the_target_runs_at_the_sizes_it_is_bound_to() {
    let text = r#"module m { %x = parameter "x" : i32[s0] %r = neg %x from Neg "flip" return %r }"#;
    let module: Module = text.parse().unwrap();
    let executable = Reference.compile(&module, &Sizes(vec![9])).unwrap();
    let bound = executable.bind(&Sizes(vec![2])).unwrap();
    let inputs = [Data::Host(Tensor::vector([1, -2]))];
    let outputs = bound.run(&inputs, &[Destination::Host], None).unwrap();
    assert_eq!(outputs[0].contents().unwrap(), Tensor::vector([-1, 2]));
    assert_eq!(bound.profile(&inputs).unwrap()[0].origin, "Neg \"flip\"");

    let error = bound
        .run(
            &[Data::Host(Tensor::vector([1]))],
            &[Destination::Host],
            None,
        )
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "the parameter \"x\" is i32[2], but gets i32[1]"
    );
}
