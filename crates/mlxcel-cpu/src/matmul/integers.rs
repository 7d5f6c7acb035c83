//! Integer matmuls of codes with activations that are rounded to bytes. Each block's sum is exact.

use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;

use super::codes::{Codes, WithCodes, for_each_step, with_codes};
use super::fusion::Inputs;
use super::layout::{LINE, Layout, MOST_VECTORS, Mode, Piece, Tiles, vectors};
use super::rounding::{Block, block_size, round_rows};
use crate::Cpu;
use crate::lanes::{Avx2, Avx512, Avx512Vnni, AvxVnni, Lanes, Scalar, Vectors};
use crate::panel::{COLUMNS, Scratch};
use crate::read_ahead::{CACHE_LINE, ReadAhead};

/// Up to this many rows, codes are unpacked in registers. More share bytes that are unpacked once.
pub(super) const FEW_ROWS: usize = 8;
/// The most rows in one pass over a piece, for few rows and for many.
const ROWS_PER_PASS: [usize; 2] = [4, 6];
/// The inputs of a piece, which once unpacked fills half of the L1 cache.
const DEPTH: usize = 512;
/// The default group size of MLX's tools.
const USUAL_GROUP: usize = 64;
/// How many bytes ahead of a stream of codes its lines are asked for.
const LEAD: usize = 6144;

/// Rows of activations, ready for one format.
pub(super) struct Rounded {
    blocks: Vec<Block>,
    rows_per_pass: usize,
    routines: Routines,
}

/// The routines for one processor, format and number of rows.
struct Routines {
    pass: unsafe fn(Pass),
    unpack: Option<unsafe fn(Piece, &Layout, &mut [u8])>,
    first_sum: fn([i32; 2]) -> u32,
    centre: f32,
}

/// A few rows over one piece.
struct Pass<'a> {
    piece: Piece<'a>,
    /// `[block, row]`.
    x: &'a [Block],
    /// `COLUMNS` for each row, `stride` apart.
    sums: &'a mut [f32],
    stride: usize,
    centre: f32,
    /// The start and the length of the bytes that this pass prefetches.
    ahead: (*const u8, usize),
}

impl Rounded {
    /// Rounds the rows of `x` in `range`. `None` if the weights have no byte codes.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new(cpu: Cpu, layout: &Layout, x: &Inputs, range: Range<usize>) -> Option<Self> {
        let rows = range.len();
        let rows_per_pass =
            rows.div_ceil(rows.div_ceil(ROWS_PER_PASS[usize::from(rows > FEW_ROWS)]));
        let routines = with_codes(layout, Choice { cpu, rows_per_pass })?;
        let blocks = round_rows(layout, x, range, rows_per_pass, routines.first_sum);
        Some(Self { blocks, rows_per_pass, routines })
    }

    /// The number of rows, with the rows of zeros that fill the last pass.
    pub fn padded_rows(&self, layout: &Layout) -> usize {
        self.blocks.len() * block_size(layout) / layout.inputs
    }

    /// Multiplies, and adds the results to `sums`, `[padded rows, outputs of the tiles]`.
    pub fn multiply(&self, tiles: Tiles, sums: &mut [f32], scratch: &mut Scratch) {
        let Some(unpack) = self.routines.unpack else {
            // A second pass over a piece would find a lead of less than a piece used up.
            let is_one_pass = self.padded_rows(tiles.layout) == self.rows_per_pass;
            for tile in 0..tiles.count {
                for inputs in tiles.parts(DEPTH) {
                    let piece = tiles.piece(tile, &inputs);
                    let lead = if is_one_pass { LEAD } else { piece.bytes.len() };
                    let next = (piece.bytes.as_ptr().wrapping_add(lead), piece.bytes.len());
                    self.run(piece, &inputs, next, &mut sums[tile * COLUMNS..], tiles);
                }
            }
            return;
        };
        let layout = &unpacked(tiles.layout);
        for inputs in tiles.parts(DEPTH) {
            for tile in 0..tiles.count {
                let stored = tiles.piece(tile, &inputs);
                let bytes = bytemuck::cast_slice_mut(
                    scratch.take(stored.groups * layout.group_bytes() / 4),
                );
                // SAFETY: the routine is for this processor and format, and `bytes` holds the groups.
                unsafe { unpack(stored, layout, bytes) };
                let next = (tiles.next_across(tile, &inputs), stored.bytes.len());
                let piece = Piece { layout, bytes, ..stored };
                self.run(piece, &inputs, next, &mut sums[tile * COLUMNS..], tiles);
            }
        }
    }

    /// Runs every pass over `piece`, and meanwhile prefetches the `next` piece.
    #[inline]
    fn run(
        &self,
        piece: Piece,
        inputs: &Range<usize>,
        next: (*const u8, usize),
        sums: &mut [f32],
        tiles: Tiles,
    ) {
        let (rows, stride) = (self.rows_per_pass, tiles.count * COLUMNS);
        let blocks = |inputs: usize| (inputs >> block_size(tiles.layout).ilog2()) * rows;
        let passes = self.blocks.chunks_exact(blocks(tiles.layout.inputs));
        let share = next.1.div_ceil(passes.len());
        for (index, x) in passes.enumerate() {
            let x = &x[blocks(inputs.start)..blocks(inputs.end)];
            let sums = &mut sums[index * rows * stride..][..(rows - 1) * stride + COLUMNS];
            let ahead = (next.0.wrapping_add(index * share), share);
            let pass = Pass { piece, x, sums, stride, centre: self.routines.centre, ahead };
            // SAFETY: the routine is for this processor, format and number of rows.
            unsafe { (self.routines.pass)(pass) };
        }
    }
}

