//! One forward pass: whose tokens it holds, and which rows anyone will read.

use std::ops::Range;

use mlx_rs::Array;

use super::{AttentionPattern, History, Sequence, State};
use crate::kernels::{AttentionOptions, Kernels, MlxKernels, Visible};
use crate::matrix::Matrix;
use crate::ops::{join, narrow};
use crate::{Error, Result};

/// Far beyond any context, and low enough that positions cannot overflow.
const MAX_POSITION: usize = 1 << 30;

/// One forward pass, as a model's layers see it.
///
/// The tokens of its sequences are packed along axis 1. Norms and projections run over all of them
/// at once; layers with state visit each sequence's segment.
#[derive(Default)]
pub struct Step<'a> {
    spans: Vec<Span<'a>>,
    /// The state that the running layer owns.
    slot: usize,
    /// Whether the running layer is the last that mixes rows, and so yields only the wanted ones.
    narrowing: bool,
}

struct Span<'a> {
    sequence: &'a mut Sequence,
    /// The position of the first row.
    position: i32,
    /// Within the packed rows.
    rows: Range<i32>,
    /// Within `rows`.
    wanted: Range<i32>,
}

impl<'a> Step<'a> {
    /// The position of each packed row within its own sequence, as `[L]` integers.
    pub fn positions(&self) -> Array {
        let own = |span: &Span| span.position..span.position + span.rows.len() as i32;
        let positions: Vec<i32> = self.spans.iter().flat_map(own).collect();
        Array::from_slice(&positions, &[positions.len() as i32])
    }

    /// Causal attention for a family that has its own layers. It adds `keys` and `values`,
    /// `[B, Hk, L, D]`, to what each sequence remembers for `layer`, and attends `queries`,
    /// `[B, H, L, D]`, to all of that with MLX's operations. The result is `[B, L, H · D]`.
    pub fn attend(
        &mut self,
        layer: usize,
        [queries, keys, values]: [&Array; 3],
        scale: f32,
    ) -> Result<Array> {
        let rows = self.spans.last().map_or(0, |span| span.rows.end);
        if let Some(odd) =
            [queries, keys, values].iter().find(|x| x.ndim() != 4 || x.dim(2) != rows)
        {
            return Err(Error::input(format!(
                "attention takes [batch, heads, {rows}, width], not {:?}",
                odd.shape()
            )));
        }
        self.enter(layer, false);
        self.each_segment(|segment| {
            let rows = segment.input_rows.clone();
            let own = |x: &Array| narrow(x, 2, rows.clone());
            let (seen, visible) =
                segment.remember(&[own(keys)?, own(values)?], AttentionPattern::Causal)?;
            let seen = [0, 1].map(|side| Matrix::dense(seen[side].clone()));
            let options = AttentionOptions::scaled(scale);
            MlxKernels.attention(&own(queries)?, &seen, &options, Visible::Ranges(&visible))
        })
    }

    pub(crate) fn push(
        &mut self,
        sequence: &'a mut Sequence,
        batch: i32,
        length: i32,
        wanted: Range<usize>,
    ) -> Result<()> {
        if wanted.is_empty() || wanted.end > length as usize {
            return Err(Error::input(format!(
                "position {} is out of range for an input of {length} tokens",
                wanted.start.max(wanted.end.saturating_sub(1))
            )));
        }
        if sequence.len > 0 && sequence.batch != batch {
            return Err(Error::input(format!(
                "the cached sequence has {} rows, but the input has {batch}",
                sequence.batch
            )));
        }
        if sequence.len + length as usize > MAX_POSITION {
            return Err(Error::input(format!("a sequence cannot exceed {MAX_POSITION} tokens")));
        }
        let (position, start) =
            (sequence.len as i32, self.spans.last().map_or(0, |span| span.rows.end));
        sequence.len += length as usize;
        sequence.batch = batch;
        self.spans.push(Span {
            sequence,
            position,
            rows: start..start + length,
            wanted: wanted.start as i32..wanted.end as i32,
        });
        Ok(())
    }

    /// The rows of `x`, `[B, L, W]`, that will be read.
    pub(crate) fn wanted_rows(&self, x: &Array) -> Result<Array> {
        let rows = |span: &Span| {
            narrow(x, 1, span.rows.start + span.wanted.start..span.rows.start + span.wanted.end)
        };
        if self.wants_all() {
            Ok(x.clone())
        } else {
            join(&self.spans.iter().map(rows).collect::<Result<Vec<_>>>()?, 1)
        }
    }

