//! What small models compile to on each target.

use fastrand::Rng;
use tachylite::compare::deviation;
use tachylite::{DType, Precision, Target};
use tachylite_tests::{compile, expected, gpu, only, run, small_numbers, targets};

/// A strided stem with a batch norm, a depthwise residual block, and a classifier.
const CLASSIFIER: &str = r#"module main {
    %pixels = parameter "pixels" : f32[s0, 3, 16, 16]
    %w0 = literal f32[32, 3, 3, 3] seed=1
    %stem = conv channels_first size=[3, 3] stride=[2, 2] padding=[1:1, 1:1] %pixels, %w0
    %g = literal f32[1, 32, 1, 1] seed=2  %gain = broadcast [s0, 32, 8, 8] %g
    %b = literal f32[1, 32, 1, 1] seed=3  %shift = broadcast [s0, 32, 8, 8] %b
    %z = literal f32[1, 1, 1, 1] {0.0}  %zero = broadcast [s0, 32, 8, 8] %z
    %scaled = mul %stem, %gain  %normal = add %scaled, %shift  %active = max %normal, %zero
    %padded = pad padding=[0:0, 0:0, 1:1, 1:1] value=0.0 %active
    %w1 = literal f32[32, 1, 3, 3] seed=4
    %depthwise = conv channels_first size=[3, 3] groups=32 %padded, %w1
    %w2 = literal f32[32, 32, 1, 1] seed=5
    %pointwise = conv channels_first size=[1, 1] %depthwise, %w2
    %sum = add %pointwise, %active
    %pooled = reduce mean axes=[2, 3] %sum
    %w3 = literal f32[10, 32] seed=6  %classes = transpose [1, 0] %w3
    %logits = matmul %pooled, %classes
    return %logits
}"#;

/// Attention over two heads with a padding mask, a residual and a norm.
const ENCODER: &str = r#"module main {
    %x = parameter "x" : f32[s0, s1, 64]
    %padding = parameter "padding" : f32[s0, 1, 1, s1]
    %wq = literal f32[64, 64] seed=1  %q0 = matmul %x, %wq
    %wk = literal f32[64, 64] seed=2  %k0 = matmul %x, %wk
    %wv = literal f32[64, 64] seed=3  %v0 = matmul %x, %wv
    %q1 = reshape [s0, s1, 2, 32] %q0  %q = transpose [0, 2, 1, 3] %q1
    %k1 = reshape [s0, s1, 2, 32] %k0  %k = transpose [0, 2, 3, 1] %k1
    %v1 = reshape [s0, s1, 2, 32] %v0  %v = transpose [0, 2, 1, 3] %v1
    %scores = matmul %q, %k
    %r = literal f32[1, 1, 1, 1] {128.0}  %root = broadcast [s0, 2, s1, s1] %r
    %mask = broadcast [s0, 2, s1, s1] %padding
    %scaled = div %scores, %root  %logits = add %scaled, %mask  %weights = softmax %logits
    %mixed = matmul %weights, %v
    %m = transpose [0, 2, 1, 3] %mixed  %merged = reshape [s0, s1, 64] %m
    %wo = literal f32[64, 64] seed=4  %projected = matmul %merged, %wo
    %sum = add %projected, %x
    %y = normalize layer epsilon=1e-5 %sum
    return %y
}"#;

/// The kernels that a target makes of a model, once they are known to be right.
fn kernels(text: &str, shapes: &[&[usize]], target: &Target, precision: Precision) -> String {
    let random = &mut Rng::with_seed(0);
    let inputs = shapes
        .iter()
        .map(|shape| small_numbers(random, DType::F32, shape));
    let inputs: Vec<_> = inputs.collect();
    let session = compile(text, &only(target).precision(precision)).unwrap();
    let error = deviation(
        &run(&session, &inputs).unwrap()[0],
        &expected(text, &inputs)[0],
    );
    let limit = if precision == Precision::F16 {
        5e-3
    } else {
        1e-5
    };
    assert!(
        error.as_ref().is_ok_and(|error| error.norm < limit),
        "{error:?}"
    );
    session.plans()[0].to_string()
}

fn check(name: &str, text: &str, shapes: &[&[usize]]) {
    let mut settings = vec![("cpu", Target::cpu(), Precision::Original)];
    settings.extend(gpu().map(|gpu| ("gpu_f16", gpu, Precision::F16)));
    for (suffix, target, precision) in settings {
        let plan = kernels(text, shapes, &target, precision);
        insta::assert_snapshot!(format!("{name}_{suffix}"), plan, name);
    }
}

#[test]
fn a_convolutional_classifier() {
    check("classifier", CLASSIFIER, &[&[2, 3, 16, 16]]);
}

#[test]
fn an_encoder_layer() {
    check("encoder", ENCODER, &[&[2, 5, 64], &[2, 1, 1, 5]]);
}

/// `scale * x0 + x1` convolved with `scale * w0 + w1`, then a bias, two residuals and a ReLU.
const FUSED_CONVOLUTION: &str = r#"module main {
    %x0 = parameter "x0" : f32[2, 5, 6, 32]  %x1 = parameter "x1" : f32[2, 5, 6, 32]
    %w0 = parameter "w0" : f32[16, 3, 3, 16]  %w1 = parameter "w1" : f32[16, 3, 3, 16]
    %b = parameter "b" : f32[1, 1, 1, 16]
    %r0 = parameter "r0" : f32[2, 5, 6, 16]  %r1 = parameter "r1" : f32[2, 5, 6, 16]
    %scale = literal f32[1, 1, 1, 1] {0.5}
    %sx = broadcast [2, 5, 6, 32] %scale  %hx = mul %sx, %x0  %x = add %hx, %x1
    %sw = broadcast [16, 3, 3, 16] %scale  %hw = mul %sw, %w0  %w = add %hw, %w1
    %conv = conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=2 %x, %w
    %bias = broadcast [2, 5, 6, 16] %b  %biased = add %conv, %bias
    %once = add %biased, %r0  %twice = add %once, %r1
    %z = literal f32[1, 1, 1, 1] {0.0}  %zero = broadcast [2, 5, 6, 16] %z
    %y = max %twice, %zero
    return %y
}"#;

#[test]
fn a_convolution_of_several_inputs_filters_and_residuals_is_one_kernel() {
    let (input, filters, output) = (&[2, 5, 6, 32][..], &[16, 3, 3, 16], &[2, 5, 6, 16]);
    let shapes = [
        input,
        input,
        filters,
        filters,
        &[1, 1, 1, 16],
        output,
        output,
    ];
    for target in targets() {
        let plan = kernels(FUSED_CONVOLUTION, &shapes, &target, Precision::Original);
        assert_eq!(plan.matches(" = fused ").count(), 1, "{plan}");
        let kernel = plan.lines().skip_while(|line| !line.contains(" = fused "));
        let kernel = Vec::from_iter(kernel.take_while(|line| !line.contains("return")));
        insta::assert_snapshot!("fused_convolution", kernel.join("\n"), "one kernel");
    }
}
