//! Each processor's vectors, behind one set of operations.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

/// Proof that this processor has the instructions that the kernels use.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Cpu {
    vectors: Vectors,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Vectors {
    Avx2,
    /// AVX2 with VNNI's dot product of bytes.
    AvxVnni,
    Avx512,
    Avx512Vnni,
}

impl Cpu {
    /// `None` on a processor without AVX2, FMA and F16C.
    pub fn detect() -> Option<Self> {
        Self::all().first().copied()
    }

    /// This processor with each kind of vector that it has, the best first.
    pub fn all() -> Vec<Self> {
        let capable = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let wide = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        let kinds = [
            (Vectors::Avx512Vnni, wide && is_x86_feature_detected!("avx512vnni")),
            (Vectors::Avx512, wide),
            (Vectors::AvxVnni, is_x86_feature_detected!("avxvnni")),
            (Vectors::Avx2, true),
        ];
        let present = kinds.into_iter().filter(|&(_, is_present)| capable && is_present);
        present.map(|(vectors, _)| Self { vectors }).collect()
    }

    /// `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        if self.is_wide() { "avx512" } else { "avx2" }
    }

    /// Whether it multiplies and adds bytes in one instruction.
    pub fn has_vnni(self) -> bool {
        matches!(self.vectors, Vectors::AvxVnni | Vectors::Avx512Vnni)
    }

    /// Whether it multiplies pairs of `bf16`, which is twice as fast as `f32`.
    pub fn has_bf16(self) -> bool {
        self.is_wide() && is_x86_feature_detected!("avx512bf16")
    }

    pub(crate) fn vectors(self) -> Vectors {
        self.vectors
    }

    pub(crate) fn is_wide(self) -> bool {
        matches!(self.vectors, Vectors::Avx512 | Vectors::Avx512Vnni)
    }

    /// Runs `work`, which must be marked `#[inline(always)]`, compiled for this processor's vectors.
    #[inline(always)]
    pub(crate) fn vectorised<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `all` found these features.
        unsafe { if self.is_wide() { Avx512::enabled(work) } else { Avx2::enabled(work) } }
    }
}

/// A floating-point type that weights or their scales are stored in.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u8)]
pub(crate) enum Scalar {
    F32,
    Bf16,
    F16,
    /// A power of two.
    E8m0,
    E4m3,
}

impl Scalar {
    /// The type of plain floats whose discriminant is `tag`, since a const generic cannot be an enum.
    #[inline(always)]
    pub const fn float(tag: u8) -> Self {
        [Self::F32, Self::Bf16, Self::F16][tag as usize]
    }

    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::E8m0 | Self::E4m3 => 1,
        }
    }

    /// The factor that [`Lanes::load_as`] leaves out, for its caller to fold into a scale. E4M3 is read as
    /// an `f16`, whose exponent has a larger bias.
    #[inline(always)]
    pub const fn gain(self) -> f32 {
        if matches!(self, Self::E4m3) { 256.0 } else { 1.0 }
    }
}

/// An E4M3 byte, extended by its sign and shifted by 7, is an `f16` within this mask.
const E4M3_AS_F16: i16 = 0xbf80_u16 as i16;

/// Operations on one vector.
///
/// # Safety
/// Every `unsafe` method needs its processor features, and a pointer to `COUNT` values.
pub(crate) trait Lanes {
    const COUNT: usize;
    /// How many steps to unroll where many rows meet codes of up to 4 bits.
    const NIBBLE_STEPS: usize = 4;
    type Floats: Copy;
    type Integers: Copy;

    /// Runs `work`, which must be marked `#[inline(always)]`, compiled with the features.
    unsafe fn enabled<T>(work: impl FnOnce() -> T) -> T;

