//! Broken models get an error of the right kind that says what is wrong and where.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use tachylite::ErrorKind::{self, InvalidInput, InvalidModel, Io, OutOfMemory, Unsupported};
use tachylite::{Model, Result, Session, Target, Tensor, Value, onnx};
use tachylite_tests::onnx_file::{
    BOOL, FLOAT, Message, STRING, external, graph, integers, model, node, tensor,
};
use tachylite_tests::{backend, only, seeds};

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: ErrorKind, message: &str) {
    let Err(error) = result else {
        panic!("accepted, instead of: {message}")
    };
    assert!(error.to_string().contains(message), "{error}");
    assert_eq!(error.kind(), kind, "{error}");
}

/// Runs a model that has no inputs.
fn run(model: impl Into<Vec<u8>>) -> Result<Vec<Tensor>> {
    let session = Session::new(Model::from_bytes(model)?, &only(&Target::cpu()))?;
    session.run_ordered(&[])?.to_tensors()
}

fn zeros(shape: &[i64]) -> Message {
    tensor(
        FLOAT,
        shape,
        vec![0; 4 * shape.iter().product::<i64>() as usize],
    )
}

/// A model of nodes that compute `y` from the constant `x`.
fn from_x(x: Message, nodes: impl IntoIterator<Item = Message>) -> Message {
    model(graph(nodes, "y").constant("x", x), 21)
}

fn negated(x: Message) -> Message {
    from_x(x, [node("Neg", "x", "y")])
}

#[test]
fn things_that_are_not_models_are_named() {
    let whole = Vec::from(negated(zeros(&[64])));
    for (bytes, message) in [
        (&b""[..], "the file is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00",
            "Git LFS pointer",
        ),
        (b"\n<!DOCTYPE html><html></html>", "an HTML or XML page"),
        (b"\xef\xbb\xbf<html></html>", "an HTML or XML page"),
        (b"PK\x03\x04archive", "a ZIP archive"),
        (&whole[..whole.len() / 2], "cut short"),
        (&whole[..2], "it has no graph"),
    ] {
        assert_refused(run(bytes), InvalidModel, message);
    }
}

#[test]
fn every_unsupported_operator_is_listed_at_once() {
    let branch = graph([node("Hidden", "x", "z")], "z");
    let nodes = [
        node("Novel", "x", "a"),
        node("com.example.Custom", "a", "b"),
        node("Novel", "b", "c"),
        node("If", "c", "y").subgraph("then_branch", branch),
    ];
    let message = "unsupported operators: Hidden, Novel, com.example.Custom";
    assert_refused(run(from_x(zeros(&[1]), nodes)), Unsupported, message);
    assert_refused(run(model(graph([], ""), 30)), Unsupported, "opset 30");
}

