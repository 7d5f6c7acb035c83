//! The register tile under every many-row product, and the packing that feeds it.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

/// Columns of a tile: two vectors.
pub(crate) const COLUMNS: usize = 16;
/// Rows of a tile. Twelve sums, two operands and a broadcast fill the sixteen registers.
const ROWS: usize = 6;

/// Rows that lie `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

impl<'a> Strided<'a> {
    pub fn new(values: &'a [f32], stride: usize) -> Self {
        Self { values, stride }
    }

    /// The same rows from `row` and `column` on.
    pub fn from(self, row: usize, column: usize) -> Self {
        Self::new(&self.values[row * self.stride + column..], self.stride)
    }

    fn covers(self, rows: usize, columns: usize) -> bool {
        self.values.len() >= (rows - 1) * self.stride + columns
    }
}

/// `c += a · b`, where `a` is `[rows, depth]`, `b` is `[depth, COLUMNS]` and `c` is `[rows, COLUMNS]`.
#[target_feature(enable = "avx2,fma")]
pub(crate) fn accumulate(
    a: Strided,
    b: Strided,
    c: &mut [f32],
    c_stride: usize,
    rows: usize,
    depth: usize,
) {
    for first in (0..rows).step_by(ROWS) {
        let (a, c) = (a.from(first, 0), &mut c[first * c_stride..]);
        match rows - first {
            1 => tile::<1>(a, b, c, c_stride, depth),
            2 => tile::<2>(a, b, c, c_stride, depth),
            3 => tile::<3>(a, b, c, c_stride, depth),
            4 => tile::<4>(a, b, c, c_stride, depth),
            5 => tile::<5>(a, b, c, c_stride, depth),
            _ => tile::<ROWS>(a, b, c, c_stride, depth),
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn tile<const R: usize>(a: Strided, b: Strided, c: &mut [f32], c_stride: usize, depth: usize) {
    assert!(
        a.covers(R, depth) && b.covers(depth, COLUMNS) && c.len() >= (R - 1) * c_stride + COLUMNS
    );
    let mut sums = [[_mm256_setzero_ps(); 2]; R];
    // SAFETY: the assertion covers every row and column that the loops touch.
    unsafe {
        for k in 0..depth {
            let b = b.values.as_ptr().add(k * b.stride);
            let (left, right) = (_mm256_loadu_ps(b), _mm256_loadu_ps(b.add(8)));
            for (row, sum) in sums.iter_mut().enumerate() {
                let a = _mm256_set1_ps(*a.values.get_unchecked(row * a.stride + k));
                *sum = [_mm256_fmadd_ps(a, left, sum[0]), _mm256_fmadd_ps(a, right, sum[1])];
            }
        }
        for (row, sum) in sums.iter().enumerate() {
            for (half, &sum) in sum.iter().enumerate() {
                let c = c.as_mut_ptr().add(row * c_stride + 8 * half);
                _mm256_storeu_ps(c, _mm256_add_ps(_mm256_loadu_ps(c), sum));
            }
        }
    }
}

/// Writes the transpose of `source`, `[rows, depth]`, into `panel`, `[depth, COLUMNS]`.
/// Columns past `rows` become zero.
#[target_feature(enable = "avx2,fma")]
pub(crate) fn transpose_into(panel: &mut [f32], source: Strided, rows: usize, depth: usize) {
    assert!(rows <= COLUMNS && source.covers(rows, depth) && panel.len() >= depth * COLUMNS);
    let in_blocks = if rows == COLUMNS { depth / 4 * 4 } else { 0 };
    for k in (0..in_blocks).step_by(4) {
        for half in [0, 8] {
            // SAFETY: the block of 8 rows by 4 columns lies within what the assertion covers.
            unsafe {
                let at = |row: usize| source.values.as_ptr().add((half + row) * source.stride + k);
                let pair = |row: usize| _mm256_loadu2_m128(at(row + 4), at(row));
                let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let out = panel.as_mut_ptr().add(k * COLUMNS + half);
                _mm256_storeu_ps(out, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                _mm256_storeu_ps(out.add(COLUMNS), _mm256_shuffle_ps::<0xEE>(ab_low, cd_low));
                _mm256_storeu_ps(out.add(2 * COLUMNS), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                _mm256_storeu_ps(out.add(3 * COLUMNS), _mm256_shuffle_ps::<0xEE>(ab_high, cd_high));
            }
        }
    }
    for k in in_blocks..depth {
        for row in 0..COLUMNS {
            panel[k * COLUMNS + row] =
                if row < rows { source.values[row * source.stride + k] } else { 0.0 };
        }
    }
}

/// Working memory that starts on a cache line, so that no vector load straddles two.
#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// `len` values, which hold whatever their last user left.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        const LINE: usize = 64;
        if self.0.len() < len + LINE {
            self.0.resize(len + LINE, 0.0);
        }
        let start = self.0.as_ptr().align_offset(LINE);
        &mut self.0[start..start + len]
    }
}
