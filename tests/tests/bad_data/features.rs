//! Samples that do not fit a model of `ai.onnx.ml`.

use tachylite::Tensor;
use tachylite_tests::onnx_file::{Message, node};

use crate::ids;
use crate::lengths::{assert_limits, ones};

fn classical(operator: &str) -> Message {
    node(&format!("ai.onnx.ml.{operator}"), "a", "y")
}

#[test]
fn a_tree_needs_the_features_that_it_tests() {
    // The feature of a leaf means nothing.
    let tree = classical("TreeEnsembleRegressor")
        .int("n_targets", 1)
        .texts("nodes_modes", &["BRANCH_LEQ", "LEAF", "LEAF"])
        .ints("nodes_featureids", &[2, 9, -1])
        .floats("nodes_values", &[0.0; 3])
        .ints("nodes_treeids", &[0; 3])
        .ints("nodes_nodeids", &[0, 1, 2])
        .ints("nodes_truenodeids", &[1, 0, 0])
        .ints("nodes_falsenodeids", &[2, 0, 0])
        .ints("target_treeids", &[0; 2])
        .ints("target_nodeids", &[1, 2])
        .ints("target_ids", &[0; 2])
        .floats("target_weights", &[1.0, 2.0]);
    let message =
        "TreeEnsembleRegressor: a tree tests the feature 2, but the samples f32[2, 2] have only 2";
    assert_limits(tree, &[ones(&[2, 3])], &[(0, ones(&[2, 2]), message)]);
}

#[test]
fn tables_say_how_many_features_there_are() {
    type Settings = fn(Message) -> Message;
    let models: [(&str, Settings); 7] = [
        ("Scaler", |node| {
            node.floats("offset", &[1.0; 4]).floats("scale", &[2.0])
        }),
        ("Imputer", |node| {
            node.floats("imputed_value_floats", &[1.0; 4])
        }),
        ("LinearRegressor", |node| {
            node.floats("coefficients", &[1.0; 4])
        }),
        ("LinearClassifier", |node| {
            node.floats("coefficients", &[1.0; 12])
                .ints("classlabels_ints", &[0, 1, 2])
        }),
        ("SVMRegressor", |node| {
            node.floats("coefficients", &[1.0; 4]).floats("rho", &[0.0])
        }),
        ("SVMRegressor", |node| {
            let node = node.floats("coefficients", &[1.0]).floats("rho", &[0.0]);
            node.floats("support_vectors", &[1.0; 4])
                .int("n_supports", 1)
                .text("kernel_type", "RBF")
        }),
        ("SVMClassifier", |node| {
            node.floats("coefficients", &[1.0; 8])
                .floats("rho", &[0.0])
                .ints("classlabels_ints", &[0, 1])
        }),
    ];
    for (operator, settings) in models {
        let message = |count| {
            format!("{operator}: takes 4 features, but the samples f32[3, {count}] have {count}")
        };
        assert_limits(
            settings(classical(operator)),
            &[ones(&[3, 4])],
            &[
                (0, ones(&[3, 1]), &message(1)),
                (0, ones(&[3, 2]), &message(2)),
            ],
        );
    }
}

#[test]
fn a_column_must_exist() {
    let outside =
        |index| format!("ArrayFeatureExtractor: the index {index} is outside the range [0, 2]");
    assert_limits(
        node("ai.onnx.ml.ArrayFeatureExtractor", "a,b", "y"),
        &[ones(&[2, 3]), ids(&[2], &[0, 2])],
        &[
            (1, ids(&[2], &[3, 0]), &outside(3)),
            (1, ids(&[2], &[0, -1]), &outside(-1)),
        ],
    );
}

#[test]
fn a_category_must_be_known_if_zeros_are_forbidden() {
    let encoder = || classical("OneHotEncoder").int("zeros", 0);
    assert_limits(
        encoder().ints("cats_int64s", &[7, 2, 4]),
        &[ids(&[3], &[2, 4, 7])],
        &[(
            0,
            ids(&[3], &[2, 3, 7]),
            "OneHotEncoder: the category 3 is not among the 3 that are known",
        )],
    );
    assert_limits(
        encoder().ints("cats_int64s", &[0, 1]),
        &[Tensor::vector([0.0_f32])],
        &[(
            0,
            Tensor::vector([f32::NAN]),
            "OneHotEncoder: the category -9223372036854775808 is not among the 2 that are known",
        )],
    );
    let strings = |texts: [&str; 2]| Tensor::from_strings([2], texts).unwrap();
    assert_limits(
        encoder().texts("cats_strings", &["red", "blue"]),
        &[strings(["blue", "red"])],
        &[(
            0,
            strings(["red", "pink"]),
            "OneHotEncoder: the category \"pink\" is not among the 2 that are known",
        )],
    );
}
