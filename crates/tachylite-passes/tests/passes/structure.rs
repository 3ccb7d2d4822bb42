//! The passes that move work between operators.

use tachylite_ir::ErrorKind;
use tachylite_passes::{
    Pipeline, Unlimited, decompose, fold_conv_scales, hoist_slices, merge_sibling_matmuls,
};

use crate::check::{F32_TOLERANCE, count, parse, rewritten, snapshot};
use crate::limits::Abilities;

fn batch_norm(outputs: &str) -> String {
    format!(
        r#"%x = parameter "x" : f32[s0, 2, s1]
           %w = literal f32[2, 2, 1] {{1.0, 2.0, 3.0, 4.0}}
           %conv = conv channels_first size=[1] %x, %w
           %b = literal f32[1, 2, 1] {{1.0, -1.0}}  %bias = broadcast [s0, 2, s1] %b
           %s = literal f32[1, 2, 1] {{2.0, 0.5}}  %scale = broadcast [s0, 2, s1] %s
           %biased = add %conv, %bias  %scaled = mul %scale, %biased  %y = add %scaled, %bias
           return {outputs}"#
    )
}

#[test]
fn a_batch_norm_folds_into_its_convolution() {
    snapshot!(fold_conv_scales, batch_norm("%y"));
}

#[test]
fn a_convolution_with_another_user_keeps_its_weights() {
    for outputs in ["%y, %conv", "%y, %biased"] {
        let module = rewritten(&fold_conv_scales, &batch_norm(outputs), 0.0);
        assert_eq!((count(&module, "conv"), count(&module, "mul")), (1, 1));
    }
}

#[test]
fn sibling_projections_merge_unless_they_have_an_epilogue() {
    snapshot!(
        merge_sibling_matmuls,
        r#"%x = parameter "x" : f32[s0, 4]
           %wq = literal f32[4, 2] seed=1  %wk = literal f32[4, 6] seed=2
           %wg = literal f32[4, 8] seed=3
           %b = literal f32[1, 2] {1.0, 2.0}  %bias = broadcast [s0, 2] %b
           %projected = matmul %x, %wq  %q = add %projected, %bias
           %k = matmul %x, %wk
           %g = matmul %x, %wg  %gate = tanh %g
           %first = softmax %q  %second = softmax %k
           return %first, %second, %gate"#
    );
}

fn last_layer(outputs: &str) -> String {
    format!(
        r#"%x = parameter "x" : f32[s0, s1, 8]
           %h = reshape [s0, s1, 2, 4] %x  %heads = transpose [0, 2, 1, 3] %h
           %mixed = attention scale=0.5 %heads, %heads, %heads
           %m = transpose [0, 2, 1, 3] %mixed  %merged = reshape [s0, s1, 8] %m
           %w = literal f32[8, 8] seed=1  %projected = matmul %merged, %w
           %sum = add %projected, %x  %normal = normalize layer epsilon=1e-5 %sum
           %last = slice axis=1 start=s1 - 1 length=1 %normal
           %column = slice axis=2 start=0 length=1 %normal
           return {outputs}"#
    )
}

#[test]
fn only_the_token_that_is_read_is_computed() {
    let pass = |module: &_| hoist_slices(&tachylite_passes::eliminate_dead_code(module)?);
    snapshot!(pass, last_layer("%last"));
}

#[test]
fn no_slice_is_hoisted_along_a_row_or_for_one_of_two_users() {
    for outputs in ["%column", "%last, %normal", "%last, %column"] {
        let live = tachylite_passes::eliminate_dead_code(&parse(&last_layer(outputs))).unwrap();
        assert_eq!(hoist_slices(&live).unwrap(), live, "{outputs}");
    }
}

#[test]
fn a_slice_is_hoisted_through_any_rowwise_or_pointwise_operator() {
    snapshot!(
        hoist_slices,
        r#"%x = parameter "x" : f32[s0, 8]
           %running = scan max %x  %best = top_k largest count=8 %running
           %bits = bit_cast u64 %best
           %last = slice axis=0 start=s0 - 1 length=1 %bits
           %sums = scan sum %x  %total = slice axis=1 start=7 length=1 %sums
           return %last, %total"#
    );
}

#[test]
fn composites_decompose_for_a_target_that_lacks_them() {
    snapshot!(
        |module: &_| decompose(module, &Abilities::NONE),
        r#"%x = parameter "x" : f32[s0, 4]
           %normal = normalize rms epsilon=1e-5 %x
           %y = attention scale=0.5 zero_nan_rows %normal, %x, %x
           return %y"#
    );
}

#[test]
fn log_softmax_and_arg_reduce_decompose_to_the_same_results() {
    for op in [
        "log_softmax",
        "arg_reduce largest first",
        "arg_reduce smallest last",
    ] {
        let body = format!(
            r#"%x = parameter "x" : f32[s0, 9]  %tied = round %x  %y = {op} %tied  return %y"#
        );
        let pass = |module: &_| decompose(module, &Abilities::NONE);
        assert!(count(&rewritten(&pass, &body, F32_TOLERANCE), "reduce") >= 2);
    }
}

#[test]
fn a_pass_is_disabled_by_its_name() {
    let body = batch_norm("%y");
    let multiplications = |pipeline: Pipeline| {
        count(
            &rewritten(&|module| pipeline.optimize(module), &body, F32_TOLERANCE),
            "mul",
        )
    };
    assert_eq!(multiplications(Pipeline::default()), 0);
    assert_eq!(
        multiplications(Pipeline::default().without("fold-conv-scales").unwrap()),
        1
    );

    let kernels = |pipeline: Pipeline| {
        count(
            &rewritten(&|module| pipeline.lower(module, &Unlimited), &body, 0.0),
            "fused",
        )
    };
    assert_eq!(
        (kernels(Pipeline::default()), kernels(Pipeline::MINIMAL)),
        (1, 4)
    );

    let error = Pipeline::default().without("inline").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(
        error
            .to_string()
            .starts_with("there is no pass \"inline\"; there are simplify, ")
    );
}
