//! How much of its cache `GroupQueryAttention` sees.

use tachylite::Session;
use tachylite_tests::onnx_file::{node, open_model};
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
