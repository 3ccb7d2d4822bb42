//! Operators that the user supplies.

use std::sync::atomic::{AtomicI64, Ordering};

use tachylite::custom::{Attribute, Kernel, Operators, Type};
use tachylite::{
    DType, Error, ErrorKind, Extent, Model, Operator, Result, Session, Target, Tensor,
};
use tachylite_tests::onnx_file::{FLOAT, Message, graph, model, node};
use tachylite_tests::{only, run, targets};

/// A model of nodes that take the vectors `a` and `b`, and give `y`.
fn file(nodes: impl IntoIterator<Item = Message>) -> Message {
    let graph = graph(nodes, "y").input("a", FLOAT, &[-1]);
    model(graph.input("b", FLOAT, &[-1]), 18)
}

fn on_cpu(operators: &Operators, file: Message) -> Session {
    Session::new(operators.read(file).unwrap(), &only(&Target::cpu())).unwrap()
}

fn floats(session: &Session, a: &[f32], b: &[f32]) -> Result<Vec<f32>> {
    let outputs = run(session, &[Tensor::vector(a), Tensor::vector(b)])?;
    Ok(outputs[0].as_slice()?.to_vec())
}

/// `alpha * a + b`
fn axpy() -> Operators {
    Operators::new().function("my", "Axpy", |node, program, inputs| {
        let main = program.main();
        let alpha = Tensor::scalar(node.float("alpha")?.unwrap_or(1.0));
        let alpha = program.add_literal(main, alpha)?;
        let scaled = program.add_instruction(main, Operator::mul(), &[inputs[0], alpha])?;
        Ok(vec![program.add_instruction(
            main,
            Operator::add(),
            &[scaled, inputs[1]],
        )?])
    })
}

/// A kernel of two functions.
struct Plain(
    fn(&[Type]) -> Vec<Type>,
    fn(&[Tensor]) -> Result<Vec<Tensor>>,
);

impl Kernel for Plain {
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>> {
        Ok(self.0(inputs))
    }

    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.1(inputs)
    }
}

fn like_first(inputs: &[Type]) -> Vec<Type> {
    inputs[..1].to_vec()
}

#[test]
fn a_function_fuses_with_its_neighbours_on_every_target() {
    let nodes = [
        node("my.Axpy", "a,b", "sum").float("alpha", 2.0),
        node("Relu", "sum", "y"),
    ];
    let model = axpy().read(file(nodes)).unwrap();
    for target in targets() {
        let session = Session::new(&model, &only(&target)).unwrap();
        assert_eq!(
            floats(&session, &[1.0, -2.0], &[1.0, 1.0]).unwrap(),
            [3.0, 0.0]
        );
        // The file does not say that the two lengths are equal.
        assert_eq!(floats(&session, &[1.0; 3], &[0.0; 3]).unwrap(), [2.0; 3]);
        assert_eq!(session.statistics().plans_compiled, 1);
        session.check_lowering().unwrap();
        let error = floats(&session, &[1.0; 3], &[0.0; 2]).unwrap_err();
        assert!(error.to_string().contains("Axpy \"sum\""), "{error}");
    }
    let inputs = [[1.0_f32; 4]; 2].map(|elements| Tensor::vector(elements).into());
    let session = Session::new(&model, &only(&Target::cpu())).unwrap();
    assert_eq!(session.profile(&inputs).unwrap().len(), 1);
}

#[test]
fn a_function_that_needs_sizes_gets_them() {
    let operators = Operators::new().function("my", "FirstHalf", |_, program, inputs| {
        let [Extent::Fixed(length)] = program.type_of(inputs[0])?.1[..] else {
            return Err(Error::new(ErrorKind::Unsupported, "needs a length"));
        };
        let half = Operator::slice(0, 0..length / 2);
        Ok(vec![program.add_instruction(
            program.main(),
            half,
            inputs,
        )?])
    });
    let session = on_cpu(&operators, file([node("my.FirstHalf", "a", "y")]));
    for length in [4, 6] {
        assert_eq!(
            floats(&session, &vec![1.0; length], &[]).unwrap().len(),
            length / 2
        );
    }
}

