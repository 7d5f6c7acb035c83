//! The two vector widths, behind one set of operations.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

/// Proof that this processor has the instructions that the kernels use.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Cpu {
    wide: bool,
}

impl Cpu {
    /// `None` on a processor without AVX2, FMA and F16C.
    pub fn detect() -> Option<Self> {
        let capable = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let wide = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        capable.then_some(Self { wide })
    }

    /// The same processor, held to AVX2.
    pub fn narrow(self) -> Self {
        Self { wide: false }
    }

    /// `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        if self.wide { "avx512" } else { "avx2" }
    }

    pub(crate) fn is_wide(self) -> bool {
        self.wide
    }

    /// Runs `work`, which must be marked `#[inline(always)]`, compiled for this processor's vectors.
    #[inline(always)]
    pub(crate) fn vectorised<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn narrow<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { if self.wide { wide(work) } else { narrow(work) } }
    }
}

/// Operations on one vector.
///
/// # Safety
/// Every `unsafe` method needs its width's processor features, and a pointer to `COUNT` values.
pub(crate) trait Lanes {
    const COUNT: usize;
    type Floats: Copy;
    type Integers: Copy;

    unsafe fn splat(value: f32) -> Self::Floats;
    unsafe fn load(from: *const f32) -> Self::Floats;
    unsafe fn store(to: *mut f32, values: Self::Floats);
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn multiply(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn multiply_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    unsafe fn splat_word(word: i32) -> Self::Integers;
    unsafe fn load_words(from: *const u32) -> Self::Integers;
    /// Adds to each lane the products of its four unsigned `codes` and four signed `x`.
    unsafe fn dot_bytes(
        sums: Self::Integers,
        codes: Self::Integers,
        x: Self::Integers,
    ) -> Self::Integers;
    unsafe fn finish(sums: Self::Integers) -> Self::Floats;

    /// The lane that stands for `even + odd`: the sums of the first and of the second pair of bytes.
    fn first_sum(even: i32, odd: i32) -> i32;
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

/// Its integer lanes are two wrapping 16-bit sums, each of which must end within its range.
pub(crate) struct Avx2;

impl Lanes for Avx2 {
    const COUNT: usize = 8;
    type Floats = __m256;
    type Integers = __m256i;

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        fn store(to: *mut f32, values: __m256) -> () { _mm256_storeu_ps(to, values) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn multiply(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn multiply_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn splat_word(word: i32) -> __m256i { _mm256_set1_epi32(word) }
        fn load_words(from: *const u32) -> __m256i { _mm256_loadu_si256(from.cast()) }
        fn dot_bytes(sums: __m256i, codes: __m256i, x: __m256i) -> __m256i {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, x))
        }
        fn finish(sums: __m256i) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)))
        }
    }

    #[inline(always)]
    fn first_sum(even: i32, odd: i32) -> i32 {
        odd << 16 | even & 0xffff
    }
}

pub(crate) struct Avx512;

impl Lanes for Avx512 {
    const COUNT: usize = 16;
    type Floats = __m512;
    type Integers = __m512i;

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        fn store(to: *mut f32, values: __m512) -> () { _mm512_storeu_ps(to, values) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn multiply(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn splat_word(word: i32) -> __m512i { _mm512_set1_epi32(word) }
        fn load_words(from: *const u32) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn dot_bytes(sums: __m512i, codes: __m512i, x: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, codes, x)
        }
        fn finish(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn first_sum(even: i32, odd: i32) -> i32 {
        even + odd
    }
}
