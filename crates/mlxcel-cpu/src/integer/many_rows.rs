//! Many rows of activations against panels of weights that are unpacked on the way.
//!
//! Each block's sum starts at −8 times the sum of its activations, as if the codes ran from −8 to 7.
//! That is what lets AVX2 add up a whole block in 16 bits.

use std::cell::RefCell;
use std::ops::Range;

use super::rounding::{BLOCK, LOW_NIBBLES, evens_first, pair_sums, round, scale_of};
use crate::lanes::{Avx2, Avx512, Lanes};
use crate::matrix::Packed;
use crate::tile::{COLUMNS, Scratch, Strided, transpose_into};
use crate::{Cpu, pool};

/// Rows of a tile.
const ROWS: usize = 6;
/// Weights of each row in a panel, which then fills half of the nearest cache.
const PANEL_DEPTH: usize = 512;

#[derive(Clone, Copy, Default)]
struct Block {
    words: [i32; BLOCK / 4],
    first_sum: i32,
    scale: f32,
    /// Of the values as they were rounded, so that a bias cancels their error in the codes' mean.
    total: f32,
}

/// Rows of activations, as `[tile, block, ROWS]`: the order in which they are read.
pub(crate) struct Rounded {
    blocks: Vec<[Block; ROWS]>,
    rows: usize,
    depth: usize,
    block_size: usize,
}

impl Rounded {
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new(cpu: Cpu, x: &[f32], depth: usize, group: usize) -> Self {
        let (rows, block_size) = (x.len() / depth, group.min(BLOCK));
        let mut blocks = vec![[Block::default(); ROWS]; rows.div_ceil(ROWS) * depth / block_size];
        pool::for_each_costly_row(&mut blocks, depth / block_size, ROWS * depth, |tile, blocks| {
            for (row, x) in x[tile * ROWS * depth..].chunks_exact(depth).take(ROWS).enumerate() {
                for (x, blocks) in x.chunks_exact(block_size).zip(blocks.iter_mut()) {
                    let (scale, mut words) = (scale_of(x), [0; BLOCK / 4]);
                    for (x, words) in x.as_chunks().0.iter().zip(words.as_chunks_mut().0) {
                        *words = evens_first(round(x, scale));
                    }
                    let [first, second] = pair_sums(&words);
                    let first_sum = if cpu.is_wide() { Avx512::first_sum } else { Avx2::first_sum }(
                        -8 * first,
                        -8 * second,
                    );
                    blocks[row] =
                        Block { words, first_sum, scale, total: scale * (first + second) as f32 };
                }
            }
        });
        Self { blocks, rows, depth, block_size }
    }

