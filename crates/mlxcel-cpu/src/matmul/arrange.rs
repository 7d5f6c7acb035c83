//! Lays a matrix out in tiles, from the rows that a checkpoint stores.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::codes::{Codes, PLANES, Place, WithCodes, for_each_step, with_codes};
use super::layout::{LINE, Layout};
use crate::buffer::Buffer;
use crate::lanes::{Avx2, Avx512, Lanes};
use crate::panel::{COLUMNS, Scratch, Strided, transpose_halves_into, transpose_into};
use crate::read_ahead::CACHE_LINE;
use crate::{Cpu, pool};

/// How much is transposed at once: little enough to stay in the L1 cache, and enough that whole cache
/// lines of each row are read.
const TRANSPOSED_BYTES: usize = 16 << 10;

/// The tiles start on the first cache line of their array.
pub(super) fn first_tile(bytes: &[u8]) -> usize {
    first_tile_at(bytes.as_ptr().addr())
}

fn first_tile_at(address: usize) -> usize {
    address.next_multiple_of(CACHE_LINE) - address
}

/// Lays rows out in the tiles of one stack, on any thread and outside MLX's graph.
#[derive(Clone, Copy)]
pub struct Tiler {
    pub(super) cpu: Cpu,
    pub(super) layout: Layout,
    pub(super) tiles_per_matrix: usize,
}

impl Tiler {
    /// The rows of one tile.
    pub const ROWS: usize = COLUMNS;

    /// Where `rows` of `matrix` lie within the stack's array, which is at `address`. They begin a tile.
    pub fn bytes_of(&self, address: usize, matrix: usize, rows: Range<usize>) -> Range<usize> {
        let start_of = |tile: usize| {
            first_tile_at(address)
                + (matrix * self.tiles_per_matrix + tile) * self.layout.tile_bytes()
        };
        start_of(rows.start / COLUMNS)..start_of(rows.end.div_ceil(COLUMNS))
    }

    /// Fills `tiles` with so many `rows`. `stored` has their weights, and then any scales and biases.
    pub fn fill(&self, stored: &[&[u8]], rows: usize, tiles: &mut [u8]) {
        let cut = with_codes(&self.layout, Cut(self.cpu));
        for (index, tile) in tiles.chunks_exact_mut(self.layout.tile_bytes()).enumerate() {
            let own = index * COLUMNS..rows.min((index + 1) * COLUMNS);
            let of_tile = stored.iter().map(|stored| {
                let row_bytes = stored.len() / rows;
                Strided::new(&stored[own.start * row_bytes..own.end * row_bytes], row_bytes)
            });
            // SAFETY: a `Cpu` vouches for AVX2 and FMA.
            unsafe { fill(&self.layout, cut, &Vec::from_iter(of_tile), tile) };
        }
    }
}

/// The inputs are the weights, and then any scales and biases, of each run of rows in turn.
#[target_feature(enable = "avx2,fma")]
pub(super) fn kernel(
    &(cpu, layout): &(Cpu, Layout),
    inputs: &[Buffer],
    outputs: &mut [&mut [f32]],
) {
    let stored: Vec<Cow<[u8]>> = inputs.iter().map(Buffer::bytes).collect();
    let heights = Vec::from_iter(inputs.iter().map(|input| input.shape()[input.shape().len() - 2]));
    let (arrays, matrices) =
        (1 + layout.factors(), inputs[0].len() / inputs[0].width() / heights[0]);
    // For each tile of a matrix, the first input of its part, and its first row there.
    let tiles_of =
        |part: usize| (0..heights[part]).step_by(COLUMNS).map(move |first| (part, first));
    let sources: Vec<(usize, usize)> =
        (0..inputs.len()).step_by(arrays).flat_map(tiles_of).collect();

    let (bytes, tile_bytes): (&mut [u8], _) = (cast_slice_mut(outputs[0]), layout.tile_bytes());
    let start = first_tile(bytes);
    let tiles = &mut bytes[start..][..matrices * sources.len() * tile_bytes];
    let cut = with_codes(&layout, Cut(cpu));
    pool::for_each_costly_row(tiles, tile_bytes, tile_bytes, |index, tile| {
        let (matrix, (part, first)) = (index / sources.len(), sources[index % sources.len()]);
        let height = heights[part];
        let rows = stored[part..part + arrays].iter().map(|stored| {
            let row_bytes = stored.len() / (matrices * height);
            let tile_rows = &stored[(matrix * height + first) * row_bytes..];
            Strided::new(&tile_rows[..COLUMNS.min(height - first) * row_bytes], row_bytes)
        });
        fill(&layout, cut, &Vec::from_iter(rows), tile);
    });
}

