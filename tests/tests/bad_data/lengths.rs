//! The other operators of ONNX that take an index, a length or a count from data.

use tachylite::{Session, Tensor};
use tachylite_tests::onnx_file::{FLOAT, Message, graph, node, open_model};
use tachylite_tests::run;

use crate::{assert_checks, assert_refuses, everywhere, ids};

pub fn ones(shape: &[usize]) -> Tensor {
    Tensor::new(shape, vec![1.0_f32; shape.iter().product()]).unwrap()
}

fn words(shape: &[usize], elements: &[i32]) -> Tensor {
    Tensor::new(shape, elements.to_vec()).unwrap()
}

fn bytes(shape: &[usize]) -> Tensor {
    Tensor::new(shape, vec![1_u8; shape.iter().product()]).unwrap()
}

/// Asserts that a node takes the good inputs, which reach to the ends of what is allowed, and that
/// it fails with each message once the input at that position is replaced. The messages leave out
/// the name of the node.
#[track_caller]
pub fn assert_limits(node: Message, good: &[Tensor], bad: &[(usize, Tensor, &str)]) {
    let model = open_model([node], 24, good);
    for options in everywhere() {
        let session = Session::new(&model, &options).unwrap();
        let before = run(&session, good).unwrap();
        for (position, replacement, message) in bad {
            let mut inputs = good.to_vec();
            inputs[*position] = replacement.clone();
            assert_refuses(&session, &inputs, &message.replacen(':', " \"y\":", 1));
        }
        assert_eq!(run(&session, good).unwrap(), before);
    }
}

#[test]
fn reverse_sequence() {
    assert_limits(
        node("ReverseSequence", "a,b", "y")
            .int("batch_axis", 0)
            .int("time_axis", 1),
        &[ones(&[2, 3]), ids(&[2], &[3, 0])],
        &[
            (
                1,
                ids(&[2], &[4, 1]),
                "ReverseSequence: the sequence length 4 is outside the range [0, 3]",
            ),
            (
                1,
                ids(&[2], &[1, -1]),
                "ReverseSequence: the sequence length -1 is outside the range [0, 3]",
            ),
            (
                1,
                ids(&[1], &[1]),
                "ReverseSequence: the lengths i64[1] do not fit a batch of 2",
            ),
        ],
    );
}

#[test]
fn recurrences() {
    for (operator, gates) in [("RNN", 1), ("GRU", 3), ("LSTM", 4)] {
        let message = format!("{operator}: the sequence length 4 is outside the range [0, 3]");
        assert_limits(
            node(operator, "a,b,b,,c", ",y"),
            &[ones(&[3, 2, 1]), ones(&[1, gates, 1]), words(&[2], &[3, 0])],
            &[(2, words(&[2], &[3, 4]), &message)],
        );
    }
}

#[test]
fn the_first_version_of_scan() {
    let body = graph([node("Neg", "row", "negated")], "negated").input("row", FLOAT, &[]);
    let scan = node("Scan", "b,a", "y").int("num_scan_inputs", 1);
    let inputs = |lengths: [i64; 2]| [ones(&[2, 2]), ids(&[2], &lengths)];
    assert_checks(
        open_model([scan.subgraph("body", body)], 8, &inputs([0; 2])),
        &[(
            &inputs([1, 3]),
            "Scan \"y\": the sequence length 3 is outside the range [0, 2]",
        )],
        &inputs([0, 2]),
        &Tensor::new([2, 2], [0.0_f32, 0.0, -1.0, -1.0]).unwrap(),
    );
}

#[test]
fn rotary_embeddings() {
    let outside =
        |position| format!("RotaryEmbedding: the position {position} is outside the range [0, 4]");
    for node in [
        node("RotaryEmbedding", "a,b,b,c", "y"),
        node("com.microsoft.RotaryEmbedding", "a,c,b,b", "y"),
    ] {
        assert_limits(
            node,
            &[ones(&[1, 1, 2, 2]), ones(&[5, 1]), ids(&[1, 2], &[0, 4])],
            &[
                (2, ids(&[1, 2], &[4, 5]), &outside(5)),
                (2, ids(&[1, 2], &[-1, 0]), &outside(-1)),
            ],
        );
    }
    assert_limits(
        node("com.microsoft.RotaryEmbedding", "a,c,b,b", "y"),
        &[ones(&[1, 1, 2, 2]), ones(&[5, 1]), ids(&[1], &[3])],
        &[(2, ids(&[1], &[4]), &outside(5))],
    );
}

