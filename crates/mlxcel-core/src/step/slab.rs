//! A step's share of one slab: a scatter for each buffer and one attention, for any number of sequences.

use std::ops::Range;

use mlx_rs::{Array, ops};

use super::cells::Cells;
use super::span::{Attend, Reach, Span, View};
use crate::backend::ops::narrow;
use crate::backend::{Visible, ffi};
use crate::cache::{AttentionPattern, Slab, TIME};
use crate::{Error, Result};

/// A slab during one pass. Indices and masks are built once, since most layers need the same ones.
pub(super) struct SlabPass<'a> {
    slab: &'a mut Slab,
    /// The slot and the column of each row, by the number of columns.
    targets: Vec<(i32, [Array; 2])>,
    grids: Vec<(GridKind, Grid)>,
}

#[derive(Clone, Copy, PartialEq)]
struct GridKind {
    pattern: AttentionPattern,
    heads: i32,
    is_narrowed: bool,
    reach: Reach,
}

/// The queries in their cells, and the columns that they see.
struct Grid {
    cells: Cells,
    columns: Range<i32>,
    /// Whether each query sees each column, and how many tokens that lies before it. `None` if every
    /// query sees all of `columns`.
    mask: Option<[Array; 2]>,
}

impl<'a> SlabPass<'a> {
    pub fn new(slab: &'a mut Slab) -> Self {
        Self { slab, targets: Vec::new(), grids: Vec::new() }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.slab.layers.iter().flatten()
    }

    pub fn arrays_of(&self, layer: usize) -> &[Array] {
        &self.slab.layers[layer]
    }

    /// Writes the rows of `entries` that belong to `spans`.
    pub fn append_kv(&mut self, layer: usize, spans: &mut [Span], entries: &[Array]) -> Result<()> {
        // Another model's cache is refused here, before the slab is indexed.
        spans[0].kv(layer)?;
        let buffers = &mut self.slab.layers[layer];
        let columns = buffers[0].dim(TIME);
        for span in spans.iter_mut() {
            let Range { start, end } = span.positions;
            let kv = span.kv_mut(layer)?;
            if end - columns > kv.pattern.first_visible(start) {
                return Err(Error::input(
                    "the step is longer than the room that was planned for it",
                ));
            }
            kv.start = kv.start.max(end - columns);
        }
        let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
        let target = cached(&mut self.targets, columns, || {
            let slots = spans.iter().flat_map(|span| span.rows.clone().map(|_| span.slot()));
            let within =
                spans.iter().flat_map(|span| span.positions.clone()).map(|at| at % columns);
            let shape = [rows.len() as i32];
            Ok([Array::from_iter(slots, &shape), Array::from_iter(within, &shape)])
        })?;
        let own_rows = entries.iter().map(|entry| narrow(entry, TIME, rows.clone()));
        scatter(buffers, target, &own_rows.collect::<Result<Vec<_>>>()?)
    }

    /// Writes `entries`, which are those of the pools of `size` tokens that `spans` finish.
    pub fn append_pools(
        &mut self,
        layer: usize,
        spans: &[Span],
        entries: &[Array],
        size: i32,
    ) -> Result<()> {
        spans[0].kv(layer)?;
        let Some(first) = entries.first() else { return Ok(()) };
        let slots = spans.iter().flat_map(|span| span.finished_pools(size).map(|_| span.slot()));
        let pools = spans.iter().flat_map(|span| span.finished_pools(size));
        let shape = [first.dim(TIME)];
        let target = [Array::from_iter(slots, &shape), Array::from_iter(pools, &shape)];
        scatter(&mut self.slab.layers[layer], &target, entries)
    }

