//! `LinearAttention`, `CausalConvWithState` and the operators around them: the windows of states that
//! only onnxruntime's CUDA kernels have, the plans that they take, and their errors.

use tachylite::compare::{Tolerance, ordered};
use tachylite::{Session, Target, Tensor};
use tachylite_tests::onnx_file::{Message, node, open_model};
use tachylite_tests::{only, run};

use super::{assert_gives, assert_model_gives, in_f16, tensor};

fn filled(shape: &[usize], element: f32) -> Tensor {
    tensor(shape, &vec![element; shape.iter().product()])
}

fn counting(shape: &[usize]) -> Tensor {
    let count = shape.iter().product();
    tensor(
        shape,
        &Vec::from_iter((1..=count).map(|number| number as f32)),
    )
}

fn linear_attention(inputs: &str, outputs: &str) -> Message {
    let node = node("com.microsoft.LinearAttention", inputs, outputs);
    node.int("q_num_heads", 1).int("kv_num_heads", 1)
}

fn convolution(inputs: &str, outputs: &str) -> Message {
    node("com.microsoft.CausalConvWithState", inputs, outputs)
}

/// With keys of 1 the state is the running sum of the values, from the last slot of the past.
#[test]
fn a_window_holds_the_states_after_the_last_tokens() {
    for (length, sums, samples) in [
        (1, [0.0_f32, 0.0, 4.0], [0.0_f32, 0.0, 0.0, 0.0, 6.0, 1.0]),
        (2, [0.0, 4.0, 6.0], [0.0, 0.0, 6.0, 1.0, 1.0, 2.0]),
        (4, [6.0, 9.0, 13.0], [1.0, 2.0, 2.0, 3.0, 3.0, 4.0]),
    ] {
        let tokens = [1, length, 1];
        assert_gives(
            (linear_attention("a,a,b,c", "output,y").text("update_rule", "linear"))
                .int("state_window", 3),
            &[
                filled(&tokens, 1.0),
                counting(&tokens),
                counting(&[3, 1, 1, 1, 1]),
            ],
            &tensor(&[3, 1, 1, 1, 1], &sums),
        );
        assert_gives(
            convolution("a,b,,c", "output,y").int("state_window", 3),
            &[
                counting(&[1, 1, length]),
                counting(&[1, 1, 3]),
                counting(&[3, 1, 1, 2]),
            ],
            &tensor(&[3, 1, 1, 2], &samples),
        );
    }
}

/// Each token moves the state half way to its value of 1, after halving it.
#[test]
fn one_plan_serves_every_prompt_and_one_token_needs_no_loop() {
    let inputs = |length| [1.0, 0.5_f32.ln(), 0.5].map(|element| filled(&[1, length, 1], element));
    let model = open_model([linear_attention("a,a,a,,b,c", "y,state")], 21, &inputs(2));
    let session = Session::new(&model, &only(&Target::cpu())).unwrap();
    let check = |length| {
        let wanted = (1..=length as i32).map(|count| (1.0 - 0.25_f32.powi(count)) * 2.0 / 3.0);
        let wanted = tensor(&[1, length, 1], &Vec::from_iter(wanted));
        let outputs = run(&session, &inputs(length)).unwrap();
        ordered(&outputs[0], &wanted, Tolerance::new(1e-5, 0.0)).unwrap();
    };
    check(1);
    assert_eq!(session.plans()[0].regions().len(), 1);
    for length in [70, 2, 8, 9, 64, 65, 255, 256, 257, 3000] {
        check(length);
    }
    assert_eq!(session.statistics().plans_compiled, 2);
}

