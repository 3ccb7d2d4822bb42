//! Inputs and attributes are obeyed or refused, and never passed over.

use tachylite::{ErrorKind, Model, Session, Target, Tensor, onnx};
use tachylite_tests::onnx_file::{FLOAT, Message, graph, model, node, open_model};
use tachylite_tests::{only, prepared, run};

use super::{assert_model_gives, tensor};

fn refusal_to_load(node: Message) -> Option<String> {
    let graph = graph([node], "y").input("x", FLOAT, &[]);
    let error = Model::from_bytes(model(graph, 21)).err()?;
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    Some(error.to_string())
}

#[test]
fn every_operator_takes_what_its_schemas_list_and_no_more() {
    let Some(folder) = prepared("TACHYLITE_NODE_TESTS", "the schemas of the operators") else {
        return;
    };
    let schemas = std::fs::read_to_string(folder.join("schemas.tsv")).unwrap();
    let (mut refused, mut lenient) = (Vec::new(), Vec::new());
    for operator in onnx::operators() {
        let row = (schemas.lines()).find_map(|row| row.strip_prefix(operator)?.strip_prefix('\t'));
        let (inputs, attributes) = row.and_then(|row| row.split_once('\t')).expect(operator);
        if let Ok(most) = inputs.parse() {
            let with_inputs = |count| refusal_to_load(node(operator, &"x,".repeat(count), "y"));
            assert_eq!(with_inputs(most), None);
            let refusal = with_inputs(most + 1).expect(operator);
            assert!(refusal.ends_with(&format!("input {most} is not supported")));
        }
        let takes = |name| refusal_to_load(node(operator, "", "y").int(name, 0)).is_none();
        let unknown = attributes.split_whitespace().filter(|name| !takes(name));
        refused.extend(unknown.map(|name| format!("{operator} {name}")));
        lenient.extend(takes("novelty").then_some(operator));
    }
    assert_eq!(
        refused,
        [
            "Pad paddings",
            "Upsample height_scale",
            "Upsample width_scale"
        ]
    );
    assert_eq!(
        lenient,
        ["LayerNormalization", "SimplifiedLayerNormalization"]
    );
}

#[test]
fn settings_that_cannot_be_obeyed_are_refused() {
    let numbers = tensor(&[1, 1, 2], &[1.0_f32, 2.0]);
    let image = tensor(&[1, 4, 1, 1], &[1.0_f32; 4]);
    let text = Tensor::from_strings([1], ["I"]).unwrap();
    for (node, input, message) in [
        (
            node("Conv", "a,a", "y").ints("kernel_shape", &[1]),
            &numbers,
            "kernel_shape is [1], but the weights' is [2]",
        ),
        (
            node("Split", "a", "y,z")
                .int("axis", 2)
                .int("num_outputs", 3),
            &numbers,
            "num_outputs is 3, but there are 2 outputs",
        ),
        (
            node("RNN", "a,a,a", "y").int("hidden_size", 3),
            &numbers,
            "hidden_size is 3, but the weights are f32[1, 1, 2]",
        ),
        (
            node("com.microsoft.GroupQueryAttention", "a", "y").text("k_quant_type", "PER_TENSOR"),
            &numbers,
            "k_quant_type is not supported",
        ),
        (
            node("com.microsoft.nchwc.ReorderOutput", "a", "y").int("channels", 3),
            &image,
            "another kind of processor; use the original, or one saved at ORT_ENABLE_EXTENDED",
        ),
        (
            node("com.microsoft.UnfoldTensor", "a", "y").int("size", 3),
            &numbers,
            "a window of 3 does not fit axis 2 of f32[1, 1, 2]",
        ),
        (
            node("StringNormalizer", "a", "y").text("locale", "tr_TR"),
            &text,
            "the locale \"tr_TR\" is not supported",
        ),
    ] {
        let inputs = std::slice::from_ref(input);
        let session = Session::new(open_model([node], 18, inputs), &only(&Target::cpu())).unwrap();
        let error = run(&session, inputs).unwrap_err().to_string();
        assert!(error.ends_with(message), "{error}");
    }
}

#[test]
fn an_old_node_says_where_its_operands_line_up() {
    let inputs = [
        tensor(&[2, 2], &[2.0_f32; 4]),
        tensor(&[2], &[1.0_f32, 3.0]),
    ];
    for (operator, wanted) in [
        ("Pow", tensor(&[2, 2], &[2.0_f32, 2.0, 8.0, 8.0])),
        ("Greater", tensor(&[2, 2], &[true, true, false, false])),
    ] {
        let node = node(operator, "a,b", "y")
            .int("broadcast", 1)
            .int("axis", 0);
        assert_model_gives(&open_model([node], 6, &inputs), &inputs, &wanted);
    }
}

#[test]
fn an_old_batch_normalization_keeps_statistics_for_each_position() {
    let inputs = [
        tensor(&[2, 1, 2], &[1.0_f32, 10.0, 3.0, 30.0]),
        tensor(&[1, 2], &[1.0_f32; 2]),
    ];
    let node = node("BatchNormalization", "a,b,b,b,b", "y,mean").int("spatial", 0);
    let wanted = tensor(&[2, 1, 2], &[0.0_f32, 0.0, 2.0, 2.0]);
    assert_model_gives(
        &open_model([node.float("epsilon", 0.0)], 7, &inputs),
        &inputs,
        &wanted,
    );
}

#[test]
fn a_table_of_small_floats_is_decoded_as_it_is_gathered() {
    const F8E4M3FN: i64 = 17;
    let nodes = [
        node("Cast", "a", "codes").int("to", F8E4M3FN),
        node("com.microsoft.GatherBlockQuantized", "codes,b,c", "y").int("block_size", 0),
    ];
    let inputs = [
        tensor(&[2, 2], &[1.0_f32, 2.0, -0.5, 3.0]),
        tensor(&[2], &[1_i64, 0]),
        tensor(&[2, 1], &[10.0_f32, 2.0]),
    ];
    let wanted = tensor(&[2, 2], &[-1.0_f32, 6.0, 10.0, 20.0]);
    assert_model_gives(&open_model(nodes, 21, &inputs), &inputs, &wanted);
}
