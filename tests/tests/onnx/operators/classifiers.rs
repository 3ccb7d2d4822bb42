//! A classifier's label is the class that it gives the highest probability.

use tachylite_tests::onnx_file::node;

use super::{assert_gives, tensor};

#[test]
fn a_score_that_softmax_zero_rules_out_does_not_win() {
    let classifier = |outputs| {
        node("ai.onnx.ml.LinearClassifier", "a", outputs)
            .floats("coefficients", &[0.0, 2.0, 1.0])
            .ints("classlabels_ints", &[5, 6, 7])
            .text("post_transform", "SOFTMAX_ZERO")
    };
    let samples = [tensor(&[1, 1], &[-(3_f32.ln())])];
    assert_gives(
        classifier("label,y"),
        &samples,
        &tensor(&[1, 3], &[0.0_f32, 0.25, 0.75]),
    );
    assert_gives(classifier("y,scores"), &samples, &tensor(&[1], &[7_i64]));
}

/// CatBoost writes this, and onnxruntime gives the opposite class.
#[test]
fn each_of_two_classes_gets_its_own_votes_and_base_value() {
    let classifier = |outputs| {
        node("ai.onnx.ml.TreeEnsembleClassifier", "a", outputs)
            .texts("nodes_modes", &["LEAF"])
            .floats("nodes_values", &[0.0])
            .ints("nodes_featureids", &[0])
            .ints("nodes_treeids", &[0])
            .ints("nodes_nodeids", &[0])
            .ints("nodes_truenodeids", &[0])
            .ints("nodes_falsenodeids", &[0])
            .ints("class_treeids", &[0, 0])
            .ints("class_nodeids", &[0, 0])
            .ints("class_ids", &[0, 1])
            .floats("class_weights", &[2.0, -2.0])
            .floats("base_values", &[-0.5, 0.5])
            .ints("classlabels_int64s", &[5, 6])
    };
    let samples = [tensor(&[1, 1], &[0.0_f32])];
    assert_gives(
        classifier("label,y"),
        &samples,
        &tensor(&[1, 2], &[1.5_f32, -1.5]),
    );
    assert_gives(classifier("y,scores"), &samples, &tensor(&[1], &[5_i64]));
}
