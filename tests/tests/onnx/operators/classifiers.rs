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
