//! The register tile under every matmul with many rows.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use crate::Cpu;
use crate::lanes::{Avx2, Avx512, Lanes, Scalar};
use crate::panel::{COLUMNS, Panel, Strided};
use crate::read_ahead::{CACHE_LINE, ReadAhead};

/// Rows that share one pass over a panel.
pub(crate) const ROWS: usize = 12;

pub(crate) const ROWS_AHEAD: usize = 4;
/// The most columns of the left operand that one call takes.
pub(crate) const DEPTH: usize = 256;
/// How far apart the rows of the left operand lie. A constant spares the inner loop its address
/// arithmetic, and an odd number of cache lines spreads the rows over the cache.
pub(crate) const STRIDE: usize = DEPTH + 16;

/// What to prefetch during a matmul.
#[derive(Clone, Copy)]
pub(crate) enum Ahead<'a> {
    Nothing,
    /// The first [`ROWS_AHEAD`] of these rows, as deep as the matmul.
    Rows(Strided<'a>),
    /// As many bytes from here on as `b` has, which need not exist. Only few rows wait for memory.
    Stream(*const u8),
}

/// What a word of each operand of a matmul is.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Products {
    /// A float.
    Single,
    /// Two `bf16` that are neighbours in depth. This needs [`Cpu::has_bf16`].
    Pairs,
}

impl Products {
    /// The inputs that one word holds.
    pub fn per_word(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }
}

/// `c += a · b`, where `a` is `[rows, depth]` at [`STRIDE`], `b` is `[depth, COLUMNS]` and `c` is
/// `[rows, COLUMNS]`. Meanwhile it prefetches what is `ahead`.
#[inline(never)]
pub(crate) fn accumulate(
    (cpu, products): (Cpu, Products),
    a: &[f32],
    b: Panel,
    (c, c_stride): (&mut [f32], usize),
    [rows, depth]: [usize; 2],
    ahead: Ahead,
) {
    assert!(
        Strided::new(a, STRIDE).covers(rows, depth)
            && b.bytes.covers(depth, COLUMNS * b.scalar.bytes())
            && c.len() >= (rows - 1) * c_stride + COLUMNS
    );
    let (rows_ahead, stream) = match ahead {
        Ahead::Nothing => (Strided::new(a, 0), None),
        Ahead::Rows(rows) => (rows, None),
        Ahead::Stream(start) => (Strided::new(a, 0), Some(start)),
    };
    let ahead =
        std::array::from_fn(|row| rows_ahead.values.as_ptr().wrapping_add(row * rows_ahead.stride));
    let operands = Operands {
        ahead,
        stream: ReadAhead::new(stream.unwrap_or(b.bytes.values.as_ptr()), CACHE_LINE, 1),
        a: a.as_ptr(),
        b: b.bytes.values.as_ptr(),
        c: c.as_mut_ptr(),
        strides: [b.bytes.stride, c_stride],
        depth,
    };
    // SAFETY: `cpu` vouches for the features, and the assertion for every row and column.
    unsafe {
        match b.scalar {
            Scalar::F32 if products == Products::Pairs && cpu.has_bf16() => operands.pairs(rows),
            Scalar::F16 => operands.multiply::<{ Scalar::F16 as u8 }>(cpu, rows),
            Scalar::Bf16 => operands.multiply::<{ Scalar::Bf16 as u8 }>(cpu, rows),
            _ => operands.multiply::<{ Scalar::F32 as u8 }>(cpu, rows),
        }
    }
}

trait MultiplyAdd<L: Lanes>: Copy + Fn(L::Floats, L::Floats, L::Floats) -> L::Floats {}
impl<L: Lanes, F: Copy + Fn(L::Floats, L::Floats, L::Floats) -> L::Floats> MultiplyAdd<L> for F {}

struct Operands {
    a: *const f32,
    b: *const u8,
    c: *mut f32,
    strides: [usize; 2],
    /// Only ever prefetched.
    ahead: [*const f32; ROWS_AHEAD],
    stream: ReadAhead,
    depth: usize,
}

