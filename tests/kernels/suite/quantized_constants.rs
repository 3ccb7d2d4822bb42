//! Matmuls by quantised constants: each target packs them from their bytes, as compressed
//! weights.

use fastrand::Rng;
use tachylite_ir::DType;
use tachylite_kernel_tests::{CPU, Runner, VULKAN, on_every_target, operator, tensor};

on_every_target!(
    of_each_width_and_sign,
    with_zero_points_that_are_off_centre_or_floats,
    stored_with_k_as_the_outer_axis,
    in_blocks_of_each_size,
    with_scales_of_16_bits,
    merged_with_siblings,
    with_scales_that_are_subnormal_in_f16,
);

/// With any `K` here, enough columns for the CPU to compress weights. No vector width divides it.
const COLUMNS: usize = 131;

/// A weight of `[depth, columns]`, whose values are all exact in `f16`.
#[derive(Clone, Copy, Debug)]
pub struct Weight {
    pub depth: usize,
    pub columns: usize,
    /// `i8` or `u8`.
    pub codes: &'static str,
    pub bits: usize,
    /// Whether K is the inner axis in memory, as in `MatMulNBits`.
    pub is_transposed: bool,
    pub block: usize,
    pub scales: &'static str,
    pub zero_points: ZeroPoints,
}

#[derive(Clone, Copy, Debug)]
pub enum ZeroPoints {
    Absent,
    Uniform(f32),
    /// As the codes are.
    Packed,
    Floats,
}

pub const Q4: Weight = Weight {
    depth: 128,
    columns: COLUMNS,
    codes: "u8",
    bits: 4,
    is_transposed: true,
    block: 32,
    scales: "f32",
    zero_points: ZeroPoints::Uniform(8.0),
};

fn elements(dtype: &str, shape: &[usize], mut element: impl FnMut() -> String) -> String {
    let all = Vec::from_iter((0..shape.iter().product()).map(|_: usize| element()));
    format!("{dtype}{shape:?} {{{}}}", all.join(", "))
}

impl Weight {
    pub fn text(self, random: &mut Rng) -> String {
        let stored = |mut pair: [usize; 2]| {
            if self.is_transposed {
                pair.reverse();
            }
            pair
        };
        let (shape, block) = (stored([self.depth, self.columns]), stored([self.block, 1]));
        let blocks = stored([self.depth.div_ceil(self.block), self.columns]);
        let choice =
            |random: &mut Rng, numbers: [f32; 3]| format!("{:?}", numbers[random.usize(..3)]);
        let scales = elements(self.scales, &blocks, || choice(random, [1.0, -0.5, 0.25]));
        let zero_points = match self.zero_points {
            ZeroPoints::Absent => String::new(),
            ZeroPoints::Uniform(zero) => {
                format!(", zero_points block={shape:?} f32[1, 1] {{{zero:?}}}")
            }
            ZeroPoints::Packed => format!(
                ", zero_points block={block:?} {}",
                self.integers(blocks, random)
            ),
            ZeroPoints::Floats => {
                let floats = elements(self.scales, &blocks, || choice(random, [0.5, 7.0, -2.5]));
                format!(", zero_points block={block:?} {floats}")
            }
        };
        let codes = self.integers(shape, random);
        let quantized =
            format!("quantized f32 ({codes}, scales block={block:?} {scales}{zero_points})");
        match self.is_transposed {
            true => format!("transpose [1, 0] ({quantized})"),
            false => quantized,
        }
    }

    fn integers(self, shape: [usize; 2], random: &mut Rng) -> String {
        let (Self { codes, bits, .. }, mut byte) = (self, || format!("{:#x}", random.u8(..)));
        if bits == 8 {
            return elements(codes, &shape, byte);
        }
        let bytes = elements("u8", &[(shape[0] * shape[1] * bits).div_ceil(8)], &mut byte);
        format!("packed {codes}{shape:?} bits={bits} ({bytes})")
    }
}

/// Checks a GEMV and a GEMM in `dtype` by some weights side by side, and that the weights take the
/// given bits on the CPU and on a GPU.
#[track_caller]
fn check_in(
    on: &Runner,
    dtype: &str,
    weights: &[Weight],
    [cpu_bits, gpu_bits]: [Option<usize>; 2],
) {
    let (random, depth) = (&mut Rng::with_seed(0), weights[0].depth);
    let parts = Vec::from_iter(weights.iter().map(|weight| weight.text(random)));
    let matrix = match &parts[..] {
        [only] => only.clone(),
        _ => format!("concat axis=1 ({})", parts.join(", ")),
    };
    let operands = [
        format!("{dtype}[s0, {depth}]"),
        format!("literal cast {dtype} ({matrix})"),
    ];
    // Up to 16 rows can be a GEMV on the CPU.
    let mut case = match on.name() {
        CPU => operator("matmul", &operands).at(&[[1], [2], [9], [16], [17]]),
        _ => operator("matmul", &operands).at(&[[1], [9]]),
    };
    for bits in [4, 8] {
        case = case
            .runs_if(CPU, &format!("{bits}-bit weights"), cpu_bits == Some(bits))
            .runs_if(VULKAN, &format!("{bits}-bit codes"), gpu_bits == Some(bits));
    }
    case.of_small_numbers().check(on);
}

