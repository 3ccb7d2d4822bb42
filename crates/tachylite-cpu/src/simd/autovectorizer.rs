//! Function multiversioning: plain loops that the compiler vectorises for each instruction set.
//!
//! This serves the types that [`Vector`](super::Vector) does not. Rust never fuses or reorders
//! arithmetic, so every version of a loop gives the same bits.

#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// The instruction set whose version of a loop runs.
#[derive(Clone, Copy)]
pub enum Autovectorizer {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// What every processor of the architecture has, which on Arm includes NEON.
    Baseline,
}

impl Autovectorizer {
    /// Calls `body`, an `#[inline(always)]` closure, with `output`. That is a parameter because the
    /// compiler then knows that nothing overlaps it, and makes no second loop for when it does.
    #[inline(always)]
    pub fn run<T, R>(self, output: &mut [T], body: impl FnOnce(&mut [T]) -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<T, R>(_: Avx512, output: &mut [T], body: impl FnOnce(&mut [T]) -> R) -> R {
            body(output)
        }

        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2")]
        fn avx2<T, R>(_: Avx2, output: &mut [T], body: impl FnOnce(&mut [T]) -> R) -> R {
            body(output)
        }

        #[inline(never)]
        fn baseline<T, R>(output: &mut [T], body: impl FnOnce(&mut [T]) -> R) -> R {
            body(output)
        }

        match self {
            // SAFETY: the token proves that the features are present.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(token) => unsafe { avx512(token, output, body) },
            // SAFETY: the token proves that the feature is present.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(token) => unsafe { avx2(token, output, body) },
            Self::Baseline => baseline(output, body),
        }
    }

    /// Whether any value passes a test. All are tested, which is what lets the loop use vectors.
    #[inline(always)]
    pub fn any<T: Copy>(self, values: &[T], test: impl Fn(T) -> bool) -> bool {
        self.run::<(), _>(
            &mut [],
            #[inline(always)]
            move |_| {
                let mut found = false;
                for &value in values {
                    found |= test(value);
                }
                found
            },
        )
    }
}
