//! Matrix products.

use itertools::iproduct;
use tachylite_vulkan::VulkanOptions;

use crate::check::{has_feature, is_hardware, module, on_one_unit, operator, options, target};

const FLOATS: [&str; 2] = ["f32", "f16"];

#[test]
fn by_weights() {
    for dtype in FLOATS {
        for (depth, columns) in [(256, 64), (203, 75)] {
            let left = format!("{dtype}[s0, {depth}]");
            let right = format!("literal {dtype}[{depth}, {columns}] seed=1");
            let product = operator("matmul", &[&left, &right]).at(&[[33], [64]]);
            product.with_other_tilings().run();
        }
    }
}

#[test]
fn of_batches_with_every_size_symbolic() {
    for dtype in FLOATS {
        let (left, right) = (format!("{dtype}[3, s0, s1]"), format!("{dtype}[3, s1, s2]"));
        let product = operator("matmul", &[&left, &right]);
        product.at(&[[17, 70, 35], [32, 128, 64], [4, 0, 4]]).run();
    }
    operator("matmul", &["f32[s0, 8]", "f32[8, 3]"])
        .at(&[[0]])
        .run();
}

#[test]
fn of_transposed_operands() {
    for dtype in FLOATS {
        module(&format!(
            "%x = parameter \"x\" : {dtype}[2, 72, 40]
             %y = parameter \"y\" : {dtype}[2, 24, 72]
             %w = literal {dtype}[2, 19, 24] seed=1
             %left = transpose [0, 2, 1] %x
             %right = transpose [0, 2, 1] %y
             %weights = transpose [0, 2, 1] %w
             %first = matmul %left, %right
             %second = matmul %first, %weights
             return %second"
        ))
        .with_other_tilings()
        .run();
    }
}

#[test]
fn with_an_epilogue_and_a_permuted_store() {
    for dtype in FLOATS {
        let kernels = module(&format!(
            "%x = parameter \"x\" : {dtype}[s0, 72]
             %residual = parameter \"residual\" : {dtype}[s0, 96]
             %w = literal {dtype}[72, 96] seed=1
             %bias = literal {dtype}[1, 96] seed=2
             %biases = broadcast [s0, 96] %bias
             %product = matmul %x, %w
             %biased = add %product, %biases
             %active = gelu %biased
             %sum = add %active, %residual
             %heads = reshape [s0, 4, 24] %sum
             %y = transpose [1, 0, 2] %heads
             return %y, %biased"
        ))
        .at(&[[21]])
        .with_other_tilings()
        .run();
        assert!(kernels.iter().all(|name| name.starts_with("matmul")));
    }
}

#[test]
fn a_deep_product_is_split_and_can_run_again() {
    let wide_device = VulkanOptions {
        compute_units: 64.try_into().ok(),
        ..options()
    };
    for (left, right) in [
        ("f32[3, 6000]", "f32[6000, 20]"),
        ("f16[3, 6000]", "f16[6000, 20]"),
        ("f16[3, 30000]", "literal f16[30000, 20] seed=1"),
    ] {
        let product = operator("matmul", &[left, right]).at(&[[], []]);
        let kernels = product.with([wide_device.clone()]).run();
        assert!(
            kernels.iter().all(|name| name.contains("split-K")),
            "{kernels:?}"
        );
    }
}

#[test]
fn cooperative_matrices_are_used_unless_turned_off() {
    if target(&options()).is_none() {
        return;
    }
    let has_them = has_feature("cooperative matrices");
    for cooperative_matrices in [true, false] {
        let options = VulkanOptions {
            cooperative_matrices,
            ..options()
        };
        let product = operator("matmul", &["f16[16, 32]", "f16[32, 16]"]);
        let kernel = product.with([options]).run().remove(0);
        assert_eq!(kernel.contains("coopmat"), has_them && cooperative_matrices);
    }
}

#[test]
fn of_other_types() {
    operator("matmul accumulator=i32", &["u8[9, 70]", "i8[70, 11]"]).run();
    operator(
        "matmul accumulator=i32",
        &["i8[33, 96]", "literal i8[96, 40] seed=1"],
    )
    .run();
    operator(
        "matmul accumulator=i16",
        &["i16[2, 3, 300]", "u16[2, 300, 5]"],
    )
    .run();
    operator("matmul accumulator=i64", &["i64[4, 4]", "i64[4, 4]"]).run();
    operator("matmul", &["f64[5, 9]", "f64[9, 3]"]).run();
    operator("matmul", &["bf16[5, 40]", "bf16[40, 12]"]).run();
}

#[test]
fn of_bytes_by_dot_products() {
    let has_them = has_feature("integer dot products");
    let without_matrices = VulkanOptions {
        cooperative_matrices: false,
        ..options()
    };
    for (left, right) in [
        ("u8[37, 208]", "literal i8[208, 40] seed=1"),
        ("i8[5, 71]", "literal u8[71, 9] seed=1"),
        ("u8[2, 3, 20]", "literal u8[2, 20, 6] seed=1"),
        ("i8[2, 20000]", "literal i8[20000, 8] seed=1"),
    ] {
        let product = operator("matmul accumulator=i32", &[left, right]);
        let kernels = product.with([without_matrices.clone()]).run();
        let is_dotted = kernels.iter().any(|name| name.contains("dot products"));
        assert_eq!(is_dotted, has_them, "{kernels:?}");
    }
    // Seeded literals are small, so these reach the ends of both ranges.
    for [left, right] in [["u8", "i8"], ["i8", "u8"], ["u8", "u8"], ["i8", "i8"]] {
        module(&format!(
            r#"%x = parameter "x" : {left}[9, 48]  %y = parameter "y" : {right}[7, 48]
               %turned = transpose [1, 0] %y  %product = matmul accumulator=i32 %x, %turned
               return %product"#
        ))
        .run();
    }
}

