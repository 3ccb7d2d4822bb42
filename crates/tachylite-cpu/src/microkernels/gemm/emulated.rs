//! Microkernels for this crate's own tests, with the tile shapes and packed layouts of matrix
//! units. They are scalar loops that index their panels as the spec says, and so show that the
//! drivers assume nothing else.

use std::cell::Cell;
use std::sync::OnceLock;

use half::bf16;
use tachylite_ir::DType;

use super::interface::GemmMicrokernel;
use super::spec::GemmSpec;
use crate::microkernels::args::TileArgs;
use crate::simd::Simd;

const WIDE_F32: GemmSpec = GemmSpec {
    lhs: DType::F32,
    rhs: DType::F32,
    accumulator: DType::F32,
    mr: 16,
    nr: 48,
    n_step: 16,
    k_step: 2,
    lhs_interleave: Some(2),
    rhs_interleave: 2,
    saturates: false,
    rate: 100,
};

const LIKE_AMX: GemmSpec = GemmSpec {
    lhs: DType::BF16,
    rhs: DType::BF16,
    nr: 16,
    k_step: 32,
    lhs_interleave: Some(32),
    rate: 800,
    ..WIDE_F32
};

const LIKE_I8MM: GemmSpec = GemmSpec {
    lhs: DType::U8,
    rhs: DType::I8,
    accumulator: DType::I32,
    mr: 2,
    nr: 32,
    k_step: 8,
    lhs_interleave: Some(8),
    rhs_interleave: 8,
    rate: 800,
    ..WIDE_F32
};

thread_local! {
    /// Stands for a tile configuration.
    static CONFIGURED: Cell<Option<&'static GemmSpec>> = const { Cell::new(None) };
}

/// Called before each run. The tests of guard pages use it to make an overrun.
pub static BEFORE_RUN: OnceLock<fn(&TileArgs)> = OnceLock::new();

struct Emulated(&'static GemmSpec);

pub(super) fn detect(_: impl Simd) -> Vec<Box<dyn GemmMicrokernel>> {
    let boxed = |spec| Box::new(Emulated(spec)) as Box<dyn GemmMicrokernel>;
    [&LIKE_AMX, &LIKE_I8MM, &WIDE_F32].map(boxed).into()
}

/// # Safety
/// There must be an element of `dtype` at that index.
unsafe fn read(dtype: DType, start: *const f32, index: usize) -> f64 {
    // SAFETY: the caller vouches for the element.
    unsafe {
        match dtype {
            DType::BF16 => (*start.cast::<bf16>().add(index)).into(),
            DType::U8 => (*start.cast::<u8>().add(index)).into(),
            DType::I8 => (*start.cast::<i8>().add(index)).into(),
            _ => (*start.add(index)).into(),
        }
    }
}

impl GemmMicrokernel for Emulated {
    fn spec(&self) -> &'static GemmSpec {
        self.0
    }

    fn set_up_thread(&self) {
        assert_eq!(CONFIGURED.replace(Some(self.0)), None);
    }

    fn release_thread(&self) {
        CONFIGURED.set(None);
    }

    unsafe fn run(&self, args: &TileArgs) {
        let (spec, post_ops, depth) = (self.0, args.post_ops, args.depth * self.0.per_word());
        assert_eq!(CONFIGURED.get(), Some(spec));
        assert!(args.extent.columns <= spec.nr && depth.is_multiple_of(spec.k_step));
        BEFORE_RUN.get().inspect(|hook| hook(args));
        let width = args.extent.columns.next_multiple_of(spec.n_step);
        let index = |k: usize, width: usize, group: usize| k / group * group * width + k % group;
        for row in 0..args.extent.rows {
            for column in 0..args.extent.columns {
                // SAFETY: the row and the column are within the extent, and `k` within the depth.
                unsafe {
                    let lhs = *args.taps.table.at(0, row);
                    let term = |k: usize| {
                        let left = index(k, spec.mr, spec.lhs_interleave.unwrap());
                        let right =
                            index(k, width, spec.rhs_interleave) + column * spec.rhs_interleave;
                        read(spec.lhs, lhs, left) * read(spec.rhs, args.weights.start, right)
                    };
                    let sum: f64 = (0..depth).map(term).sum();
                    let addends = [post_ops.initial, post_ops.residual].into_iter().flatten();
                    let addends = addends.map(|matrix| *matrix.at(row, column));
                    let output = post_ops.output.at(row, column);
                    if spec.accumulator == DType::I32 {
                        let add = |sum: u32, word: f32| sum.wrapping_add(word.to_bits());
                        *output = f32::from_bits(addends.fold(sum as i64 as u32, add));
                        continue;
                    }
                    let narrow = (post_ops.bf16_residual)
                        .map(|matrix| bf16::from_bits(*matrix.at(row, column)).to_f32());
                    let (low, high) = post_ops.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
                    let result = (sum as f32 + addends.chain(narrow).sum::<f32>()).clamp(low, high);
                    match post_ops.bf16_output {
                        Some(matrix) => *matrix.at(row, column) = bf16::from_f32(result).to_bits(),
                        None => *output = result,
                    }
                }
            }
        }
    }
}