fn grouped_query(inputs: &str) -> Message {
    let node = node("com.microsoft.GroupQueryAttention", inputs, "y");
    node.int("num_heads", 1).int("kv_num_heads", 1)
}

#[test]
fn lengths_fit_a_cache() {
    let last = |position| {
        format!(
            "GroupQueryAttention: the entry of seqlens_k {position} is outside the range [1, 4]"
        )
    };
    for lasts in [&[4][..], &[1, 4]] {
        let batch = lasts.len();
        assert_limits(
            grouped_query("a,a,a,b,b,c,d"),
            &[
                ones(&[batch, 2, 2]),
                ones(&[batch, 1, 3, 2]),
                words(&[batch], lasts),
                words(&[], &[5]),
            ],
            &[
                (2, words(&[batch], &[5, 4][..batch]), &last(5)),
                (2, words(&[batch], &[0, 4][..batch]), &last(0)),
                (
                    3,
                    words(&[], &[6]),
                    "GroupQueryAttention: the total length 6 is outside the range [2, 5]",
                ),
            ],
        );
    }
    assert_limits(
        node("Attention", "a,a,a,,,,b", "y"),
        &[ones(&[2, 1, 3, 2]), ids(&[2], &[0, 3])],
        &[(
            1,
            ids(&[2], &[4, 3]),
            "Attention: the entry of nonpad_kv_seqlen 4 is outside the range [0, 3]",
        )],
    );
    assert_limits(
        node("com.microsoft.MultiHeadAttention", "a,a,a,,b", "y").int("num_heads", 1),
        &[ones(&[2, 3, 2]), words(&[2], &[0, 3])],
        &[
            (
                1,
                words(&[2], &[4, 3]),
                "MultiHeadAttention: the bound of the mask 4 is outside the range [0, 3]",
            ),
            (
                1,
                words(&[4], &[3, 3, 0, -1]),
                "MultiHeadAttention: the bound of the mask -1 is outside the range [0, 3]",
            ),
            (
                1,
                words(&[3], &[3; 3]),
                "MultiHeadAttention: the lengths i32[3] do not fit a batch of 2",
            ),
        ],
    );
}

#[test]
fn a_decoder_stops_at_the_end_of_its_angles() {
    let message = "GroupQueryAttention: the position 3 is outside the range [0, 2]";
    for lasts in [&[3][..], &[0, 3]] {
        let batch = lasts.len();
        let inputs = [
            ones(&[batch, 1, 2]),
            ones(&[batch, 1, 3, 2]),
            words(&[batch], lasts),
            words(&[], &[4]),
            ones(&[4, 1]),
            ids(&[batch, 1], &[3, 0][..batch]),
        ];
        for names in ["a,a,a,b,b,c,d,e,e", "a,a,a,b,b,c,d,e,e,f"] {
            assert_limits(
                grouped_query(names).int("do_rotary", 1),
                &inputs,
                &[(4, ones(&[3, 1]), message)],
            );
        }
    }
}

#[test]
fn embeddings() {
    let outside =
        |subject| format!("EmbedLayerNormalization: the {subject} is outside the range [0, 2]");
    let pair = |first, second| words(&[1, 2], &[first, second]);
    let inputs = [
        pair(0, 2),
        pair(2, 0),
        ones(&[3, 2]),
        ones(&[2]),
        pair(0, 2),
    ];
    assert_limits(
        node(
            "com.microsoft.EmbedLayerNormalization",
            "a,b,c,c,c,d,d,,e",
            "y",
        ),
        &inputs,
        &[
            (0, pair(0, 3), &outside("token 3")),
            (1, pair(-1, 0), &outside("segment -1")),
            (4, pair(7, 0), &outside("position 7")),
        ],
    );
    assert_limits(
        node("com.microsoft.EmbedLayerNormalization", "a,,b,b,,c,c", "y"),
        &[words(&[1, 3], &[0; 3]), ones(&[3, 2]), ones(&[2])],
        &[(0, words(&[1, 4], &[0; 4]), &outside("position 3"))],
    );
}

