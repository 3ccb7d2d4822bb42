//! The choice of instruction set.

use std::fmt;
use std::str::FromStr;

use tachylite_ir::{Error, ensure, error};

use crate::microkernels::Microkernels;
use crate::simd;
use crate::simd::portable::Portable;

/// A family of vector instructions that there are kernels for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// x86-64 with AVX-512F and BW.
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// Any processor.
    Portable,
}

impl Isa {
    const BEST_FIRST: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The instruction sets that this processor has, best first. There is always at least one.
    pub fn detected() -> Vec<Self> {
        Self::BEST_FIRST
            .into_iter()
            .filter(|isa| isa.microkernels().is_some())
            .collect()
    }

    /// The name that [`FromStr`] reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    /// The best instruction set that meets the wishes, and its inner loops.
    pub(crate) fn choose(
        wanted: Option<Self>,
        width: Option<usize>,
    ) -> Result<(Self, Box<dyn Microkernels>), Error> {
        let width = width.unwrap_or(simd::MAX_LANES);
        ensure!(
            width.is_power_of_two() && width <= simd::MAX_LANES,
            InvalidInput,
            "the vector width is {width}, but must be 1, 2, 4, 8 or 16"
        );
        let usable = |isa: Self| {
            let microkernels: Box<dyn Microkernels> = match (isa, width) {
                (Self::Portable, 1) => Box::new(Portable::<1>),
                (Self::Portable, 2) => Box::new(Portable::<2>),
                _ => isa.microkernels()?,
            };
            (microkernels.lanes() <= width).then_some((isa, microkernels))
        };
        let choices = wanted
            .as_ref()
            .map_or(&Self::BEST_FIRST[..], std::slice::from_ref);
        choices
            .iter()
            .copied()
            .find_map(usable)
            .ok_or_else(|| match choices[0] {
                isa if isa.microkernels().is_none() => {
                    error!(Unsupported, "this processor does not have {isa}")
                }
                isa => error!(InvalidInput, "{isa} has vectors wider than {width}"),
            })
    }

    /// The inner loops, if this processor can run them.
    fn microkernels(self) -> Option<Box<dyn Microkernels>> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some(Box::new(simd::avx512::Avx512::detect()?)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(Box::new(simd::avx2::Avx2::detect()?)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(Box::new(simd::neon::Neon::detect()?)),
            Self::Portable => Some(Box::new(Portable::<4>)),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::BEST_FIRST
            .into_iter()
            .find(|isa| isa.name() == name)
            .ok_or_else(|| {
                let known = Self::BEST_FIRST.map(Self::name).join(", ");
                error!(
                    InvalidInput,
                    "unknown instruction set {name:?}; there are {known}"
                )
            })
    }
}
