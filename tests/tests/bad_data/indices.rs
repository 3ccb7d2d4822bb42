//! The gathers, scatters and integer divisions of ONNX and of the builder.

use tachylite::{DType, Extent, Model, Operator, Program, Result, Session, Tensor};
use tachylite_tests::onnx_file::{INT64, Message, graph, integers, model, node};
use tachylite_tests::run;

use crate::{assert_checks, assert_refuses, everywhere, ids};

/// A model of one node, whose inputs are `i64` tensors of the given ranks and any sizes.
fn single(node: Message, ranks: &[usize]) -> Model {
    let inputs = ["a", "b", "c"].into_iter().zip(ranks);
    let graph = inputs.fold(graph([node], "y"), |graph, (name, &rank)| {
        graph.input(name, INT64, &vec![-1; rank])
    });
    Model::from_bytes(model(graph, 24)).unwrap()
}

fn two_rows() -> Tensor {
    ids(&[2, 3], &[0, 1, 2, 10, 11, 12])
}

#[test]
fn gather() {
    let at = |indices: [i64; 3]| [two_rows(), ids(&[3], &indices)];
    let outside = |index| format!(r#"Gather "y": the index {index} is outside the range [-2, 1]"#);
    assert_checks(
        single(node("Gather", "a,b", "y"), &[2, 1]),
        &[
            (&at([1, 2, 0]), &outside(2)),
            (&at([1, 0, -3]), &outside(-3)),
            (&at([1 << 32, 0, 0]), &outside(1 << 32)),
            (&at([0, i64::MIN, 0]), &outside(i64::MIN)),
            (
                &[ids(&[0, 3], &[]), ids(&[1], &[0])],
                r#"Gather "y": the index 0 is outside an empty range"#,
            ),
        ],
        &at([1, -2, -1]),
        &ids(&[3, 3], &[10, 11, 12, 0, 1, 2, 10, 11, 12]),
    );
}

#[test]
fn gather_at_constant_and_at_counted_positions() {
    let nodes = [
        node("Range", "zero,b,one", "positions"),
        node("Gather", "table,positions", "counted"),
        node("Gather", "a,far", "fixed"),
        node("Concat", "counted,fixed", "y").int("axis", 0),
    ];
    let graph = (graph(nodes, "y")
        .input("a", INT64, &[-1])
        .input("b", INT64, &[]))
    .constant("zero", integers(&[], &[0]))
    .constant("one", integers(&[], &[1]))
    .constant("far", integers(&[2], &[0, 2]))
    .constant("table", integers(&[3], &[5, 6, 7]));
    let inputs = |length: usize, count| [ids(&[length], &[8, 0, 9][..length]), ids(&[], &[count])];
    assert_checks(
        Model::from_bytes(model(graph, 24)).unwrap(),
        &[
            (
                &inputs(3, 4),
                r#"Gather "counted": the index 3 is outside the range [-3, 2]"#,
            ),
            (
                &inputs(2, 3),
                r#"Gather "fixed": the index 2 is outside the range [-2, 1]"#,
            ),
        ],
        &inputs(3, 3),
        &ids(&[5], &[5, 6, 7, 8, 9]),
    );
}

#[test]
fn gather_elements_stays_in_its_row() {
    let at = |indices: [i64; 4]| [two_rows(), ids(&[2, 2], &indices)];
    assert_checks(
        single(node("GatherElements", "a,b", "y").int("axis", 1), &[2, 2]),
        &[
            (
                &at([0, 4, 0, 0]),
                r#"GatherElements "y": the index 4 is outside the range [-3, 2]"#,
            ),
            (
                &at([0, 0, -4, 0]),
                r#"GatherElements "y": the index -4 is outside the range [-3, 2]"#,
            ),
            (
                &[two_rows(), ids(&[3, 2], &[0; 6])],
                r#"GatherElements "y": the indices i64[3, 2] are longer than i64[2, 3] on axis 0"#,
            ),
        ],
        &at([2, -3, 0, -1]),
        &ids(&[2, 2], &[2, 0, 10, 12]),
    );
}

#[test]
fn gather_nd_checks_each_coordinate() {
    let at = |indices: [i64; 4]| [two_rows(), ids(&[2, 2], &indices)];
    assert_checks(
        single(node("GatherND", "a,b", "y"), &[2, 2]),
        &[
            (
                &at([0, 3, 0, 0]),
                r#"GatherND "y": the index 3 is outside the range [-3, 2]"#,
            ),
            (
                &at([0, 0, 2, 0]),
                r#"GatherND "y": the index 2 is outside the range [-2, 1]"#,
            ),
        ],
        &at([0, 2, -1, -2]),
        &ids(&[2], &[2, 11]),
    );
    assert_checks(
        single(node("GatherND", "a,b", "y").int("batch_dims", 1), &[2, 2]),
        &[(
            &[two_rows(), ids(&[3, 1], &[0; 3])],
            r#"GatherND "y": the batch axes of the indices i64[3, 1] and of i64[2, 3] differ"#,
        )],
        &[two_rows(), ids(&[2, 1], &[2, 1])],
        &ids(&[2], &[2, 11]),
    );
}

#[test]
fn scatters_stay_in_their_rows() {
    let at = |indices: [i64; 2]| [two_rows(), ids(&[2, 1], &indices), ids(&[2, 1], &[7, 8])];
    for (reduction, wanted) in [
        ("none", [0, 7, 2, 10, 11, 8]),
        ("add", [0, 8, 2, 10, 11, 20]),
    ] {
        let scatter = node("ScatterElements", "a,b,c", "y").int("axis", 1);
        assert_checks(
            single(scatter.text("reduction", reduction), &[2, 2, 2]),
            &[(
                &at([3, 0]),
                r#"ScatterElements "y": the index 3 is outside the range [-3, 2]"#,
            )],
            &at([1, -1]),
            &ids(&[2, 3], &wanted),
        );
    }
    let at = |point: [i64; 2]| [two_rows(), ids(&[1, 2], &point), ids(&[1], &[7])];
    assert_checks(
        single(node("ScatterND", "a,b,c", "y"), &[2, 2, 1]),
        &[
            (
                &at([0, 4]),
                r#"ScatterND "y": the index 4 is outside the range [-3, 2]"#,
            ),
            (
                &at([2, 0]),
                r#"ScatterND "y": the index 2 is outside the range [-2, 1]"#,
            ),
        ],
        &at([-1, 0]),
        &ids(&[2, 3], &[0, 1, 2, 7, 11, 12]),
    );
}

#[test]
fn an_update_must_fit_its_cache() {
    let at = |starts: [i64; 2]| [two_rows(), ids(&[2, 2], &[5, 6, 7, 8]), ids(&[2], &starts)];
    assert_checks(
        single(
            node("TensorScatter", "a,b,c", "y").int("axis", 1),
            &[2, 2, 1],
        ),
        &[(
            &at([2, 0]),
            r#"TensorScatter "y": the write index 2 is outside the range [0, 1]"#,
        )],
        &at([1, 0]),
        &ids(&[2, 3], &[0, 5, 6, 7, 8, 12]),
    );
}

#[test]
fn integers_do_not_divide_by_zero() {
    let by = |divisors: [i64; 2]| [ids(&[2], &[5, -6]), ids(&[2], &divisors)];
    for (node, name, wanted) in [
        (node("Div", "a,b", "y"), "Div", [2, -1]),
        (node("Mod", "a,b", "y"), "Mod", [1, 2]),
        (node("Mod", "a,b", "y").int("fmod", 1), "Mod", [1, -2]),
    ] {
        let message = format!(r#"{name} "y": the divisor is 0"#);
        assert_checks(
            single(node, &[1, 1]),
            &[(&by([0, 4]), &message)],
            &by([2, 4]),
            &ids(&[2], &wanted),
        );
    }
}

#[test]
fn an_integer_zero_has_no_negative_power() {
    let to_the = |exponents: [i64; 2]| [ids(&[2], &[0, -1]), ids(&[2], &exponents)];
    assert_checks(
        single(node("Pow", "a,b", "y"), &[1, 1]),
        &[(&to_the([-1, 2]), r#"Pow "y": the divisor is 0"#)],
        &to_the([2, -3]),
        &ids(&[2], &[0, -1]),
    );
}

#[test]
fn one_constant_index_is_named_as_it_was_given() {
    let graph = graph([node("Gather", "a,back", "y")], "y").input("a", INT64, &[-1]);
    let graph = graph.constant("back", integers(&[], &[-3]));
    assert_checks(
        Model::from_bytes(model(graph, 24)).unwrap(),
        &[(
            &[ids(&[2], &[5, 6])],
            r#"Gather "y": the index -3 is outside the range [-2, 1]"#,
        )],
        &[ids(&[3], &[5, 6, 7])],
        &ids(&[], &[5]),
    );
}

#[test]
fn a_size_does_not_divide_by_zero() {
    let nodes = [
        node("Shape", "a", "size"),
        node("Div", "size,b", "part"),
        node("Concat", "b,part", "shape").int("axis", 0),
        node("Reshape", "a,shape", "y"),
    ];
    let graph = graph(nodes, "y")
        .input("a", INT64, &[-1])
        .input("b", INT64, &[1]);
    let parts = |count| [ids(&[4], &[1, 2, 3, 4]), ids(&[1], &[count])];
    assert_checks(
        Model::from_bytes(model(graph, 24)).unwrap(),
        &[(&parts(0), r#"Reshape "y": Div "part": the divisor is 0"#)],
        &parts(2),
        &ids(&[2, 2], &[1, 2, 3, 4]),
    );
}

fn built(operator: Operator, dtypes: [DType; 2]) -> Result<Program> {
    let mut program = Program::new();
    let main = program.main();
    let a = program.add_parameter(main, "a", dtypes[0], &["n".into()])?;
    let b = program.add_parameter(main, "b", dtypes[1], &[Extent::from(2)])?;
    program.add_instruction(main, operator.named("it"), &[a, b])?;
    Ok(program)
}

#[test]
fn the_builder_checks_its_gathers() -> Result<()> {
    let at = |indices: [i32; 2]| {
        [
            Tensor::vector(vec![1.0_f32, 2.0, 3.0]),
            Tensor::vector(indices.to_vec()),
        ]
    };
    assert_checks(
        built(Operator::gather(0), [DType::F32, DType::I32])?,
        &[(
            &at([0, -4]),
            r#"gather "it": the index -4 is outside the range [-3, 2]"#,
        )],
        &at([2, -3]),
        &Tensor::vector(vec![3.0_f32, 1.0]),
    );
    Ok(())
}

#[test]
fn the_builder_checks_divisors_of_every_width() -> Result<()> {
    fn check<T: tachylite::Element + From<u8>>() -> Result<()> {
        let pair = |values: [u8; 2]| Tensor::vector(values.map(T::from).to_vec());
        for (operator, name, wanted) in [
            (Operator::div(), "div", [3, 1]),
            (Operator::rem(), "rem", [1, 2]),
        ] {
            let mut program = Program::new();
            let main = program.main();
            let mut parameter = |name| program.add_parameter(main, name, T::DTYPE, &[2.into()]);
            let inputs = [parameter("a")?, parameter("b")?];
            program.add_instruction(main, operator, &inputs)?;
            let bad = (
                &[pair([7, 6]), pair([2, 0])][..],
                &*format!("{name}: the divisor is 0"),
            );
            assert_checks(
                program,
                &[bad],
                &[pair([7, 6]), pair([2, 4])],
                &pair(wanted),
            );
        }
        Ok(())
    }
    check::<u8>()?;
    check::<i16>()?;
    check::<u32>()?;
    check::<u64>()
}

#[test]
fn a_branch_that_is_not_taken_does_not_fail() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let condition = program.add_parameter(main, "condition", DType::Bool, &[])?;
    let mut branch = |name, divisor: i32| {
        let module = program.add_module(name);
        let operands = [6, divisor].map(|value| program.add_literal(module, Tensor::scalar(value)));
        let operands = operands.into_iter().collect::<Result<Vec<_>>>()?;
        program
            .add_instruction(module, Operator::div(), &operands)
            .map(|_| module)
    };
    let branches = [branch("bad", 0)?, branch("good", 2)?];
    program.add_control(main, Operator::if_else(), &[condition], &branches)?;
    let model = Model::from(program);
    for options in everywhere() {
        let session = Session::new(&model, &options)?;
        assert_eq!(
            run(&session, &[Tensor::scalar(false)])?,
            [Tensor::scalar(3)]
        );
        assert_refuses(&session, &[Tensor::scalar(true)], "div: the divisor is 0");
    }
    Ok(())
}