#[test]
fn quantised_tables() {
    assert_limits(
        node("com.microsoft.GatherBlockQuantized", "a,b,c", "y").int("block_size", 16),
        &[bytes(&[3, 8]), ids(&[2], &[-3, 2]), ones(&[3, 1])],
        &[(
            1,
            ids(&[2], &[0, 3]),
            "GatherBlockQuantized: the index 3 is outside the range [-3, 2]",
        )],
    );
    let matmul = node("com.microsoft.MatMulNBits", "a,b,c,,d", "y");
    assert_limits(
        matmul.int("K", 32).int("N", 1).int("block_size", 16),
        &[
            ones(&[1, 32]),
            bytes(&[1, 2, 8]),
            ones(&[2]),
            words(&[32], &[0, 1].repeat(16)),
        ],
        &[(
            3,
            words(&[32], &[0, 2].repeat(16)),
            "MatMulNBits: the entry of g_idx 2 is outside the range [0, 1]",
        )],
    );
}

#[test]
fn groups_of_a_quantized_matmul() {
    for rows in [1, 4] {
        assert_limits(
            node("GroupedMatMul", "a,b,c", "y"),
            &[
                ones(&[rows, 2]),
                ones(&[3, 2, 2]),
                ids(&[rows, 1], &vec![2; rows]),
            ],
            &[(
                2,
                ids(&[rows, 1], &vec![-1; rows]),
                "GroupedMatMul: the group -1 is outside the range [0, 2]",
            )],
        );
    }
}

#[test]
fn packed_sequences() {
    assert_limits(
        node("com.microsoft.RemovePadding", "a,b", "y"),
        &[ones(&[2, 3, 1]), words(&[2], &[0, 3])],
        &[(
            1,
            words(&[2], &[1, 4]),
            "RemovePadding: the sequence length 4 is outside the range [0, 3]",
        )],
    );
    assert_limits(
        node("com.microsoft.RestorePadding", "a,b", "y"),
        &[ones(&[2, 1]), words(&[2, 2], &[0, 3, 1, 2])],
        &[(
            1,
            words(&[2, 2], &[0, 4, 1, 2]),
            "RestorePadding: the token offset 4 is outside the range [0, 3]",
        )],
    );
}

#[test]
fn regions_and_pools() {
    let images = ones(&[2, 1, 2, 2]);
    assert_limits(
        node("RoiAlign", "a,b,c", "y").int("sampling_ratio", 1),
        &[images.clone(), ones(&[2, 4]), ids(&[2], &[0, 1])],
        &[
            (
                2,
                ids(&[2], &[0, 2]),
                "RoiAlign: the batch index 2 is outside the range [0, 1]",
            ),
            (
                1,
                ones(&[2, 5]),
                "RoiAlign: each of the regions f32[2, 5] should have 4 numbers",
            ),
        ],
    );
    let square = |side: f32| Tensor::new([1, 4], [0.0, 0.0, side, side]).unwrap();
    assert_limits(
        node("RoiAlign", "a,b,c", "y"),
        &[images.clone(), square(3.0), ids(&[1], &[0])],
        &[(
            1,
            square(1e6),
            "RoiAlign: the size of a bin 1000000 is outside the range [0, 4096]",
        )],
    );
    let region = Tensor::new([1, 5], [2.0_f32, 0.0, 0.0, 1.0, 1.0]).unwrap();
    assert_limits(
        node("MaxRoiPool", "a,b", "y").ints("pooled_shape", &[1, 1]),
        &[images, ones(&[1, 5])],
        &[(
            1,
            region,
            "MaxRoiPool: the batch index 2 is outside the range [0, 1]",
        )],
    );
    assert_limits(
        node("MaxUnpool", "a,b", "y")
            .ints("kernel_shape", &[2])
            .ints("strides", &[2]),
        &[ones(&[1, 1, 2]), ids(&[1, 1, 2], &[0, 3])],
        &[(
            1,
            ids(&[1, 1, 2], &[0, 4]),
            "MaxUnpool: the index 4 is outside the range [0, 3]",
        )],
    );
}