    fn wants_all(&self) -> bool {
        self.spans.iter().all(|span| span.wanted.len() == span.rows.len())
    }

    /// Announces the layer that owns state `slot`, and whether any later layer has state.
    pub(crate) fn enter(&mut self, slot: usize, is_last: bool) {
        (self.slot, self.narrowing) = (slot, is_last && !self.wants_all());
    }

    /// Whether the running layer yields fewer rows than it takes.
    pub(crate) fn is_narrowing(&self) -> bool {
        self.narrowing
    }

    /// The rows of `x` that the running layer must yield.
    pub(crate) fn output_rows(&self, x: &Array) -> Result<Array> {
        if self.narrowing { self.wanted_rows(x) } else { Ok(x.clone()) }
    }

    /// Runs `mix` on each sequence's segment, and packs the results along axis 1.
    pub(crate) fn each_segment(
        &mut self,
        mut mix: impl FnMut(&mut Segment) -> Result<Array>,
    ) -> Result<Array> {
        let mut outputs = Vec::with_capacity(self.spans.len());
        let mut yielded = 0;
        for span in &mut self.spans {
            let own = if self.narrowing { span.wanted.clone() } else { 0..span.rows.len() as i32 };
            let output_rows = yielded..yielded + own.len() as i32;
            yielded = output_rows.end;
            outputs.push(mix(&mut Segment {
                sequence: span.sequence,
                slot: self.slot,
                position: span.position,
                queries: span.position + own.start..span.position + own.end,
                input_rows: span.rows.clone(),
                output_rows,
            })?);
        }
        join(&outputs, 1)
    }
}

/// One sequence's share of a step, for one layer.
pub(crate) struct Segment<'a> {
    sequence: &'a mut Sequence,
    slot: usize,
    /// The position of the first input row.
    pub position: i32,
    /// The positions of the rows to yield.
    pub queries: Range<i32>,
    /// Where this segment lies among the layer's packed inputs.
    pub input_rows: Range<i32>,
    /// Where it lies among the layer's packed outputs.
    pub output_rows: Range<i32>,
}

impl Segment<'_> {
    pub fn state(&mut self) -> &mut State {
        let layers = &mut self.sequence.layers;
        if layers.len() <= self.slot {
            layers.resize_with(self.slot + 1, State::default);
        }
        &mut layers[self.slot]
    }

    /// Whether the whole sequence is longer than `limit`, where LongRoPE changes its table.
    pub fn is_longer_than(&mut self, limit: usize) -> Result<bool> {
        let long = self.sequence.len.max(self.sequence.expected_len) > limit;
        if self.position > 0 && long != self.sequence.long_rope {
            return Err(Error::input(format!(
                "the sequence crossed {limit} tokens, where LongRoPE changes its table; prefill it \
                 again after `Cache::expect_len`"
            )));
        }
        self.sequence.long_rope = long;
        Ok(long)
    }

    /// Adds `entries` to the layer's history. Returns the part of the history that the queries see,
    /// and each query's range within that part.
    pub fn remember(
        &mut self,
        entries: &[Array],
        pattern: AttentionPattern,
    ) -> Result<(Vec<Array>, Vec<Range<i32>>)> {
        let (position, inputs_end) = (self.position, self.position + self.input_rows.len() as i32);
        let end_for = |query: i32| {
            let run = self.sequence.both_ways.iter().find(|run| run.contains(&(query as usize)));
            match pattern {
                AttentionPattern::Bidirectional => inputs_end,
                _ => run.map_or(query + 1, |run| inputs_end.min(run.end as i32)),
            }
        };
        let (first, end) =
            (pattern.first_visible(self.queries.start), end_for(self.queries.end - 1));
        let visible = (self.queries.clone())
            .map(|query| pattern.first_visible(query) - first..end_for(query) - first)
            .collect();
        let settled = (position - self.sequence.tentative as i32).max(0);
        let expected = self.sequence.expected_len.min(MAX_POSITION) as i32;
        let state = self.state();
        if position == 0 {
            *state = State::History(History::new(pattern));
        }
        let State::History(history) = state else {
            return Err(Error::input("the cache was filled by another model"));
        };
        history.write(entries, position, settled, expected)?;
        Ok((history.read(first..end)?, visible))
    }
}