#[test]
fn a_kernel_whose_shape_depends_on_data_needs_no_plan_for_each() {
    let operators = Operators::new().kernel("my", "Positives", |_| {
        Ok(Plain(
            |_| vec![Type::of_any_shape(DType::F32)],
            |inputs| {
                let kept = inputs[0].as_slice::<f32>()?.iter().filter(|&&x| x > 0.0);
                Ok(vec![Tensor::vector(Vec::from_iter(kept.copied()))])
            },
        ))
    });
    let nodes = [node("my.Positives", ",a", "kept"), node("Neg", "kept", "y")];
    let session = on_cpu(&operators, file(nodes));
    assert_eq!(
        floats(&session, &[1.0, -2.0, 3.0], &[]).unwrap(),
        [-1.0, -3.0]
    );
    let compiled = session.statistics().plans_compiled;
    assert_eq!(
        floats(&session, &[4.0, 5.0, 6.0], &[]).unwrap(),
        [-4.0, -5.0, -6.0]
    );
    assert_eq!(session.statistics().plans_compiled, compiled);
}

#[test]
fn each_node_has_its_own_kernel_which_runs_every_time() {
    struct Counter(AtomicI64);

    impl Kernel for Counter {
        fn infer(&self, _: &[Type]) -> Result<Vec<Type>> {
            Ok(vec![Type::new(DType::F32, [1.into()])])
        }

        fn run(&self, _: &[Tensor]) -> Result<Vec<Tensor>> {
            Ok(vec![Tensor::vector([
                self.0.fetch_add(1, Ordering::Relaxed) as f32,
            ])])
        }
    }

    let operators = Operators::new().kernel("my", "Count", |node| {
        assert_eq!(
            node.attributes["table"],
            Attribute::String(b"\xff\0".into())
        );
        Ok(Counter(node.int("start")?.unwrap_or(0).into()))
    });
    let count = |output| node("my.Count", "", output).text("table", b"\xff\0");
    let nodes = [
        count("low"),
        count("high").int("start", 10),
        node("Add", "low,high", "y"),
    ];
    let session = on_cpu(&operators, file(nodes));
    for sum in [10.0, 12.0] {
        assert_eq!(floats(&session, &[], &[]).unwrap(), [sum]);
    }
    let error = operators
        .read(file([count("y").float("start", 1.0)]))
        .unwrap_err();
    assert!(
        error.to_string().contains("\"start\" is not an integer"),
        "{error}"
    );
}

#[test]
fn a_failure_names_the_node_and_leaves_the_session_usable() {
    let operators = Operators::new().kernel("my", "Fussy", |_| {
        Ok(Plain(like_first, |inputs| match inputs[0].len() {
            2 => Err(Error::new(ErrorKind::InvalidInput, "two are too few")),
            3 => panic!("three are too many"),
            4 => Ok(vec![Tensor::scalar(0.0_f32)]),
            _ => Ok(inputs.to_vec()),
        }))
    });
    let session = on_cpu(&operators, file([node("my.Fussy", "a", "y")]));
    for (length, cause) in [(2, "too few"), (3, "too many"), (4, "not f32[4]")] {
        let error = floats(&session, &vec![0.0; length], &[])
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("Fussy \"y\"") && error.contains(cause),
            "{error}"
        );
    }
    assert_eq!(floats(&session, &[7.0; 5], &[]).unwrap(), [7.0; 5]);
}

#[test]
fn a_saved_model_names_its_operator_and_takes_whatever_is_given_for_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tachy");
    let session = on_cpu(&axpy(), file([node("my.Axpy", "a,b", "y")]));
    assert_eq!(
        floats(&session, &[1.0, 2.0], &[3.0, 4.0]).unwrap(),
        [4.0, 6.0]
    );
    session.save(&path).unwrap();

    let error = Model::load(&path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("my.Axpy"), "{error}");
    let other = Operators::new().function("my", "Axpy", |_, _, inputs| Ok(vec![inputs[1]]));
    let model = other.load(&path).unwrap();
    let session = Session::new(&model, &model.options()).unwrap();
    assert_eq!(
        floats(&session, &[1.0, 2.0], &[3.0, 4.0]).unwrap(),
        [3.0, 4.0]
    );
}