/// # Safety
/// Each method needs its features, and operands that cover the rows and columns that it is given.
/// `B` is the [`Scalar`] of `b`.
impl Operands {
    #[inline(always)]
    unsafe fn multiply<const B: u8>(&self, cpu: Cpu, rows: usize) {
        // SAFETY: by the contract above.
        unsafe { if cpu.is_wide() { self.wide::<B>(rows) } else { self.narrow::<B>(rows) } }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn narrow<const B: u8>(&self, rows: usize) {
        // Twelve sums, two operands and a broadcast fill the sixteen registers.
        for first in (0..rows).step_by(6) {
            for column in [0, COLUMNS / 2] {
                let multiply_add = |a, b, c| _mm256_fmadd_ps(a, b, c);
                // SAFETY: by the contract above.
                unsafe { self.few::<Avx2, B>([first, column], rows - first, multiply_add) };
            }
        }
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn wide<const B: u8>(&self, rows: usize) {
        // SAFETY: by the contract above.
        unsafe { self.wide_tiles::<B>(rows, |a, b, c| _mm512_fmadd_ps(a, b, c)) }
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    unsafe fn pairs(&self, rows: usize) {
        // SAFETY: by the contract above, and any bits are a valid vector.
        unsafe {
            let pairs = |words| std::mem::transmute::<__m512, __m512bh>(words);
            let multiply_add = |a, b, c| _mm512_dpbf16_ps(c, pairs(a), pairs(b));
            self.wide_tiles::<{ Scalar::F32 as u8 }>(rows, multiply_add);
        }
    }

    #[inline(always)]
    unsafe fn wide_tiles<const B: u8>(&self, rows: usize, multiply_add: impl MultiplyAdd<Avx512>) {
        let whole = rows / ROWS * ROWS;
        // SAFETY: by the contract above.
        unsafe {
            for first in (0..whole).step_by(ROWS) {
                self.tile::<Avx512, B, ROWS>([first, 0], multiply_add);
            }
            for first in (whole..rows).step_by(6) {
                self.few::<Avx512, B>([first, 0], rows - first, multiply_add);
            }
        }
    }

    /// At most six of the rows that are `left`.
    #[inline(always)]
    unsafe fn few<L: Lanes, const B: u8>(
        &self,
        corner: [usize; 2],
        left: usize,
        multiply_add: impl MultiplyAdd<L>,
    ) {
        // SAFETY: by the contract above.
        unsafe {
            match left {
                1 => self.tile::<L, B, 1>(corner, multiply_add),
                2 => self.tile::<L, B, 2>(corner, multiply_add),
                3 => self.tile::<L, B, 3>(corner, multiply_add),
                4 => self.tile::<L, B, 4>(corner, multiply_add),
                5 => self.tile::<L, B, 5>(corner, multiply_add),
                _ => self.tile::<L, B, 6>(corner, multiply_add),
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<L: Lanes, const B: u8, const R: usize>(
        &self,
        [first, column]: [usize; 2],
        multiply_add: impl MultiplyAdd<L>,
    ) {
        let ([b_stride, c_stride], scalar) = (self.strides, Scalar::float(B));
        let size = scalar.bytes();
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
                    stream.request(COLUMNS * size / CACHE_LINE);
                } else if k % 16 == 0 {
                    for row in self.ahead {
                        _mm_prefetch::<_MM_HINT_T1>(row.wrapping_add(k).cast());
                    }
                }
                let b = self.b.add(k * b_stride + column * size);
                for line in (0..2 * L::COUNT * size).step_by(CACHE_LINE) {
                    _mm_prefetch::<_MM_HINT_T0>(b.wrapping_add(8 * b_stride + line).cast());
                }
                let (left, right) =
                    (L::load_as(scalar, b), L::load_as(scalar, b.add(L::COUNT * size)));
                for (row, sum) in sums.iter_mut().enumerate() {
                    let a = L::splat(*a.add(row * STRIDE + k));
                    *sum = [multiply_add(a, left, sum[0]), multiply_add(a, right, sum[1])];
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