#[test]
fn values_are_defined_once_and_without_cycles() {
    for (nodes, message) in [
        (
            vec![node("Add", "x,y", "a"), node("Neg", "a", "y")],
            r#"Add "a": is part of a cycle"#,
        ),
        (
            vec![node("Add", "x,ghost", "y")],
            r#"Add "y": the value "ghost" is not defined"#,
        ),
        (
            vec![node("Neg", "x", "y"), node("Abs", "x", "y")],
            r#"Abs "y": the value "y" is defined twice"#,
        ),
        (vec![], r#"the output "y" is not defined"#),
        (
            vec![node("Add", "x", "y")],
            r#"Add "y": input 1 is missing"#,
        ),
    ] {
        assert_refused(run(from_x(zeros(&[1]), nodes)), InvalidModel, message);
    }
}

#[test]
fn data_must_fit_its_dims() {
    for (x, message) in [
        (
            tensor(FLOAT, &[2, 3], [0; 20]),
            "takes 24 bytes, but the data has 20",
        ),
        (tensor(FLOAT, &[-2, 3], []), "has a negative size"),
        (tensor(FLOAT, &[1 << 40, 1 << 40], []), "overflows"),
        (tensor(FLOAT, &[1 << 45], [0; 4]), "but the data has 4"),
        (
            tensor(22, &[5], [0; 2]),
            "takes 3 bytes, but the data has 2",
        ),
        (
            tensor(STRING, &[2], []),
            "holds 2 strings, but the data has 0",
        ),
    ] {
        assert_refused(
            run(negated(x.clone())),
            InvalidModel,
            r#"the initializer "x""#,
        );
        assert_refused(run(negated(x)), InvalidModel, message);
    }
}

#[test]
fn attributes_and_shapes_must_make_sense() {
    let conv = || node("Conv", "x,x", "y");
    for (node, message) in [
        (
            conv().ints("strides", &[0, 1]),
            r#"Conv "y": strides should be from 1"#,
        ),
        (conv().int("group", 3), "channels differ"),
        (
            node("GroupNormalization", "x,x,x", "y").int("num_groups", 3),
            "3 groups do not divide axis 1 of f32[4, 2, 3, 5]",
        ),
        (node("ConvTranspose", "x,x", "y"), "channels differ"),
        (conv().int("group", 0), "group must be positive"),
        (
            conv().text("group", "two"),
            "the attribute group is not an integer",
        ),
        (
            node("MatMul", "x,x", "y"),
            "inner sizes differ: f32[4, 2, 3, 5] x f32[4, 2, 3, 5]",
        ),
        (
            node("Transpose", "x", "y").ints("perm", &[0, 0, 1, 2]),
            "the axis 0 is repeated",
        ),
        (node("Softmax", "x", "y").int("axis", 4), "has no axis 4"),
    ] {
        assert_refused(
            run(from_x(zeros(&[4, 2, 3, 5]), [node])),
            InvalidModel,
            message,
        );
    }
}

#[test]
fn a_tensor_too_large_for_memory_is_an_error() {
    let filled = |count, last| {
        let nodes = [node("ConstantOfShape", "x", "all"), node(last, "all", "y")];
        run(from_x(integers(&[1], &[count]), nodes))
    };
    let message = r#"ConstantOfShape "all": f32[35184372088832] is beyond the limit"#;
    assert_refused(filled(1 << 45, "Neg"), OutOfMemory, message);
    // No memory would be asked for here, and the run would go on for hours.
    assert_refused(filled(1 << 45, "ArgMax"), OutOfMemory, message);
    let message = r#"17592186044416 bytes; the largest result is f32[4398046511104], of Neg "y""#;
    assert_refused(filled(1 << 42, "Neg"), OutOfMemory, message);
}

#[test]
fn nesting_is_bounded() {
    let nested = (0..500).fold(graph([node("Not", "x", "y")], "y"), |inner, _| {
        let branch = node("If", "x", "y").subgraph("then_branch", inner);
        graph([branch], "y")
    });
    let nested = model(nested.constant("x", tensor(BOOL, &[], [1])), 21);
    assert_refused(run(nested), Unsupported, "nested too deeply");

    let caller = || from_x(zeros(&[1]), [node("local.f0", "x", "y")]);
    let mutual = caller()
        .function("f0", [node("local.f1", "x", "y")])
        .function("f1", [node("local.f0", "x", "y")]);
    assert_refused(run(mutual), InvalidModel, "the function calls itself");

    let doubling = (0..40).fold(caller(), |model, level| {
        let callee = format!("local.f{}", level + 1);
        model.function(
            &format!("f{level}"),
            [node(&callee, "x", "a"), node(&callee, "a", "y")],
        )
    });
    assert_refused(
        run(doubling.function("f40", [node("Neg", "x", "y")])),
        Unsupported,
        "too many nodes",
    );
}

#[test]
fn external_data_must_be_there_and_in_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, [0; 8]).unwrap();
    fs::write(folder.join("weights"), [0; 8]).unwrap();
    let load = |location: &str, offset| {
        fs::write(
            folder.join("model.onnx"),
            negated(external(&[2], location, offset)),
        )
        .unwrap();
        Model::load(folder.join("model.onnx"))
    };
    load("weights", 0).unwrap();
    assert_refused(load("absent", 0), Io, "absent");
    for (text, message) in [
        ("version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("<!DOCTYPE html><html></html>", "is an HTML page"),
    ] {
        fs::write(folder.join("stub"), text).unwrap();
        assert_refused(load("stub", 0), InvalidModel, message);
    }
    assert_refused(load("weights", 4), InvalidModel, "is too short");
    assert_refused(load("weights", u64::MAX), InvalidModel, "is too short");
    assert_refused(
        load("../outside", 0),
        InvalidModel,
        "outside the model's folder",
    );
    assert_refused(
        load(outside.to_str().unwrap(), 0),
        InvalidModel,
        "outside the model's folder",
    );
    assert_refused(
        run(negated(external(&[2], "weights", 0))),
        InvalidInput,
        "loaded by its path",
    );
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
        assert_refused(load("link", 0), InvalidModel, "a link to a file outside");
    }
}

#[test]
fn a_wrong_input_is_described() {
    let negate = model(
        graph([node("Neg", "x", "y")], "y").input("x", FLOAT, &[-1, 2]),
        21,
    );
    let session = Session::new(Model::from_bytes(negate).unwrap(), &only(&Target::cpu())).unwrap();
    for (input, message) in [
        (
            Tensor::new([1, 3], [0.0_f32; 3]).unwrap().into(),
            "should be f32[?, 2], but is f32[1, 3]",
        ),
        (
            Tensor::from_strings([1, 2], ["a", "b"]).unwrap().into(),
            "but is string[1, 2]",
        ),
        (Value::Sequence(Vec::new()), "but is a sequence"),
    ] {
        assert_refused(session.run_ordered(&[input]), InvalidInput, message);
    }
}

