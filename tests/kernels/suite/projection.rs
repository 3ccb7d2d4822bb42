//! Matmuls by constant weights as a language model has them: of few rows, after a norm, before a gate.

use itertools::iproduct;
use tachylite_kernel_tests::{Case, Runner, Tuning, VULKAN, module, on_every_target, operator};

on_every_target!(
    one_row_by_each_kind_of_weight,
    several_rows_by_codes,
    a_norm_is_the_prologue_of_one_row,
    a_norm_reads_a_row_of_a_tensor_that_needs_64_bit_offsets,
    a_norm_of_other_rows_stays_a_kernel,
    a_gate_is_the_epilogue_of_any_rows,
    a_layer_is_a_kernel_for_each_matmul,
);

#[derive(Clone, Copy, PartialEq)]
enum Weights {
    Floats,
    /// Floats that are stored with K as the inner axis.
    Transposed,
    /// Blocks of 32 with a zero point of 8, as onnxruntime writes them.
    Nibbles,
    /// Blocks of 64, each with a zero point.
    NibblesWithZeros,
    /// One scale of `f32` and one zero point that is not whole for each column.
    BytesByColumn,
    /// Signed, in blocks of 32.
    Bytes,
}

use Weights::{Bytes, BytesByColumn, Floats, Nibbles, NibblesWithZeros, Transposed};

const CODES: [Weights; 4] = [Nibbles, NibblesWithZeros, BytesByColumn, Bytes];
const ALL: [Weights; 6] = [
    Floats,
    Transposed,
    Nibbles,
    NibblesWithZeros,
    BytesByColumn,
    Bytes,
];

impl Weights {
    fn literal(self, dtype: &str, [depth, columns]: [usize; 2], seed: usize) -> String {
        let shape = format!("[{depth}, {columns}]");
        let blockwise = |dtype: &str, rows: usize, seed: usize| {
            let count = depth.div_ceil(rows);
            format!("block=[{rows}, 1] {dtype}[{count}, {columns}] seed={seed}")
        };
        let (scales, zeros) = (seed + 100, seed + 200);
        // A product of seeded bytes wraps, and so covers their range.
        let bytes = |codes| format!("mul ({codes}{shape} seed={seed}, {codes}{shape} seed=99)");
        let nibbles = format!("u8{shape} seed={seed}");
        let (codes, scales, zeros) = match self {
            Floats => return format!("literal {dtype}{shape} seed={seed}"),
            Transposed => {
                return format!(
                    "literal transpose [1, 0] ({dtype}[{columns}, {depth}] seed={seed})"
                );
            }
            Nibbles => (
                nibbles,
                blockwise(dtype, 32, scales),
                format!("block={shape} u8[1, 1] {{8}}"),
            ),
            NibblesWithZeros => (
                nibbles,
                blockwise(dtype, 64, scales),
                blockwise("u8", 64, zeros),
            ),
            BytesByColumn => (
                bytes("u8"),
                blockwise("f32", depth, scales),
                blockwise("f32", depth, zeros),
            ),
            Bytes => (
                bytes("i8"),
                blockwise(dtype, 32, scales),
                format!("block={shape} i8[1, 1] {{0}}"),
            ),
        };
        format!("literal quantized {dtype} ({codes}, scales {scales}, zero_points {zeros})")
    }
}

fn matmul(dtype: &str, weights: Weights, shape: [usize; 2]) -> Case {
    let rows = format!("{dtype}[s0, {}]", shape[0]);
    operator("matmul", &[rows, weights.literal(dtype, shape, 1)])
}

/// A device so small that each thread takes several steps. On hardware, also the real one, with and
/// without cooperative matrices, and with other tilings.
fn devices(on: &Runner) -> Vec<Tuning> {
    let plain = Tuning {
        without_cooperative_matrices: true,
        ..Tuning::default()
    };
    let others = [Tuning::default(), plain, Tuning::units(2).ranked(3)];
    let others = others.into_iter().filter(|_| on.is_hardware_gpu());
    others.chain([Tuning::units(1)]).collect()
}

/// A depth that takes a thread several rounds and then an odd step. A software GPU takes long for it.
fn long_depth(on: &Runner) -> usize {
    if on.is_hardware_gpu() { 2336 } else { 416 }
}

fn one_row_by_each_kind_of_weight(on: &Runner) {
    matmul("f16", Nibbles, [1120, 70])
        .at(&[[1]])
        .runs_only(VULKAN, "gemv")
        .check(on);
    let shapes = [[32, 3], [96, 131], [long_depth(on), 300]];
    for (dtype, weights, shape) in iproduct!(["f32", "f16", "bf16"], ALL, shapes) {
        matmul(dtype, weights, shape)
            .at(&[[1]])
            .with(devices(on))
            .sweep(on);
    }
}

fn several_rows_by_codes(on: &Runner) {
    matmul("f32", NibblesWithZeros, [160, 37])
        .at(&[[3], [7]])
        .runs_only(VULKAN, "gemv")
        .check(on);
    for (dtype, weights) in iproduct!(["f32", "f16", "bf16"], CODES) {
        matmul(dtype, weights, [352, 131])
            .at(&[[2], [16], [13], [70]])
            .runs_only(VULKAN, "-bit codes")
            .sweep(on);
    }
    if on.is_hardware_gpu() {
        for (rows, weights) in [(16, Nibbles), (600, Nibbles), (100, Bytes)] {
            matmul("f16", weights, [1120, 776])
                .at(&[[rows]])
                .with_other_tilings()
                .check(on);
        }
    }
}

