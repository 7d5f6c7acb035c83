//! A step's share of one slab: a scatter for each buffer and one attention, for any number of sequences.

use std::ops::Range;

use mlx_rs::{Array, ops};

use super::span::{Attend, Reach, Span, View};
use crate::backend::ops::{narrow, select_rows};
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

/// The queries, laid out as `[slots, depth]`. Empty cells repeat a query, and their results are dropped.
struct Grid {
    slots: Range<i32>,
    depth: i32,
    /// The packed row in each cell, and the cell of each packed row.
    rows: Vec<i32>,
    cells: Vec<i32>,
    columns: Range<i32>,
    /// `None` if every query sees all of `columns`.
    mask: Option<Array>,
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
        for (buffer, entry) in buffers.iter_mut().zip(entries) {
            let updates = narrow(entry, TIME, rows.clone())?.swap_axes(0, TIME)?.expand_dims(1)?;
            *buffer = ffi::scatter(buffer, target, [0, TIME], &updates)?;
        }
        Ok(())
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
        let (heads, width) = (queries.dim(1), queries.dim(3));
        let kind = GridKind {
            pattern: spans[0].kv(layer)?.pattern,
            heads,
            is_narrowed,
            reach: view.reach,
        };
        let buffers = &self.slab.layers[layer];
        let grid = cached(&mut self.grids, kind, || Grid::new(spans, kind, buffers[0].dim(TIME)))?;

        let view =
            |buffer| narrow(&narrow(buffer, 0, grid.slots.clone())?, TIME, grid.columns.clone());
        let seen = buffers.iter().map(view).collect::<Result<Vec<_>>>()?;
        let queries = select_rows(queries, TIME, &grid.rows)?;
        let queries = queries.reshape(&[heads, -1, grid.depth, width])?.swap_axes(0, 1)?;
        let all = vec![0..grid.columns.len() as i32; grid.depth as usize];
        let visible = grid.mask.as_ref().map_or(Visible::Ranges(&all, 0), Visible::Mask);
        let attended = attend(&queries, &seen, visible)?;
        select_rows(&attended.reshape(&[1, -1, attended.dim(2)])?, 1, &grid.cells)
    }
}

impl Grid {
    /// `spans` are in the order of their slots.
    fn new(spans: &[Span], kind: GridKind, ring: i32) -> Result<Self> {
        let outputs = |span: &Span| span.outputs(kind.is_narrowed);
        let slots = spans[0].slot()..spans[spans.len() - 1].slot() + 1;
        let depth = spans.iter().map(|span| outputs(span).0.len()).max().unwrap_or(1);
        let (first_positions, first_rows) = outputs(&spans[0]);
        let seen_by = |span: &Span, query| span.reach_of(query, kind.pattern, kind.reach);
        let mut seen = vec![seen_by(&spans[0], first_positions.start); slots.len() * depth];
        let mut rows = vec![first_rows.start; slots.len() * depth];
        let mut cells = Vec::new();
        for span in spans {
            let (own_positions, own_rows) = outputs(span);
            let first_cell = (span.slot() - slots.start) as usize * depth;
            for (cell, (position, row)) in (first_cell..).zip(own_positions.zip(own_rows)) {
                seen[cell] = seen_by(span, position);
                rows[cell] = row;
                cells.push(cell as i32);
            }
        }

        let firsts = seen.iter().map(|keys| keys.start);
        let lasts = Vec::from_iter(seen.iter().map(|keys| keys.end - 1));
        let counts = Vec::from_iter(seen.iter().map(|keys| keys.end - keys.start));
        let end = lasts.iter().max().map_or(0, |last| last + 1);
        let columns = if end > ring { 0..ring } else { firsts.min().unwrap_or(0)..end };
        let mut grid = Self { slots, depth: depth as i32, rows, cells, columns, mask: None };
        if counts.iter().any(|&count| count != grid.columns.len() as i32) {
            grid.mask = Some(grid.mask_by_age(&lasts, &counts, kind.heads, ring)?);
        }
        Ok(grid)
    }

    /// The mask in which each query sees `counts` columns of the ring, ending at its own position.
    fn mask_by_age(
        &self,
        positions: &[i32],
        counts: &[i32],
        heads: i32,
        ring: i32,
    ) -> Result<Array> {
        let slots = self.slots.len() as i32;
        let by_cell = [slots, 1, self.depth, 1];
        let own_columns = Array::from_iter(positions.iter().map(|at| at % ring + ring), &by_cell);
        let columns = Array::from_iter(self.columns.clone(), &[self.columns.len() as i32]);
        let ages = own_columns.subtract(columns)?.remainder(Array::from_int(ring))?;
        // Metal would copy a mask that is broadcast over the heads, in every layer.
        let counts =
            ops::broadcast_to(Array::from_slice(counts, &by_cell), &[slots, heads, self.depth, 1])?;
        Ok(ages.lt(counts)?)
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
