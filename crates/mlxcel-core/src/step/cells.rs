//! How the queries of sequences that share a launch are laid out.

use std::ops::Range;

use mlx_rs::Array;

use super::span::Span;
use crate::Result;
use crate::backend::ops::select_rows;
use crate::cache::TIME;

/// Queries, laid out as `[slots, depth]`. Empty cells repeat a query, and their results are dropped.
pub(crate) struct Cells {
    pub(super) slots: Range<i32>,
    pub depth: i32,
    /// The position of each cell's query.
    pub positions: Vec<i32>,
    /// The index of the span that each cell's query belongs to.
    pub(super) owners: Vec<usize>,
    /// The packed row in each cell, and the cell of each packed row.
    rows: Vec<i32>,
    cells: Vec<i32>,
}

impl Cells {
    /// The rows that `spans` yield. They are in the order of their slots.
    pub(super) fn new(spans: &[Span], is_narrowed: bool) -> Self {
        let slots = spans[0].slot()..spans[spans.len() - 1].slot() + 1;
        let depth = spans.iter().map(|span| span.outputs(is_narrowed).0.len()).max().unwrap_or(1);
        let (first_positions, first_rows) = spans[0].outputs(is_narrowed);
        let count = slots.len() * depth;
        let (mut positions, mut rows) =
            (vec![first_positions.start; count], vec![first_rows.start; count]);
        let (mut owners, mut cells) = (vec![0; count], Vec::new());
        for (owner, span) in spans.iter().enumerate() {
            let (own_positions, own_rows) = span.outputs(is_narrowed);
            let first_cell = (span.slot() - slots.start) as usize * depth;
            for (cell, (position, row)) in (first_cell..).zip(own_positions.zip(own_rows)) {
                (positions[cell], rows[cell], owners[cell]) = (position, row, owner);
                cells.push(cell as i32);
            }
        }
        Self { slots, depth: depth as i32, positions, owners, rows, cells }
    }

    /// The step's rows, `[B, L, W]`, as `[slots, depth, W]`.
    pub fn rows(&self, x: &Array) -> Result<Array> {
        Ok(select_rows(x, 1, &self.rows)?.reshape(&[-1, self.depth, x.dim(2)])?)
    }

    /// The step's heads, `[B, H, L, D]`, as `[slots, H, depth, D]`.
    pub fn heads(&self, x: &Array) -> Result<Array> {
        let selected = select_rows(x, TIME, &self.rows)?;
        if self.slots.len() == 1 {
            return Ok(selected);
        }
        Ok(selected.reshape(&[x.dim(1), -1, self.depth, x.dim(3)])?.swap_axes(0, 1)?)
    }

    /// Results by cell, `[slots, depth, W]`, as the rows of the spans.
    pub(super) fn packed(&self, x: &Array) -> Result<Array> {
        select_rows(&x.reshape(&[-1, self.rows.len() as i32, x.dim(2)])?, 1, &self.cells)
    }
}
