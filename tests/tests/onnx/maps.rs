//! Maps as inputs and outputs.

use tachylite::{Container, DType, ErrorKind, Map, Model, Session, Target, Tensor, Value, onnx};
use tachylite_tests::only;
use tachylite_tests::onnx_file::{BOOL, FLOAT, INT64, Message, STRING, graph, model, node};

fn open(graph: Message) -> Session {
    let model = Model::from_bytes(model(graph, 17)).unwrap();
    Session::new(model, &only(&Target::cpu())).unwrap()
}

fn words(words: &[&str]) -> Tensor {
    Tensor::from_strings([words.len()], words).unwrap()
}

fn named(keys: &[&str], values: &[f32]) -> Map {
    Map::new(words(keys), Tensor::vector(values)).unwrap()
}

fn maps(sequence: &Value) -> Vec<&Map> {
    let Value::Sequence(members) = sequence else {
        panic!("{sequence:?} is not a sequence");
    };
    Vec::from_iter(members.iter().map(|member| member.as_map().unwrap()))
}

fn zip(output: &str) -> Message {
    node("ai.onnx.ml.ZipMap", "x", output).texts("classlabels_strings", &["dog", "cat"])
}

#[test]
fn a_map_is_sorted_and_keeps_the_first_of_equal_keys() {
    let map = Map::new(Tensor::vector([5_i64, -1, 5]), words(&["a", "b", "c"])).unwrap();
    assert_eq!(*map.keys(), Tensor::vector([-1_i64, 5]));
    assert_eq!(*map.values(), words(&["b", "a"]));
    assert!(Map::new(Tensor::vector([1.0_f32]), words(&["a"])).is_err());
    assert!(Map::new(words(&["a"]), words(&["a", "b"])).is_err());
}

#[test]
fn batches_of_maps_share_a_plan_and_their_keys_on_cpu() {
    let session = open(
        graph([zip("y")], "")
            .input("x", FLOAT, &[-1, 2])
            .maps_output("y", STRING),
    );
    let port = &session.model().outputs()[0];
    assert_eq!(port.to_string(), "y: sequence of map from string to f32");
    assert_eq!(
        port.containers(),
        [Container::Sequence, Container::Map(DType::String)]
    );
    let run = |rows: usize| {
        let scores = Vec::from_iter((0..2 * rows).map(|score| score as f32));
        session
            .run([("x", Tensor::new([rows, 2], scores).unwrap())])
            .unwrap()
    };
    for rows in [2, 3, 100_000] {
        let outputs = run(rows);
        let (maps, last) = (maps(&outputs[0]), 2.0 * rows as f32 - 1.0);
        assert_eq!(maps.len(), rows);
        assert_eq!(*maps[rows - 1], named(&["cat", "dog"], &[last, last - 1.0]));
        assert!(std::ptr::eq(maps[0].keys(), maps[rows - 1].keys()));
    }
    assert_eq!(session.statistics().plans_compiled, 1);
    assert!(maps(&run(0)[0]).is_empty());
}

#[test]
fn maps_pass_through_branches_and_sequences_on_cpu() {
    let last_row = [
        node("SequenceErase", "rows", "first"),
        node("SequenceInsert", "first,m", "both"),
    ];
    let nodes = [
        zip("rows"),
        // A computed condition is a graph break, which the maps have to cross.
        node("Not", "keep", "edit"),
        node("If", "edit", "y")
            .subgraph("then_branch", graph(last_row, "both"))
            .subgraph(
                "else_branch",
                graph([node("Identity", "rows", "same")], "same"),
            ),
    ];
    let graph = graph(nodes, "y")
        .input("x", FLOAT, &[-1, 2])
        .input("keep", BOOL, &[]);
    let session = open(graph.map_input("m", STRING, FLOAT));
    let scores = Tensor::new([2, 2], [1.0_f32, 2.0, 3.0, 4.0]).unwrap();
    let [first, second] = [[1.0, 2.0], [3.0, 4.0]].map(|row| named(&["dog", "cat"], &row));
    let other = named(&["emu"], &[9.0]);
    for (keep, last) in [(true, &second), (false, &other)] {
        let inputs = [
            (&scores).into(),
            Tensor::scalar(keep).into(),
            other.clone().into(),
        ];
        assert_eq!(
            maps(&session.run_ordered(&inputs).unwrap()[0]),
            [&first, last]
        );
    }
}