#[track_caller]
fn check(on: &Runner, weight: Weight, bits: usize) {
    check_in(on, "f32", &[weight], [Some(bits); 2]);
}

fn of_each_width_and_sign(on: &Runner) {
    for (codes, bits, zero_points) in [
        ("u8", 2, ZeroPoints::Uniform(2.0)),
        ("i8", 2, ZeroPoints::Packed),
        ("u8", 4, ZeroPoints::Packed),
        ("i8", 4, ZeroPoints::Absent),
        ("u8", 8, ZeroPoints::Uniform(128.0)),
        ("i8", 8, ZeroPoints::Packed),
    ] {
        check(
            on,
            Weight {
                codes,
                bits,
                zero_points,
                ..Q4
            },
            bits.max(4),
        );
    }
}

fn with_zero_points_that_are_off_centre_or_floats(on: &Runner) {
    for zero_points in [
        ZeroPoints::Absent,
        ZeroPoints::Uniform(7.5),
        ZeroPoints::Floats,
    ] {
        check(on, Weight { zero_points, ..Q4 }, 4);
    }
}

/// An odd N starts every other row in the middle of a byte.
fn stored_with_k_as_the_outer_axis(on: &Runner) {
    for (codes, bits) in [("i8", 4), ("u8", 8)] {
        let (is_transposed, zero_points) = (false, ZeroPoints::Packed);
        check(
            on,
            Weight {
                codes,
                bits,
                is_transposed,
                zero_points,
                ..Q4
            },
            bits,
        );
    }
}

fn in_blocks_of_each_size(on: &Runner) {
    for (depth, block, bits) in [
        (128, 16, [Some(4), None]),
        (384, 128, [Some(4); 2]),
        (352, 64, [Some(4); 2]),
        (136, 32, [Some(4), None]),
        (128, 128, [Some(4); 2]),
        (128, 20, [None; 2]),
        (129, 32, [None; 2]),
    ] {
        let zero_points = ZeroPoints::Packed;
        check_in(
            on,
            "f32",
            &[Weight {
                depth,
                block,
                zero_points,
                ..Q4
            }],
            bits,
        );
    }
}

fn with_scales_of_16_bits(on: &Runner) {
    let (scales, zero_points) = ("f16", ZeroPoints::Floats);
    let halves = Weight {
        scales,
        zero_points,
        ..Q4
    };
    check(on, halves, 4);
    check(
        on,
        Weight {
            scales: "bf16",
            ..Q4
        },
        4,
    );
    check_in(on, "f16", &[halves], [Some(4); 2]);
    check_in(
        on,
        "f16",
        &[Weight {
            codes: "i8",
            zero_points: ZeroPoints::Packed,
            ..Q4
        }],
        [Some(4); 2],
    );
}

fn merged_with_siblings(on: &Runner) {
    let narrow = Weight { columns: 37, ..Q4 };
    check_in(on, "f32", &[narrow, Q4, narrow], [Some(4); 2]);
    let unlike = Weight {
        block: 64,
        scales: "f16",
        zero_points: ZeroPoints::Packed,
        is_transposed: false,
        ..Q4
    };
    check_in(on, "f32", &[narrow, unlike], [Some(4); 2]);
    check_in(on, "f32", &[narrow, Weight { bits: 8, ..Q4 }], [Some(8); 2]);
}

/// `f16` holds these weights to a part in a thousand, but their scale only to one in seventeen.
fn with_scales_that_are_subnormal_in_f16(on: &Runner) {
    let codes = elements("i8", &[64, COLUMNS], || "127".into());
    let scales = elements("f32", &[2, COLUMNS], || "5.06e-7".into());
    let operands = [
        "f16[1, 64]".to_owned(),
        format!("literal quantized f16 ({codes}, scales block=[32, 1] {scales})"),
    ];
    operator("matmul", &operands)
        .given(0, tensor(DType::F16, &[1, 64], |_| 1.0))
        .runs(VULKAN, "8-bit codes")
        .check(on);
}
