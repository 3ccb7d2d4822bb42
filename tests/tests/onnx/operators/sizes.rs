//! Sizes that are open, or that come to 0 or 1 only by arithmetic.

use tachylite::Tensor;
use tachylite_tests::onnx_file::{Message, node, open_model};

use super::{assert_gives, assert_model_gives, tensor};

fn sizes(name: &str, values: &[i64]) -> Message {
    node("Constant", "", name).ints("value_ints", values)
}

/// Gives `rest`: the vector `a` without its first three elements.
fn shortened() -> [Message; 2] {
    [sizes("cut", &[-3, 0]), node("Pad", "a,cut", "rest")]
}

#[test]
fn boxes_may_have_an_open_last_axis() {
    let boxes = tensor(&[1, 2, 4], &[0.0_f32, 0.0, 1.0, 1.0, 5.0, 5.0, 6.0, 6.0]);
    let inputs = [
        boxes,
        tensor(&[1, 1, 2], &[0.3_f32, 0.9]),
        Tensor::scalar(5_i64),
    ];
    for is_centred in [0, 1] {
        let suppress = node("NonMaxSuppression", "a,b,c", "y").int("center_point_box", is_centred);
        assert_gives(suppress, &inputs, &tensor(&[2, 3], &[0_i64, 0, 1, 0, 0, 0]));
    }
}

#[test]
fn an_axis_that_comes_to_nothing_can_be_split() {
    let inputs = [tensor(&[3], &[1.0_f32; 3])];
    for outputs in ["x,y", "x,z,y"] {
        let nodes = shortened()
            .into_iter()
            .chain([node("Split", "rest", outputs)]);
        assert_model_gives(
            &open_model(nodes, 13, &inputs),
            &inputs,
            &tensor::<f32>(&[0], &[]),
        );
    }
}

#[test]
fn a_vector_that_comes_to_nothing_joins_any_tensor() {
    let inputs = [
        tensor(&[3], &[1.0_f32; 3]),
        tensor(&[1, 2], &[4.0_f32, 5.0]),
    ];
    let nodes = shortened()
        .into_iter()
        .chain([node("Concat", "rest,b", "y").int("axis", 0)]);
    assert_model_gives(&open_model(nodes, 13, &inputs), &inputs, &inputs[1]);
}

#[test]
fn a_scale_that_comes_to_one_number_is_for_the_whole_tensor() {
    let inputs = [
        tensor(&[4], &[1.0_f32, 1.0, 1.0, 0.5]),
        tensor(&[2], &[4_u8, 6]),
    ];
    let nodes = shortened()
        .into_iter()
        .chain([node("DequantizeLinear", "b,rest", "y")]);
    assert_model_gives(
        &open_model(nodes, 13, &inputs),
        &inputs,
        &tensor(&[2], &[2.0_f32, 3.0]),
    );
}

#[test]
fn an_empty_piece_may_start_past_the_end() {
    let nodes = [
        node("Shape", "a", "all"),
        node("Shape", "b", "other"),
        node("Sub", "all,other", "more"),
        node("Neg", "more", "less"),
        node("Concat", "all,more,less", "lengths").int("axis", 0),
        node("Split", "a,lengths", "x,z,y"),
    ];
    let inputs = [tensor(&[3], &[1.0_f32; 3]), tensor(&[3], &[1.0_f32; 3])];
    assert_model_gives(
        &open_model(nodes, 13, &inputs),
        &inputs,
        &tensor::<f32>(&[0], &[]),
    );
}

#[test]
fn an_empty_image_keeps_its_channels() {
    let blocks = node("SpaceToDepth", "a", "y").int("blocksize", 2);
    assert_gives(
        blocks,
        &[tensor::<f32>(&[1, 3, 0, 4], &[])],
        &tensor::<f32>(&[1, 12, 0, 2], &[]),
    );
}

#[test]
fn a_recurrence_of_no_steps_ends_in_zeros() {
    let inputs = [tensor::<f32>(&[0, 1, 1], &[]), tensor(&[1; 3], &[1.0_f32])];
    assert_gives(
        node("RNN", "a,b,b,,,b", ",y"),
        &inputs,
        &tensor(&[1; 3], &[0.0_f32]),
    );
}

#[test]
fn an_empty_axis_can_be_split_by_lengths_that_come_to_nothing() {
    let nodes = [
        sizes("zero", &[0]),
        sizes("three", &[3]),
        node("Shape", "a", "first"),
        node("Shape", "b", "second"),
        node("Concat", "first,second", "both").int("axis", 0),
        node("Sub", "both,three", "lengths"),
        node("ReduceSum", "lengths", "total"),
        node("Slice", "a,zero,total", "start"),
        node("Split", "start,lengths", "x,y"),
    ];
    let inputs = [tensor(&[3], &[1.0_f32; 3]), tensor(&[3], &[1.0_f32; 3])];
    assert_model_gives(
        &open_model(nodes, 13, &inputs),
        &inputs,
        &tensor::<f32>(&[0], &[]),
    );
}
