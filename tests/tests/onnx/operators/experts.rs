//! `QMoE` keeps its experts in 4 bits, and refuses what it would misread. The peer tests have its
//! values.

use tachylite::{Model, Session, Tensor};
use tachylite_tests::onnx_file::{FLOAT, Message, graph, model, node, tensor};
use tachylite_tests::{only, oracle, run, targets, values};

const UINT8: i64 = 2;

/// Four experts of 64 to 128 to 64, with the bytes of each layer in the given shape.
fn experts(shapes: [[i64; 2]; 2], settings: fn(Message) -> Message) -> Model {
    let layer = node(
        "com.microsoft.QMoE",
        "x,router,up,up_scales,,down,down_scales",
        "y",
    );
    let mut graph =
        (graph([settings(layer)], "y").input("x", FLOAT, &[1, 64])).input("router", FLOAT, &[1, 4]);
    for ((name, columns), [outer, inner]) in [("up", 128), ("down", 64)].into_iter().zip(shapes) {
        let bytes = Vec::from_iter((0..4 * outer * inner).map(|byte| byte as u8));
        let scales = 0.5_f32.to_le_bytes().repeat(4 * columns as usize);
        graph = (graph.constant(name, tensor(UINT8, &[4, outer, inner], bytes))).constant(
            &format!("{name}_scales"),
            tensor(FLOAT, &[4, columns], scales),
        );
    }
    Model::from_bytes(model(graph, 21)).unwrap()
}

fn inputs() -> [Tensor; 2] {
    [
        super::tensor(&[1, 64], &[1.0_f32; 64]),
        super::tensor(&[1, 4], &[0.0_f32, 1.0, 3.0, 2.0]),
    ]
}

const RAW: [[i64; 2]; 2] = [[128, 32], [64, 64]];
const FOR_CUDA: [[i64; 2]; 2] = [[64, 64], [128, 32]];

#[test]
fn experts_stay_in_four_bits_and_only_the_chosen_are_read() {
    for target in targets() {
        for shapes in [RAW, FOR_CUDA] {
            let session = Session::new(experts(shapes, |layer| layer), &only(&target)).unwrap();
            let profile = session.profile(&values(&inputs())).unwrap();
            let layers = profile
                .iter()
                .filter(|kernel| kernel.name.contains("4-bit"));
            let bytes = Vec::from_iter(layers.map(|kernel| kernel.bytes));
            let one_expert = 64 * 128 / 2;
            assert_eq!(bytes.len(), 2, "{profile:?}");
            assert!(
                bytes
                    .iter()
                    .all(|read| (one_expert..2 * one_expert).contains(read))
            );
        }
    }
}

#[test]
fn forms_that_cannot_be_read_are_refused() {
    let refused = |shapes, settings, message: &str| {
        let session = Session::new(experts(shapes, settings), &oracle());
        let error = (session.and_then(|session| run(&session, &inputs()))).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    };
    refused(RAW, |layer| layer.int("expert_weight_bits", 3), "3 bits");
    refused(RAW, |layer| layer.text("quant_type", "fp8"), "fp8 is not");
    refused(
        RAW,
        |layer| layer.int("weights_prepacked", 2),
        "of 2 is not",
    );
    refused(RAW, |layer| layer.int("k", 5), "cannot choose 5");
    refused(RAW, |layer| layer.text("activation_type", "swiglu"), "fc3");
    refused(
        FOR_CUDA,
        |layer| layer.int("weights_prepacked", 0),
        "do not fit",
    );
    refused([[128, 0], [64, 64]], |layer| layer, "do not fit rows of 64");
    refused([[64, 32], [64, 64]], |layer| layer, "the scales");
}
