//! Reads weights in the form they are stored in: row by row, or as a dot product with one vector.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::borrow::Cow;
use std::slice;

use half::{bf16, f16};

use crate::buffer::Buffer;
use crate::math;
use crate::tile::Strided;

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
fn total(vector: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

/// Asks for the memory a little past `values`, since hardware prefetch stops at each page.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn read_ahead<T>(values: &[T]) {
    _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().cast::<i8>().wrapping_add(2048));
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn widen_into<T: Widen>(values: &[T], out: &mut [f32]) {
    let ((blocks, tail), (out_blocks, out_tail)) = (values.as_chunks(), out.as_chunks_mut());
    blocks.iter().zip(out_blocks).for_each(|(block, out)| store(out, load(block)));
    tail.iter().zip(out_tail).for_each(|(&value, out)| *out = value.into());
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn dense_dot<T: Widen>(weights: &[T], x: &[f32]) -> f32 {
    let ((blocks, tail), (x_blocks, x_tail)) = (weights.as_chunks::<8>(), x.as_chunks::<8>());
    let ((runs, rest), (x_runs, x_rest)) = (blocks.as_chunks::<4>(), x_blocks.as_chunks::<4>());
    let mut sums = [_mm256_setzero_ps(); 4];
    for (run, x) in runs.iter().zip(x_runs) {
        read_ahead(run);
        for lane in 0..4 {
            sums[lane] = _mm256_fmadd_ps(load(&run[lane]), load(&x[lane]), sums[lane]);
        }
    }
    let mut sum = _mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3]));
    for (block, x) in rest.iter().zip(x_rest) {
        sum = _mm256_fmadd_ps(load(block), load(x), sum);
    }
    total(sum) + tail.iter().zip(x_tail).map(|(&weight, x)| weight.into() * x).sum::<f32>()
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

    /// Asks for `count` values from `start` on to be brought near.
    #[inline(always)]
    pub fn prefetch(&self, start: usize, count: usize) {
        match self {
            Self::F32(values) => Strided::new(values, 0).prefetch(0, start, 1, count),
            Self::Bf16(values) => Strided::new(values, 0).prefetch(0, start, 1, count),
            Self::F16(values) => Strided::new(values, 0).prefetch(0, start, 1, count),
        }
    }

    /// The dot product of `x` with the values from `start` on.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn dot(&self, start: usize, x: &[f32]) -> f32 {
        let range = start..start + x.len();
        match self {
            Self::F32(values) => dense_dot(&values[range], x),
            Self::Bf16(values) => dense_dot(&values[range], x),
            Self::F16(values) => dense_dot(&values[range], x),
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

    /// Whether [`Self::dot`] serves rows of this length.
    pub fn has_dot(&self, length: usize) -> bool {
        matches!(self.bits, 2 | 4 | 8) && (length * self.bits).is_multiple_of(256)
    }

    /// The dot product of `x` with the weights from `start` on. `scales` is working memory,
    /// eight longer than the row has groups.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn dot(&self, start: usize, x: &Arranged, scales: &mut [f32]) -> f32 {
        let first_group = start >> self.group.trailing_zeros();
        self.scales.read(first_group, &mut scales[..x.group_sums.len()]);
        let words = &self.words[start * self.bits / 32..][..x.values.len() * self.bits / 32];
        let scaled = match self.bits {
            2 => packed_dot::<16>(words, &x.values, scales, self.group),
            4 => packed_dot::<8>(words, &x.values, scales, self.group),
            _ => packed_dot::<4>(words, &x.values, scales, self.group),
        };
        scaled + self.biases.dot(first_group, &x.group_sums)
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

/// A vector laid out for [`Packed::dot`].
///
/// Masking a vector of eight words isolates one code in each, still shifted left. So the values are
/// reordered to match, and divided by that shift here, once, instead of shifting every code.
pub(crate) struct Arranged {
    values: Vec<f32>,
    /// The biases multiply these.
    group_sums: Vec<f32>,
}

impl Arranged {
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new(x: &[f32], weights: &Packed) -> Self {
        let per_word = 32 / weights.bits;
        let mut values = Vec::with_capacity(x.len());
        for run in x.chunks_exact(8 * per_word) {
            for slot in 0..per_word {
                // The top code would reach the sign bit, so it is shifted down after all.
                let shift = if slot + 1 == per_word { 0 } else { slot * weights.bits };
                let unshift = 1.0 / (1_u32 << shift) as f32;
                values.extend((0..8).map(|word| run[word * per_word + slot] * unshift));
            }
        }
        let group_sums =
            x.chunks_exact(weights.group).map(|group| math::sum_of(group, |x| x)).collect();
        Self { values, group_sums }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn packed_dot<const PER_WORD: usize>(
    words: &[u32],
    x: &[f32],
    scales: &[f32],
    group: usize,
) -> f32 {
    let (bits, group_shift) = (32 / PER_WORD, group.trailing_zeros());
    let lanes = _mm256_mullo_epi32(
        _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
        _mm256_set1_epi32(PER_WORD as i32),
    );
    let group_of_lane = _mm256_srlv_epi32(lanes, _mm256_set1_epi32(group_shift as i32));
    let x_runs = x.as_chunks::<8>().0.as_chunks::<PER_WORD>().0;
    let mut sum = _mm256_setzero_ps();
    for (run, (words, x)) in words.as_chunks::<8>().0.iter().zip(x_runs).enumerate() {
        read_ahead(words);
        // SAFETY: the load is as wide as the array.
        let words = unsafe { _mm256_loadu_si256(words.as_ptr().cast()) };
        let top = _mm256_srlv_epi32(words, _mm256_set1_epi32(32 - bits as i32));
        let mut partial = _mm256_mul_ps(_mm256_cvtepi32_ps(top), load(&x[PER_WORD - 1]));
        for (slot, x) in x[..PER_WORD - 1].iter().enumerate() {
            let codes =
                _mm256_and_si256(words, _mm256_set1_epi32(((1 << bits) - 1) << (slot * bits)));
            partial = _mm256_fmadd_ps(_mm256_cvtepi32_ps(codes), load(x), partial);
        }
        let nearby =
            scales[(run * 8 * PER_WORD) >> group_shift..].first_chunk().expect("scales are padded");
        sum = _mm256_fmadd_ps(partial, _mm256_permutevar8x32_ps(load(nearby), group_of_lane), sum);
    }
    total(sum)
}
