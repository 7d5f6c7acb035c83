//! One forward pass: whose tokens it holds, and which rows anyone will read.

use std::collections::BTreeMap;
use std::ops::Range;

use mlx_rs::Array;

use super::SequenceId;
use super::sequence::{MAX_LEN, Sequence};
use super::slab::Slab;
use super::slab_pass::SlabPass;
use super::span::{Span, grid_positions};
use crate::backend::Positions;
use crate::backend::ops::select_rows;
use crate::lora::{LoraRows, LoraRun};
use crate::{Error, Result};

/// One forward pass, as a model's layers see it.
///
/// The tokens of its sequences are packed along axis 1. Norms and projections run over all of them
/// at once; layers with state ask the step for what each sequence remembers.
#[derive(Default)]
pub struct Step<'a> {
    pub(super) spans: Vec<Span<'a>>,
    /// By length class.
    pub(super) slabs: BTreeMap<usize, SlabPass<'a>>,
    pub(super) token_ids: Option<Array>,
    pub(super) previous_hidden: Option<Array>,
    /// `[B, L, _]` each: what a model has computed up front for its layers.
    pub(crate) layer_inputs: Vec<Array>,
    /// The running layer, which names its state.
    pub(super) layer: usize,
    rows: Rows,
    lora: LoraRows,
    positions: Positions,
    wanted_positions: Positions,
    /// For all rows, and for the wanted ones.
    grid_positions: [Vec<Positions>; 2],
}

/// What one sequence brings to a step.
pub(crate) struct Input {
    pub length: usize,
    /// The rows that will be read.
    pub wanted: Range<usize>,
    /// False where those are only a formality, as in a chunk that does not end its prompt.
    pub is_read: bool,
}

/// The rows that the running layer deals in.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum Rows {
    #[default]
    All,
    /// It is the last that writes state, so it takes every row and yields the wanted ones.
    Narrowing,
    Wanted,
}

/// The rows that a layer takes, or those that it yields.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Input,
    Output,
}

impl Input {
    pub fn new(length: usize, wanted: Range<usize>) -> Self {
        Self { length, wanted, is_read: true }
    }

    /// `length` tokens, of which only the last will be read.
    pub fn last_of(length: usize) -> Self {
        Self::new(length, length - 1..length)
    }

    fn check(&self, sequence: &Sequence, batch: i32) -> Result<()> {
        let Self { length, wanted, .. } = self;
        let complaint = if wanted.is_empty() || wanted.end > *length {
            let position = wanted.start.max(wanted.end.saturating_sub(1));
            format!("position {position} is out of range for an input of {length} tokens")
        } else if sequence.len > 0 && sequence.batch != batch {
            format!("the cached sequence has {} rows, but the input has {batch}", sequence.batch)
        } else if sequence.len + length > MAX_LEN {
            format!("a sequence cannot exceed {MAX_LEN} tokens")
        } else {
            return Ok(());
        };
        Err(Error::input(complaint))
    }
}

