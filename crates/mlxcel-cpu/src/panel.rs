//! Views of a matmul's operands, and the packing that lays them out for the register tile.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::Range;

use crate::lanes::Scalar;

/// Columns of a panel: two AVX-512 vectors, or twice two of AVX2.
pub(crate) const COLUMNS: usize = 32;

/// Rows that lie `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a, T = f32> {
    pub values: &'a [T],
    pub stride: usize,
}

impl<'a, T> Strided<'a, T> {
    pub fn new(values: &'a [T], stride: usize) -> Self {
        Self { values, stride }
    }

    /// A view that starts at `row` and `column`.
    pub fn from(&self, row: usize, column: usize) -> Self {
        Self::new(&self.values[row * self.stride + column..], self.stride)
    }

    pub fn covers(&self, rows: usize, columns: usize) -> bool {
        self.values.len() >= (rows - 1) * self.stride + columns
    }

    /// Prefetches `[rows, columns]`, whether or not they exist.
    #[inline(always)]
    pub fn prefetch(&self, first_row: usize, first_column: usize, rows: usize, columns: usize) {
        for row in first_row..first_row + rows {
            for column in (first_column..first_column + columns).step_by(64 / size_of::<T>()) {
                let address = self.values.as_ptr().wrapping_add(row * self.stride + column);
                // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) };
            }
        }
    }
}

/// Rows of 16-bit or 32-bit floats.
#[derive(Clone, Copy)]
pub(crate) struct Panel<'a> {
    pub bytes: Strided<'a, u8>,
    pub scalar: Scalar,
}

impl<'a> Panel<'a> {
    /// Rows of `width` values that follow each other in `words`.
    pub fn packed(words: &'a [f32], width: usize, scalar: Scalar) -> Self {
        Self { bytes: Strided::new(bytemuck::cast_slice(words), width * scalar.bytes()), scalar }
    }

    /// A view that starts at `row` and `column`.
    pub fn from(&self, row: usize, column: usize) -> Self {
        Self { bytes: self.bytes.from(row, column * self.scalar.bytes()), ..*self }
    }

    /// Prefetches the first `width` values of `rows`, whether or not they exist.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>, width: usize) {
        self.bytes.prefetch(rows.start, 0, rows.len(), width * self.scalar.bytes());
    }

    /// Writes the transpose of `[rows, depth]` into `out`, as `[depth, COLUMNS]` in the same type.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    pub fn transpose_into(&self, out: &mut [f32], rows: usize, depth: usize) {
        use bytemuck::{cast_slice, cast_slice_mut};
        let (bytes, stride) = (self.bytes.values, self.bytes.stride / self.scalar.bytes());
        match self.scalar {
            Scalar::F32 => {
                transpose_into(out, Strided::new(cast_slice(bytes), stride), rows, depth)
            }
            _ => {
                let halves = Strided::new(cast_slice(bytes), stride);
                transpose_halves_into(cast_slice_mut(out), halves, rows, depth);
            }
        }
    }
}

/// A four-byte value for which any bits are valid.
pub(crate) trait Word: Copy + Default {}
impl Word for f32 {}
impl Word for u32 {}

