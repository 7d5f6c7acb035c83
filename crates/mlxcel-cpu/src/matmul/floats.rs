//! Matmuls in `f32`, with weights that are widened on the way.
//!
//! Each output adds up [`DEPTH`] inputs in order, and then adds that to its sum so far.

use std::marker::PhantomData;
use std::ops::Range;

use super::codes::{Codes, WithCodes, for_each_step, with_codes};
use super::layout::{Layout, MOST_VECTORS, Piece, Tiles, vectors};
use crate::Cpu;
use crate::convert::round_to_pairs;
use crate::lanes::{Avx2, Avx512, Lanes, Scalar};
use crate::panel::{self, COLUMNS, Panel, Scratch, Strided, pair_rows_into};
use crate::read_ahead::ReadAhead;
use crate::tile::{self, Ahead, DEPTH, Products, STRIDE};

/// Up to this many rows, weights are widened in registers. More share panels that are widened once.
pub(super) const FEW_ROWS: usize = 8;
const ROWS_PER_PASS: usize = 4;

/// The routines for one processor and format.
pub(super) struct Floats {
    cpu: Cpu,
    one_row: unsafe fn(Pass),
    few_rows: unsafe fn(Pass),
    widen: unsafe fn(Piece, *const u8, &mut [f32]),
}

/// A few rows over one piece.
struct Pass<'a> {
    piece: Piece<'a>,
    /// The rows from the piece's first input on.
    x: Strided<'a>,
    rows: usize,
    /// `COLUMNS` for each row, `stride` apart.
    sums: &'a mut [f32],
    stride: usize,
    /// The start and the length of the bytes that this pass prefetches.
    ahead: (*const u8, usize),
}

impl Floats {
    pub fn new(cpu: Cpu, layout: &Layout) -> Self {
        with_codes(layout, cpu).unwrap_or_else(|| match (layout.mode, layout.scalar) {
            (Some(_), _) => Self::of::<Fp8>(cpu),
            (None, Scalar::Bf16) => Self::of::<Plain<{ Scalar::Bf16 as u8 }>>(cpu),
            (None, Scalar::F16) => Self::of::<Plain<{ Scalar::F16 as u8 }>>(cpu),
            (None, _) => Self::of::<Plain<{ Scalar::F32 as u8 }>>(cpu),
        })
    }

    fn of<W: Widen>(cpu: Cpu) -> Self {
        if cpu.is_wide() { Self::on::<Avx512, W>(cpu) } else { Self::on::<Avx2, W>(cpu) }
    }

    fn on<L: Lanes, W: Widen>(cpu: Cpu) -> Self {
        let (one_row, few_rows) = (pass::<L, W, 1>, pass::<L, W, ROWS_PER_PASS>);
        Self { cpu, one_row, few_rows, widen: widen::<L, W> }
    }

    /// Fills `panel`, `[inputs, COLUMNS]`, and meanwhile prefetches as many bytes from `next` on.
    pub fn widen(&self, piece: Piece, next: *const u8, panel: &mut [f32]) {
        assert!(panel.len() >= piece.inputs() * COLUMNS);

        // SAFETY: the routine is for this processor and format, and the panel has room.
        unsafe { (self.widen)(piece, next, panel) }
    }

    /// Multiplies a few rows, and adds the results to `sums`, `[rows, outputs of the tiles]`.
    pub fn multiply_few(&self, x: &[f32], tiles: Tiles, sums: &mut [f32]) {
        let (x, stride) = (Strided::new(x, tiles.layout.inputs), tiles.count * COLUMNS);
        let all_rows = x.values.len() / x.stride;
        for tile in 0..tiles.count {
            for inputs in tiles.parts(DEPTH) {
                let piece = tiles.piece(tile, &inputs);
                let share = piece.bytes.len().div_ceil(all_rows.div_ceil(ROWS_PER_PASS));
                for first in (0..all_rows).step_by(ROWS_PER_PASS) {
                    let rows = ROWS_PER_PASS.min(all_rows - first);
                    let sums = &mut sums[first * stride + tile * COLUMNS..];
                    let sums = &mut sums[..(rows - 1) * stride + COLUMNS];
                    let x = x.from(first, inputs.start);
                    let ahead = (piece.next().wrapping_add(first / ROWS_PER_PASS * share), share);
                    let routine = if rows == 1 { self.one_row } else { self.few_rows };
                    // SAFETY: the routine is for this processor and format, and `x` has the rows.
                    unsafe { routine(Pass { piece, x, rows, sums, stride, ahead }) };
                }
            }
        }
    }

