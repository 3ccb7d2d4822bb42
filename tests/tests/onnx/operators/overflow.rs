//! Results that fit their type, although a sum or a product on the way to them does not.

use tachylite::{Element, Session, Tensor};
use tachylite_tests::onnx_file::{node, open_model};
use tachylite_tests::{only, run, targets};

use super::{assert_gives, in_f16, tensor};

#[track_caller]
fn assert_means<T: Element + Into<i128> + TryFrom<i128>>(rows: &[[T; 3]]) {
    let mean =
        |row: &[T; 3]| T::try_from(row.iter().map(|&term| term.into()).sum::<i128>() / 3).ok();
    let means: Vec<_> = rows.iter().filter_map(mean).collect();
    assert_gives(
        node("ReduceMean", "a", "y").ints("axes", &[1]),
        &[tensor(&[rows.len(), 3], rows.as_flattened())],
        &tensor(&[rows.len(), 1], &means),
    );
}

#[test]
fn the_mean_of_integers_is_exact_and_rounds_towards_zero() {
    assert_means(&[[i32::MAX; 3], [i32::MIN; 3], [-7, 0, 0], [9, -1, 0]]);
    assert_means(&[[u32::MAX; 3], [u32::MAX, 1, 1]]);
    assert_means(&[[200_u8; 3], [255, 254, 0]]);
    assert_means(&[[-128_i8; 3], [127, 127, -3]]);
    assert_means(&[[u64::MAX; 3], [u64::MAX, u64::MAX - 1, 5]]);
    assert_means(&[
        [i64::MAX; 3],
        [i64::MIN; 3],
        [i64::MAX, i64::MAX, -2],
        [i64::MIN, i64::MIN + 1, 2],
        [9, -1, 0],
        [-9, 1, 0],
        [3, -2, -2],
        [2, 2, 2],
    ]);
}

#[test]
fn the_count_of_a_mean_need_not_fit_the_type() {
    let picture = Tensor::new([1, 1, 16, 16], vec![200_u8; 256]).unwrap();
    let pool = node("AveragePool", "a", "y").ints("kernel_shape", &[16, 16]);
    for node in [
        node("ReduceMean", "a", "y"),
        node("GlobalAveragePool", "a", "y"),
        pool,
    ] {
        assert_gives(
            node,
            std::slice::from_ref(&picture),
            &tensor(&[1; 4], &[200_u8]),
        );
    }
}

#[test]
fn integer_norms_and_scaled_matmuls() {
    let sides = [tensor(&[2], &[300_000, -400_000])];
    assert_gives(
        node("ReduceL2", "a", "y"),
        &sides,
        &tensor(&[1], &[500_000]),
    );
    let gemm = node("Gemm", "a,a", "y").float("alpha", 0.125);
    assert_gives(
        gemm,
        &[tensor(&[1, 1], &[100_000])],
        &tensor(&[1, 1], &[1_250_000_000]),
    );
}

#[test]
fn reductions_of_f16() {
    let cases: [(_, &[f32], f32); 6] = [
        ("ReduceMean", &[6e4; 300], 6e4),
        ("ReduceSum", &[6e4, 6e4, -6e4], 6e4),
        ("ReduceProd", &[1024.0, 1024.0, 0.03125], 32768.0),
        ("ReduceL2", &[3e3, 4e3], 5e3),
        ("ReduceLogSum", &[6e4, 6e4], 12e4_f32.ln()),
        ("ReduceLogSumExp", &[100.0, 100.0], 100.0 + 2_f32.ln()),
    ];
    for (operator, terms, wanted) in cases {
        let terms = in_f16(&[terms.len()], terms);
        assert_gives(node(operator, "a", "y"), &[terms], &in_f16(&[1], &[wanted]));
    }
}

