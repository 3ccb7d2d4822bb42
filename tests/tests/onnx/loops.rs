//! Long loops and long sequences: their results, and that their plans and work do not outgrow them.

use tachylite::{Model, Options, Precision, Session, Target, Tensor, Value};
use tachylite_tests::onnx_file::{BOOL, FLOAT, INT64, Message, graph, integers, model, node};
use tachylite_tests::{only, oracle, targets};

const WIDTH: usize = 4;

/// `[rows, WIDTH]`. Row `i` has `i % 5` positive elements, and then zeros.
fn rows(count: usize) -> Vec<Vec<f32>> {
    let element = |row: usize, column| {
        if column < row % 5 {
            (row + column) as f32
        } else {
            0.0
        }
    };
    Vec::from_iter(
        (0..count).map(|row| Vec::from_iter((0..WIDTH).map(|column| element(row, column)))),
    )
}

fn matrix(rows: &[Vec<f32>]) -> Value {
    Tensor::new([rows.len(), WIDTH], rows.concat())
        .unwrap()
        .into()
}

fn vector(elements: Vec<f32>) -> Value {
    Tensor::vector(elements).into()
}

fn sequence(members: impl IntoIterator<Item = Vec<f32>>) -> Value {
    Value::Sequence(members.into_iter().map(vector).collect())
}

fn positives(row: &[f32]) -> Vec<f32> {
    row.iter().copied().filter(|&x| x > 0.0).collect()
}

/// A loop over the rows of `x`, which carries `old` from `start` to `new` and `last`, and scans `row` into
/// `scanned`. It is ended by its limit, or else by a computed condition.
fn walk(is_counted: bool, start: Message, steps: Vec<Message>) -> Vec<Message> {
    let head = [
        node("Gather", "x,trip", "row"),
        node("Add", "trip,one", "next"),
        node("Less", "next,count", "has_more"),
        node("Gather", "row,zero", "first"),
        node("Equal", "first,first", "is_number"),
        match is_counted {
            true => node("Identity", "go", "again"),
            false => node("And", "has_more,is_number", "again"),
        },
    ];
    let body = graph(head.into_iter().chain(steps), "again,new,row");
    let body = (body.input("trip", INT64, &[]).input("go", BOOL, &[])).untyped_input("old");
    let inputs = if is_counted {
        "count,,start"
    } else {
        ",,start"
    };
    vec![
        node("Shape", "x", "shape"),
        node("Gather", "shape,zero", "count"),
        start,
        node("Loop", inputs, "last,scanned").subgraph("body", body),
    ]
}

fn appending(is_counted: bool, steps: Vec<Message>) -> Vec<Message> {
    walk(is_counted, node("SequenceEmpty", "", "start"), steps)
}

/// Steps that append the positive elements of the row, whose number is a graph break.
fn append_positives() -> Vec<Message> {
    vec![
        node("Cast", "row", "keep").int("to", BOOL),
        node("Compress", "row,keep", "kept"),
        node("SequenceInsert", "old,kept", "new"),
    ]
}

fn with_inputs(graph: Message) -> Model {
    let graph = graph.input("x", FLOAT, &[-1, WIDTH as i64]);
    let graph = (graph.constant("zero", integers(&[], &[0]))).constant("one", integers(&[], &[1]));
    Model::from_bytes(model(graph, 21)).unwrap()
}

fn output(session: &Session, x: Value) -> Value {
    session.run([("x", x)]).unwrap().into_iter().next().unwrap()
}

fn tensors(value: &Value) -> Vec<Tensor> {
    match value {
        Value::Sequence(members) => members.iter().flat_map(tensors).collect(),
        tensor => vec![tensor.to_tensor().unwrap()],
    }
}