/// Writes the transpose of `source`, `[rows, depth]`, into `panel`, `[depth, COLUMNS]`.
/// Columns past `rows` become zero.
#[target_feature(enable = "avx2,fma")]
pub(crate) fn transpose_into<T: Word>(
    panel: &mut [T],
    source: Strided<T>,
    rows: usize,
    depth: usize,
) {
    assert!(rows <= COLUMNS && source.covers(rows, depth) && panel.len() >= depth * COLUMNS);
    let (block_rows, block_depth) = (rows / 8 * 8, depth / 4 * 4);
    for first in (0..block_rows).step_by(8) {
        for k in (0..block_depth).step_by(4) {
            // SAFETY: the block of 8 rows by 4 columns lies within what the assertion covers, and
            // shuffles move any four bytes unchanged.
            unsafe {
                let at = |row: usize| {
                    source.values.as_ptr().add((first + row) * source.stride + k).cast()
                };
                let pair = |row: usize| _mm256_loadu2_m128(at(row + 4), at(row));
                let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let out: *mut f32 = panel.as_mut_ptr().add(k * COLUMNS + first).cast();
                _mm256_storeu_ps(out, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                _mm256_storeu_ps(out.add(COLUMNS), _mm256_shuffle_ps::<0xEE>(ab_low, cd_low));
                _mm256_storeu_ps(out.add(2 * COLUMNS), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                _mm256_storeu_ps(out.add(3 * COLUMNS), _mm256_shuffle_ps::<0xEE>(ab_high, cd_high));
            }
        }
    }
    let whole = if block_rows == COLUMNS { block_depth } else { 0 };
    for (k, out) in panel.chunks_exact_mut(COLUMNS).enumerate().take(depth).skip(whole) {
        out[rows..].fill(T::default());
        let done = if k < block_depth { block_rows } else { 0 };
        for (row, out) in (done..).zip(&mut out[done..rows]) {
            *out = source.values[row * source.stride + k];
        }
    }
}

/// Like [`transpose_into`], for values of 16 bits. Columns past `rows` repeat the last row.
#[target_feature(enable = "avx2")]
pub(crate) fn transpose_halves_into(
    panel: &mut [u16],
    source: Strided<u16>,
    rows: usize,
    depth: usize,
) {
    assert!(rows <= COLUMNS && source.covers(rows, depth) && panel.len() >= depth * COLUMNS);
    let start = |row: usize| row.min(rows - 1) * source.stride;
    let block_depth = depth / 8 * 8;
    for first in [0, COLUMNS / 2] {
        let starts: [usize; COLUMNS / 2] = std::array::from_fn(|row| start(first + row));
        for k in (0..block_depth).step_by(8) {
            // SAFETY: each load is 8 values of a row that the assertion covers, and each store is
            // half a row of the panel.
            unsafe {
                let at = |row: usize| source.values.as_ptr().add(starts[row] + k).cast();
                let mut block = [_mm256_setzero_si256(); 8];
                for (row, pair) in block.iter_mut().enumerate() {
                    *pair = _mm256_loadu2_m128i(at(row + 8), at(row));
                }
                // Three perfect shuffles transpose 8 rows of 8 values, in each half of the vectors.
                for _ in 0..3 {
                    let old = block;
                    for row in 0..4 {
                        block[2 * row] = _mm256_unpacklo_epi16(old[row], old[row + 4]);
                        block[2 * row + 1] = _mm256_unpackhi_epi16(old[row], old[row + 4]);
                    }
                }
                for (column, values) in block.into_iter().enumerate() {
                    let out = panel.as_mut_ptr().add((k + column) * COLUMNS + first);
                    _mm256_storeu_si256(out.cast(), values);
                }
            }
        }
    }
    for (k, out) in panel.chunks_exact_mut(COLUMNS).enumerate().take(depth).skip(block_depth) {
        out.iter_mut().enumerate().for_each(|(row, out)| *out = source.values[start(row) + k]);
    }
}

/// Fills `panel`, `[⌈rows / 2⌉, COLUMNS]`, with pairs of values from neighbouring rows of `source`.
/// An odd last row is paired with zeros.
#[inline(always)]
pub(crate) fn pair_rows_into(panel: &mut [f32], source: Strided<u8>, rows: usize) {
    let halves = |row: usize| -> [u16; COLUMNS] {
        let bytes = (row < rows).then(|| &source.from(row, 0).values[..2 * COLUMNS]);
        bytes.map_or([0; COLUMNS], bytemuck::pod_read_unaligned)
    };
    for (pair, out) in panel.as_chunks_mut::<COLUMNS>().0[..rows.div_ceil(2)].iter_mut().enumerate()
    {
        let [first, second] = [halves(2 * pair), halves(2 * pair + 1)];
        for (out, (first, second)) in out.iter_mut().zip(first.into_iter().zip(second)) {
            *out = f32::from_bits(u32::from(first) | u32::from(second) << 16);
        }
    }
}

/// Working memory that starts on a cache line, so that no vector load straddles two.
#[derive(Default)]
pub(crate) struct Scratch<T = f32>(Vec<T>);

impl<T: Word> Scratch<T> {
    /// `len` values, which hold whatever their last user left.
    pub fn take(&mut self, len: usize) -> &mut [T] {
        const LINE: usize = 64;
        if self.0.len() < len + LINE {
            self.0.resize(len + LINE, T::default());
        }
        let start = self.0.as_ptr().align_offset(LINE);
        &mut self.0[start..start + len]
    }
}

/// Copies floats. Adding zero keeps the compiler from calling `memcpy`, which waits for its stores.
#[inline(always)]
pub(crate) fn copy(out: &mut [f32], from: &[f32]) {
    out.iter_mut().zip(from).for_each(|(out, from)| *out = from + 0.0);
}