#[target_feature(enable = "avx2,fma")]
fn fill(layout: &Layout, cut: Option<CutIntoPlanes>, rows: &[Strided<u8>], tile: &mut [u8]) {
    thread_local!(static ROOM: RefCell<Scratch> = RefCell::default());
    let (weights, factors) = (rows[0], &rows[1..]);
    let size = layout.scalar.bytes();
    if layout.mode.is_none() {
        for (part, out) in tile.chunks_mut(TRANSPOSED_BYTES).enumerate() {
            transpose(size, weights.from(0, part * TRANSPOSED_BYTES / COLUMNS), out);
        }
        return;
    }
    let line = COLUMNS * size;
    ROOM.with_borrow_mut(|room| {
        let room = cast_slice_mut(room.take(layout.inputs / layout.group * line / 4));
        for (index, &factors) in factors.iter().enumerate() {
            transpose(size, factors, room);
            for (group, factors) in
                tile.chunks_exact_mut(layout.group_bytes()).zip(room.chunks_exact(line))
            {
                group[index * line..][..line].copy_from_slice(factors);
            }
        }
    });
    let (header, code_bytes) =
        (layout.header_bytes(), layout.group_bytes() - layout.header_bytes());
    let at_once = TRANSPOSED_BYTES / code_bytes;
    ROOM.with_borrow_mut(|room| {
        for (index, groups) in tile.chunks_mut(at_once * layout.group_bytes()).enumerate() {
            let codes = weights.from(0, index * at_once * code_bytes / COLUMNS);
            let room =
                cast_slice_mut(room.take(groups.len() / layout.group_bytes() * code_bytes / 4));
            transpose(if cut.is_some() { 4 } else { 1 }, codes, room);
            for (group, codes) in
                groups.chunks_exact_mut(layout.group_bytes()).zip(room.chunks_exact(code_bytes))
            {
                match cut {
                    // SAFETY: the routine is for this processor.
                    Some(cut) => unsafe { cut(codes, &mut group[header..]) },
                    None => group[header..].copy_from_slice(codes),
                }
            }
        }
    });
}

/// Fills `out`, `[inputs, COLUMNS]`, with the first values of `rows`, which have `size` bytes each.
/// What the columns past the last row get is never read.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn transpose(size: usize, rows: Strided<u8>, out: &mut [u8]) {
    let (count, depth) = (rows.values.len().div_ceil(rows.stride), out.len() / (COLUMNS * size));
    let stride = rows.stride / size;
    match size {
        1 => {
            for (input, out) in out.chunks_exact_mut(COLUMNS).enumerate() {
                for (row, out) in out.iter_mut().enumerate() {
                    *out = rows.values[row.min(count - 1) * stride + input];
                }
            }
        }
        2 => {
            let halves = Strided::new(cast_slice(rows.values), stride);
            transpose_halves_into(cast_slice_mut(out), halves, count, depth);
        }
        _ => {
            let words = Strided::<u32>::new(cast_slice(rows.values), stride);
            transpose_into(cast_slice_mut(out), words, count, depth);
        }
    }
}

type CutIntoPlanes = unsafe fn(&[u8], &mut [u8]);

struct Cut(Cpu);

impl WithCodes for Cut {
    type Output = CutIntoPlanes;

    fn with<C: Codes>(self) -> CutIntoPlanes {
        if self.0.is_wide() { cut_into_planes::<Avx512, C> } else { cut_into_planes::<Avx2, C> }
    }
}

/// MLX packs a row's codes end to end, from the low bit up. `stored` has a [`LINE`] for each word.
///
/// # Safety
/// The processor has `L`.
unsafe fn cut_into_planes<L: Lanes, C: Codes>(stored: &[u8], out: &mut [u8]) {
    // SAFETY: by the contract; each address is within its run.
    unsafe {
        L::enabled(
            #[inline(always)]
            || {
                for (run, out) in
                    stored.chunks_exact(C::RUN_BYTES).zip(out.chunks_exact_mut(C::RUN_BYTES))
                {
                    for column in (0..LINE).step_by(4 * L::COUNT) {
                        let word = |index: usize| run.as_ptr().add(index * LINE + column);
                        let mut lines = [L::splat_word(0); 8];
                        for_each_step!(step in C => {
                            for byte in 0..4 {
                                let start = (4 * step + byte) * C::BITS;
                                let mut code = L::shift_right(L::load_words(word(start / 32)), start % 32);
                                if start % 32 + C::BITS > 32 {
                                    let high = L::load_words(word(start / 32 + 1));
                                    code = L::or(code, L::shift_left(high, 32 - start % 32));
                                }
                                for plane in PLANES {
                                    if C::BITS & plane != 0 {
                                        let Place { first_bit, line, shift } = Place::of(C::BITS, plane, step);
                                        let mask = L::splat_word((1 << plane) - 1);
                                        let bits = L::and(L::shift_right(code, first_bit), mask);
                                        lines[line] = L::or(lines[line], L::shift_left(bits, 8 * byte + shift));
                                    }
                                }
                            }
                        });
                        for (index, &line) in lines[..C::RUN_BYTES / LINE].iter().enumerate() {
                            L::store_words(out.as_mut_ptr().add(index * LINE + column), line);
                        }
                    }
                }
            },
        );
    }
}