#[test]
fn of_bytes_on_their_own_matrices() {
    let has_them = has_feature("8-bit matrices");
    // A product of seeded bytes wraps, and so covers their range.
    let weights = |shape: &str| format!("literal mul (i8{shape} seed=1, i8{shape} seed=2)");
    let conv = "conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=4 accumulator=i32";
    for (op, left, right) in [
        (
            "matmul accumulator=i32",
            "u8[70, 512]",
            weights("[512, 64]"),
        ),
        (
            "matmul accumulator=i32",
            "i8[33, 202]",
            weights("[202, 75]"),
        ),
        (
            "matmul accumulator=i32",
            "u8[3, 9000]",
            weights("[9000, 11]"),
        ),
        (conv, "u8[2, 7, 7, 32]", weights("[32, 3, 3, 8]")),
        (
            "matmul accumulator=i32",
            "u8[300, 256]",
            weights("[256, 256]"),
        ),
    ] {
        // One unit gets the tiles of a large product.
        let devices = [options(), on_one_unit()];
        let ranked = iproduct!(devices, [0, 3]).map(|(device, tiling_rank)| VulkanOptions {
            tiling_rank,
            ..device
        });
        let kernels = operator(op, &[left, &right]).with(ranked).run();
        assert!(
            (kernels.iter()).all(|name| name.contains("packed") == has_them),
            "{kernels:?}"
        );
    }
}

#[test]
fn of_one_row() {
    for right in [
        "literal f32[200, 76] seed=1",
        "f32[200, 75]",
        "f16[200, 72]",
    ] {
        let left = if right.contains("f16") {
            "f16[1, 200]"
        } else {
            "f32[1, 200]"
        };
        let kernels = operator("matmul", &[left, right]).run();
        assert!(kernels.iter().all(|name| name.contains("gemv")));
    }
    module(
        r#"%x = parameter "x" : f32[3, 1, s0]  %y = parameter "y" : f32[3, 9, s0]
           %turned = transpose [0, 2, 1] %y  %product = matmul %x, %turned
           return %product"#,
    )
    .at(&[[200], [0]])
    .run();
}

#[test]
fn by_weights_that_stay_quantised() {
    // Each has the shape [24, 3, 64]: blocks of 64 along a depth of 192.
    let spread = |constant: &str| format!("broadcast [24, 3, 64] ({constant})");
    let nibbles = format!("and (u8[24, 3, 64] seed=1, {})", spread("u8[1, 1, 1] {15}"));
    let bytes = |dtype| format!("mul ({dtype}[24, 3, 64] seed=2, {dtype}[24, 3, 64] seed=3)");
    let (middle, zeros) = ("f32[1, 1, 1] {8.0}", "cast f32 (u8[24, 3, 1] seed=4)");
    for (dtype, codes, zero, bits) in [
        ("f32", nibbles.clone(), middle, 4),
        ("f16", nibbles, zeros, 4),
        ("f16", bytes("u8"), middle, 8),
        ("f32", bytes("i8"), zeros, 8),
    ] {
        let centred = format!("sub (cast f32 ({codes}), {})", spread(zero));
        let scaled = format!("mul ({centred}, {})", spread("f32[24, 3, 1] seed=5"));
        let part = format!("transpose [1, 0] (reshape [24, 192] ({scaled}))");
        let weights = format!("literal cast {dtype} (concat axis=1 ({part}, {part}))");
        let kernels = operator("matmul", &[&format!("{dtype}[s0, 192]"), &weights])
            .at(&[[1], [3], [20]])
            .with([on_one_unit()])
            .run();
        let codes = format!("{bits}-bit codes");
        assert!(
            kernels.iter().all(|name| name.contains(&codes)),
            "{kernels:?}"
        );
    }
}

#[test]
fn of_bf16_on_its_own_matrices() {
    let has_them = has_feature("bf16 matrices");
    for right in ["literal bf16[203, 75] seed=1", "bf16[203, 75]"] {
        let product = operator("matmul", &["bf16[33, 203]", right]);
        let kernels = product.with_other_tilings().run();
        assert!((kernels.iter()).all(|name| name.contains("subgroups") == has_them));
    }
}

#[test]
fn large_enough_for_large_tiles() {
    if is_hardware() {
        for right in ["literal f16[520, 776] seed=1", "f16[520, 776]"] {
            operator("matmul", &["f16[1500, 520]", right])
                .with_other_tilings()
                .run();
        }
    }
    operator("matmul", &["f32[260, 40]", "f32[40, 264]"])
        .with_other_tilings()
        .run();
}
