//! A step's attention layers: what they add to each sequence, and what each query then sees.

use std::ops::Range;

use mlx_rs::Array;

use super::AttentionPattern;
use super::history::{History, TIME};
use super::sequence::State;
use super::step::{Side, Span, Step, foreign_state};
use crate::kernels::{AttentionOptions, Kernels, MlxKernels, Visible};
use crate::matrix::Matrix;
use crate::ops::{join, narrow};
use crate::{Error, Result};

/// Takes queries `[B, H, L, D]` and the entries that they may see. Returns `[B, L, W]`.
pub(crate) type Attend<'a> = &'a dyn Fn(&Array, &[Array], Visible) -> Result<Array>;

impl Step<'_> {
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
            [queries, keys, values].iter().find(|x| x.ndim() != 4 || x.dim(2) != rows || rows == 0)
        {
            return Err(Error::input(format!(
                "attention takes [batch, heads, {rows}, width], not {:?}",
                odd.shape()
            )));
        }
        self.enter_whole(layer);
        self.remember(&[keys.clone(), values.clone()], AttentionPattern::Causal)?;
        self.attend_to(None, queries, &|queries, seen, visible| {
            let seen = [0, 1].map(|side| Matrix::dense(seen[side].clone()));
            MlxKernels.attention(queries, &seen, &AttentionOptions::scaled(scale), visible)
        })
    }

    /// Adds `entries`, each `[B, Hk, L, D]`, to the running layer's history of each sequence.
    pub(crate) fn remember(&mut self, entries: &[Array], pattern: AttentionPattern) -> Result<()> {
        self.spans.iter_mut().try_for_each(|span| span.remember(self.layer, entries, pattern))
    }

    /// Attends `queries`, which are the rows to yield, to the history of an earlier layer,
    /// `source`, or else to the running layer's own.
    pub(crate) fn attend_to(
        &mut self,
        source: Option<usize>,
        queries: &Array,
        attend: Attend,
    ) -> Result<Array> {
        let layer = source.unwrap_or(self.layer);
        let is_narrowed = self.is_narrowed(Side::Output);
        let outputs =
            self.spans.iter().map(|span| span.attend(layer, is_narrowed, queries, attend));
        join(&outputs.collect::<Result<Vec<_>>>()?, 1)
    }
}

impl Span<'_> {
    fn remember(
        &mut self,
        layer: usize,
        entries: &[Array],
        pattern: AttentionPattern,
    ) -> Result<()> {
        let own = |entry: &Array| narrow(entry, TIME, self.rows.clone());
        let entries = entries.iter().map(own).collect::<Result<Vec<_>>>()?;
        let position = self.positions.start;
        let undo = self.sequence.tentative as i32;
        let capacity = self.sequence.next_capacity(position as usize);
        let state = self.sequence.state(layer);
        if position == 0 {
            *state = State::History(History::new(pattern, &entries));
        }
        match state {
            State::History(history) => history.write(&entries, position, undo, capacity),
            _ => Err(foreign_state()),
        }
    }

    fn history(&self, layer: usize) -> Result<&History> {
        match self.sequence.layers.get(layer) {
            Some(State::History(history)) => Ok(history),
            _ => Err(foreign_state()),
        }
    }

    fn attend(
        &self,
        layer: usize,
        is_narrowed: bool,
        queries: &Array,
        attend: Attend,
    ) -> Result<Array> {
        let history = self.history(layer)?;
        let (positions, rows) = self.outputs(is_narrowed);
        let mut visible: Vec<_> =
            positions.map(|query| self.seen_by(query, history.pattern)).collect();
        let seen = visible[0].start..visible[visible.len() - 1].end;
        for keys in &mut visible {
            *keys = keys.start - seen.start..keys.end - seen.start;
        }
        attend(&narrow(queries, TIME, rows)?, &history.read(seen)?, Visible::Ranges(&visible))
    }

    fn seen_by(&self, query: i32, pattern: AttentionPattern) -> Range<i32> {
        let run = self.sequence.content.both_ways().find(|run| run.contains(&(query as usize)));
        let end = match (pattern, run) {
            (AttentionPattern::Bidirectional, _) => self.positions.end,
            (_, Some(run)) => self.positions.end.min(run.end as i32),
            (_, None) => query + 1,
        };
        pattern.first_visible(query)..end
    }
}