    /// Adds the products with the weights' `rows` to `sums`, which has `stride` columns and an
    /// even number of rows.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn multiply(
        &self,
        cpu: Cpu,
        weights: &Packed,
        rows: Range<usize>,
        sums: &mut [f32],
        stride: usize,
    ) {
        assert!(
            sums.len() >= self.rows.next_multiple_of(2) * stride
                && stride >= rows.len().next_multiple_of(COLUMNS)
        );
        thread_local!(static SCRATCH: RefCell<(Scratch<u32>, Scratch)> = RefCell::default());
        SCRATCH.with_borrow_mut(|(words, floats)| {
            let (groups, panel_words) = (self.depth / weights.group, PANEL_DEPTH / 8);
            let (packed, codes) =
                words.take(3 * panel_words * COLUMNS).split_at_mut(panel_words * COLUMNS);
            let per_panel = groups * COLUMNS;
            let (stored, factors) = floats
                .take((1 + 2 * rows.len().div_ceil(COLUMNS)) * per_panel)
                .split_at_mut(per_panel);
            let panels = || {
                rows.clone().step_by(COLUMNS).map(|first| (first, COLUMNS.min(rows.end - first)))
            };
            for ((first, count), factors) in panels().zip(factors.chunks_exact_mut(2 * per_panel)) {
                let (scales, biases) = factors.split_at_mut(per_panel);
                for (source, out) in
                    [(&weights.scales, &mut *scales), (&weights.biases, &mut *biases)]
                {
                    source.read(first * groups, &mut stored[..count * groups]);
                    transpose_into(out, Strided::new(stored, groups), count, groups);
                }
                biases.iter_mut().zip(scales).for_each(|(bias, scale)| *bias += 8.0 * *scale);
            }

            let source = Strided::new(&weights.words[..], self.depth / 8);
            for start in (0..self.depth).step_by(PANEL_DEPTH) {
                let length = PANEL_DEPTH.min(self.depth - start);
                for ((first, count), factors) in panels().zip(factors.chunks_exact(2 * per_panel)) {
                    transpose_into(packed, source.from(first, start / 8), count, length / 8);
                    match first + COLUMNS {
                        next if next < rows.end => {
                            source.prefetch(next, start / 8, COLUMNS, length / 8)
                        }
                        _ => {
                            source.prefetch(rows.start, (start + length) / 8, COLUMNS, panel_words)
                        }
                    }
                    let by_word = packed.as_chunks::<COLUMNS>().0.iter().take(length / 8);
                    for (words, [even, odd]) in
                        by_word.zip(codes.as_chunks_mut::<COLUMNS>().0.as_chunks_mut().0)
                    {
                        for column in 0..COLUMNS {
                            (even[column], odd[column]) =
                                (words[column] & LOW_NIBBLES, words[column] >> 4 & LOW_NIBBLES);
                        }
                    }
                    let panel = Panel {
                        codes,
                        factors,
                        blocks: start / self.block_size..(start + length) / self.block_size,
                        blocks_per_group_log2: (weights.group / self.block_size).ilog2(),
                    };
                    let sums = sums[first - rows.start..].as_mut_ptr();
                    // SAFETY: `cpu` vouches for the features, and the assertion for `sums`.
                    unsafe {
                        if cpu.is_wide() {
                            self.wide(&panel, sums, stride)
                        } else {
                            self.narrow(&panel, sums, stride)
                        }
                    }
                }
            }
        });
    }

    /// # Safety
    /// As for [`Self::tiles`].
    #[target_feature(enable = "avx2,fma")]
    #[inline(never)]
    unsafe fn narrow(&self, panel: &Panel, sums: *mut f32, stride: usize) {
        // SAFETY: by the contract.
        unsafe { self.tiles::<Avx2>(panel, sums, stride) }
    }

    /// # Safety
    /// As for [`Self::tiles`].
    #[target_feature(enable = "avx512f,avx512vnni")]
    unsafe fn wide(&self, panel: &Panel, sums: *mut f32, stride: usize) {
        // SAFETY: by the contract.
        unsafe { self.tiles::<Avx512>(panel, sums, stride) }
    }

    /// # Safety
    /// The processor has `L`, and `sums` has `COLUMNS` columns for each row, rounded up to even.
    #[inline(always)]
    unsafe fn tiles<L: Lanes>(&self, panel: &Panel, sums: *mut f32, stride: usize) {
        let steps = self.block_size / 4;
        for (tile, blocks) in self.blocks.chunks_exact(self.depth / self.block_size).enumerate() {
            let x = &blocks[panel.blocks.clone()];
            for column in (0..COLUMNS).step_by(2 * L::COUNT) {
                // SAFETY: by the contract.
                unsafe {
                    let sums = sums.add(tile * ROWS * stride + column);
                    match self.rows - tile * ROWS {
                        ..=2 => panel.tile::<L, 2>(x, steps, column, sums, stride),
                        3 | 4 => panel.tile::<L, 4>(x, steps, column, sums, stride),
                        _ => panel.tile::<L, ROWS>(x, steps, column, sums, stride),
                    }
                }
            }
        }
    }
}

/// `COLUMNS` rows of weights, over some of the blocks.
struct Panel<'a> {
    /// `[step, COLUMNS]`, four codes in each.
    codes: &'a [u32],
    /// The scales and then the biases, each `[group, COLUMNS]` for the whole depth.
    factors: &'a [f32],
    blocks: Range<usize>,
    blocks_per_group_log2: u32,
}

impl Panel<'_> {
    /// # Safety
    /// The processor has `L`, `x` has this panel's blocks of `steps` words each, and `sums` has
    /// two vectors in each of `R` rows.
    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize>(
        &self,
        x: &[[Block; ROWS]],
        steps: usize,
        column: usize,
        sums: *mut f32,
        stride: usize,
    ) {
        // SAFETY: by the contract; the panel has codes and factors for each of its blocks.
        unsafe {
            let (mut codes, mut totals) =
                (self.codes.as_ptr().add(column), [[L::splat(0.0); 2]; R]);
            for (block, x) in self.blocks.clone().zip(x) {
                let mut products = [[L::splat_word(0); 2]; R];
                for row in 0..R {
                    products[row] = [L::splat_word(x[row].first_sum); 2];
                }
                for step in 0..steps {
                    let (left, right) = (L::load_words(codes), L::load_words(codes.add(L::COUNT)));
                    for (products, x) in products.iter_mut().zip(x) {
                        let x = L::splat_word(*x.words.get_unchecked(step));
                        *products = [
                            L::dot_bytes(products[0], left, x),
                            L::dot_bytes(products[1], right, x),
                        ];
                    }
                    codes = codes.add(COLUMNS);
                }
                for half in 0..2 {
                    let at = self.factors.as_ptr().add(
                        (block >> self.blocks_per_group_log2) * COLUMNS + column + half * L::COUNT,
                    );
                    let (scale, bias) = (L::load(at), L::load(at.add(self.factors.len() / 2)));
                    for row in 0..R {
                        let scale = L::multiply(scale, L::splat(x[row].scale));
                        let total =
                            L::multiply_add(bias, L::splat(x[row].total), totals[row][half]);
                        totals[row][half] =
                            L::multiply_add(L::finish(products[row][half]), scale, total);
                    }
                }
            }
            for (row, totals) in totals.iter().enumerate() {
                for (half, &total) in totals.iter().enumerate() {
                    let sum = sums.add(row * stride + half * L::COUNT);
                    L::store(sum, L::add(L::load(sum), total));
                }
            }
        }
    }
}
