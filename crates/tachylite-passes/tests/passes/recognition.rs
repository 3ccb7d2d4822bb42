//! Composites in the forms that exporters use, and lookalikes that must be left alone.

use tachylite_ir::Module;
use tachylite_passes::optimize;

use crate::check::{F32_TOLERANCE, count, rewritten, snapshot, splat};

#[track_caller]
fn optimized(body: &str) -> Module {
    rewritten(&optimize, body, F32_TOLERANCE)
}

fn gelu(divisor: &str) -> String {
    let numbers = [("root", divisor), ("one", "1.0"), ("half", "0.5")];
    let numbers = numbers
        .map(|(name, number)| splat(name, number, "s0, 4"))
        .join(" ");
    format!(
        r#"%x = parameter "x" : f32[s0, 4] {numbers}
           %scaled = div %x, %root  %erf = erf %scaled  %step = add %erf, %one
           %product = mul %x, %step  %y = mul %product, %half
           return %y"#
    )
}

#[test]
fn gelu_by_the_error_function() {
    snapshot!(optimize, gelu("1.4142135"));
    assert_eq!(count(&optimized(&gelu("1.41")), "gelu"), 0);
}

#[test]
fn gelu_by_tanh() {
    let names = ["three", "cubic", "root", "one", "half"];
    let numbers = names
        .iter()
        .zip(["3.0", "0.044715", "0.7978846", "1.0", "0.5"]);
    let numbers: Vec<_> = numbers
        .map(|(name, number)| splat(name, number, "s0"))
        .collect();
    snapshot!(
        optimize,
        format!(
            r#"%x = parameter "x" : f32[s0] {}
               %halved = mul %x, %half  %cube = pow %x, %three  %term = mul %cube, %cubic
               %sum = add %x, %term  %scaled = mul %sum, %root  %tanh = tanh %scaled
               %step = add %one, %tanh  %y = mul %halved, %step
               return %y"#,
            numbers.join(" ")
        )
    );
}

/// Centres along one axis of a square and scales along another.
fn layer_norm(mean_axis: usize, axis: usize) -> String {
    let kept = ["1, 4", "4, 1"];
    let (mean_shape, shape) = (kept[mean_axis], kept[axis]);
    format!(
        r#"%x = parameter "x" : f32[4, 4] {}
           %m0 = reduce mean axes=[{mean_axis}] %x  %m1 = reshape [{mean_shape}] %m0
           %mean = broadcast [4, 4] %m1  %centred = sub %x, %mean
           %squares = mul %centred, %centred
           %v0 = reduce mean axes=[{axis}] %squares  %variance = reshape [{shape}] %v0
           %padded = add %variance, %epsilon  %root = sqrt %padded
           %deviation = broadcast [4, 4] %root  %y = div %centred, %deviation
           return %y"#,
        splat("epsilon", "1e-5", shape)
    )
}

#[test]
fn layer_norm_along_the_last_axis() {
    snapshot!(optimize, layer_norm(1, 1));
}

#[test]
fn layer_norm_along_another_axis() {
    snapshot!(optimize, layer_norm(0, 0));
}

#[test]
fn centring_along_another_axis_leaves_an_rms_norm() {
    snapshot!(optimize, layer_norm(0, 1));
}

#[test]
fn a_mean_that_is_spread_along_the_wrong_axis_is_no_norm() {
    let body = layer_norm(1, 1).replace("[4, 1]", "[1, 4]");
    assert_eq!(count(&optimized(&body), "normalize"), 0);
}

#[test]
fn softmax() {
    snapshot!(
        optimize,
        r#"%x = parameter "x" : f32[s0, s1]
           %m0 = reduce max axes=[1] %x  %m1 = reshape [s0, 1] %m0  %max = broadcast [s0, s1] %m1
           %shifted = sub %x, %max  %weights = exp %shifted
           %t0 = reduce sum axes=[1] %weights  %t1 = reshape [s0, 1] %t0
           %total = broadcast [s0, s1] %t1  %y = div %weights, %total
           return %y"#
    );
}

/// Attention over two heads whose `steps` lead from `%scores` to `%logits`.
fn attention(steps: &str, outputs: &str) -> String {
    format!(
        r#"%q = parameter "q" : f32[2*s0, s1, 4]
           %k = parameter "k" : f32[2*s0, s1, 4]
           %v = parameter "v" : f32[2*s0, s1, 4]
           %transposed = transpose [0, 2, 1] %k  %scores = matmul %q, %transposed
           {steps}
           %weights = softmax %logits  %y = matmul %weights, %v
           return {outputs}"#
    )
}

const SCORES: &str = "2*s0, s1, s1";