#[test]
fn targets_of_losses_unless_they_are_ignored() {
    for operator in ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"] {
        let outside =
            |target| format!("{operator}: the target {target} is outside the range [0, 2]");
        assert_limits(
            node(operator, "a,b", "y").int("ignore_index", -100),
            &[ones(&[2, 3]), ids(&[2], &[-100, 2])],
            &[
                (1, ids(&[2], &[3, 0]), &outside(3)),
                (1, ids(&[2], &[-100, -1]), &outside(-1)),
            ],
        );
    }
}

#[test]
fn selections() {
    assert_limits(
        node("Compress", "a,b", "y"),
        &[ones(&[2]), Tensor::vector([true, true, false])],
        &[(
            1,
            Tensor::vector([false, true, true]),
            "Compress: the selected position 2 is outside the range [0, 1]",
        )],
    );
    assert_limits(
        node("ArgMax", "a", "y").int("axis", 1),
        &[ones(&[0, 0])],
        &[(
            0,
            ones(&[2, 0]),
            "ArgMax: axis 1 of f32[2, 0] has nothing to choose from",
        )],
    );
    assert_limits(
        node("TopK", "a,b", "y"),
        &[ones(&[1]), ids(&[1], &[1])],
        &[
            (
                1,
                ids(&[1], &[2]),
                "TopK: cannot choose 2 along axis 0 of f32[1]",
            ),
            (
                1,
                ids(&[1], &[-1]),
                "TopK: cannot choose -1 along axis 0 of f32[1]",
            ),
        ],
    );
}

#[test]
fn packed_codes() {
    assert_limits(
        node("Pack", "a", "y").int("bits", 2),
        &[Tensor::vector([0_u8, 3])],
        &[(
            0,
            Tensor::vector([4_u8, 3]),
            "Pack: the code 4 is outside the range [0, 3]",
        )],
    );
    assert_limits(
        node("Unpack", "a,b", "y").int("bits", 2),
        &[bytes(&[1]), ids(&[], &[4])],
        &[(
            1,
            ids(&[], &[5]),
            "Unpack: 5 codes take 2 words along axis 0, not those of u8[1]",
        )],
    );
}

#[test]
fn steps_and_sizes() {
    let number = |value| ids(&[], &[value]);
    assert_limits(
        node("Range", "a,b,c", "y"),
        &[number(0), number(3), number(1)],
        &[(2, number(0), "Range: the step is 0")],
    );
    let real = |value: f32| Tensor::new([], vec![value]).unwrap();
    assert_limits(
        node("Range", "a,b,c", "y"),
        &[real(0.0), real(3.0), real(1.0)],
        &[(1, real(f32::NAN), "Range: cannot cover NaN in steps of 1")],
    );
    assert_limits(
        node("OneHot", "a,b,c", "y"),
        &[ids(&[2], &[9, -9]), number(3), ones(&[2])],
        &[(1, number(-1), "OneHot: i64[-1] has a negative size")],
    );
    assert_limits(
        node("Pad", "a,b", "y").text("mode", "edge"),
        &[ones(&[1]), ids(&[2], &[1, 1])],
        &[(
            0,
            ones(&[0]),
            "Pad: axis 0 of f32[0] has nothing to pad with",
        )],
    );
}

#[test]
fn nothing_may_be_divided_by_its_count() {
    let nodes = [
        node("NonZero", "a", "places"),
        node("Size", "places", "count"),
        node("Mod", "places,count", "y"),
    ];
    let inputs = [ids(&[3], &[0; 3])];
    assert_checks(
        open_model(nodes, 24, &inputs),
        &[],
        &inputs,
        &ids(&[1, 0], &[]),
    );
}
