//! The choice of instruction set, made at run time.

use std::sync::LazyLock;

use super::simd;

/// Names an instruction set to use in place of the best one.
const VARIABLE: &str = "LEANBURN_ISA";

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable(simd::Portable),
}

/// `dispatch!(isa, |simd| kernel(simd, ..))` compiles the kernel for every instruction set and runs
/// the one for `isa`.
macro_rules! dispatch {
    ($isa:expr, |$simd:pat_param| $kernel:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::ops::kernel::Isa::Avx512(proof) => proof.enter(
                #[inline(always)]
                |$simd| $kernel,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::ops::kernel::Isa::Avx2(proof) => proof.enter(
                #[inline(always)]
                |$simd| $kernel,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::ops::kernel::Isa::Neon(proof) => proof.enter(
                #[inline(always)]
                |$simd| $kernel,
            ),
            $crate::ops::kernel::Isa::Portable(proof) => proof.enter(
                #[inline(always)]
                |$simd| $kernel,
            ),
        }
    };
}
pub(crate) use dispatch;

impl Isa {
    /// Fastest first; never empty.
    fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Self::Neon),
            Some(Self::Portable(simd::Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    /// The one that the environment names, else the fastest. The error says what is wrong with the name.
    pub(crate) fn requested() -> Result<Self, String> {
        let available = Self::available();
        let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        available.iter().copied().find(|isa| name.eq_ignore_ascii_case(isa.name())).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
            format!("{VARIABLE} is {name:?}; unset it or choose one of {}", names.join(", "))
        })
    }

    /// What the kernels use. An op asks once, on its caller's thread.
    pub(crate) fn current() -> Self {
        static CHOSEN: LazyLock<Isa> = LazyLock::new(|| Isa::requested().unwrap_or(Isa::available()[0]));
        #[cfg(test)]
        if let Some(forced) = FORCED.get() {
            return forced;
        }
        *CHOSEN
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }

    /// Runs `test` with each of this processor's instruction sets as the current one.
    #[cfg(test)]
    pub(crate) fn each(mut test: impl FnMut(Self)) {
        for isa in Self::available() {
            FORCED.set(Some(isa));
            test(isa);
        }
        FORCED.set(None);
    }
}

#[cfg(test)]
thread_local! {
    static FORCED: std::cell::Cell<Option<Isa>> = const { std::cell::Cell::new(None) };
}