/// `%y` is `%x` normalised, with so many of a scale and a shift, by some weights.
fn normalized(
    dtype: &str,
    rows: &str,
    norm: &str,
    steps: usize,
    weights: Weights,
    depth: usize,
) -> Case {
    let result = ["%normal", "%scaled", "%shifted"][steps];
    let weights = weights.literal(dtype, [depth, 70], 1);
    module(&format!(
        r#"%x = parameter "x" : {dtype}[{rows}, {depth}]
        %normal = normalize {norm} epsilon=0.01 %x
        %g = literal {dtype}[1, {depth}] seed=2  %scale = broadcast [{rows}, {depth}] %g
        %b = literal {dtype}[1, {depth}] seed=3  %shift = broadcast [{rows}, {depth}] %b
        %scaled = mul %normal, %scale  %shifted = add %shift, %scaled
        %w = {weights}
        %y = matmul {result}, %w
        return %y"#
    ))
}

fn a_norm_is_the_prologue_of_one_row(on: &Runner) {
    normalized("f16", "1", "rms", 1, Nibbles, 1120)
        .with([Tuning::units(1)])
        .runs_only(VULKAN, ", norm")
        .check(on);
    normalized("f32", "1", "layer", 2, Bytes, 96)
        .runs_only(VULKAN, ", norm")
        .check(on);
    let norms = [("rms", 0), ("layer", 1), ("rms", 2)];
    for (dtype, weights, (norm, steps)) in iproduct!(["f32", "f16", "bf16"], ALL, norms) {
        let case = normalized(dtype, "1", norm, steps, weights, long_depth(on)).with(devices(on));
        match CODES.contains(&weights) {
            true => case.runs_only(VULKAN, ", norm").sweep(on),
            false => case.sweep(on),
        }
    }
}

fn a_norm_reads_a_row_of_a_tensor_that_needs_64_bit_offsets(on: &Runner) {
    if !on.has_feature("sparse binding") {
        return;
    }
    let small_allocations = Tuning {
        allocation_limit: Some(1 << 16),
        ..Tuning::default()
    };
    for weights in [Floats, Nibbles] {
        let weights = weights.literal("f16", [64, 40], 1);
        module(&format!(
            r#"%x = parameter "x" : f16[1100, 64]
            %last = slice axis=0 start=1099 length=1 %x
            %normal = normalize rms epsilon=0.01 %last
            %w = {weights}  %y = matmul %normal, %w
            return %y"#
        ))
        .with([small_allocations])
        .check(on);
    }
}

fn a_norm_of_other_rows_stays_a_kernel(on: &Runner) {
    // Several rows, a row that is not whole octets, and one that shared memory cannot hold.
    for (rows, weights, depth) in [
        ("2", Nibbles, 64),
        ("1", Floats, 100),
        ("1", Nibbles, 25_600),
    ] {
        normalized("f16", rows, "rms", 1, weights, depth)
            .runs(VULKAN, "normalize")
            .sweep(on);
    }
}

/// The instructions that make `%gated` from `%rows`.
fn gated(dtype: &str, activation: &str, weights: Weights, shape: [usize; 2]) -> String {
    let [gate, up] = [4, 5].map(|seed| weights.literal(dtype, shape, seed));
    let active = match activation {
        "silu" => "%share = sigmoid %sums  %active = mul %sums, %share".to_owned(),
        _ => format!("%active = {activation} %sums"),
    };
    format!(
        "%gate = {gate}  %up = {up}
        %sums = matmul %rows, %gate  {active}
        %linear = matmul %rows, %up  %gated = mul %active, %linear"
    )
}

fn a_gate_is_the_epilogue_of_any_rows(on: &Runner) {
    let case = |dtype: &str, activation, weights, columns| {
        let gated = gated(dtype, activation, weights, [64, columns]);
        module(&format!(
            r#"%rows = parameter "x" : {dtype}[s0, 64] {gated} return %gated"#
        ))
    };
    case("f32", "silu", Nibbles, 37)
        .at(&[[1], [40]])
        .runs_only(VULKAN, ", gate")
        .check(on);
    case("f16", "gelu_tanh", Floats, 72)
        .at(&[[1], [9]])
        .check(on);
    let kinds = [Floats, Transposed, Nibbles, NibblesWithZeros];
    let activations = [("silu", 136), ("gelu", 37)];
    for (dtype, weights, (activation, columns)) in
        iproduct!(["f32", "f16", "bf16"], kinds, activations)
    {
        case(dtype, activation, weights, columns)
            .at(&[[1], [3], [70]])
            .with(devices(on))
            .sweep(on);
    }
}

fn a_layer_is_a_kernel_for_each_matmul(on: &Runner) {
    let gated = gated("f32", "silu", Nibbles, [64, 96]);
    let down = Nibbles.literal("f32", [96, 64], 6);
    module(&format!(
        r#"%x = parameter "x" : f32[1, 64]
        %normal = normalize rms epsilon=1e-5 %x
        %scale = literal f32[1, 64] seed=1  %rows = mul %normal, %scale
        {gated}
        %down = {down}  %change = matmul %gated, %down  %y = add %x, %change
        return %y"#
    ))
    .expect(VULKAN, |profiles| {
        profiles[0].len() == 2 && profiles[0][0].contains(", norm, gate")
    })
    .check(on);
}
