//! From activations to bytes, in the order that the weights' codes have.

use std::arch::x86_64::*;

/// The most activations that share a scale.
pub(super) const BLOCK: usize = 64;
pub(super) const LOW_NIBBLES: u32 = 0x0f0f_0f0f;

/// The scale that maps the largest of `x` to 127. NaN if any is, so that the product shows it.
#[inline(always)]
pub(super) fn scale_of(x: &[f32]) -> f32 {
    // As integers, magnitudes keep their order, and NaN is the largest.
    f32::from_bits(x.iter().map(|x| x.abs().to_bits()).fold(0, u32::max)) / 127.0
}

/// Rounds 32 values in units of `scale`. Returns them in their own order.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(super) fn round(x: &[f32; 32], scale: f32) -> __m256i {
    let inverse = _mm256_set1_ps(if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 });
    let eight = |start: usize| {
        // SAFETY: the load is of 8 of the 32 values.
        let values = unsafe { _mm256_loadu_ps(x.as_ptr().add(start)) };
        _mm256_cvtps_epi32(_mm256_mul_ps(values, inverse))
    };
    let bytes = _mm256_packs_epi16(
        _mm256_packs_epi32(eight(0), eight(8)),
        _mm256_packs_epi32(eight(16), eight(24)),
    );
    _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

/// Within each eight bytes, the even ones and then the odd ones.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(super) fn evens_first(bytes: __m256i) -> [i32; 8] {
    let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(
        0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15,
    ));
    // SAFETY: both types are 32 plain bytes.
    unsafe { std::mem::transmute(_mm256_shuffle_epi8(bytes, order)) }
}

/// The sums of the first and of the second pair of bytes of every word.
#[inline(always)]
pub(super) fn pair_sums(words: &[i32]) -> [i32; 2] {
    let sum = |shift: u32| {
        words.iter().map(|word| (word << (24 - shift) >> 24) + (word << (16 - shift) >> 24)).sum()
    };
    [sum(0), sum(16)]
}