#[test]
fn attention_with_a_scale_and_a_mask_for_each_sequence() {
    let steps = format!(
        r#"{} %scaled = div %scores, %root
           %m = parameter "mask" : f32[s0, 1, 1, s1]  %mask = broadcast [s0, 2, s1, s1] %m
           %parted = reshape [s0, 2, s1, s1] %scaled  %masked = add %mask, %parted
           %logits = reshape [{SCORES}] %masked"#,
        splat("root", "2.0", SCORES)
    );
    snapshot!(optimize, attention(&steps, "%y"));
}

fn selected(low: &str) -> String {
    let steps = format!(
        r#"{} %s = parameter "seen" : bool[1, s1, s1]  %seen = broadcast [{SCORES}] %s
           %logits = select %seen, %scores, %low"#,
        splat("low", low, SCORES)
    );
    attention(&steps, "%y")
}

#[test]
fn attention_that_selects_its_scores() {
    snapshot!(optimize, selected("-1e9"));
    assert_eq!(count(&optimized(&selected("-3.0")), "attention"), 0);
}

#[test]
fn attention_whose_weights_or_scores_are_needed_stays_apart() {
    for (outputs, found) in [("%y", 1), ("%y, %weights", 0), ("%y, %scores", 0)] {
        let body = attention(&format!("%logits = reshape [{SCORES}] %scores"), outputs);
        assert_eq!(count(&optimized(&body), "attention"), found, "{outputs}");
    }
}

#[test]
fn attention_with_scaled_operands_and_a_guard_against_nan() {
    snapshot!(
        optimize,
        format!(
            r#"%x = parameter "x" : f32[s0, 8] {} {}
               %scaled = mul %x, %half
               %q0 = reshape [s0, 2, 4] %scaled  %q = transpose [1, 0, 2] %q0
               %k0 = reshape [s0, 2, 4] %x  %k = transpose [1, 2, 0] %k0
               %v = transpose [1, 0, 2] %k0
               %scores = matmul %q, %k  %logits = add %scores, %zero  %weights = softmax %logits
               %is_number = equal %weights, %weights  %is_nan = not %is_number
               %guarded = select %is_nan, %zero, %weights  %y = matmul %guarded, %v
               return %y"#,
            splat("half", "0.5", "s0, 8"),
            splat("zero", "0.0", "2, s0, s0")
        )
    );
}

#[test]
fn attention_in_half_precision_with_a_widened_softmax() {
    let body = attention("%wide = cast f32 %scores", "%y")
        .replace("f32[", "f16[")
        .replace(
            "%weights = softmax %logits",
            "%p = softmax %wide %weights = cast f16 %p",
        );
    assert_eq!(count(&rewritten(&optimize, &body, 4e-3), "attention"), 1);
}

#[test]
fn attention_with_one_head_of_keys_and_values() {
    let body = r#"%q = parameter "q" : f32[1, 2, s0, 4]
        %k = parameter "k" : f32[1, 1, s1, 4]  %v = parameter "v" : f32[1, 1, s1, 4]
        %keys = broadcast [1, 2, s1, 4] %k  %values = broadcast [1, 2, s1, 4] %v
        %transposed = transpose [0, 1, 3, 2] %keys  %scores = matmul %q, %transposed
        %weights = softmax %scores  %y = matmul %weights, %values
        return %y"#;
    snapshot!(optimize, body);
}

#[test]
fn attention_with_a_soft_cap() {
    let capped = |input: &str| {
        let steps = format!(
            "{} %s = parameter \"bias\" : f32[{SCORES}]  %biased = add %scores, %s
             %ratios = div {input}, %cap  %bounded = tanh %ratios  %logits = mul %bounded, %cap",
            splat("cap", "4.0", SCORES)
        );
        attention(&steps, "%y")
    };
    snapshot!(optimize, capped("%scores"));
    assert_eq!(count(&optimized(&capped("%biased")), "attention"), 0);
}

#[test]
fn attention_with_sinks() {
    let with_sinks = |start: usize| {
        let steps = r#"%sinks = parameter "sinks" : f32[2*s0, s1, 1]
            %all = concat axis=2 %scores, %sinks  %largest = reduce max axes=[2] %all
            %kept = reshape [2*s0, s1, 1] %largest  %shift = broadcast [2*s0, s1, s1 + 1] %kept
            %logits = sub %all, %shift"#;
        let sliced =
            format!("%p = softmax %logits  %weights = slice axis=2 start={start} length=s1 %p");
        attention(steps, "%y").replace("%weights = softmax %logits", &sliced)
    };
    snapshot!(optimize, with_sinks(0));
    assert_eq!(count(&optimized(&with_sinks(1)), "attention"), 0);
}
