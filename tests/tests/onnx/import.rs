//! What the importer promises beyond single operators: where weights may be, how few plans a
//! model takes, and what random operators draw.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};

use tachylite::{Model, Session, Target, Tensor, Value, onnx};
use tachylite_tests::onnx_file::{
    BOOL, FLOAT, INT64, Message, STRING, external, graph, integers, model, node, tensor,
};
use tachylite_tests::{only, run, targets};

fn session(graph: Message, target: &Target) -> Session {
    Session::new(Model::from_bytes(model(graph, 21)).unwrap(), &only(target)).unwrap()
}

fn floats(outputs: &[Tensor]) -> &[f32] {
    outputs[0].as_slice().unwrap()
}

#[cfg(unix)]
#[test]
fn a_model_and_its_data_may_be_links_into_a_folder_of_blobs() {
    let cache = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (
        cache.path().join("blobs"),
        cache.path().join("snapshots/main"),
    );
    let negate =
        graph([node("Neg", "x", "y")], "y").constant("x", external(&[1], "model.onnx_data", 1));
    let data = [&[0][..], &2.5_f32.to_le_bytes()].concat();
    for (blob, name, bytes) in [
        ("1f", "model.onnx", model(negate, 21).into()),
        ("2e", "model.onnx_data", data),
    ] {
        fs::create_dir_all(&blobs)
            .and(fs::create_dir_all(&snapshot))
            .unwrap();
        fs::write(blobs.join(blob), bytes).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    let session = Session::new(
        Model::load(snapshot.join("model.onnx")).unwrap(),
        &only(&Target::cpu()),
    );
    assert_eq!(floats(&run(&session.unwrap(), &[]).unwrap()), [-2.5]);
}

#[test]
fn a_weight_may_be_larger_than_two_gibibytes() {
    const ROWS: i64 = (1 << 28) + 9;
    let folder = tempfile::tempdir().unwrap();
    // The file is sparse but for its last element.
    let mut data = File::create(folder.path().join("table")).unwrap();
    data.seek(SeekFrom::Start(8 * ROWS as u64 - 4)).unwrap();
    data.write_all(&7.0_f32.to_le_bytes()).unwrap();
    let look_up = graph([node("Gather", "table,rows", "y")], "y").input("rows", INT64, &[2]);
    let path = folder.path().join("model.onnx");
    fs::write(
        &path,
        model(
            look_up.constant("table", external(&[ROWS, 2], "table", 0)),
            21,
        ),
    )
    .unwrap();

    let session = Session::new(Model::load(path).unwrap(), &only(&Target::cpu())).unwrap();
    let rows = run(&session, &[Tensor::vector([0, ROWS - 1])]).unwrap();
    assert_eq!(floats(&rows), [0.0, 0.0, 0.0, 7.0]);
}

#[test]
fn a_size_is_inferred_beside_an_empty_axis() {
    let reshape = graph([node("Reshape", "x,shape", "y")], "y").input("x", FLOAT, &[-1, 6]);
    let session = session(
        reshape.constant("shape", integers(&[3], &[0, -1, 2])),
        &Target::cpu(),
    );
    let outputs = run(&session, &[Tensor::new([0, 6], [0.0_f32; 0]).unwrap()]).unwrap();
    assert_eq!(outputs[0].shape(), [0, 3, 2]);
}

#[test]
fn a_default_can_be_replaced() {
    let negate = graph([node("Neg", "x", "y")], "y").input("x", FLOAT, &[]);
    let negate = model(
        negate.constant("x", tensor(FLOAT, &[], 1.0_f32.to_le_bytes())),
        21,
    );
    let (model, options) = (Model::from_bytes(negate).unwrap(), only(&Target::cpu()));
    assert_eq!(model.defaults()[0].to_string(), "x: f32[]");
    assert_eq!(
        floats(&run(&Session::new(&model, &options).unwrap(), &[]).unwrap()),
        [-1.0]
    );
    let session = Session::new(model.without_default("x").unwrap(), &options).unwrap();
    assert_eq!(
        floats(&run(&session, &[Tensor::scalar(3.0_f32)]).unwrap()),
        [-3.0]
    );
    assert!(model.without_default("y").is_err());
}

/// The plans that it takes to run a graph on `f32[length, 1, 2]` for many lengths.
fn plans_for_many_lengths(graph: Message) -> u64 {
    let session = session(graph.input("x", FLOAT, &[-1, 1, 2]), &Target::cpu());
    for length in 2..80 {
        run(
            &session,
            &[Tensor::new([length, 1, 2], vec![1.0_f32; 2 * length]).unwrap()],
        )
        .unwrap();
    }
    session.statistics().plans_compiled
}

#[test]
fn one_plan_serves_a_recurrence_of_any_length() {
    let lstm = graph([node("LSTM", "x,w,w", "y").int("hidden_size", 2)], "y");
    assert_eq!(
        plans_for_many_lengths(lstm.constant("w", tensor(FLOAT, &[1, 8, 2], [0; 64]))),
        1
    );
}

#[test]
fn a_size_that_depends_on_data_is_a_symbol_of_the_next_stage() {
    assert_eq!(
        plans_for_many_lengths(graph([node("NonZero", "x", "y")], "y")),
        2
    );
}

#[test]
fn sizes_are_followed_through_floats() {
    let nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real").int("to", FLOAT),
        node("Div", "real,three", "thirds"),
        node("Ceil", "thirds", "rounded"),
        node("Cast", "rounded", "sizes").int("to", INT64),
        node("ConstantOfShape", "sizes", "y"),
    ];
    assert_eq!(
        plans_for_many_lengths(
            graph(nodes, "y").constant("three", tensor(FLOAT, &[], 3.0_f32.to_le_bytes()))
        ),
        1
    );
}