/// A panic fails the test. So does a fault that the importer itself calls internal.
fn assert_survives(bytes: Vec<u8>, inputs: &[Value], what: impl Fn() -> String) -> bool {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        Model::from_bytes(bytes)?.to_text(inputs)
    }));
    match outcome.unwrap_or_else(|_| panic!("{} panics", what())) {
        Err(error) if error.kind() == ErrorKind::Internal => panic!("{}: {error}", what()),
        outcome => outcome.is_ok(),
    }
}

#[test]
fn corrupted_files_never_panic_on_cpu() {
    let mut accepted = 0;
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("cases")).unwrap() {
        let folder = entry.unwrap().path();
        let (path, data_set) = (folder.join("model.onnx"), folder.join("test_data_set_0"));
        let inputs =
            backend::read(&data_set, "input", Model::load(&path).unwrap().inputs()).unwrap();
        let original = fs::read(path).unwrap();
        for seed in seeds(100) {
            let (mut random, mut bytes) = (Rng::with_seed(seed), original.clone());
            // Nodes come first in a file, and weights after them.
            bytes[random.usize(..original.len().min(600))] ^= 1 << random.u8(..8);
            accepted += usize::from(assert_survives(bytes, &inputs, || {
                format!("{folder:?}, seed {seed}")
            }));
        }
    }
    assert!(
        accepted > 0,
        "no corrupted file got as far as its operators"
    );
}

const EDGES: [i64; 12] = [0, 1, 1, 1, 2, 2, 3, -1, -2, 1 << 40, i64::MAX, i64::MIN];
const NUMBER_ATTRIBUTES: &str = "axis batch_dims bits block_size blocksize group K k keepdims kv_num_heads \
    N num_groups num_heads p q_num_heads sampling_ratio size to transA dilation left_window_size";
const LIST_ATTRIBUTES: &str =
    "axes dilations kernel_shape output_shape pads perm pooled_shape shape strides";

/// Whether a node gets past the check of its schema, and so as far as its operator.
fn fits_schema(node: Message) -> bool {
    let graph = graph([node], "y").input("x", FLOAT, &[]);
    Model::from_bytes(model(graph, 21)).is_ok()
}

fn arbitrary_node(operator: &str, random: &mut Rng) -> Message {
    let edges = |random: &mut Rng, count| {
        Vec::from_iter((0..count).map(|_| EDGES[random.usize(..EDGES.len())]))
    };
    let takes = |name| fits_schema(node(operator, "", "y").int(name, 0));
    let fits = |count: &usize| fits_schema(node(operator, &"x,".repeat(*count), "y"));
    let count = (0..random.usize(2..10)).rfind(fits).unwrap_or(0);
    let names = Vec::from_iter((0..count).map(|position| format!("x{position}")));
    let outputs = ["y", "y,a", "y,a,b,c"][random.usize(..6).saturating_sub(3)];
    let mut only = node(operator, &names.join(","), outputs);
    for name in NUMBER_ATTRIBUTES.split_whitespace() {
        if random.bool() && takes(name) {
            only = only.int(name, edges(random, 1)[0]);
        }
    }
    for name in LIST_ATTRIBUTES.split_whitespace() {
        let count = random.usize(..12);
        if count < 5 && takes(name) {
            only = only.ints(name, &edges(random, count));
        }
    }
    let graph = names.iter().fold(graph([only], "y"), |graph, name| {
        let shape = Vec::from_iter(
            (0..random.usize(..5)).map(|_| [0, 1, 2, 2, 2, 2, 4][random.usize(..7)]),
        );
        let count = shape.iter().product::<i64>() as usize;
        graph.constant(
            name,
            match random.u8(..8) {
                0..4 => zeros(&shape),
                4 => tensor([2, BOOL, 17][random.usize(..3)], &shape, vec![1; count]),
                _ => integers(&shape, &edges(random, count)),
            },
        )
    });
    model(graph, random.i64(7..=29))
}

#[test]
fn arbitrary_operands_never_panic_on_cpu() {
    let mut accepted = 0;
    for (number, operator) in (0..).zip(onnx::operators()) {
        for seed in seeds(10) {
            let model = arbitrary_node(operator, &mut Rng::with_seed(seed << 16 | number));
            accepted += usize::from(assert_survives(model.into(), &[], || {
                format!("{operator}, seed {seed}")
            }));
        }
    }
    assert!(accepted > 100, "only {accepted} nodes were valid");
}
