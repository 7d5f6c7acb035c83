//! Unpacks a quantised KV cache as attention goes through it.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::borrow::Cow;
use std::slice;

use half::{bf16, f16};

use crate::buffer::Buffer;

/// Floating-point values in their stored width.
pub(crate) enum Floats<'a> {
    F32(Cow<'a, [f32]>),
    Bf16(Cow<'a, [bf16]>),
    F16(Cow<'a, [f16]>),
}

/// A stored type that widens to `f32` eight values at a time.
trait Widen: Copy + Into<f32> {
    /// # Safety
    /// The processor has AVX2 and F16C.
    unsafe fn widen(values: &[Self; 8]) -> __m256;
}

impl Widen for f32 {
    #[inline(always)]
    unsafe fn widen(values: &[Self; 8]) -> __m256 {
        // SAFETY: the load is as wide as the array.
        unsafe { _mm256_loadu_ps(values.as_ptr()) }
    }
}

impl Widen for bf16 {
    #[inline(always)]
    unsafe fn widen(values: &[Self; 8]) -> __m256 {
        // SAFETY: the load is as wide as the array.
        unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(
                values.as_ptr().cast(),
            ))))
        }
    }
}

impl Widen for f16 {
    #[inline(always)]
    unsafe fn widen(values: &[Self; 8]) -> __m256 {
        // SAFETY: the load is as wide as the array.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().cast())) }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn load<T: Widen>(values: &[T; 8]) -> __m256 {
    // SAFETY: this function has the features.
    unsafe { T::widen(values) }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn store(out: &mut [f32; 8], vector: __m256) {
    // SAFETY: the store is as wide as the array.
    unsafe { _mm256_storeu_ps(out.as_mut_ptr(), vector) }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn widen_into<T: Widen>(values: &[T], out: &mut [f32]) {
    let ((blocks, tail), (out_blocks, out_tail)) = (values.as_chunks(), out.as_chunks_mut());
    blocks.iter().zip(out_blocks).for_each(|(block, out)| store(out, load(block)));
    tail.iter().zip(out_tail).for_each(|(&value, out)| *out = value.into());
}

impl<'a> Floats<'a> {
    pub fn new(buffer: &'a Buffer) -> Self {
        if buffer.holds::<bf16>() {
            Self::Bf16(buffer.dense())
        } else if buffer.holds::<f16>() {
            Self::F16(buffer.dense())
        } else {
            Self::F32(buffer.dense())
        }
    }

    /// Fills `out` with the values from `start` on.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn read(&self, start: usize, out: &mut [f32]) {
        let range = start..start + out.len();
        match self {
            Self::F32(values) => out.copy_from_slice(&values[range]),
            Self::Bf16(values) => widen_into(&values[range], out),
            Self::F16(values) => widen_into(&values[range], out),
        }
    }
}

/// MLX's affine format: a weight is `scale · code + bias`, with one scale and bias a group, and
/// the codes packed from the low bit up.
pub(crate) struct Packed<'a> {
    pub words: Cow<'a, [u32]>,
    pub scales: Floats<'a>,
    pub biases: Floats<'a>,
    pub bits: usize,
    pub group: usize,
}

/// The most values that [`Packed::read`] takes at once.
pub(crate) const MAX_READ: usize = crate::tile::DEPTH;

impl<'a> Packed<'a> {
    /// `buffers` are the words, the scales and the biases.
    pub fn new(buffers: &'a [Buffer], bits: usize, group: usize) -> Self {
        Self {
            words: buffers[0].dense(),
            scales: Floats::new(&buffers[1]),
            biases: Floats::new(&buffers[2]),
            bits,
            group,
        }
    }

    /// Fills `out` with the weights from `start` on. Both ends lie on group boundaries.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn read(&self, start: usize, out: &mut [f32]) {
        match self.bits {
            2 => self.unpack::<2>(start, out),
            3 => self.unpack::<3>(start, out),
            4 => self.unpack::<4>(start, out),
            5 => self.unpack::<5>(start, out),
            6 => self.unpack::<6>(start, out),
            _ => self.unpack::<8>(start, out),
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn unpack<const BITS: usize>(&self, start: usize, out: &mut [f32]) {
        let (mut scales, mut biases) = ([0.0; MAX_READ / 32], [0.0; MAX_READ / 32]);
        let groups = out.len() / self.group;
        self.scales.read(start / self.group, &mut scales[..groups]);
        self.biases.read(start / self.group, &mut biases[..groups]);
        // SAFETY: any word is four valid bytes.
        let bytes: &[u8] =
            unsafe { slice::from_raw_parts(self.words.as_ptr().cast(), 4 * self.words.len()) };
        // Eight codes take `BITS` bytes.
        let octets = bytes[start / 8 * BITS..][..out.len() / 8 * BITS].as_chunks::<BITS>().0;
        let by_group = octets.chunks_exact(self.group / 8).zip(out.chunks_exact_mut(self.group));
        for (group, (octets, out)) in by_group.enumerate() {
            let (scale, bias) = (_mm256_set1_ps(scales[group]), _mm256_set1_ps(biases[group]));
            for (octet, out) in octets.iter().zip(out.as_chunks_mut().0) {
                store(out, _mm256_fmadd_ps(_mm256_cvtepi32_ps(spread(octet)), scale, bias));
            }
        }
    }
}

/// One code in each lane.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn spread<const BITS: usize>(octet: &[u8; BITS]) -> __m256i {
    let mut bytes = [0; 8];
    bytes[..BITS].copy_from_slice(octet);
    let (codes, b) = (u64::from_le_bytes(bytes), BITS as i32);
    let shifted = match BITS {
        8 => return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(codes as i64)),
        ..=4 => _mm256_srlv_epi32(
            _mm256_set1_epi32(codes as i32),
            _mm256_setr_epi32(0, b, 2 * b, 3 * b, 4 * b, 5 * b, 6 * b, 7 * b),
        ),
        _ => _mm256_srlv_epi32(
            _mm256_setr_m128i(
                _mm_set1_epi32(codes as i32),
                _mm_set1_epi32((codes >> (4 * BITS)) as i32),
            ),
            _mm256_setr_epi32(0, b, 2 * b, 3 * b, 0, b, 2 * b, 3 * b),
        ),
    };
    _mm256_and_si256(shifted, _mm256_set1_epi32((1 << BITS) - 1))
}
