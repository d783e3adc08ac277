//! The instruction sets for which every step is compiled, and the choice among them at run time.

use std::ffi::CStr;
use std::sync::LazyLock;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::jit;
#[cfg(target_arch = "x86_64")]
use super::op::Extent;
use super::op::{BLOCK, StepCode, StepFn, entry};
use super::scratch::LINE;
use crate::error::{Result, ensure};
use crate::settings;

/// A cache line's worth of bits.
#[cfg(target_arch = "x86_64")]
pub type Line = std::arch::x86_64::__m512i;
#[cfg(not(target_arch = "x86_64"))]
pub type Line = [u64; 8];

pub trait Isa: 'static {
    /// Whether `mul_add` is one instruction. Otherwise it is a slow library call.
    const FUSES: bool;

    /// How many 32-bit words `permute` moves, or 0 if there is no such instruction.
    const PERMUTED_WORDS: usize = 0;

    /// Whether there is a `zip`.
    const ZIPS: bool = false;

    /// Writes a vector at `to` whose words are those at `from` that `lanes` names.
    ///
    /// # Safety
    /// Here and below, the CPU must have this set's instructions.
    unsafe fn permute(_to: isize, _from: isize, _lanes: &[u8; 16]) {
        unreachable!("it permutes no words");
    }

    /// Takes elements of `size` bytes, at least 2, from each line in turn.
    unsafe fn zip(_lines: [Line; 2], _size: usize) -> [Line; 2] {
        unreachable!("it zips no lines");
    }

    /// Writes the cache line at `to` without fetching it, where the CPU can.
    #[inline(always)]
    unsafe fn stream_line(to: isize, line: [u8; LINE]) {
        // SAFETY: the caller promises the line.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            for (at, part) in
                bytemuck::cast::<_, [std::arch::x86_64::__m128i; 4]>(line).into_iter().enumerate()
            {
                std::arch::x86_64::_mm_stream_si128((to as *mut std::arch::x86_64::__m128i).add(at), part);
            }
            #[cfg(not(target_arch = "x86_64"))]
            super::op::write(to, 0, line);
        }
    }

    #[inline(always)]
    unsafe fn widen_f16(block: [f16; BLOCK]) -> [f32; BLOCK] {
        let mut wide = [0.0; BLOCK];
        block.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    unsafe fn narrow_f16(block: [f32; BLOCK]) -> [f16; BLOCK] {
        let mut narrow = [f16::ZERO; BLOCK];
        narrow.convert_from_f32_slice(&block);
        narrow
    }
}

/// What every CPU of the target has: SSE2 on x86-64, and NEON on AArch64.
pub struct Baseline;

impl Isa for Baseline {
    const FUSES: bool = cfg!(target_arch = "aarch64");
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{BLOCK, Extent, Isa, LINE, Line, StepCode, entry, f16};

