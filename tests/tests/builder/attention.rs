//! Attention and rotary embeddings, against plain loops.

use tachylite::{AttentionOptions, DType, Operator, Tensor};

use crate::{Case, case, check, floats, random};

const BATCH: usize = 4;
const HEADS: usize = 6;
const KEYS: usize = 5;
const FEATURES: usize = 16;
const VALUE_FEATURES: usize = 8;

/// `score` maps a query's position, a key's and their dot product to what the softmax takes.
fn attention(
    options: AttentionOptions,
    [queries, key_heads]: [usize; 2],
    mask: Option<&Tensor>,
    score: impl Fn(usize, usize, f64) -> f64,
) -> Case {
    let inputs = [
        random(&[BATCH, HEADS, queries, FEATURES], 1),
        random(&[BATCH, key_heads, KEYS, FEATURES], 2),
        random(&[BATCH, key_heads, KEYS, VALUE_FEATURES], 3),
    ];
    let [query, key, value] = inputs.each_ref().map(Tensor::to_f64_vec);
    let mut sums = Vec::new();
    for (row, query) in query.chunks(FEATURES).enumerate() {
        let first_key = row / queries / (HEADS / key_heads) * KEYS;
        let weights = Vec::from_iter((0..KEYS).map(|position| {
            let key = &key[(first_key + position) * FEATURES..];
            let dot = query
                .iter()
                .zip(key)
                .map(|(left, right)| left * right)
                .sum();
            score(row % queries, position, dot).exp()
        }));
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        sums.extend((0..VALUE_FEATURES).map(|feature| {
            let column = value[first_key * VALUE_FEATURES + feature..]
                .iter()
                .step_by(VALUE_FEATURES);
            let terms = weights
                .iter()
                .zip(column)
                .map(|(weight, value)| weight * value);
            terms.sum::<f64>() / total
        }));
    }
    let inputs = Vec::from_iter(inputs.iter().chain(mask));
    case(
        Operator::attention(options),
        &inputs,
        &[BATCH, HEADS, queries, VALUE_FEATURES],
        sums,
    )
}

fn only_if(is_seen: bool, score: f64) -> f64 {
    if is_seen { score } else { f64::NEG_INFINITY }
}

#[test]
fn scales_and_shared_key_heads() {
    let plain = AttentionOptions::new;
    check(
        &[BATCH, KEYS, 3],
        &[
            attention(plain(), [3, HEADS], None, |_, _, dot| dot / 4.0),
            attention(plain().scale(0.5), [3, 2], None, |_, _, dot| dot / 2.0),
            attention(plain().softcap(0.5), [3, 1], None, |_, _, dot| {
                0.5 * (dot / 2.0).tanh()
            }),
        ],
    );
}

#[test]
fn a_causal_mask_ends_at_the_last_key() {
    let causal = || AttentionOptions::new().causal(true).scale(1.0);
    check(
        &[1, KEYS, 3],
        &[
            attention(causal(), [KEYS, 2], None, |query, key, dot| {
                only_if(key <= query, dot)
            }),
            attention(causal(), [3, 2], None, |query, key, dot| {
                only_if(key <= query + 2, dot)
            }),
            attention(causal(), [1, 2], None, |_, _, dot| dot),
            attention(
                causal().sliding_window(2),
                [3, 2],
                None,
                |query, key, dot| only_if((query + 1..=query + 2).contains(&key), dot),
            ),
            attention(causal().sliding_window(2), [1, 2], None, |_, key, dot| {
                only_if(key >= 3, dot)
            }),
        ],
    );
}

#[test]
fn masks_hide_keys_or_are_added() {
    let options = || AttentionOptions::new().scale(1.0);
    // The first query sees nothing.
    let is_seen = |query: usize, key: usize| query > 0 && key != query;
    let flags = Vec::from_iter((0..3 * KEYS).map(|place| is_seen(place / KEYS, place % KEYS)));
    let (flags, bias) = (
        Tensor::new([3, KEYS], flags).unwrap(),
        floats(&[KEYS], [0, 1, 2, 3, 4]),
    );
    check(
        &[KEYS, 3],
        &[
            attention(options(), [3, 2], Some(&flags), |query, key, dot| {
                only_if(is_seen(query, key), dot)
            }),
            attention(
                options().causal(true),
                [3, 2],
                Some(&bias),
                |query, key, dot| only_if(key <= query + 2, dot + key as f64),
            ),
        ],
    );
}

#[test]
fn half_precision_keeps_its_type() {
    let mut case = attention(
        AttentionOptions::new().causal(true),
        [KEYS, 2],
        None,
        |query, key, dot| only_if(key <= query, dot / 4.0),
    );
    for input in &mut case.inputs {
        let elements = input.to_f64_vec().into_iter().map(tachylite::f16::from_f64);
        *input = Tensor::new(input.shape(), Vec::from_iter(elements)).unwrap();
        assert_eq!(input.dtype(), DType::F16);
    }
    check(&[KEYS], &[case]);
}

#[test]
fn rotary_embeddings_turn_pairs() {
    let x = floats(&[1, 1, 3, 5], 1..16);
    // At the three positions, the first pair turns by 0, 1 and 2 quarters, and the second by 1, 2 and 0.
    let cosines = floats(&[3, 2], [1, 0, 0, -1, -1, 1]);
    let sines = floats(&[3, 2], [0, 1, 1, 0, 0, 0]);
    let rotated = |interleaved, wanted: [[i32; 5]; 3]| {
        case(
            Operator::rotary_embedding(interleaved),
            &[&x, &cosines, &sines],
            &[1, 1, 3, 5],
            wanted.concat(),
        )
    };
    check(
        &[3],
        &[
            rotated(
                true,
                [
                    [1, 2, -4, 3, 5],
                    [-7, 6, -8, -9, 10],
                    [-11, -12, 13, 14, 15],
                ],
            ),
            rotated(
                false,
                [
                    [1, -4, 3, 2, 5],
                    [-8, -7, 6, -9, 10],
                    [-11, 12, -13, 14, 15],
                ],
            ),
        ],
    );
}