#[test]
fn pools_of_f16() {
    let pooled = |operator| node(operator, "a", "y").ints("kernel_shape", &[2]);
    for (node, wanted) in [
        (pooled("AveragePool"), 4e4),
        (node("GlobalAveragePool", "a", "y"), 4e4),
        (pooled("LpPool"), 4e4 * 2_f32.sqrt()),
        (pooled("LpPool").int("p", 10), 4e4 * 2_f32.powf(0.1)),
    ] {
        assert_gives(
            node,
            &[in_f16(&[1, 1, 2], &[4e4; 2])],
            &in_f16(&[1; 3], &[wanted]),
        );
    }
}

#[test]
fn sums_of_several_f16() {
    let one = |number| in_f16(&[1], &[number]);
    assert_gives(node("Mean", "a,a", "y"), &[one(6e4)], &one(6e4));
    assert_gives(node("Sum", "a,a,b", "y"), &[one(6e4), one(-6e4)], &one(6e4));
    assert_gives(
        node("com.microsoft.BiasGelu", "a,a", "y"),
        &[one(-6e4)],
        &one(0.0),
    );
    let columns = in_f16(&[1, 3, 3], &[0.0, 0.0, 6e4, 0.0, 6e4, 0.0, -6e4, 0.0, 0.0]);
    assert_gives(
        node("Col2Im", "a,b,c", "y"),
        &[columns, tensor(&[1], &[5_i64]), tensor(&[1], &[3_i64])],
        &in_f16(&[1, 1, 5], &[0.0, 0.0, 6e4, 0.0, 0.0]),
    );
}

#[test]
fn scaled_matmuls_of_f16() {
    let one = |number| in_f16(&[1, 1], &[number]);
    for operator in ["Gemm", "com.microsoft.FusedMatMul"] {
        for alpha in [0.1, 0.001] {
            let matmul = node(operator, "a,a", "y").float("alpha", alpha);
            assert_gives(matmul, &[one(500.0)], &one(25e4 * alpha));
        }
    }
    let chain = node("Einsum", "a,a,b", "y").text("equation", "ij,jk,kl->il");
    assert_gives(chain, &[one(500.0), one(0.125)], &one(31250.0));
}

/// The oracle rounds the matmul before it adds, as the IR allows.
#[test]
fn matmuls_of_f16_with_a_bias() {
    let one = |rank, number| in_f16(&vec![1; rank], &[number]);
    for (operator, rank) in [("Gemm", 2), ("Conv", 3)] {
        let inputs = [one(rank, 300.0), one(1, -6e4)];
        let model = open_model([node(operator, "a,a,b", "y")], 17, &inputs);
        for target in targets() {
            let session = Session::new(&model, &only(&target)).unwrap();
            assert_eq!(
                run(&session, &inputs).unwrap(),
                [one(rank, 3e4)],
                "{target}"
            );
        }
    }
}

#[test]
fn normalisations_of_f16() {
    let one = |number| in_f16(&[1], &[number]);
    assert_gives(
        node("BatchNormalization", "a,b,c,d,c", "y").float("epsilon", 1e-4),
        &[
            in_f16(&[2, 1], &[1000.0, 1001.0]),
            one(1.0),
            one(0.0),
            one(1000.0),
        ],
        &in_f16(&[2, 1], &[0.0, 100.0]),
    );
    assert_gives(
        node("com.microsoft.SkipLayerNormalization", "a,a,b", "y"),
        &[in_f16(&[1, 1, 2], &[6e4, 0.0]), in_f16(&[2], &[1.0; 2])],
        &in_f16(&[1, 1, 2], &[1.0, -1.0]),
    );
}

#[test]
fn attention_over_f16() {
    let rows = |numbers: &[f32]| in_f16(&[1, 1, numbers.len(), 1], numbers);
    assert_gives(
        node("Attention", "a,b,c", "y"),
        &[rows(&[400.0]), rows(&[400.0, 300.0]), rows(&[7.0, 9.0])],
        &rows(&[7.0]),
    );
}

#[test]
fn a_weighted_loss_of_f16() {
    assert_gives(
        node("NegativeLogLikelihoodLoss", "a,b,c", "y"),
        &[
            in_f16(&[1, 1], &[-500.0]),
            tensor(&[1], &[0_i64]),
            in_f16(&[1], &[500.0]),
        ],
        &in_f16(&[], &[500.0]),
    );
}
