//! A loop checks the data of the trips that it makes, and of no others.

use tachylite::{Model, Tensor};
use tachylite_tests::onnx_file::{BOOL, INT64, Message, graph, model, node};

use crate::{assert_checks, ids};

fn load(graph: Message, opset: i64) -> Model {
    Model::from_bytes(model(graph, opset)).unwrap()
}

fn scalar(value: i64) -> Tensor {
    ids(&[], &[value])
}

/// A body that takes the trip's number as `i` and the carried value as `v`.
fn body(nodes: impl IntoIterator<Item = Message>, outputs: &str) -> Message {
    graph(nodes, outputs)
        .input("i", INT64, &[])
        .input("go", BOOL, &[])
        .input("v", INT64, &[])
}

#[test]
fn a_loop_that_stacks_its_results_stops_at_its_limit() {
    let steps = [
        node("Gather", "x,i", "row"),
        node("Div", "row,v", "quotient"),
        node("Sub", "v,one", "w"),
    ];
    let repeat = node("Loop", "n,,start", "last,y").subgraph("body", body(steps, "go,w,quotient"));
    let inputs = ["n", "start", "one"].into_iter();
    let main = graph([repeat], "y").input("x", INT64, &[-1]);
    let main = inputs.fold(main, |main, name| main.input(name, INT64, &[]));
    // The row after the last is missing, and its divisor would be 0.
    let rows = Vec::from_iter((1..=19).rev().map(|divisor| 3 * divisor));
    let inputs = |n, start| [ids(&[19], &rows), scalar(n), scalar(start), scalar(1)];
    assert_checks(
        load(main, 21),
        &[
            (
                &inputs(20, 99),
                "Gather \"row\": the index 19 is outside the range [-19, 18]",
            ),
            (&inputs(19, 18), "Div \"quotient\": the divisor is 0"),
        ],
        &inputs(19, 19),
        &ids(&[19], &[3; 19]),
    );
}

#[test]
fn a_loop_that_makes_no_trip_checks_nothing() {
    let steps = [node("Gather", "x,at", "row"), node("Add", "v,row", "w")];
    let repeat = node("Loop", "n,,start", "y").subgraph("body", body(steps, "go,w"));
    let inputs = ["n", "start", "at"].into_iter();
    let main = graph([repeat], "y").input("x", INT64, &[-1]);
    let main = inputs.fold(main, |main, name| main.input(name, INT64, &[]));
    let inputs = |n| [ids(&[2], &[1, 2]), scalar(n), scalar(7), scalar(2)];
    let message = "Gather \"row\": the index 2 is outside the range [-2, 1]";
    assert_checks(
        load(main, 21),
        &[(&inputs(1), message)],
        &inputs(0),
        &scalar(7),
    );
}

#[test]
fn a_scan_does_not_check_its_padding() {
    let step = graph([node("Div", "v,x", "w")], "w")
        .input("v", INT64, &[])
        .input("x", INT64, &[]);
    let scan = node("Scan", "lengths,start,divisors", "y")
        .int("num_scan_inputs", 1)
        .subgraph("body", step);
    let main = graph([scan], "y")
        .input("lengths", INT64, &[2])
        .input("start", INT64, &[2])
        .input("divisors", INT64, &[2, 3]);
    let divisors = ids(&[2, 3], &[2, 0, 0, 2, 3, 5]);
    let inputs = |first| {
        [
            ids(&[2], &[first, 3]),
            ids(&[2], &[60; 2]),
            divisors.clone(),
        ]
    };
    assert_checks(
        load(main, 8),
        &[(&inputs(2), "Div \"w\": the divisor is 0")],
        &inputs(1),
        &ids(&[2], &[30, 2]),
    );
}