    /// Multiplies many rows. Each goes to `deliver` when it is finished, while it is still in cache.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn multiply_many(
        &self,
        products: Products,
        x: &[f32],
        tiles: Tiles,
        sums: &mut [f32],
        scratch: &mut Scratch,
        deliver: impl Fn(Range<usize>, &[f32]),
    ) {
        const PANEL: usize = DEPTH * COLUMNS;
        let (x, stride) = (Strided::new(x, tiles.layout.inputs), tiles.count * COLUMNS);
        let rows = x.values.len() / x.stride;
        let working = scratch.take(tile::ROWS * STRIDE + tiles.count * PANEL);
        let (block, panels) = working.split_at_mut(tile::ROWS * STRIDE);
        let per_word = products.per_word();
        for inputs in tiles.parts(DEPTH * per_word) {
            for (tile, panel) in panels.chunks_exact_mut(PANEL).enumerate() {
                let piece = tiles.piece(tile, &inputs);
                match products {
                    Products::Single => self.widen(piece, tiles.next_across(tile, &inputs), panel),
                    Products::Pairs => {
                        pair_rows_into(panel, Strided::new(piece.bytes, 2 * COLUMNS), inputs.len());
                    }
                }
            }
            // A block's rows of `x` stay in the L1 cache while every panel passes.
            for first in (0..rows).step_by(tile::ROWS) {
                let count = tile::ROWS.min(rows - first);
                for (row, out) in (first..first + count).zip(block.chunks_exact_mut(STRIDE)) {
                    let x = &x.from(row, inputs.start).values[..inputs.len()];
                    match products {
                        Products::Single => panel::copy(out, x),
                        Products::Pairs => round_to_pairs(self.cpu, x, out),
                    }
                }
                for (tile, panel) in panels.chunks_exact(PANEL).enumerate() {
                    let sums = (&mut sums[first * stride + tile * COLUMNS..], stride);
                    let next = first + tile::ROWS + tile / per_word * tile::ROWS_AHEAD;
                    let column = inputs.start + tile % per_word * DEPTH;
                    let ahead = if next < rows && column < inputs.end {
                        Ahead::Rows(x.from(next, column))
                    } else {
                        Ahead::Nothing
                    };
                    let panel = Panel::packed(panel, COLUMNS, Scalar::F32);
                    let size = [count, inputs.len().div_ceil(per_word)];
                    tile::accumulate((self.cpu, products), block, panel, sums, size, ahead);
                }
                if inputs.end == x.stride {
                    deliver(first..first + count, &sums[first * stride..]);
                }
            }
        }
    }
}

impl WithCodes for Cpu {
    type Output = Floats;

    fn with<C: Codes>(self) -> Floats {
        Floats::of::<Coded<C>>(self)
    }
}

/// Some vectors of outputs of one piece.
struct Columns<'a> {
    piece: Piece<'a>,
    first: usize,
    vectors: usize,
}

/// How one format is widened to `f32`.
trait Widen {
    /// The cache lines to prefetch with each input.
    const REQUESTS: usize = 1;

    /// Hands `take` the weights of each input in turn.
    ///
    /// # Safety
    /// The processor has `L`, the piece holds this format, and the columns are within a tile.
    unsafe fn widen<L: Lanes>(columns: Columns, take: impl FnMut([L::Floats; MOST_VECTORS]));
}

struct Plain<const SCALAR: u8>;

impl<const SCALAR: u8> Widen for Plain<SCALAR> {
    const REQUESTS: usize = if SCALAR == Scalar::F32 as u8 { 2 } else { 1 };

    #[inline(always)]
    unsafe fn widen<L: Lanes>(columns: Columns, mut take: impl FnMut([L::Floats; MOST_VECTORS])) {
        let scalar = Scalar::float(SCALAR);
        let Columns { piece, first, vectors } = columns;
        for input in piece.bytes.chunks_exact(COLUMNS * scalar.bytes()) {
            // SAFETY: by the contract.
            take(unsafe { load::<L>(scalar, input.as_ptr(), first, vectors) });
        }
    }
}

struct Fp8;

impl Widen for Fp8 {
    #[inline(always)]
    unsafe fn widen<L: Lanes>(columns: Columns, mut take: impl FnMut([L::Floats; MOST_VECTORS])) {
        let Columns { piece, first, vectors } = columns;
        for group in piece.bytes.chunks_exact(piece.layout.group_bytes()) {
            // SAFETY: by the contract.
            unsafe {
                let mut scales = load::<L>(Scalar::E8m0, group.as_ptr(), first, vectors);
                for scales in &mut scales[..vectors] {
                    *scales = L::multiply(*scales, L::splat(Scalar::E4m3.gain()));
                }
                for input in group[COLUMNS..].chunks_exact(COLUMNS) {
                    let mut weights = load::<L>(Scalar::E4m3, input.as_ptr(), first, vectors);
                    for vector in 0..vectors {
                        weights[vector] = L::multiply(weights[vector], scales[vector]);
                    }
                    take(weights);
                }
            }
        }
    }
}

