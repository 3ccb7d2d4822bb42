//! Tree ensembles on batches that are split into blocks and among threads.

use tachylite::{Session, Target, Tensor};
use tachylite_tests::onnx_file::{node, open_model};
use tachylite_tests::{only, run};

#[test]
fn a_row_has_the_same_scores_in_any_batch_on_cpu() {
    const TREES: i64 = 50;
    let each_tree = |three: [i64; 3]| three.repeat(TREES as usize);
    let spread = |count: i64| Vec::from_iter((0..count).map(|at| (at as f32).sin()));
    let trees = |each| Vec::from_iter((0..TREES * each).map(|at| at / each));
    let stumps = node("ai.onnx.ml.TreeEnsembleRegressor", "a", "y")
        .int("n_targets", 2)
        .texts(
            "nodes_modes",
            &["BRANCH_LT", "LEAF", "LEAF"].repeat(TREES as usize),
        )
        .ints("nodes_featureids", &each_tree([2, 0, 0]))
        .floats("nodes_values", &spread(3 * TREES))
        .ints("nodes_treeids", &trees(3))
        .ints("nodes_nodeids", &each_tree([4, 9, 1]))
        .ints("nodes_truenodeids", &each_tree([1, 0, 0]))
        .ints("nodes_falsenodeids", &each_tree([9, 0, 0]))
        .ints("target_treeids", &trees(3))
        .ints("target_nodeids", &each_tree([1, 9, 9]))
        .ints("target_ids", &each_tree([0, 0, 1]))
        .floats("target_weights", &spread(3 * TREES));
    let samples = spread(3 * 1203);
    let rows = |samples: &[f32]| [Tensor::new([samples.len() / 3, 3], samples).unwrap()];
    let model = open_model([stumps], 17, &rows(&samples));
    let scores = |threads, batch: usize| {
        let session = Session::new(&model, &only(&Target::cpu().threads(threads))).unwrap();
        let scores = |samples| run(&session, &rows(samples)).unwrap()[0].to_f64_vec();
        Vec::from_iter(samples.chunks(3 * batch).flat_map(scores))
    };
    let alone = scores(1, 1);
    assert_ne!(alone[..2], alone[2..4]);
    for (threads, batch) in [(1, 1203), (3, 1203), (2, 77)] {
        assert_eq!(scores(threads, batch), alone);
    }
}
