//! The choice of a GEMM microkernel for an operator's types.

use tachylite_ir::DType;

use super::interface::GemmMicrokernel;
use super::spec::GemmSpec;

/// The GEMM microkernels that this processor has, best first. One that saturates is followed by an
/// exact one with the same layouts.
pub struct GemmRegistry(Vec<Box<dyn GemmMicrokernel>>);

/// A microkernel of a [`GemmRegistry`], and how an operator's input is fitted to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    position: usize,
    pub spec: &'static GemmSpec,
    /// Whether the input is `i8`, and becomes `u8` by having [`Self::SHIFT`] added. The packed
    /// weights are then followed by a compensation for each column.
    pub is_shifted: bool,
}

impl GemmConfig {
    pub const SHIFT: u8 = 128;

    pub fn is_float(self) -> bool {
        self.spec.accumulator.is_float()
    }

    /// The word of the input that stands for zeros.
    pub fn zero_word(self) -> f32 {
        match self.is_shifted {
            true => f32::from_ne_bytes([Self::SHIFT; 4]),
            false => 0.0,
        }
    }
}

/// Whether every value of `narrow` is one of `wide`.
fn holds(wide: DType, narrow: DType) -> bool {
    use DType::{BF16, Bool, F16, F32, I8, I16, U8};
    wide == narrow || matches!((wide, narrow), (F32, F16 | BF16 | Bool) | (I16, I8 | U8))
}

impl GemmRegistry {
    pub(super) fn new(microkernels: Vec<Box<dyn GemmMicrokernel>>, lanes: usize) -> Self {
        for spec in microkernels.iter().map(|microkernel| microkernel.spec()) {
            assert!(spec.is_valid(lanes), "{spec:?} breaks its own rules");
        }
        Self(microkernels)
    }

    /// The best microkernel that loses nothing of operands of these types.
    pub fn choose(&self, [lhs, rhs]: [DType; 2], accumulator: DType) -> Option<GemmConfig> {
        self.0
            .iter()
            .enumerate()
            .find_map(|(position, microkernel)| {
                let spec = microkernel.spec();
                let is_shifted = (spec.lhs, lhs) == (DType::U8, DType::I8);
                let fits = spec.accumulator == accumulator
                    && (is_shifted || holds(spec.lhs, lhs))
                    && holds(spec.rhs, rhs);
                fits.then_some(GemmConfig {
                    position,
                    spec,
                    is_shifted,
                })
            })
    }

    /// The microkernel that takes the same operands as one that saturates, and is exact.
    pub fn without_saturation(&self, config: GemmConfig) -> GemmConfig {
        let position = config.position + 1;
        let spec = self.0[position].spec();
        assert!(spec.lhs == config.spec.lhs && !spec.saturates);
        GemmConfig {
            position,
            spec,
            ..config
        }
    }

    /// The best microkernel for two operands of a type that is computed as `f32`.
    pub fn for_floats(&self, dtype: DType) -> GemmConfig {
        (self.choose([dtype; 2], DType::F32)).expect("every instruction set multiplies f32")
    }

    /// Likewise, for an input whose rows have `depth` elements. Anything may fill up a row's last
    /// word, and a NaN there would spoil the sum, so the rows must be whole words.
    pub fn for_rows_of(&self, dtype: DType, depth: usize) -> GemmConfig {
        let best = self.for_floats(dtype);
        match depth.is_multiple_of(best.spec.per_word()) {
            true => best,
            false => self.for_floats(DType::F32),
        }
    }

    pub fn get(&self, config: GemmConfig) -> &dyn GemmMicrokernel {
        &*self.0[config.position]
    }
}
