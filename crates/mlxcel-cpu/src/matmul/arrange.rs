//! Lays a matrix out in tiles, from the rows that a checkpoint stores.

use std::borrow::Cow;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::codes::{PLANES, Place};
use super::layout::{Layout, Mode};
use crate::buffer::Buffer;
use crate::read_ahead::CACHE_LINE;
use crate::tile::{COLUMNS, Strided, transpose_into};
use crate::{Cpu, pool};

/// Inputs that are transposed at once, few enough to stay in the L1 cache.
const DEPTH: usize = 256;

/// The tiles start on the first cache line of their array.
pub(super) fn first_tile(bytes: &[u8]) -> usize {
    bytes.as_ptr().align_offset(CACHE_LINE)
}

/// The inputs are the weights, and then any scales and biases.
pub(super) fn kernel(
    &(cpu, layout): &(Cpu, Layout),
    inputs: &[Buffer],
    outputs: &mut [&mut [f32]],
) {
    let stored: Vec<Cow<[u8]>> = inputs.iter().map(Buffer::bytes).collect();
    let all_rows = inputs[0].len() / inputs[0].width();
    let height = inputs[0].shape()[inputs[0].shape().len() - 2];
    let (tiles_per_matrix, tile_bytes) = (height.div_ceil(COLUMNS), layout.tile_bytes());

    let bytes: &mut [u8] = cast_slice_mut(outputs[0]);

    let start = first_tile(bytes);
    let tiles = &mut bytes[start..][..all_rows / height * tiles_per_matrix * tile_bytes];
    pool::for_each_costly_row(tiles, tile_bytes, tile_bytes, |index, tile| {
        let (matrix, first) = (index / tiles_per_matrix, index % tiles_per_matrix * COLUMNS);
        let rows = stored.iter().map(|stored| {
            let row_bytes = stored.len() / all_rows;
            let tile_rows = &stored[(matrix * height + first) * row_bytes..];
            Strided::new(&tile_rows[..COLUMNS.min(height - first) * row_bytes], row_bytes)
        });
        tile.fill(0);
        cpu.vectorised(
            #[inline(always)]
            || fill(&layout, &Vec::from_iter(rows), tile),
        );
    });
}

#[inline(always)]
fn fill(layout: &Layout, rows: &[Strided<u8>], tile: &mut [u8]) {
    let (weights, factors) = (rows[0], &rows[1..]);
    let size = layout.scalar.bytes();
    if layout.mode.is_none() {
        for (part, out) in tile.chunks_mut(DEPTH * COLUMNS * size).enumerate() {
            transpose(size, weights, part * DEPTH, out);
        }
        return;
    }
    for (group, bytes) in tile.chunks_exact_mut(layout.group_bytes()).enumerate() {
        let (header, out) = bytes.split_at_mut(layout.header_bytes());
        for (&factors, out) in factors.iter().zip(header.chunks_exact_mut(COLUMNS * size)) {
            transpose(size, factors, group, out);
        }
        match layout.mode {
            Some(Mode::Mxfp8) => transpose(1, weights, group * layout.group, out),
            _ => cut_into_planes(layout, weights, group, cast_slice_mut(out)),
        }
    }
}

/// Fills `out`, `[inputs, COLUMNS]`, with values of `size` bytes from input `first` on.
#[inline(always)]
fn transpose(size: usize, rows: Strided<u8>, first: usize, out: &mut [u8]) {
    #[inline(always)]
    fn typed<T: Pod>(rows: Strided<u8>, first: usize, out: &mut [u8]) {
        let out = cast_slice_mut::<u8, T>(out).as_chunks_mut::<COLUMNS>().0;
        for (column, row) in (0..COLUMNS).zip(rows.values.chunks_exact(rows.stride)) {
            for (out, &value) in out.iter_mut().zip(&cast_slice::<u8, T>(row)[first..]) {
                out[column] = value;
            }
        }
    }
    match size {
        1 => typed::<u8>(rows, first, out),
        2 => typed::<u16>(rows, first, out),
        _ => typed::<u32>(rows, first, out),
    }
}

/// MLX packs a row's codes end to end, from the low bit up.
#[inline(always)]
fn cut_into_planes(layout: &Layout, rows: Strided<u8>, group: usize, out: &mut [[u32; COLUMNS]]) {
    let (bits, words) = (layout.bits, out.len());
    let mut stored = [[0_u32; COLUMNS]; 32];
    let source = Strided::new(cast_slice(rows.values), rows.stride / 4).from(0, group * words);
    // SAFETY: this runs within `Cpu::vectorised`, which has the features.
    unsafe {
        transpose_into(stored.as_flattened_mut(), source, rows.values.len() / rows.stride, words);
    }
    for input in 0..layout.group {
        let (start, end) = (input * bits, (input + 1) * bits - 1);
        let (low, high) = (stored[start / 32], stored[end / 32]);
        for plane in PLANES.into_iter().filter(|plane| bits & plane != 0) {
            let Place { first_bit, line, shift } = Place::of(bits, plane, input / 4);
            for (out, (low, high)) in out[line].iter_mut().zip(low.iter().zip(high)) {
                let code = low >> (start % 32) | high << 1 << (31 - start % 32);
                *out |= (code >> first_bit & ((1 << plane) - 1)) << (8 * (input % 4) + shift);
            }
        }
    }
}