struct Choice {
    cpu: Cpu,
    rows_per_pass: usize,
}

impl WithCodes for Choice {
    type Output = Routines;

    fn with<C: Codes>(self) -> Routines {
        match self.cpu.vectors() {
            Vectors::Avx2 => Routines::new::<Avx2, C>(self.rows_per_pass),
            Vectors::AvxVnni => Routines::new::<AvxVnni, C>(self.rows_per_pass),
            Vectors::Avx512 => Routines::new::<Avx512, C>(self.rows_per_pass),
            Vectors::Avx512Vnni => Routines::new::<Avx512Vnni, C>(self.rows_per_pass),
        }
    }
}

impl Routines {
    fn new<L: Lanes, C: Codes>(rows_per_pass: usize) -> Self {
        let pass = match (rows_per_pass, C::BITS) {
            (1, _) => pass::<L, C, 1>,
            (2, _) => pass::<L, C, 2>,
            (3, _) => pass::<L, C, 3>,
            (4, _) => pass::<L, C, 4>,
            (5, ..=4) => pass::<L, Unpacked<L, 4>, 5>,
            (5, 5..8) => pass::<L, Unpacked<L, 6>, 5>,
            (5, _) => pass::<L, Unpacked<L, 8>, 5>,
            (_, ..=4) => pass::<L, Unpacked<L, 4>, 6>,
            (_, 5..8) => pass::<L, Unpacked<L, 6>, 6>,
            (_, _) => pass::<L, Unpacked<L, 8>, 6>,
        };
        Self {
            pass,
            unpack: (rows_per_pass > ROWS_PER_PASS[0]).then_some(unpack::<L, C>),
            first_sum: |sums| L::first_sum(C::BITS, sums.map(|sum| -i32::from(C::CENTRE) * sum)),
            centre: C::CENTRE.into(),
        }
    }
}

/// The layout of [`Unpacked`] codes.
#[inline(always)]
fn unpacked(stored: &Layout) -> Layout {
    Layout { mode: Some(Mode::Affine), scalar: Scalar::F32, bits: 8, ..*stored }
}

/// Codes of at most `BITS` bits, with a byte each and factors in `f32`, for the lanes `U`.
struct Unpacked<U, const BITS: usize>(PhantomData<U>);

impl<U: Lanes, const BITS: usize> Codes for Unpacked<U, BITS> {
    const BITS: usize = 8;
    const DOT_BITS: usize = BITS;
    const STEPS: usize = if BITS <= 4 { U::NIBBLE_STEPS } else { 4 };
    const IS_STREAMED: bool = false;

    #[inline(always)]
    unsafe fn factors<L: Lanes>(_: &Layout, group: *const u8, column: usize) -> [L::Floats; 2] {
        // SAFETY: by the contract.
        unsafe {
            let scales = group.cast::<f32>().add(column);
            [L::load(scales), L::load(scales.add(COLUMNS))]
        }
    }
}

/// # Safety
/// The processor has `L`, `piece` holds `C`, and `out` has room for its groups in `unpacked`.
unsafe fn unpack<L: Lanes, C: Codes>(piece: Piece, unpacked: &Layout, out: &mut [u8]) {
    let layout = *piece.layout;
    let stored = piece.bytes.chunks_exact(layout.group_bytes());
    let groups = stored.zip(out.chunks_exact_mut(unpacked.group_bytes()));
    // SAFETY: by the contract; each address is within its group.
    unsafe {
        L::enabled(
            #[inline(always)]
            || {
                for (group, out) in groups {
                    for column in (0..COLUMNS).step_by(L::COUNT) {
                        let mut out = out.as_mut_ptr().add(4 * column);
                        for factors in C::factors::<L>(&layout, group.as_ptr(), column) {
                            L::store(out.cast(), factors);
                            out = out.add(LINE);
                        }
                        let mut run = group.as_ptr().add(layout.header_bytes() + 4 * column);
                        for _ in 0..layout.group / (4 * C::STEPS) {
                            for_each_step!(step in C => {
                                L::store_words(out.add(step * LINE), C::bytes::<L>(run, step));
                            });
                            run = run.wrapping_add(C::RUN_BYTES);
                            out = out.wrapping_add(C::STEPS * LINE);
                        }
                    }
                }
            },
        );
    }
}