    /// The outputs of `spans`, `[1, L, W]`, given the queries of the whole step.
    pub fn attend(
        &mut self,
        layer: usize,
        spans: &[Span],
        view: View,
        is_narrowed: bool,
        queries: &Array,
        attend: Attend,
    ) -> Result<Array> {
        let heads = queries.dim(1);
        let kind = GridKind {
            pattern: spans[0].kv(layer)?.pattern,
            heads,
            is_narrowed,
            reach: view.reach,
        };
        let buffers = &self.slab.layers[layer];
        let grid = cached(&mut self.grids, kind, || Grid::new(spans, kind, buffers[0].dim(TIME)))?;

        let Grid { cells, columns, mask } = grid;
        let seen = |buffer| narrow(&narrow(buffer, 0, cells.slots.clone())?, TIME, columns.clone());
        let seen = buffers.iter().map(seen).collect::<Result<Vec<_>>>()?;
        let chosen = view.chosen.map(|chosen| cells.rows(chosen)).transpose()?;
        let all = vec![0..columns.len() as i32; cells.depth as usize];
        let visible = match (&chosen, mask) {
            (Some(chosen), _) => Visible::Chosen(chosen),
            (None, Some([mask, ages])) => Visible::Mask(mask, Some(ages)),
            (None, None) => Visible::Ranges(&all, 0),
        };
        cells.packed(&attend(&cells.heads(queries)?, &seen, visible)?)
    }
}

/// Writes each row of `entries`, `[1, H, L, D]`, to its slot and column in `target`.
fn scatter(buffers: &mut [Array], target: &[Array; 2], entries: &[Array]) -> Result<()> {
    for (buffer, entry) in buffers.iter_mut().zip(entries) {
        *buffer =
            ffi::scatter(buffer, target, [0, TIME], &entry.swap_axes(0, TIME)?.expand_dims(1)?)?;
    }
    Ok(())
}

impl Grid {
    /// `spans` are in the order of their slots.
    fn new(spans: &[Span], kind: GridKind, ring: i32) -> Result<Self> {
        let cells = Cells::new(spans, kind.is_narrowed);
        let queries = cells.owners.iter().zip(&cells.positions);
        let seen =
            queries.map(|(&span, &query)| spans[span].reach_of(query, kind.pattern, kind.reach));
        let seen = Vec::from_iter(seen);

        let firsts = seen.iter().map(|keys| keys.start);
        let lasts = Vec::from_iter(seen.iter().map(|keys| keys.end - 1));
        let counts = Vec::from_iter(seen.iter().map(|keys| keys.end - keys.start));
        let end = lasts.iter().max().map_or(0, |last| last + 1);
        let columns = if end > ring { 0..ring } else { firsts.min().unwrap_or(0)..end };
        let mut grid = Self { cells, columns, mask: None };
        if counts.iter().any(|&count| count != grid.columns.len() as i32) {
            grid.mask = Some(grid.mask_by_age(&lasts, &counts, kind.heads, ring)?);
        }
        Ok(grid)
    }

    /// The mask in which each query sees `counts` columns of the ring, ending at its own position, and
    /// the age of each column.
    fn mask_by_age(
        &self,
        positions: &[i32],
        counts: &[i32],
        heads: i32,
        ring: i32,
    ) -> Result<[Array; 2]> {
        let (slots, depth) = (self.cells.slots.len() as i32, self.cells.depth);
        let by_cell = [slots, 1, depth, 1];
        let own_columns = Array::from_iter(positions.iter().map(|at| at % ring + ring), &by_cell);
        let columns = Array::from_iter(self.columns.clone(), &[self.columns.len() as i32]);
        let ages = own_columns.subtract(columns)?.remainder(Array::from_int(ring))?;
        // Metal would copy a mask that is broadcast over the heads, in every layer.
        let counts =
            ops::broadcast_to(Array::from_slice(counts, &by_cell), &[slots, heads, depth, 1])?;
        Ok([ages.lt(counts)?, ages])
    }
}

fn cached<K: PartialEq, V>(
    known: &mut Vec<(K, V)>,
    key: K,
    make: impl FnOnce() -> Result<V>,
) -> Result<&V> {
    let place = known.iter().position(|(other, _)| *other == key).unwrap_or(known.len());
    if place == known.len() {
        known.push((key, make()?));
    }
    Ok(&known[place].1)
}
