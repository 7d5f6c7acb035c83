//! Activations as bytes, with a scale for each block.

use std::arch::x86_64::*;
use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::fusion::Inputs;
use super::layout::Layout;
use crate::panel::Scratch;
use crate::pool;

/// The most activations that share a scale. Twice as many would be faster, but move perplexity by 1%.
const BLOCK: usize = 32;

#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    pub words: [u32; BLOCK / 4],
    /// The start value that cancels the codes' offset in a sum. It lets AVX2 add up a whole block in 16 bits.
    pub first_sum: u32,
    pub scale: f32,
    /// The sum of the group's rounded activations up to and with this block. Summing the rounded
    /// values lets the bias cancel the error in the codes' mean.
    pub total: f32,
}

pub(super) fn block_size(layout: &Layout) -> usize {
    layout.group.min(BLOCK)
}

/// Rounds the `rows` of `x` into `[pass, block, rows_per_pass]`, the order in which they are read.
/// `first_sum` takes the sums of the first and of the second pair of bytes of every word.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn round_rows(
    layout: &Layout,
    x: &Inputs,
    rows: Range<usize>,
    rows_per_pass: usize,
    first_sum: fn([i32; 2]) -> u32,
) -> Vec<Block> {
    thread_local!(static ROW: RefCell<Scratch> = RefCell::default());
    let (size, values_per_pass) = (block_size(layout), rows_per_pass * layout.inputs);
    let blocks_per_pass = values_per_pass / size;
    let count = rows.len().div_ceil(rows_per_pass) * blocks_per_pass;
    let mut blocks = Vec::with_capacity(count);
    let room = &mut blocks.spare_capacity_mut()[..count];
    pool::for_each_costly_row(room, blocks_per_pass, values_per_pass, |pass, blocks| {
        for place in 0..rows_per_pass {
            let row = rows.start + pass * rows_per_pass + place;
            let blocks = blocks[place..].iter_mut().step_by(rows_per_pass);
            if row >= rows.end {
                blocks.for_each(|block| *block = MaybeUninit::new(Block::default()));
                continue;
            }
            ROW.with_borrow_mut(|room| {
                let x = &x.row(row, room)[..layout.inputs];
                let mut total = 0.0;
                for (index, (x, block)) in x.chunks_exact(size).zip(blocks).enumerate() {
                    let (words, scale, sums) = round(x);
                    let before = if (index * size) & (layout.group - 1) == 0 { 0.0 } else { total };
                    total = scale.mul_add((sums[0] + sums[1]) as f32, before);
                    block.write(Block { words, first_sum: first_sum(sums), scale, total });
                }
            });
        }
    });
    // SAFETY: each pass has written every block of each of its rows.
    unsafe { blocks.set_len(count) };
    blocks
}

/// Maps the largest of `x`, which is a block or half of one, to 127. Returns the bytes, the scale, and
/// the sums of the first and of the second pair of bytes of every word.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn round(x: &[f32]) -> ([u32; BLOCK / 4], f32, [i32; 2]) {
    // Adding this rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let load = |index: usize| {
        x.as_chunks::<8>().0.get(index).map_or(_mm256_setzero_ps(), |x| bytemuck::cast(*x))
    };
    let vectors = [load(0), load(1), load(2), load(3)];
    // As integers, magnitudes keep their order, and NaN is the largest. So a NaN reaches the output.
    let mut largest = _mm256_setzero_si256();
    for vector in vectors {
        let magnitudes = _mm256_and_si256(_mm256_castps_si256(vector), _mm256_set1_epi32(i32::MAX));
        largest = _mm256_max_epi32(largest, magnitudes);
    }
    let scale = f32::from_bits(fold(largest, |a, b| _mm_max_epi32(a, b)) as u32) / 127.0;
    let inverse = _mm256_set1_ps(if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 });
    let low_bytes = |index: usize| {
        let rounded = _mm256_fmadd_ps(vectors[index], inverse, _mm256_set1_ps(ROUNDER));
        _mm256_and_si256(_mm256_castps_si256(rounded), _mm256_set1_epi32(0xff))
    };
    let halves = |first: usize| _mm256_packus_epi32(low_bytes(first), low_bytes(first + 1));
    // Packing works within each half of a vector, so the words come out of order.
    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    let bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(halves(0), halves(2)), order);
    let sums = fold(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes), |a, b| _mm_add_epi16(a, b));
    (bytemuck::cast(bytes), scale, [sums << 16 >> 16, sums >> 16])
}

/// Merges the eight words of a vector into one.
#[inline]
#[target_feature(enable = "avx2")]
fn fold(words: __m256i, merge: impl Fn(__m128i, __m128i) -> __m128i) -> i32 {
    let four = merge(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
    let two = merge(four, _mm_shuffle_epi32::<0b1110>(four));
    _mm_cvtsi128_si32(merge(two, _mm_shuffle_epi32::<0b01>(two)))
}