#[test]
fn one_plan_counts_in_floats_up_to_any_size() {
    let nodes = [
        node("Size", "x", "size"),
        node("Cast", "size", "limit").int("to", FLOAT),
        node("Range", "step,limit,step", "y"),
    ];
    let count = graph(nodes, "y").constant("step", tensor(FLOAT, &[], 1.5_f32.to_le_bytes()));
    assert_eq!(plans_for_many_lengths(count.clone()), 1);
    let session = session(count.input("x", FLOAT, &[-1]), &Target::cpu());
    for (size, expected) in [(6, &[1.5, 3.0, 4.5][..]), (7, &[1.5, 3.0, 4.5, 6.0])] {
        let outputs = run(&session, &[Tensor::vector(vec![0.0_f32; size])]).unwrap();
        assert_eq!(floats(&outputs), expected);
    }
}

#[test]
fn the_trips_of_a_growing_loop_share_their_plans() {
    let step = [
        node("Abs", "so_far", "read"),
        node("Concat", "x,read", "longer").int("axis", 0),
        node("Identity", "go", "again"),
    ];
    let body = graph(step, "again,longer")
        .input("trip", INT64, &[])
        .input("go", BOOL, &[])
        .input("so_far", FLOAT, &[-1]);
    let grow =
        graph([node("Loop", "trips,,x", "y").subgraph("body", body)], "y").input("x", FLOAT, &[2]);
    let session = session(
        grow.constant("trips", integers(&[], &[1000])),
        &Target::cpu(),
    );
    let outputs = run(&session, &[Tensor::vector([1.0_f32, 2.0])]).unwrap();
    assert_eq!(floats(&outputs), [1.0, 2.0].repeat(1001));
    assert!(
        session.statistics().plans_compiled <= 4,
        "{:?}",
        session.statistics()
    );
}

#[test]
fn random_numbers_have_their_distribution() {
    const COUNT: i64 = 40_000;
    let draw = |operator, output| node(operator, "", output).ints("shape", &[COUNT]);
    let nodes = [
        draw("RandomUniform", "uniform"),
        draw("RandomNormal", "normal"),
        node("RandomNormalLike", "normal", "other"),
        node("Mul", "normal,other", "product"),
        node("Bernoulli", "uniform", "coins"),
        node("Multinomial", "logits", "classes").int("sample_size", COUNT),
        node("Dropout", "uniform,,training", "dropped"),
    ];
    let logits = [0.0, 3.0_f32.ln()].map(f32::to_le_bytes).concat();
    let graph = graph(nodes, "uniform,normal,product,coins,classes,dropped")
        .constant("logits", tensor(FLOAT, &[1, 2], logits))
        .constant("training", tensor(BOOL, &[], [1]));
    let moments = [
        (0.5, 1.0 / 12.0),
        (0.0, 1.0),
        (0.0, 1.0),
        (0.5, 0.25),
        (0.75, 0.1875),
        (0.5, 5.0 / 12.0),
    ];
    for target in targets() {
        let seeded = Model::from_bytes(model(graph.clone(), 21)).unwrap();
        let session = Session::new(seeded.with_seed(1), &only(&target)).unwrap();
        let outputs = run(&session, &[]).unwrap();
        assert_eq!(outputs, run(&session, &[]).unwrap());
        for (draws, (mean, variance)) in outputs.iter().map(Tensor::to_f64_vec).zip(moments) {
            let moment = |power| {
                draws
                    .iter()
                    .map(|draw| (draw - mean).powi(power))
                    .sum::<f64>()
                    / COUNT as f64
            };
            assert!(
                moment(1).abs() < 4.0 * (variance / COUNT as f64).sqrt(),
                "{mean} is off by {}",
                moment(1)
            );
            assert!(
                (moment(2) / variance - 1.0).abs() < 0.05,
                "{} is not {variance}",
                moment(2)
            );
        }
    }
}

