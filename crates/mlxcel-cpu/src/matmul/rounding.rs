//! Activations as bytes, with a scale for each block.

use super::layout::Layout;
use crate::{Cpu, pool};

/// The most activations that share a scale. Twice as many would be faster, but move perplexity by 1%.
const BLOCK: usize = 32;
/// Every block is a multiple of this.
const LANES: usize = 16;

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

/// Rounds the rows of `x` into `[pass, block, rows_per_pass]`, the order in which they are read.
/// `first_sum` takes the sums of the first and of the second pair of bytes of every word.
pub(super) fn round_rows(
    cpu: Cpu,
    layout: &Layout,
    x: &[f32],
    rows_per_pass: usize,
    first_sum: fn([i32; 2]) -> u32,
) -> Vec<Block> {
    let (size, values_per_pass) = (block_size(layout), rows_per_pass * layout.inputs);
    let blocks_per_pass = values_per_pass / size;
    let mut blocks = vec![Block::default(); x.len().div_ceil(values_per_pass) * blocks_per_pass];
    pool::for_each_costly_row(&mut blocks, blocks_per_pass, values_per_pass, |pass, blocks| {
        let rows = x[pass * values_per_pass..].chunks_exact(layout.inputs).take(rows_per_pass);
        cpu.vectorised(
            #[inline(always)]
            || {
                for (row, x) in rows.enumerate() {
                    let row_blocks = blocks[row..].iter_mut().step_by(rows_per_pass);
                    let mut total = 0.0;
                    for (index, (x, block)) in x.chunks_exact(size).zip(row_blocks).enumerate() {
                        let sums = block.round(x.as_chunks().0);
                        let before =
                            if (index * size) & (layout.group - 1) == 0 { 0.0 } else { total };
                        total = block.scale.mul_add((sums[0] + sums[1]) as f32, before);
                        (block.first_sum, block.total) = (first_sum(sums), total);
                    }
                }
            },
        );
    });
    blocks
}

impl Block {
    /// Maps the largest of `x` to 127, and returns the sums of its pairs of bytes.
    #[inline(always)]
    fn round(&mut self, x: &[[f32; LANES]]) -> [i32; 2] {
        // Adding this rounds to an integer and leaves it in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        // As integers, magnitudes keep their order, and NaN is the largest. So a NaN reaches the output.
        let largest = x.as_flattened().iter().map(|x| x.abs().to_bits()).fold(0, u32::max);
        self.scale = f32::from_bits(largest) / 127.0;
        let inverse = if self.scale >= f32::MIN_POSITIVE { self.scale.recip() } else { 0.0 };
        let bytes: &mut [i8] = bytemuck::cast_slice_mut(&mut self.words);
        for (byte, x) in bytes.iter_mut().zip(x.as_flattened()) {
            *byte = x.mul_add(inverse, ROUNDER).to_bits() as i8;
        }
        let pair = |shift: u32| -> i32 {
            let words = self.words.iter().map(|&word| word as i32);
            words.map(|word| (word << (24 - shift) >> 24) + (word << (16 - shift) >> 24)).sum()
        };
        [pair(0), pair(16)]
    }
}