/// # Safety
/// The processor has `L`, the piece holds `C`, and the pass has `R` rows.
unsafe fn pass<L: Lanes, C: Codes, const R: usize>(mut pass: Pass) {
    // SAFETY: by the contract.
    unsafe {
        L::enabled(
            #[inline(always)]
            || {
                let width = vectors::<L>(R) * L::COUNT;
                let layout = pass.piece.layout;
                let per_group = layout.header_bytes().div_ceil(CACHE_LINE)
                    + layout.group / (4 * C::STEPS) * requests_before::<C>(C::STEPS);
                let mut ahead = ReadAhead::new(
                    pass.ahead.0,
                    pass.ahead.1,
                    COLUMNS / width * pass.piece.groups * per_group,
                );
                for column in (0..COLUMNS).step_by(width) {
                    if C::STEPS == 1 && layout.group == USUAL_GROUP {
                        // With constants, a group's blocks unroll and spill less: a tenth faster.
                        let layout = Layout { group: USUAL_GROUP, ..unpacked(layout) };
                        pass.multiply::<L, C, R>(layout, column, &mut ahead);
                    } else {
                        pass.multiply::<L, C, R>(*layout, column, &mut ahead);
                    }
                }
            },
        );
    }
}

/// The cache lines to prefetch in the first `steps` steps. A stream is fastest with one request for
/// each of its lines, neither fewer nor more.
#[inline(always)]
const fn requests_before<C: Codes>(steps: usize) -> usize {
    if C::IS_STREAMED { steps * C::BITS / 4 } else { steps / 2 }
}

impl Pass<'_> {
    /// # Safety
    /// As for [`pass`], and `layout` is the piece's.
    #[inline(always)]
    unsafe fn multiply<L: Lanes, C: Codes, const R: usize>(
        &mut self,
        layout: Layout,
        column: usize,
        ahead: &mut ReadAhead,
    ) {
        let vectors = vectors::<L>(R);
        let mut runs_per_block = block_size(&layout) / (4 * C::STEPS);
        if C::STEPS == 1 {
            // The compiler would unroll a loop whose length it knew.
            runs_per_block = black_box(runs_per_block);
        }
        let blocks_per_group = layout.group / block_size(&layout);
        let groups = self.piece.bytes.chunks_exact(layout.group_bytes());
        let x = self.x.as_chunks::<R>().0.chunks_exact(blocks_per_group);
        // SAFETY: by the contract; each address is within its group, block or row of sums.
        unsafe {
            let sums = self.sums.as_mut_ptr();
            for (group, x) in groups.zip(x) {
                ahead.request(layout.header_bytes().div_ceil(CACHE_LINE));
                let mut run = group.as_ptr().add(layout.header_bytes() + 4 * column);
                let mut scaled = [[L::splat(0.0); MOST_VECTORS]; R];
                for x in x {
                    let mut products = [[L::splat_word(0); MOST_VECTORS]; R];
                    for row in 0..R {
                        products[row] = [L::splat_word(x[row].first_sum); MOST_VECTORS];
                    }
                    for first in (0..runs_per_block).map(|run| run * C::STEPS) {
                        for_each_step!(step in C => {
                            ahead.request(requests_before::<C>(step + 1) - requests_before::<C>(step));
                            let mut codes = [L::splat_word(0); MOST_VECTORS];
                            for vector in 0..vectors {
                                codes[vector] = C::bytes::<L>(run.add(4 * vector * L::COUNT), step);
                            }
                            for row in 0..R {
                                let x = L::splat_word(*x[row].words.get_unchecked(first + step));
                                for vector in 0..vectors {
                                    let sum = &mut products[row][vector];
                                    *sum = L::dot_bytes(C::DOT_BITS, *sum, codes[vector], x);
                                }
                            }
                        });
                        run = run.wrapping_add(C::RUN_BYTES);
                    }
                    for row in 0..R {
                        for vector in 0..vectors {
                            let product = L::finish(C::DOT_BITS, products[row][vector]);
                            let sum = &mut scaled[row][vector];
                            *sum = L::multiply_add(product, L::splat(x[row].scale), *sum);
                        }
                    }
                }
                let last = x.get_unchecked(blocks_per_group - 1);
                for vector in 0..vectors {
                    let column = column + vector * L::COUNT;
                    let [scale, bias] = C::factors::<L>(&layout, group.as_ptr(), column);
                    let bias = L::multiply_add(scale, L::splat(self.centre), bias);
                    for row in 0..R {
                        let at = sums.add(row * self.stride + column);
                        let sum = L::multiply_add(bias, L::splat(last[row].total), L::load(at));
                        L::store(at, L::multiply_add(scaled[row][vector], scale, sum));
                    }
                }
            }
        }
    }
}