impl<'a> Step<'a> {
    /// Advances each sequence by its input. Those in `slabs` come in the order of their seats.
    pub(super) fn new(
        inputs: Vec<(SequenceId, &'a mut Sequence, Input)>,
        batch: i32,
        slabs: &'a mut BTreeMap<usize, Slab>,
    ) -> Result<Self> {
        inputs.iter().try_for_each(|(_, sequence, input)| input.check(sequence, batch))?;
        let mut spans: Vec<Span> = Vec::new();
        for (id, sequence, Input { length, wanted, is_read }) in inputs {
            let position = sequence.len as i32;
            let row = spans.last().map_or(0, |span| span.rows.end);
            let wanted_row = spans.last().map_or(0, |span| span.wanted_rows.end);
            sequence.len += length;
            sequence.batch = batch;
            // If nobody has read it, its graph would keep the buffers from being written in place.
            sequence.hidden = None;
            spans.push(Span {
                extra_inputs: sequence.extra_inputs.take(),
                id,
                sequence,
                is_read,
                positions: position..position + length as i32,
                rows: row..row + length as i32,
                wanted_positions: position + wanted.start as i32..position + wanted.end as i32,
                wanted_rows: wanted_row..wanted_row + wanted.len() as i32,
            });
        }
        let slabs = slabs.iter_mut().map(|(&class, slab)| (class, SlabPass::new(slab))).collect();
        let positions = |is_narrowed| {
            Positions::new(spans.iter().flat_map(|span| span.outputs(is_narrowed).0).collect())
        };
        let lora_run = |span: &Span| LoraRun {
            adapter: span.sequence.content.adapter,
            rows: span.rows.len(),
            wanted: span.wanted_rows.len(),
        };
        Ok(Self {
            lora: LoraRows::new(spans.iter().map(lora_run)),
            positions: positions(false),
            wanted_positions: positions(true),
            grid_positions: [false, true].map(|is_narrowed| grid_positions(&spans, is_narrowed)),
            spans,
            slabs,
            ..Self::default()
        })
    }

    /// The position of each packed row within its own sequence, as `[L]` integers.
    pub fn positions(&self) -> Array {
        Array::from_slice(&self.positions.values, &[self.positions.values.len() as i32])
    }

    /// The adapter of each row, for the linear layers.
    pub fn lora(&self) -> LoraRows {
        self.lora.clone()
    }

    pub(crate) fn row_count(&self) -> i32 {
        self.positions.values.len() as i32
    }

    pub(crate) fn positions_of(&self, side: Side) -> &Positions {
        if self.is_narrowed(side) { &self.wanted_positions } else { &self.positions }
    }

    /// The time, row and column of each row, for a model whose images lie on a grid. There is one
    /// axis if the three agree, and none if they are the plain positions.
    pub(crate) fn grid_positions(&self, side: Side) -> &[Positions] {
        &self.grid_positions[usize::from(self.is_narrowed(side))]
    }

    /// The rows of `x`, `[B, L, W]`, that will be read.
    pub(crate) fn wanted_rows(&self, x: &Array) -> Result<Array> {
        select_rows(x, 1, &Vec::from_iter(self.spans.iter().flat_map(Span::wanted_inputs)))
    }

    /// Announces a layer, and whether it is the last that writes state.
    pub(crate) fn enter(&mut self, layer: usize, writes_last: bool) {
        let drops_rows = self.wanted_positions.values.len() < self.positions.values.len();
        self.rows = match self.rows {
            Rows::Narrowing | Rows::Wanted if layer > self.layer => Rows::Wanted,
            _ if writes_last && drops_rows => Rows::Narrowing,
            _ => Rows::All,
        };
        self.layer = layer;
    }

    /// Makes the next layer take and yield every row.
    pub(super) fn enter_whole(&mut self, layer: usize) {
        self.rows = Rows::All;
        self.layer = layer;
    }

    /// Whether the running layer yields fewer rows than it takes.
    pub(crate) fn is_narrowing(&self) -> bool {
        self.rows == Rows::Narrowing
    }

    pub(super) fn is_narrowed(&self, side: Side) -> bool {
        match side {
            Side::Input => self.rows == Rows::Wanted,
            Side::Output => self.rows != Rows::All,
        }
    }

    /// The rows of `x` that the running layer must yield.
    pub(crate) fn output_rows(&self, x: &Array) -> Result<Array> {
        if self.is_narrowing() { self.wanted_rows(x) } else { Ok(x.clone()) }
    }

    /// The same for an `x` that still has all rows of the step.
    pub(crate) fn yielded_rows(&self, x: &Array) -> Result<Array> {
        if self.is_narrowed(Side::Output) { self.wanted_rows(x) } else { Ok(x.clone()) }
    }

    /// The fewest rows that the running layer yields for any sequence.
    pub(crate) fn fewest_outputs(&self) -> usize {
        let is_narrowed = self.is_narrowed(Side::Output);
        self.spans.iter().map(|span| span.outputs(is_narrowed).0.len()).min().unwrap_or(0)
    }

    /// For each row, whether its whole sequence is longer than `limit`, where LongRoPE changes
    /// its table.
    pub(crate) fn rows_longer_than(&mut self, limit: usize, side: Side) -> Result<Vec<bool>> {
        let is_narrowed = self.is_narrowed(side);
        let mut rows = Vec::new();
        for span in &mut self.spans {
            let is_long = span.sequence.len.max(span.sequence.expected_len) > limit;
            if span.positions.start > 0 && is_long != span.sequence.long_rope {
                return Err(Error::input(format!(
                    "the sequence crossed {limit} tokens, where LongRoPE changes its table; prefill it \
                     again after `Cache::expect_len`"
                )));
            }
            span.sequence.long_rope = is_long;
            rows.extend(span.outputs(is_narrowed).0.map(|_| is_long));
        }
        Ok(rows)
    }
}
