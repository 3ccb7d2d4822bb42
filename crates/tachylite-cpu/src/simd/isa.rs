//! The instruction sets by name.

use std::fmt;
use std::str::FromStr;

use tachylite_ir::{Error, error};

/// A family of vector instructions that there are kernels for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// x86-64 with AVX-512F, BW, DQ and VL.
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
        Vec::from_iter(Self::BEST_FIRST.into_iter().filter(|isa| isa.is_detected()))
    }

    fn is_detected(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => super::avx512::Avx512::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => super::avx2::Avx2::detect().is_some(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => super::neon::Neon::detect().is_some(),
            _ => self == Self::Portable,
        }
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