/// Checks the results everywhere, and that on the CPU more trips take no more plans.
#[track_caller]
fn check(graph: Message, most_plans: u64, expected: impl Fn(&[Vec<f32>]) -> Value) {
    let model = with_inputs(graph);
    let plans_after = |options: &Options, counts: &[usize]| {
        let session = Session::new(&model, options).unwrap();
        for rows in counts.iter().map(|&count| rows(count)) {
            let given = output(&session, matrix(&rows));
            assert_eq!(
                tensors(&given),
                tensors(&expected(&rows)),
                "{} rows",
                rows.len()
            );
        }
        session.statistics().plans_compiled
    };
    let cpu = only(&Target::cpu());
    let plans = plans_after(&cpu, &[16, 17, 300]);
    assert!(plans <= most_plans, "{plans} plans");
    plans_after(&oracle(), &[2, 3, 20]);
    plans_after(&cpu.clone().optimize(false), &[20]);
    plans_after(&cpu.precision(Precision::F16), &[20]);
    for target in targets().iter().skip(1) {
        plans_after(&only(target), &[20]);
    }
}

#[test]
fn a_loop_with_a_computed_condition_scans_in_a_few_plans() {
    let nodes = walk(
        false,
        node("Identity", "zero", "start"),
        vec![node("Identity", "old", "new")],
    );
    check(graph(nodes, "scanned"), 3, matrix);
}

#[test]
fn a_loop_appends_to_a_sequence_in_a_few_plans() {
    let twice = || {
        vec![
            node("SequenceInsert", "old,row", "longer"),
            node("SequenceInsert", "longer,row", "new"),
        ]
    };
    for (is_counted, plans) in [(true, 1), (false, 3)] {
        let model = graph(appending(is_counted, twice()), "").sequence_output("last");
        check(model, plans, |rows| {
            sequence(rows.iter().flat_map(|row| [row.clone(), row.clone()]))
        });
    }
}

#[test]
fn a_loop_appends_members_of_different_shapes() {
    let nodes = appending(true, append_positives());
    check(
        graph(nodes.clone(), "").sequence_output("last"),
        17,
        |rows| sequence(rows.iter().map(|row| positives(row))),
    );
    let then = |node| graph(nodes.iter().cloned().chain([node]), "y");
    check(
        then(node("ConcatFromSequence", "last", "y").int("axis", -1)),
        17,
        |rows| vector(positives(&rows.concat())),
    );
    check(
        then(node("SequenceAt", "last,back", "y")).constant("back", integers(&[], &[-2])),
        17,
        |rows| vector(positives(&rows[rows.len() - 2])),
    );
}

#[test]
fn a_loop_appends_in_a_branch() {
    let branches = node("If", "is_kept", "new")
        .subgraph(
            "then_branch",
            graph([node("SequenceInsert", "old,row", "longer")], "longer"),
        )
        .subgraph(
            "else_branch",
            graph([node("Identity", "old", "same")], "same"),
        );
    let steps = vec![node("Cast", "first", "is_kept").int("to", BOOL), branches];
    let mut nodes = appending(false, steps);
    nodes.push(
        node("ConcatFromSequence", "last", "y")
            .int("axis", 1)
            .int("new_axis", 1),
    );
    check(graph(nodes, "y"), 16, |rows| {
        let kept = Vec::from_iter(rows.iter().filter(|row| row[0] > 0.0));
        let columns = (0..WIDTH).flat_map(|column| kept.iter().map(move |row| row[column]));
        Tensor::new([WIDTH, kept.len()], Vec::from_iter(columns))
            .unwrap()
            .into()
    });
}

#[test]
fn a_loop_may_read_the_sequence_that_it_appends_to() {
    let steps = vec![
        node("SequenceInsert", "old,row", "longer"),
        node("SequenceAt", "longer,trip", "earlier"),
        node("SequenceInsert", "longer,earlier", "new"),
    ];
    check(
        graph(appending(true, steps), "").sequence_output("last"),
        7,
        |rows| {
            let mut members = Vec::new();
            for (trip, row) in rows.iter().enumerate() {
                members.push(row.clone());
                members.push(members[trip].clone());
            }
            sequence(members)
        },
    );
}