#[test]
fn new_keys_need_no_new_plan_on_cpu() {
    let vectorizer =
        node("ai.onnx.ml.DictVectorizer", "m", "y").texts("string_vocabulary", &["c", "a", "b"]);
    let session = open(graph([vectorizer], "y").map_input("m", STRING, FLOAT));
    let features = |map: Map| {
        session.run([("m", map)]).unwrap()[0]
            .as_slice::<f32>()
            .unwrap()
            .to_vec()
    };
    assert_eq!(features(named(&["a", "c"], &[1.0, 2.0])), [2.0, 1.0, 0.0]);
    assert_eq!(
        features(named(&["x", "b", "y"], &[1.0, 2.0, 3.0])),
        [0.0, 0.0, 2.0]
    );
    assert_eq!(session.statistics().plans_compiled, 1);
    assert_eq!(features(named(&[], &[])), [0.0; 3]);
}

/// onnxruntime's Python package cannot be given such a map, so no peer test has one.
#[test]
fn strings_as_values_become_features_on_cpu() {
    let map = Map::new(Tensor::vector([2_i64, 0]), words(&["-7", "1.5"])).unwrap();
    let cast = |to| node("ai.onnx.ml.CastMap", "m", "y").text("cast_to", to);
    let sparse = |to| cast(to).text("map_form", "SPARSE").int("max_map", 3);
    let vectorizer = node("ai.onnx.ml.DictVectorizer", "m", "y").ints("int64_vocabulary", &[2, 5]);
    for (node, wanted) in [
        (cast("TO_FLOAT"), Tensor::vector([1.5_f32, -7.0])),
        (sparse("TO_INT64"), Tensor::vector([1_i64, 0, -7])),
        (cast("TO_STRING"), words(&["1.5", "-7"])),
        (vectorizer, words(&["-7", ""])),
    ] {
        let session = open(graph([node], "y").map_input("m", INT64, STRING));
        let outputs = session.run([("m", map.clone())]).unwrap();
        assert_eq!(
            outputs.to_tensors().unwrap(),
            [wanted.reshape([1, wanted.len()]).unwrap()]
        );
    }
}

#[test]
fn a_map_that_does_not_fit_is_refused_on_cpu() {
    let cast = node("ai.onnx.ml.CastMap", "m", "y").text("map_form", "SPARSE");
    let session = open(graph([cast], "y").map_input("m", INT64, FLOAT));
    let one = |key: i64, value| Value::from(Map::new(Tensor::vector([key]), value).unwrap());
    for (input, message) in [
        (
            named(&["a"], &[1.0]).into(),
            "its keys: should hold i64, not string",
        ),
        (
            one(0, Tensor::vector([1.0_f64])),
            "its values: should hold f32, not f64",
        ),
        (one(-1, Tensor::vector([1.0_f32])), "the key -1 is"),
        (Tensor::scalar(1.0_f32).into(), "should be a map"),
    ] {
        let error = session.run_ordered(&[input]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn maps_survive_a_file_on_cpu() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("map.pb");
    let numbered = |keys: &[i64], values| Map::new(Tensor::vector(keys), words(values)).unwrap();
    for (key, value, map) in [
        (STRING, FLOAT, named(&["é", ""], &[1.5, -2.0])),
        (INT64, STRING, numbered(&[3, -4], &["a", "b"])),
        (INT64, STRING, numbered(&[], &[])),
    ] {
        let session = open(graph([], "m").map_input("m", key, value));
        let outputs = session.run([("m", map.clone())]).unwrap();
        onnx::write_value(&path, "m", &outputs[0]).unwrap();
        let read = onnx::read_value(&path, &session.model().inputs()[0]).unwrap();
        assert_eq!(*read.as_map().unwrap(), map);
    }
}