/// Both loops write their results in place, into zeros that the passes make one tensor.
#[test]
fn two_prompts_of_one_shape_keep_their_own_results() {
    let nodes = [
        linear_attention("a,a,a", "ones").text("update_rule", "linear"),
        linear_attention("a,a,b", "threes").text("update_rule", "linear"),
        node("Sub", "threes,ones", "y"),
    ];
    let inputs = [1.0, 3.0].map(|element| filled(&[1, 300, 1], element));
    let sums = Vec::from_iter((1..=300).map(|count| 2.0 * count as f32));
    let model = open_model(nodes, 21, &inputs);
    assert_model_gives(&model, &inputs, &tensor(&[1, 300, 1], &sums));
}

#[test]
fn a_projected_gate_goes_through_a_sigmoid() {
    let (x, weights) = (counting(&[1, 2]), [2.0 * 3.0_f32.ln(), -0.5 * 3.0_f32.ln()]);
    assert_gives(
        node("com.microsoft.GatedAdd", "a,a,a,b", "y"),
        &[x, tensor(&[2, 1], &weights)],
        &tensor(&[1, 2], &[1.75_f32, 3.5]),
    );
}

#[test]
fn keys_in_f16_are_normalised_however_large_or_small() {
    let least = 2.0_f32.powi(-24);
    let keys = [in_f16(
        &[3, 2],
        &[0.0, 0.0, 3e4, 4e4, 3.0 * least, -4.0 * least],
    )];
    let model = open_model([node("LpNormalization", "a", "y")], 17, &keys);
    assert_model_gives(
        &model,
        &keys,
        &in_f16(&[3, 2], &[0.0, 0.0, 0.6, 0.8, 0.6, -0.8]),
    );
}

#[test]
fn errors_name_what_does_not_fit() {
    let shapes: [&[usize]; 5] = [&[1, 2, 4], &[1, 3, 4], &[1, 2, 3], &[2, 1, 2], &[3]];
    let inputs = shapes.map(|shape| filled(shape, 1.0));
    let attention = |inputs, rule| linear_attention(inputs, "y").text("update_rule", rule);
    let microsoft = |name, inputs| node(&format!("com.microsoft.{name}"), inputs, "y");
    for (node, message) in [
        (
            attention("a,b,a", "linear"),
            "the key f32[1, 3, 4] and the query f32[1, 2, 4] do not fit together",
        ),
        (
            attention("a,a,a,,c", "gated"),
            "the decay f32[1, 2, 3] does not fit 1 heads of the query f32[1, 2, 4] and 1 of the state",
        ),
        (
            attention("a,a,a", "delta"),
            "the update rule \"delta\" needs the input beta",
        ),
        (
            attention("a,a,c,a", "linear"),
            "the past state f32[1, 2, 4] should have the shape [1, 1, 4, 3]",
        ),
        (
            attention("a,a,a", "linear").int("state_window", 9),
            "state_window is 9, not from 0 to 8",
        ),
        (
            convolution("b,d", "y"),
            "the weight f32[2, 1, 2] should have the shape [3, 1, 2]",
        ),
        (
            convolution("a,d,,c", "y"),
            "the past state f32[1, 2, 3] should have the shape [1, 2, 1]",
        ),
        (
            convolution("a,d", "y").int("ndim", 2),
            "an ndim of 2 is not supported",
        ),
        (
            convolution("a,d", "y").int("state_length", 2),
            "state_length is not supported",
        ),
        (
            microsoft("GatedRMSNorm", "a,e,a"),
            "the scale f32[3] does not divide the last axis of f32[1, 2, 4]",
        ),
        (
            microsoft("LinearAttentionGate", "a,e,e"),
            "the dt_bias f32[3] should have the shape [4]",
        ),
        (
            microsoft("MRotaryEmbedding", "a,a,b,b").ints("mrope_section", &[1, 2, 1]),
            "mrope_section is [1, 2, 1], which does not add up to 3 pairs",
        ),
    ] {
        let session = Session::new(open_model([node], 21, &inputs), &only(&Target::cpu())).unwrap();
        let error = run(&session, &inputs).unwrap_err().to_string();
        assert!(error.ends_with(message), "{error}");
    }
}