#[test]
fn a_loop_appends_to_a_tensor_in_a_few_plans() {
    for (is_counted, plans) in [(true, 1), (false, 3)] {
        let grow = node("Concat", "old,row", "new").int("axis", -1);
        let nodes = walk(is_counted, node("Gather", "x,one", "start"), vec![grow]);
        check(graph(nodes, "last"), plans, |rows| {
            vector([rows[1].clone(), rows.concat()].concat())
        });
    }
}

#[test]
fn a_loop_prepends_to_a_tensor_in_a_few_plans() {
    for (is_counted, plans) in [(true, 1), (false, 3)] {
        let grow = node("Concat", "row,old", "new").int("axis", -1);
        let nodes = walk(is_counted, node("Gather", "x,one", "start"), vec![grow]);
        check(graph(nodes, "last"), plans, |rows| {
            vector(
                rows.iter()
                    .rev()
                    .chain([&rows[1]])
                    .flatten()
                    .copied()
                    .collect(),
            )
        });
    }
}

#[test]
fn a_value_that_grows_otherwise_takes_a_few_plans() {
    let prepending = |is_counted| {
        let steps = vec![
            node("Abs", "old", "read"),
            node("Concat", "row,read", "new").int("axis", 0),
        ];
        walk(is_counted, node("Gather", "x,one", "start"), steps)
    };
    check(graph(prepending(false), "scanned"), 5, matrix);
    let model = with_inputs(graph(prepending(true), "last"));
    let session = Session::new(&model, &only(&Target::cpu())).unwrap();
    for rows in (130..150).map(rows) {
        let expected = vector(
            rows.iter()
                .rev()
                .chain([&rows[1]])
                .flatten()
                .copied()
                .collect(),
        );
        assert_eq!(
            tensors(&output(&session, matrix(&rows))),
            tensors(&expected)
        );
    }
    let plans = session.statistics().plans_compiled;
    assert!(plans <= 6, "{plans} plans");
}

#[test]
fn a_loop_in_stages_moves_each_result_a_few_times() {
    let model =
        with_inputs(graph(appending(true, append_positives()), "scanned").sequence_output("last"));
    let session = Session::new(&model, &only(&Target::cpu())).unwrap();
    let traffic = |count| {
        let kernels = session.profile(&[matrix(&rows(count))]).unwrap();
        kernels.iter().map(|kernel| kernel.bytes).sum::<u64>()
    };
    let (short, long) = (traffic(100), traffic(400));
    assert!(long < 6 * short, "{short} bytes, and then {long}");
}

#[test]
fn one_plan_serves_long_sequences_of_any_length() {
    let negate = graph([node("Neg", "member", "negated")], "negated").input("member", FLOAT, &[-1]);
    let nodes = [
        node("SequenceMap", "x", "mapped").subgraph("body", negate),
        node("ConcatFromSequence", "mapped", "joined").int("axis", 0),
        node("SplitToSequence", "joined,width", "pieces"),
        node("SequenceLength", "pieces", "length"),
        node("Sub", "length,width", "position"),
        node("SequenceAt", "x,position", "chosen"),
        node("SequenceInsert", "pieces,chosen", "y"),
    ];
    let graph = graph(nodes, "")
        .sequence_input("x", FLOAT, &[WIDTH as i64])
        .sequence_output("y");
    let model = Model::from_bytes(model(
        graph.constant("width", integers(&[], &[WIDTH as i64])),
        21,
    ))
    .unwrap();
    let session = Session::new(&model, &only(&Target::cpu())).unwrap();
    for rows in (20..60).map(rows) {
        let negated = rows
            .iter()
            .map(|row| Vec::from_iter(row.iter().map(|x| -x)));
        let expected = sequence(negated.chain([rows[rows.len() - WIDTH].clone()]));
        assert_eq!(
            tensors(&output(&session, sequence(rows))),
            tensors(&expected)
        );
    }
    assert_eq!(session.statistics().plans_compiled, 1);
}