    unsafe fn splat(value: f32) -> Self::Floats;
    unsafe fn load(from: *const f32) -> Self::Floats;
    /// The values, divided by [`Scalar::gain`].
    unsafe fn load_as(scalar: Scalar, from: *const u8) -> Self::Floats;
    unsafe fn store(to: *mut f32, values: Self::Floats);
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn multiply(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn multiply_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    unsafe fn splat_word(word: u32) -> Self::Integers;
    unsafe fn load_words(from: *const u8) -> Self::Integers;
    unsafe fn store_words(to: *mut u8, words: Self::Integers);
    unsafe fn and(a: Self::Integers, b: Self::Integers) -> Self::Integers;
    unsafe fn or(a: Self::Integers, b: Self::Integers) -> Self::Integers;
    unsafe fn shift_left(words: Self::Integers, by: usize) -> Self::Integers;
    unsafe fn shift_right(words: Self::Integers, by: usize) -> Self::Integers;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    unsafe fn look_up(table: &[u8; 16], bytes: Self::Integers) -> Self::Integers;
    unsafe fn to_floats(words: Self::Integers) -> Self::Floats;

    /// Adds to each lane the products of its four unsigned `codes`, of at most `bits` bits, and four
    /// signed `x`. A chain of these starts at [`Self::first_sum`] and ends in [`Self::finish`].
    unsafe fn dot_bytes(
        bits: usize,
        sums: Self::Integers,
        codes: Self::Integers,
        x: Self::Integers,
    ) -> Self::Integers;

    /// The lane that stands for `first + second`, which belong to each word's two pairs of bytes.
    #[inline(always)]
    fn first_sum(_bits: usize, [first, second]: [i32; 2]) -> u32 {
        (first + second) as u32
    }

    #[inline(always)]
    unsafe fn finish(_bits: usize, sums: Self::Integers) -> Self::Floats {
        // SAFETY: by the trait's contract.
        unsafe { Self::to_floats(sums) }
    }
}

macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty { $body:expr })*) => {$(
        #[inline(always)]
        unsafe fn $name($($argument: $type),*) -> $result {
            // SAFETY: by the trait's contract.
            unsafe { $body }
        }
    )*};
}

macro_rules! enabled {
    ($features:literal) => {
        #[inline(never)]
        #[target_feature(enable = $features)]
        unsafe fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
    };
}

/// The AVX2 operations that do not depend on VNNI.
macro_rules! avx2 {
    () => {
        const COUNT: usize = 8;
        type Floats = __m256;
        type Integers = __m256i;

        intrinsics! {
            fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
            fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
            fn load_as(scalar: Scalar, from: *const u8) -> __m256 {
                match scalar {
                    Scalar::F32 => _mm256_loadu_ps(from.cast()),
                    Scalar::Bf16 => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(
                        _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())),
                    )),
                    Scalar::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                    Scalar::E8m0 => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(
                        _mm256_cvtepu8_epi32(_mm_loadu_si64(from)),
                    )),
                    Scalar::E4m3 => {
                        let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
                        let halves = _mm_and_si128(shifted, _mm_set1_epi16(E4M3_AS_F16));
                        _mm256_cvtph_ps(halves)
                    }
                }
            }
            fn store(to: *mut f32, values: __m256) -> () { _mm256_storeu_ps(to, values) }
            fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
            fn multiply(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
            fn multiply_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
            fn splat_word(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
            fn load_words(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
            fn store_words(to: *mut u8, words: __m256i) -> () { _mm256_storeu_si256(to.cast(), words) }
            fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
            fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
            fn shift_left(words: __m256i, by: usize) -> __m256i {
                _mm256_sllv_epi32(words, _mm256_set1_epi32(by as i32))
            }
            fn shift_right(words: __m256i, by: usize) -> __m256i {
                _mm256_srlv_epi32(words, _mm256_set1_epi32(by as i32))
            }
            fn look_up(table: &[u8; 16], bytes: __m256i) -> __m256i {
                _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), bytes)
            }
            fn to_floats(words: __m256i) -> __m256 { _mm256_cvtepi32_ps(words) }
        }
    };
}

/// The AVX-512 operations that do not depend on VNNI.
macro_rules! avx512 {
    () => {
        const COUNT: usize = 16;
        type Floats = __m512;
        type Integers = __m512i;

        intrinsics! {
            fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
            fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
            fn load_as(scalar: Scalar, from: *const u8) -> __m512 {
                match scalar {
                    Scalar::F32 => _mm512_loadu_ps(from.cast()),
                    Scalar::Bf16 => _mm512_castsi512_ps(_mm512_slli_epi32::<16>(
                        _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())),
                    )),
                    Scalar::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                    Scalar::E8m0 => _mm512_castsi512_ps(_mm512_slli_epi32::<23>(
                        _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())),
                    )),
                    Scalar::E4m3 => {
                        let extended = _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast()));
                        let shifted = _mm256_slli_epi16::<7>(extended);
                        let halves = _mm256_and_si256(shifted, _mm256_set1_epi16(E4M3_AS_F16));
                        _mm512_cvtph_ps(halves)
                    }
                }
            }
            fn store(to: *mut f32, values: __m512) -> () { _mm512_storeu_ps(to, values) }
            fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
            fn multiply(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
            fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
            fn splat_word(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
            fn load_words(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
            fn store_words(to: *mut u8, words: __m512i) -> () { _mm512_storeu_si512(to.cast(), words) }
            fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
            fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
            fn shift_left(words: __m512i, by: usize) -> __m512i {
                _mm512_sllv_epi32(words, _mm512_set1_epi32(by as i32))
            }
            fn shift_right(words: __m512i, by: usize) -> __m512i {
                _mm512_srlv_epi32(words, _mm512_set1_epi32(by as i32))
            }
            fn look_up(table: &[u8; 16], bytes: __m512i) -> __m512i {
                _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
            }
            fn to_floats(words: __m512i) -> __m512 { _mm512_cvtepi32_ps(words) }
        }
    };
}

