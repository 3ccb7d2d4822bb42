//! From operators to kernels.

use tachylite_ir::{Module, Result};
use tachylite_passes::{Unlimited, fuse, lower};

use crate::check::{count, rewritten, snapshot};
use crate::limits::Abilities;

fn fuse_all(module: &Module) -> Result<Module> {
    fuse(module, &Unlimited)
}

const LAYER: &str = r#"
    %x = parameter "x" : f32[4, s0]
    %negated = neg %x  %rows = transpose [1, 0] %negated
    %w = literal f32[4, 6] seed=1  %projected = matmul %rows, %w
    %b = literal f32[1, 6] seed=2  %bias = broadcast [s0, 6] %b
    %sum = add %projected, %bias  %active = tanh %sum
    %heads = reshape [s0, 2, 3] %active  %y = transpose [1, 0, 2] %heads
    return %y, %sum"#;

#[test]
fn a_layer_is_one_kernel() {
    snapshot!(fuse_all, LAYER);
}

#[test]
fn a_check_is_a_prologue_only_of_a_gather() {
    snapshot!(
        fuse_all,
        r#"%ids = parameter "ids" : i32[s0]
           %checked = check "index" range=-100:99 %ids
           %codes = literal i8[100, 4] seed=1  %scales = literal f32[100] seed=2
           %rows = gather axis=0 %codes, %checked  %factors = gather axis=0 %scales, %checked
           %counts = check "count" range=-50:50 %ids  %total = reduce sum axes=[0] %counts
           return %rows, %factors, %total"#
    );
}

#[test]
fn what_a_target_declines_gets_kernels_of_its_own() {
    snapshot!(|module: &_| fuse(module, &Abilities::NONE), LAYER);
}

#[test]
fn work_is_not_repeated_under_a_broadcast_or_for_two_readers() {
    snapshot!(
        fuse_all,
        r#"%x = parameter "x" : f32[s0, 4]  %g = parameter "g" : f32[1, 4]
           %gate = sigmoid %g  %gates = broadcast [s0, 4] %gate
           %gated = mul %x, %gates
           %rows = reduce sum axes=[1] %gated  %columns = reduce max axes=[0] %gated
           return %rows, %columns"#
    );
}

#[test]
fn a_reduction_widens_bytes_as_it_loads_them() {
    snapshot!(
        fuse_all,
        r#"%x = parameter "x" : f32[s0, 4]  %codes = cast u8 %x
           %wide = cast i32 %codes  %sums = reduce sum axes=[1] %wide
           return %codes, %sums"#
    );
}

#[test]
fn a_result_that_is_read_in_another_order_ends_its_kernel() {
    snapshot!(
        fuse_all,
        r#"%x = parameter "x" : f32[s0, s0]
           %square = matmul %x, %x  %mirrored = transpose [1, 0] %square
           %y = add %square, %mirrored
           return %y"#
    );
}

#[test]
fn every_output_has_a_store_of_its_own() {
    snapshot!(
        fuse_all,
        r#"%x = parameter "x" : f32[s0]  %c = literal f32[2] {1.0, 2.0}
           %y = neg %x
           return %y, %y, %x, %c"#
    );
}

/// Layers that each read the features of all those before them.
fn dense_block(layers: usize, width: usize) -> String {
    let mut body = format!(r#"%x = parameter "x" : f32[s0, {width}]  %f0 = softmax %x"#);
    let mut features = "%f0".to_owned();
    for layer in 1..=layers {
        body += &format!(
            " %all{layer} = concat axis=1 {features}
              %w{layer} = literal f32[{}, {width}] seed={layer}
              %p{layer} = matmul %all{layer}, %w{layer}  %f{layer} = tanh %p{layer}",
            layer * width
        );
        features += &format!(", %f{layer}");
    }
    format!("{body} %y = concat axis=1 {features} return %y")
}

#[test]
fn kernels_store_side_by_side_in_place_of_concatenating() {
    snapshot!(|module: &_| lower(module, &Unlimited), dense_block(2, 4));
}

#[test]
fn more_features_than_a_kernel_has_buffers_are_still_not_copied() {
    let target = Abilities {
        composites: true,
        views: true,
        epilogues: true,
        stores: true,
        ..Abilities::NONE
    };
    let lowered = rewritten(&|module| lower(module, &target), &dense_block(20, 4), 0.0);
    assert_eq!(count(&lowered, "fused"), 21);
}

#[test]
fn parts_that_would_share_a_vector_are_concatenated_by_a_kernel() {
    let lowered = rewritten(&|module| lower(module, &Unlimited), &dense_block(2, 3), 0.0);
    assert_eq!(count(&lowered, "assemble"), 0);
}

#[test]
fn a_long_chain_is_cut_into_kernels_of_bounded_size() {
    let links = (1..=5000).map(|link| format!("%{link} = sin %{} ", link - 1));
    let body = format!(
        r#"%0 = parameter "x" : f32[s0] {} return %5000"#,
        links.collect::<String>()
    );
    let lowered = rewritten(&|module| lower(module, &Unlimited), &body, 0.0);
    assert!((40..120).contains(&count(&lowered, "fused")));
}