#[test]
fn only_nodes_without_a_seed_draw_anew_in_each_run() {
    let draw = |output| node("RandomUniform", "", output).ints("shape", &[8]);
    let body = graph(
        [node("Identity", "go", "again"), draw("noise")],
        "again,noise",
    )
    .input("trip", INT64, &[])
    .input("go", BOOL, &[]);
    let nodes = [
        draw("seeded").int("seed", 5),
        draw("plain"),
        node("Loop", "trips,,", "looped").subgraph("body", body),
        node("NonZero", "x", "places"),
        node("RandomUniformLike", "places", "later").int("dtype", FLOAT),
    ];
    let graph = graph(nodes, "seeded,plain,looped,later").input("x", FLOAT, &[4]);
    let graph = graph.constant("trips", integers(&[], &[100]));
    let session = session(graph, &Target::cpu());
    let draws = || run(&session, &[Tensor::vector([1.0_f32; 4])]).unwrap();
    let (first, plans) = (draws(), session.statistics().plans_compiled);
    let repeats = first.iter().zip(draws()).map(|(old, new)| *old == new);
    assert_eq!(Vec::from_iter(repeats), [true, false, false, false]);
    assert_eq!(session.statistics().plans_compiled, plans);
}

/// A few samples are compared with every class, and more are searched for.
#[test]
fn many_samples_of_a_multinomial_begin_as_a_few_do() {
    let draw = |count, output| {
        node("Multinomial", "x", output)
            .int("sample_size", count)
            .float("seed", 3.0)
    };
    let graph = graph([draw(8, "few"), draw(50, "many")], "few,many").input("x", FLOAT, &[1, -1]);
    let session = session(graph, &Target::cpu());
    for classes in [1, 2, 3, 7, 8, 9, 1000] {
        let logits = Vec::from_iter((0..classes).map(|class| (class % 3) as f32));
        let outputs = run(&session, &[Tensor::new([1, classes], logits).unwrap()]).unwrap();
        let [few, many] = [0, 1].map(|output| outputs[output].as_slice::<i32>().unwrap());
        assert_eq!(few, &many[..8], "{classes} classes");
    }
}

#[test]
fn an_input_may_be_called_seed() {
    let noise = graph([node("RandomNormalLike", "seed", "y")], "y").input("seed", FLOAT, &[2]);
    let session = session(noise, &Target::cpu());
    let outputs = session.run([("seed", Tensor::vector([0.0_f32; 2]))]);
    assert_eq!(outputs.unwrap().to_tensors().unwrap()[0].shape(), [2]);
}

#[test]
fn any_byte_but_zero_is_true() {
    let both = graph([node("Xor", "x,constant", "y")], "y").input("x", BOOL, &[3]);
    let both = both.constant("constant", tensor(BOOL, &[3], [0, 2, 255]));
    for target in targets() {
        let outputs = run(
            &session(both.clone(), &target),
            &[Tensor::vector([true; 3])],
        );
        assert_eq!(outputs.unwrap(), [Tensor::vector([true, false, false])]);
    }
}

#[test]
fn narrow_numbers_and_strings_survive_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("value.pb");
    for tensor in [
        Tensor::from_bytes(tachylite::DType::I4, [3], &[0xf8, 7, 0xff]).unwrap(),
        Tensor::from_bytes(tachylite::DType::F6E3M2, [5], &[63, 0, 33, 1, 42]).unwrap(),
        Tensor::from_strings([2, 1], ["", "été\0"]).unwrap(),
    ] {
        onnx::write_value(&path, "x", &Value::from(&tensor)).unwrap();
        assert_eq!(onnx::read_tensor(&path).unwrap(), ("x".to_owned(), tensor));
    }
}

#[test]
fn strings_are_moved_and_ordered_like_numbers() {
    let nodes = [
        node("Unique", "x", "distinct"),
        node("SplitToSequence", "distinct", "pieces"),
        node("SequenceErase", "pieces", "fewer"),
        node("ConcatFromSequence", "fewer", "pair").int("axis", 0),
        node("ScatterElements", "x,places,pair", "scattered"),
        node("OneHot", "places,depth,pair", "hot"),
    ];
    let graph = graph(nodes, "distinct,scattered,hot")
        .input("x", STRING, &[-1])
        .constant("places", integers(&[2], &[1, 0]))
        .constant("depth", integers(&[], &[2]));
    let strings =
        |shape: &[usize], text: &str| Tensor::from_strings(shape, text.split(' ')).unwrap();
    let outputs = run(&session(graph, &Target::cpu()), &[strings(&[4], "c b c a")]);
    let expected = [
        strings(&[3], "a b c"),
        strings(&[4], "b a c a"),
        strings(&[2, 2], "a b b a"),
    ];
    assert_eq!(outputs.unwrap(), expected);
}

#[test]
fn an_old_batch_normalization_trains_if_it_gives_statistics() {
    let normalize = node("BatchNormalization", "x,c,c,c,c", "y,mean,variance,a,b");
    let graph = graph([normalize], "a,b")
        .input("x", FLOAT, &[2, 1])
        .constant("c", tensor(FLOAT, &[1], [0; 4]));
    let model = Model::from_bytes(model(graph, 9)).unwrap();
    let session = Session::new(model, &only(&Target::cpu())).unwrap();
    let outputs = run(&session, &[Tensor::new([2, 1], [1.0_f32, 5.0]).unwrap()]);
    assert_eq!(
        outputs.unwrap(),
        [3.0_f32, 4.0].map(|x| Tensor::vector([x]))
    );
}
