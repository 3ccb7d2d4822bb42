//! How much of its cache `GroupQueryAttention` sees.

use tachylite::compare::{Tolerance, ordered};
use tachylite::{Model, Session, Target};
use tachylite_tests::onnx_file::{FLOAT, INT64, graph, model, node, open_model};
use tachylite_tests::{only, run, targets};

use super::tensor;

/// With every key 0, the result is the mean of the values that are seen.
#[test]
fn one_session_follows_a_mask_with_and_without_zeros() {
    const INT32: i64 = 6;
    let nodes = [
        node("Constant", "", "one").int("value_int", 1),
        node("ReduceSum", "e", "count"),
        node("Sub", "count,one", "wide_last"),
        node("Cast", "wide_last", "last").int("to", INT32),
        node("Size", "e", "wide_total"),
        node("Cast", "wide_total", "total").int("to", INT32),
        node(
            "com.microsoft.GroupQueryAttention",
            "a,a,b,c,d,last,total",
            "y",
        )
        .int("num_heads", 1)
        .int("kv_num_heads", 1),
    ];
    let inputs = |past: [f32; 3], mask: [i64; 4]| {
        let keys = past.map(|value| value * 0.0);
        let new = |number: f32| tensor(&[1; 3], &[number]);
        [
            new(0.0),
            new(9.0),
            tensor(&[1, 1, 3, 1], &keys),
            tensor(&[1, 1, 3, 1], &past),
            tensor(&[1, 4], &mask),
        ]
    };
    let model = open_model(nodes, 21, &inputs([0.0; 3], [1; 4]));
    for target in targets() {
        let session = Session::new(&model, &only(&target)).unwrap();
        for (past, mask, mean) in [
            ([1.0, 2.0, 4.0], [1; 4], 4.0_f32),
            ([1.0, f32::NAN, f32::NAN], [1, 1, 0, 0], 5.0),
            ([f32::NAN; 3], [1, 0, 0, 0], 9.0),
            ([1.0, 2.0, 8.0], [1; 4], 5.0),
        ] {
            let outputs = run(&session, &inputs(past, mask)).unwrap();
            assert_eq!(outputs, [tensor(&[1; 3], &[mean])], "{target}");
        }
        assert_eq!(session.statistics().plans_compiled, 2);
    }
}

/// The values are the positions, so each result is the mean of the positions in its window of 3. The
/// total length is the largest sum of the mask, as in models that are built for graph capture.
#[test]
fn a_sliding_cache_follows_a_sequence_from_any_capacity() {
    const INT32: i64 = 6;
    let nodes = [
        node("Cast", "e", "mask").int("to", INT32),
        node("Constant", "", "axes").ints("value_ints", &[1]),
        node("ReduceSum", "mask,axes", "count").int("keepdims", 0),
        node("Cast", "axes", "one").int("to", INT32),
        node("Sub", "count,one", "last"),
        node("ReduceMax", "count", "total").int("keepdims", 0),
        node(
            "com.microsoft.GroupQueryAttention",
            "a,a,b,c,c,last,total",
            "y,keys,values",
        )
        .int("num_heads", 1)
        .int("kv_num_heads", 1)
        .int("local_window_size", 3)
        .int("sliding_window_cache", 1),
    ];
    let graph = (graph(nodes, "y,values").input("a", FLOAT, &[1, -1, 1]))
        .input("b", FLOAT, &[1, -1, 1])
        .input("c", FLOAT, &[1, 1, -1, 1])
        .input("e", INT64, &[1, -1]);
    let model = Model::from_bytes(model(graph, 21)).unwrap();
    let session = Session::new(&model, &only(&Target::cpu())).unwrap();
    for (capacity, last_capacity) in [(0, 3), (3, 3), (5, 5)] {
        let mut cache = tensor(&[1, 1, capacity, 1], &vec![f32::NAN; capacity]);
        let mut position = 0;
        for new in [2, 1, 1, 1, 1, 7, 1, 1, 2, 1] {
            let positions = Vec::from_iter((position..position + new).map(|place| place as f32));
            position += new;
            let inputs = [
                tensor(&[1, new, 1], &vec![0.0_f32; new]),
                tensor(&[1, new, 1], &positions),
                cache,
                tensor(&[1, position], &vec![1_i64; position]),
            ];
            let outputs = run(&session, &inputs).unwrap();
            let means = positions.iter().map(|last| last - last.min(2.0) / 2.0);
            let means = tensor(&[1, new, 1], &Vec::from_iter(means));
            ordered(&outputs[0], &means, Tolerance::new(1e-5, 0.0)).unwrap();
            cache = outputs[1].clone();
        }
        assert_eq!(cache.shape()[2], last_capacity);
    }
}
