//! The register tile under every matmul with many rows, and the packing that feeds it.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use crate::Cpu;
use crate::lanes::{Avx2, Avx512, Lanes};
use crate::read_ahead::ReadAhead;

/// Columns of a panel: two AVX-512 vectors, or twice two of AVX2.
pub(crate) const COLUMNS: usize = 32;
/// Rows that share one pass over a panel.
pub(crate) const ROWS: usize = 12;

pub(crate) const ROWS_AHEAD: usize = 4;
/// The cache lines in a row of a panel.
const STREAM_REQUESTS: usize = 2;
/// The most columns of the left operand that one call takes.
pub(crate) const DEPTH: usize = 256;
/// How far apart the rows of the left operand lie. A constant spares the inner loop its address
/// arithmetic, and an odd number of cache lines spreads the rows over the cache.
pub(crate) const STRIDE: usize = DEPTH + 16;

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

    fn covers(&self, rows: usize, columns: usize) -> bool {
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

/// What to prefetch during a matmul.
#[derive(Clone, Copy)]
pub(crate) enum Ahead<'a> {
    Nothing,
    /// The first [`ROWS_AHEAD`] of these rows, as deep as the matmul.
    Rows(Strided<'a>),
    /// As many values from here on as `b` has, which need not exist. Only few rows wait for memory.
    Stream(*const f32),
}

/// `c += a · b`, where `a` is `[rows, depth]` at [`STRIDE`], `b` is `[depth, COLUMNS]` and `c` is
/// `[rows, COLUMNS]`. Meanwhile it prefetches what is `ahead`.
#[inline(never)]
pub(crate) fn accumulate(
    cpu: Cpu,
    a: &[f32],
    b: Strided,
    (c, c_stride): (&mut [f32], usize),
    [rows, depth]: [usize; 2],
    ahead: Ahead,
) {
    assert!(
        Strided::new(a, STRIDE).covers(rows, depth)
            && b.covers(depth, COLUMNS)
            && c.len() >= (rows - 1) * c_stride + COLUMNS
    );
    let (rows_ahead, stream) = match ahead {
        Ahead::Nothing => (Strided::new(a, 0), None),
        Ahead::Rows(rows) => (rows, None),
        Ahead::Stream(start) => (Strided::new(a, 0), Some(start)),
    };
    let ahead =
        std::array::from_fn(|row| rows_ahead.values.as_ptr().wrapping_add(row * rows_ahead.stride));
    let stream =
        ReadAhead::new(stream.unwrap_or(b.values.as_ptr()).cast(), 4 * COLUMNS, STREAM_REQUESTS);
    let operands = Operands {
        ahead,
        stream,
        a: a.as_ptr(),
        b: b.values.as_ptr(),
        c: c.as_mut_ptr(),
        strides: [b.stride, c_stride],
        depth,
    };
    // SAFETY: `cpu` vouches for the features, and the assertion for every row and column.
    unsafe { if cpu.is_wide() { operands.wide(rows) } else { operands.narrow(rows) } }
}

struct Operands {
    a: *const f32,
    b: *const f32,
    c: *mut f32,
    strides: [usize; 2],
    /// Only ever prefetched.
    ahead: [*const f32; ROWS_AHEAD],
    stream: ReadAhead,
    depth: usize,
}

/// # Safety
/// Each method needs its features, and operands that cover the rows and columns that it is given.
impl Operands {
    #[target_feature(enable = "avx2,fma")]
    unsafe fn narrow(&self, rows: usize) {
        // Twelve sums, two operands and a broadcast fill the sixteen registers.
        for first in (0..rows).step_by(6) {
            for column in [0, COLUMNS / 2] {
                // SAFETY: by the contract above.
                unsafe { self.few::<Avx2>(first, column, rows - first) };
            }
        }
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn wide(&self, rows: usize) {
        let whole = rows / ROWS * ROWS;
        // SAFETY: by the contract above.
        unsafe {
            for first in (0..whole).step_by(ROWS) {
                self.tile::<Avx512, ROWS>(first, 0);
            }
            for first in (whole..rows).step_by(6) {
                self.few::<Avx512>(first, 0, rows - first);
            }
        }
    }

    /// At most six of the rows that are `left`.
    #[inline(always)]
    unsafe fn few<L: Lanes>(&self, first: usize, column: usize, left: usize) {
        // SAFETY: by the contract above.
        unsafe {
            match left {
                1 => self.tile::<L, 1>(first, column),
                2 => self.tile::<L, 2>(first, column),
                3 => self.tile::<L, 3>(first, column),
                4 => self.tile::<L, 4>(first, column),
                5 => self.tile::<L, 5>(first, column),
                _ => self.tile::<L, 6>(first, column),
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize>(&self, first: usize, column: usize) {
        let [b_stride, c_stride] = self.strides;
        // SAFETY: by the contract above.
        unsafe {
            let (a, mut sums) = (self.a.add(first * STRIDE), [[L::splat(0.0); 2]; R]);
            for row in 0..R {
                for line in (0..2 * L::COUNT).step_by(16) {
                    _mm_prefetch::<_MM_HINT_T1>(
                        self.c.add((first + row) * c_stride + column + line).cast(),
                    );
                }
            }
            let mut stream = self.stream;
            for k in 0..self.depth {
                if R < 6 {
                    stream.request(STREAM_REQUESTS);
                }
                if k % 16 == 0 {
                    for row in self.ahead {
                        _mm_prefetch::<_MM_HINT_T1>(row.wrapping_add(k).cast());
                    }
                }
                let b = self.b.add(k * b_stride + column);
                for line in (0..2 * L::COUNT).step_by(16) {
                    _mm_prefetch::<_MM_HINT_T0>(b.wrapping_add(8 * b_stride + line).cast());
                }
                let (left, right) = (L::load(b), L::load(b.add(L::COUNT)));
                for (row, sum) in sums.iter_mut().enumerate() {
                    let a = L::splat(*a.add(row * STRIDE + k));
                    *sum = [L::multiply_add(a, left, sum[0]), L::multiply_add(a, right, sum[1])];
                }
            }
            for (row, sum) in sums.iter().enumerate() {
                for (half, &sum) in sum.iter().enumerate() {
                    let c = self.c.add((first + row) * c_stride + column + half * L::COUNT);
                    L::store(c, L::add(L::load(c), sum));
                }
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