/// The dot product of bytes without VNNI. With codes of up to 4 bits, a lane is two wrapping 16-bit
/// sums, each of which must end within its range. That saves an instruction in three.
macro_rules! dot_in_pairs {
    ($add_halves:ident, $add_words:ident, $multiply_bytes:ident, $multiply_halves:ident) => {
        intrinsics! {
            fn dot_bytes(
                bits: usize, sums: Self::Integers, codes: Self::Integers, x: Self::Integers
            ) -> Self::Integers {{
                let pairs = match bits {
                    ..=4 => return $add_halves(sums, $multiply_bytes(codes, x)),
                    5..8 => $multiply_bytes(codes, x),
                    // A pair of these products would saturate, so the codes are centred first.
                    8.. => {
                        let [magnitudes, x] = Self::centre(codes, x);
                        $multiply_bytes(magnitudes, x)
                    }
                };
                $add_words(sums, $multiply_halves(pairs, Self::splat_word(0x0001_0001)))
            }}
            fn finish(bits: usize, sums: Self::Integers) -> Self::Floats {
                Self::to_floats(match bits {
                    ..=4 => $multiply_halves(sums, Self::splat_word(0x0001_0001)),
                    _ => sums,
                })
            }
        }

        #[inline(always)]
        fn first_sum(bits: usize, [first, second]: [i32; 2]) -> u32 {
            match bits {
                ..=4 => (second << 16 | first & 0xffff) as u32,
                5..8 => (first + second) as u32,
                8.. => 0,
            }
        }
    };
}

pub(crate) struct Avx2;

impl Avx2 {
    intrinsics! {
        // The magnitudes of `codes - 128`, and `x` times their signs.
        fn centre(codes: __m256i, x: __m256i) -> [__m256i; 2] {{
            let centred = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
            [_mm256_abs_epi8(centred), _mm256_sign_epi8(x, centred)]
        }}
    }
}

impl Lanes for Avx2 {
    // Six rows fill all 16 registers. With more steps, the compiler reorders the sums and spills.
    const NIBBLE_STEPS: usize = 1;

    enabled!("avx2,fma,f16c");
    avx2!();
    dot_in_pairs!(_mm256_add_epi16, _mm256_add_epi32, _mm256_maddubs_epi16, _mm256_madd_epi16);
}

pub(crate) struct AvxVnni;

impl Lanes for AvxVnni {
    enabled!("avx2,fma,f16c,avxvnni");
    avx2!();

    intrinsics! {
        fn dot_bytes(_bits: usize, sums: __m256i, codes: __m256i, x: __m256i) -> __m256i {
            _mm256_dpbusd_avx_epi32(sums, codes, x)
        }
    }
}

pub(crate) struct Avx512;

impl Avx512 {
    intrinsics! {
        // As for `Avx2`.
        fn centre(codes: __m512i, x: __m512i) -> [__m512i; 2] {{
            let centred = _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN));
            let negative = _mm512_movepi8_mask(centred);
            [_mm512_abs_epi8(centred), _mm512_mask_sub_epi8(x, negative, _mm512_setzero_si512(), x)]
        }}
    }
}

impl Lanes for Avx512 {
    enabled!("avx2,fma,f16c,avx512f,avx512bw,avx512vl");
    avx512!();
    dot_in_pairs!(_mm512_add_epi16, _mm512_add_epi32, _mm512_maddubs_epi16, _mm512_madd_epi16);
}

pub(crate) struct Avx512Vnni;

impl Lanes for Avx512Vnni {
    enabled!("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni");
    avx512!();

    intrinsics! {
        fn dot_bytes(_bits: usize, sums: __m512i, codes: __m512i, x: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, codes, x)
        }
    }
}