/// # Safety
/// The processor has `L`, and `from` has a `scalar` for each of a tile's outputs.
#[inline(always)]
unsafe fn load<L: Lanes>(
    scalar: Scalar,
    from: *const u8,
    first: usize,
    vectors: usize,
) -> [L::Floats; MOST_VECTORS] {
    // SAFETY: by the contract.
    unsafe {
        let mut values = [L::splat(0.0); MOST_VECTORS];
        for (vector, value) in values.iter_mut().enumerate().take(vectors) {
            *value = L::load_as(scalar, from.add((first + vector * L::COUNT) * scalar.bytes()));
        }
        values
    }
}

struct Coded<C>(PhantomData<C>);

impl<C: Codes> Widen for Coded<C> {
    #[inline(always)]
    unsafe fn widen<L: Lanes>(columns: Columns, mut take: impl FnMut([L::Floats; MOST_VECTORS])) {
        let Columns { piece, first, vectors } = columns;
        let layout = *piece.layout;
        for group in piece.bytes.chunks_exact(layout.group_bytes()) {
            // SAFETY: by the contract; each address is within its group.
            unsafe {
                let mut factors = [[L::splat(0.0); 2]; MOST_VECTORS];
                for vector in 0..vectors {
                    factors[vector] =
                        C::factors::<L>(&layout, group.as_ptr(), first + vector * L::COUNT);
                }
                let mut run = group.as_ptr().add(layout.header_bytes() + 4 * first);
                for _ in 0..layout.group / (4 * C::STEPS) {
                    for_each_step!(step in C => {
                        let mut bytes = [L::splat_word(0); MOST_VECTORS];
                        for vector in 0..vectors {
                            bytes[vector] = C::bytes::<L>(run.add(4 * vector * L::COUNT), step);
                        }
                        for byte in 0..4 {
                            let mut weights = [L::splat(0.0); MOST_VECTORS];
                            for vector in 0..vectors {
                                let code = L::and(L::shift_right(bytes[vector], 8 * byte), L::splat_word(0xff));
                                let [scale, bias] = factors[vector];
                                weights[vector] = L::multiply_add(L::to_floats(code), scale, bias);
                            }
                            take(weights);
                        }
                    });
                    run = run.wrapping_add(C::RUN_BYTES);
                }
            }
        }
    }
}

/// # Safety
/// The processor has `L`, the piece holds `W`, and `panel` has `COLUMNS` values for each input.
unsafe fn widen<L: Lanes, W: Widen>(piece: Piece, next: *const u8, panel: &mut [f32]) {
    // SAFETY: by the contract.
    unsafe {
        L::enabled(
            #[inline(always)]
            move || {
                let vectors = COLUMNS / L::COUNT;
                let mut out = panel.as_mut_ptr();
                let mut ahead =
                    ReadAhead::new(next, piece.bytes.len(), piece.inputs() * W::REQUESTS);
                W::widen::<L>(
                    Columns { piece, first: 0, vectors },
                    #[inline(always)]
                    |weights| {
                        ahead.request(W::REQUESTS);
                        for &weights in &weights[..vectors] {
                            L::store(out, weights);
                            out = out.add(L::COUNT);
                        }
                    },
                );
            },
        );
    }
}

/// # Safety
/// The processor has `L`, the piece holds `W`, and the pass has from 1 to `R` rows.
unsafe fn pass<L: Lanes, W: Widen, const R: usize>(pass: Pass) {
    // SAFETY: by the contract.
    unsafe {
        L::enabled(
            #[inline(always)]
            move || {
                let Pass { piece, x, rows, sums, stride, ahead } = pass;
                let vectors = vectors::<L>(R);
                let requests = COLUMNS / (vectors * L::COUNT) * piece.inputs() * W::REQUESTS;
                let mut ahead = ReadAhead::new(ahead.0, ahead.1, requests);
                // A missing row repeats the last one, and its sums are discarded.
                let x: [_; R] =
                    std::array::from_fn(|row| x.from(row.min(rows - 1), 0).values.as_ptr());
                for first in (0..COLUMNS).step_by(vectors * L::COUNT) {
                    let mut totals = [[L::splat(0.0); MOST_VECTORS]; R];
                    let mut input = 0;
                    W::widen::<L>(
                        Columns { piece, first, vectors },
                        #[inline(always)]
                        |weights| {
                            for row in 0..R {
                                let x = L::splat(*x[row].add(input));
                                for vector in 0..vectors {
                                    totals[row][vector] =
                                        L::multiply_add(x, weights[vector], totals[row][vector]);
                                }
                            }
                            ahead.request(W::REQUESTS);
                            input += 1;
                        },
                    );
                    for row in (0..R).filter(|&row| row < rows) {
                        for vector in 0..vectors {
                            let sum =
                                sums.as_mut_ptr().add(row * stride + first + vector * L::COUNT);
                            L::store(sum, L::add(L::load(sum), totals[row][vector]));
                        }
                    }
                }
            },
        );
    }
}
