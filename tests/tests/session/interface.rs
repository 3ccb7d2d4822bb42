//! What a model tells its caller, and what a caller may leave out.

use tachylite::{DType, Model, Operator, Program, Session, Target, Tensor};
use tachylite_tests::only;
use tachylite_tests::onnx_file::{FLOAT, INT64, Message, graph, integers, model, node};

fn on_cpu(graph: Message) -> Session {
    let model = Model::from_bytes(model(graph, 18)).unwrap();
    Session::new(model, &only(&Target::cpu())).unwrap()
}

#[test]
fn metadata_may_hold_any_bytes() {
    let graph = graph([node("Neg", "x", "y")], "y").input("x", FLOAT, &[2]);
    let file = model(graph, 18)
        .property("names", "{0: 'café'}")
        .property("legacy", b"caf\xe9");
    let metadata = Model::from_bytes(file).unwrap().metadata().unwrap();
    assert_eq!(metadata.properties["names"], "{0: 'café'}");
    assert_eq!(metadata.properties["legacy"], "caf\u{fffd}");
    assert_eq!((metadata.version, &*metadata.graph_name), (None, ""));
}

#[test]
fn shapes_are_inferred_where_they_hold_at_any_size() {
    let nodes = [
        node("Transpose", "x", "turned"),
        node("Shape", "x", "sizes"),
        node("Slice", "x,zero,five", "first_five"),
        node("Slice", "x,late,end", "tail"),
    ];
    let graph = graph(nodes, "turned,sizes,first_five,tail")
        .constant("late", integers(&[1], &[400]))
        .constant("end", integers(&[1], &[i64::MAX]))
        .input("x", FLOAT, &[-1, 3])
        .constant("zero", integers(&[1], &[0]))
        .constant("five", integers(&[1], &[5]));
    let session = on_cpu(graph);
    assert_eq!(
        Vec::from_iter(session.inferred_outputs().iter().map(ToString::to_string)),
        [
            "turned: f32[3, ?]",
            "sizes: i64[2]",
            "first_five: f32[?, 3]",
            "tail: f32[?, 3]"
        ]
    );
}

#[test]
fn one_element_passes_for_a_scalar_and_keeps_its_axes() {
    let session = on_cpu(graph([node("Neg", "x", "y")], "y").input("x", FLOAT, &[]));
    let outputs = session.run([("x", Tensor::vector([2.0_f32]))]).unwrap();
    assert_eq!(outputs[0].as_tensor().unwrap(), &Tensor::vector([-2.0_f32]));
    let error = (session.run([("x", Tensor::vector([1.0_f32, 2.0]))])).unwrap_err();
    assert!(error.to_string().contains("should be f32[]"), "{error}");
}

#[test]
fn outputs_that_are_not_asked_for_are_not_computed() {
    let nodes = [
        node("Neg", "x", "negated"),
        node("Gather", "x,index", "picked"),
        node("Abs", "x", "size"),
    ];
    let graph = graph(nodes, "negated,picked,size")
        .input("x", FLOAT, &[-1])
        .input("index", INT64, &[]);
    let session = on_cpu(graph);
    // The index is out of range, so a run that gathers fails.
    let inputs = [
        ("x", Tensor::vector([1.0_f32, -2.0])),
        ("index", Tensor::scalar(7_i64)),
    ];
    for names in [&["size", "negated", "size"][..], &["negated", "size"]] {
        let outputs = session.run_for(inputs.clone(), names).unwrap();
        assert!(outputs.names().eq(names.iter().copied()));
        let elements = |name| outputs.get(name).unwrap().as_slice::<f32>().unwrap();
        assert_eq!(elements("negated"), [-1.0, 2.0]);
        assert_eq!(elements("size"), [1.0, 2.0]);
    }
    assert_eq!(session.plans().len(), 1);
    for names in [&["picked"][..], &["nothing"], &[]] {
        assert!(session.run_for(inputs.clone(), names).is_err());
    }
}

#[test]
fn a_program_gives_some_of_its_outputs() -> tachylite::Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let x = program.add_parameter(main, "x", DType::F32, &[])?;
    let negated = program.add_instruction(main, Operator::neg(), &[x])?;
    program.add_return(main, &[x, negated])?;
    let session = Session::new(program, &only(&Target::cpu()))?;
    let outputs = session.run_for([("x", Tensor::scalar(2.0_f32))], ["output_1"])?;
    assert_eq!(outputs.to_tensors()?, [Tensor::scalar(-2.0_f32)]);
    Ok(())
}