    macro_rules! declare {
        ($isa:ident: $($feature:tt),+) => {
            pub struct $isa;

            impl $isa {
                pub fn is_available() -> bool {
                    $(is_x86_feature_detected!($feature))&&+
                }

                /// # Safety
                /// As for [`entry`].
                $(#[target_feature(enable = $feature)])+
                pub unsafe fn entry<W: StepCode>(out: isize, a: isize, b: isize, c: isize, extent: &Extent) {
                    // SAFETY: the addresses cover `extent`, and the CPU has these instructions.
                    unsafe { entry::<Self, W>(out, a, b, c, extent) }
                }
            }
        };
    }
    declare!(Avx2: "avx2", "fma", "f16c");
    declare!(Avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl");

    macro_rules! implement {
        ($isa:ident, $vectors:literal x ($halves:ty, $floats:ty), $widen:ident, $narrow:ident, $permute:expr, $stream:ident $(, $more:item)*) => {
            impl Isa for $isa {
                $($more)*

                const FUSES: bool = true;
                const PERMUTED_WORDS: usize = BLOCK / $vectors;

                #[inline(always)]
                unsafe fn permute(to: isize, from: isize, lanes: &[u8; 16]) {
                    // SAFETY: the caller promises the instructions, and a vector at both addresses.
                    unsafe {
                        (to as *mut $floats).write_unaligned($permute(
                            (from as *const $floats).read_unaligned(),
                            cast(*lanes),
                        ))
                    }
                }

                #[inline(always)]
                unsafe fn stream_line(to: isize, line: [u8; LINE]) {
                    for (at, vector) in cast::<_, [$floats; $vectors / 2]>(line).into_iter().enumerate() {
                        // SAFETY: the caller promises the instructions and the line.
                        unsafe { $stream((to as *mut $floats).add(at).cast(), vector) };
                    }
                }

                #[inline(always)]
                unsafe fn widen_f16(block: [f16; BLOCK]) -> [f32; BLOCK] {
                    let from: [$halves; $vectors] = cast(block);
                    let mut to: [$floats; $vectors] = cast([0.0_f32; BLOCK]);
                    for vector in 0..$vectors {
                        // SAFETY: the caller promises the instructions.
                        to[vector] = unsafe { $widen(from[vector]) };
                    }
                    cast(to)
                }

                #[inline(always)]
                unsafe fn narrow_f16(block: [f32; BLOCK]) -> [f16; BLOCK] {
                    let from: [$floats; $vectors] = cast(block);
                    let mut to: [$halves; $vectors] = cast([0_u16; BLOCK]);
                    for vector in 0..$vectors {
                        // SAFETY: the caller promises the instructions.
                        to[vector] = unsafe { $narrow::<_MM_FROUND_TO_NEAREST_INT>(from[vector]) };
                    }
                    cast(to)
                }
            }
        };
    }
    implement!(Avx2, 4 x (__m128i, __m256), _mm256_cvtph_ps, _mm256_cvtps_ph, permute_8, _mm256_stream_ps);
    implement!(Avx512, 2 x (__m256i, __m512), _mm512_cvtph_ps, _mm512_cvtps_ph, permute_16, _mm512_stream_ps,
        const ZIPS: bool = true;,
        #[inline(always)]
        unsafe fn zip([a, b]: [Line; 2], size: usize) -> [Line; 2] {
            // SAFETY: the caller promises AVX-512.
            unsafe { [zip_half::<0>(a, b, size), zip_half::<1>(a, b, size)] }
        }
    );

    #[inline(always)]
    unsafe fn zip_half<const HALF: usize>(a: Line, b: Line, size: usize) -> Line {
        /// Where each of `N` elements comes from, in the low byte of its place.
        const fn sources<const N: usize>(half: usize) -> [u8; LINE] {
            let (mut bytes, mut lane) = ([0; LINE], 0);
            while lane < N {
                bytes[lane * LINE / N] = (lane % 2 * N + half * N / 2 + lane / 2) as u8;
                lane += 1;
            }
            bytes
        }
        // SAFETY: the caller promises AVX-512.
        unsafe {
            match size {
                2 => _mm512_permutex2var_epi16(a, cast(const { sources::<32>(HALF) }), b),
                4 => _mm512_permutex2var_epi32(a, cast(const { sources::<16>(HALF) }), b),
                _ => _mm512_permutex2var_epi64(a, cast(const { sources::<8>(HALF) }), b),
            }
        }
    }

    #[inline(always)]
    unsafe fn permute_8(words: __m256, lanes: __m128i) -> __m256 {
        // SAFETY: the caller promises AVX2.
        unsafe { _mm256_permutevar8x32_ps(words, _mm256_cvtepu8_epi32(lanes)) }
    }

    #[inline(always)]
    unsafe fn permute_16(words: __m512, lanes: __m128i) -> __m512 {
        // SAFETY: the caller promises AVX-512.
        unsafe { _mm512_permutexvar_ps(_mm512_cvtepu8_epi32(lanes), words) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Set {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(Set);

impl Set {
    /// From slowest to fastest.
    const ALL: &[Self] = &[
        Self::Baseline,
        #[cfg(target_arch = "x86_64")]
        Self::Avx2,
        #[cfg(target_arch = "x86_64")]
        Self::Avx512,
    ];

    fn c_name(self) -> &'static CStr {
        match self {
            Self::Baseline if cfg!(target_arch = "aarch64") => c"neon",
            Self::Baseline => c"baseline",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => c"avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => c"avx512",
        }
    }

    fn name(self) -> &'static str {
        self.c_name().to_str().expect("the names are ASCII")
    }

    fn is_available(self) -> bool {
        match self {
            Self::Baseline => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::Avx2::is_available(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::Avx512::is_available(),
        }
    }
}

impl Level {
    /// From slowest to fastest.
    pub(super) fn available() -> impl DoubleEndedIterator<Item = Self> {
        Set::ALL.iter().copied().filter(|set| set.is_available()).map(Self)
    }

    /// The one that GPURDMA_SIMD names, or else the fastest.
    pub fn chosen() -> Result<Self> {
        static CHOSEN: LazyLock<Result<Level>> = LazyLock::new(|| {
            let best = Level::available().next_back().expect("the baseline is always there");
            let choices: Vec<_> = Set::ALL.iter().map(|&set| (set.name(), set)).collect();
            let Some(set) = settings::choice("GPURDMA_SIMD", &choices)? else { return Ok(best) };
            let (asked, best) = (set.name(), best.0.name());
            ensure!(
                set.is_available(),
                Unavailable,
                "GPURDMA_SIMD asks for {asked}, but this CPU stops at {best}"
            );
            Ok(Level(set))
        });
        CHOSEN.clone()
    }

    pub fn c_name(self) -> &'static CStr {
        self.0.c_name()
    }

    pub(super) fn jit_set(self) -> Option<jit::JitIsa> {
        match self.0.name() {
            "avx2" => Some(jit::JitIsa::Avx2),
            "avx512" => Some(jit::JitIsa::Avx512),
            _ => None,
        }
    }

    pub(super) fn permuted_words(self) -> usize {
        match self.0 {
            Set::Baseline => Baseline::PERMUTED_WORDS,
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => x86::Avx2::PERMUTED_WORDS,
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => x86::Avx512::PERMUTED_WORDS,
        }
    }

    /// `W`, compiled for this set.
    pub(super) fn op<W: StepCode>(self) -> StepFn {
        match self.0 {
            Set::Baseline => entry::<Baseline, W>,
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => x86::Avx2::entry::<W>,
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => x86::Avx512::entry::<W>,
        }
    }
}
