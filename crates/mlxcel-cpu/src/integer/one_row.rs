//! One row of activations against the weights as they lie. Memory is the limit, so AVX2 is enough.

use std::arch::x86_64::*;
use std::ops::Range;

use super::rounding::{BLOCK, LOW_NIBBLES, evens_first, pair_sums, round, scale_of};
use crate::matrix::Packed;
use crate::tile::Scratch;

/// Rows of weights that share each load of the activations.
const ROWS: usize = 4;
/// How many words ahead to ask for, since hardware prefetch stops at each page.
const READ_AHEAD: usize = 1024;

/// A row of activations. Each half block has a scale that is a whole multiple of `unit`, which the
/// instruction that widens the sums can apply for nothing.
pub(crate) struct RoundedRow {
    blocks: Vec<Block>,
    unit: f32,
    /// Each group's sum in units, for the biases, padded with zeros to whole vectors.
    group_sums: Vec<f32>,
}

#[derive(Clone, Copy)]
struct Block {
    even: __m256i,
    odd: __m256i,
    multiples: __m256i,
}

impl RoundedRow {
    pub fn serves(depth: usize) -> bool {
        depth.is_multiple_of(BLOCK)
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new(x: &[f32], group: usize) -> Self {
        let unit = scale_of(x) / f32::from(i16::MAX);
        let mut group_sums = vec![0.0; (x.len() / group).next_multiple_of(8)];
        let mut blocks = Vec::with_capacity(x.len() / BLOCK);
        for (index, halves) in x.as_chunks::<32>().0.as_chunks::<2>().0.iter().enumerate() {
            let (mut words, mut multiples) = ([[0; 8]; 2], [0; 2]);
            for (half, x) in halves.iter().enumerate() {
                let multiple = f32::from(((scale_of(x) / unit).ceil() as i16).max(1));
                (words[half], multiples[half]) =
                    (evens_first(round(x, multiple * unit)), multiple as i16);
                let [first, second] = pair_sums(&words[half]);
                group_sums[(2 * index + half) * 32 / group] += multiple * (first + second) as f32;
            }
            let every_other = |start: usize| {
                let [a, b] = words.map(|words| {
                    _mm_setr_epi32(
                        words[start],
                        words[start + 2],
                        words[start + 4],
                        words[start + 6],
                    )
                });
                _mm256_setr_m128i(a, b)
            };
            let multiples =
                _mm256_setr_m128i(_mm_set1_epi16(multiples[0]), _mm_set1_epi16(multiples[1]));
            blocks.push(Block { even: every_other(0), odd: every_other(1), multiples });
        }
        Self { blocks, unit, group_sums }
    }

    /// Writes the product with each of the weights' `rows` to `out`.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn multiply(
        &self,
        weights: &Packed,
        rows: Range<usize>,
        out: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let (groups, row_words) =
            (self.blocks.len() * BLOCK / weights.group, self.blocks.len() * BLOCK / 8);
        let (scales, biases) = scratch.take(2 * ROWS * groups + 8).split_at_mut(ROWS * groups);
        biases.fill(0.0);
        for (first, out) in rows.clone().step_by(ROWS).zip(out.chunks_mut(ROWS)) {
            let count = ROWS.min(rows.end - first);
            for (source, out) in [(&weights.scales, &mut *scales), (&weights.biases, &mut *biases)]
            {
                source.prefetch(first * groups + READ_AHEAD / 2, count * groups);
                source.read(first * groups, &mut out[..count * groups]);
            }
            let words = &weights.words[first * row_words..][..count * row_words];
            let sums = match weights.group {
                32 => self.dots::<32>(words, scales, biases),
                64 => self.dots::<64>(words, scales, biases),
                _ => self.dots::<128>(words, scales, biases),
            };
            out.iter_mut().zip(&sums[..count]).for_each(|(out, sum)| *out = sum * self.unit);
        }
    }

    /// The products with up to `ROWS` rows, in units.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn dots<const GROUP: usize>(
        &self,
        words: &[u32],
        scales: &[f32],
        biases: &[f32],
    ) -> [f32; ROWS] {
        let (groups, row_words) =
            (self.blocks.len() * BLOCK / GROUP, self.blocks.len() * BLOCK / 8);
        assert!(
            words.len() >= row_words
                && scales.len() >= ROWS * groups
                && biases.len() >= ROWS * groups + 8
        );
        // A missing row repeats the last one, and nobody reads its sum.
        let starts: [usize; ROWS] =
            std::array::from_fn(|row| (row * row_words).min(words.len() - row_words));
        let (mask, mut sums) = (_mm256_set1_epi32(LOW_NIBBLES as i32), [_mm256_setzero_ps(); ROWS]);
        // SAFETY: each row has `row_words` words from its start and `groups` scales, and the biases
        // have room for the padding of `group_sums`.
        unsafe {
            for (index, x) in self.blocks.iter().enumerate() {
                for line in [0, 16] {
                    _mm_prefetch::<_MM_HINT_T0>(
                        words
                            .as_ptr()
                            .wrapping_add(
                                READ_AHEAD.max(ROWS * row_words) + index * 8 * ROWS + line,
                            )
                            .cast(),
                    );
                }
                for (row, sum) in sums.iter_mut().enumerate() {
                    let codes =
                        _mm256_loadu_si256(words.as_ptr().add(starts[row] + index * 8).cast());
                    let even = _mm256_maddubs_epi16(_mm256_and_si256(codes, mask), x.even);
                    let odd = _mm256_maddubs_epi16(
                        _mm256_and_si256(_mm256_srli_epi16::<4>(codes), mask),
                        x.odd,
                    );
                    let product = _mm256_cvtepi32_ps(_mm256_madd_epi16(
                        _mm256_add_epi16(even, odd),
                        x.multiples,
                    ));
                    let scale = scales.as_ptr().add(row * groups + index * BLOCK / GROUP);
                    let scale = match GROUP {
                        32 => _mm256_setr_m128(_mm_set1_ps(*scale), _mm_set1_ps(*scale.add(1))),
                        _ => _mm256_set1_ps(*scale),
                    };
                    *sum = _mm256_fmadd_ps(product, scale, *sum);
                }
            }
            for group in (0..groups).step_by(8) {
                let x = _mm256_loadu_ps(self.group_sums.as_ptr().add(group));
                for (row, sum) in sums.iter_mut().enumerate() {
                    *sum = _mm256_fmadd_ps(
                        _mm256_loadu_ps(biases.as_ptr().add(row * groups + group)),
                        x,
                        *sum,
                    );
                }
            }
            let both =
                _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
            std::mem::transmute(_mm_add_ps(
                _mm256_castps256_ps128(both),
                _mm256_extractf128_ps::<1>(both),
            ))
        }
    }
}
