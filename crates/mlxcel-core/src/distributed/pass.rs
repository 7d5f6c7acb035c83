//! A forward pass between two stages.

use mlx_rs::{Array, ops};
use serde::{Deserialize, Serialize};

use crate::backend::ops::{join, narrow, select_rows};
use crate::cache::Segment;
use crate::{Cache, Error, PipelineStage, Result, Step};

/// The sizes of a pass.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Shape {
    pub segments: Vec<Segment>,
    pub width: i32,
    /// Whether the last layer that writes state has run, so that only rows that are read go on.
    pub is_narrowed: bool,
}

pub(super) struct Pass {
    pub shape: Shape,
    /// `[1, R, D]`, or `None` if there are no rows.
    pub hidden: Option<Array>,
    /// `[N, L, _]`: [`Step::layer_inputs`], for the layers that are still to run.
    pub layer_inputs: Option<Array>,
    /// See [`Step::extra_inputs`].
    pub extra_inputs: Vec<Option<Array>>,
}

impl Pass {
    /// What the next host needs of `step`, in which `stage` has made `hidden`.
    pub fn leaving(stage: &PipelineStage, step: &Step, hidden: &Array) -> Result<Self> {
        let has_every_row = hidden.dim(1) == step.row_count();
        let is_narrowed = !has_every_row || stage.is_last();
        let shape = Shape { segments: step.segments(), width: hidden.dim(2), is_narrowed };
        let hidden = if is_narrowed {
            let wanted = if has_every_row { step.wanted_rows(hidden)? } else { hidden.clone() };
            let read = (0..).zip(shape.wanted_rows()).filter(|(_, is_read)| *is_read);
            let read = Vec::from_iter(read.map(|(row, _)| row));
            (!read.is_empty()).then(|| select_rows(&wanted, 1, &read)).transpose()?
        } else {
            Some(hidden.clone())
        };
        let next_layer = stage.layers.end;
        let later = step.layer_inputs.get(next_layer..).filter(|later| !later.is_empty());
        let is_needed = |sets: &&Array| !stage.is_last() && sets.dim(0) as usize > next_layer;
        Ok(Self {
            shape,
            hidden,
            layer_inputs: later.map(|later| join(later, 0)).transpose()?,
            extra_inputs: step.extra_inputs().map(|sets| sets.filter(is_needed).cloned()).collect(),
        })
    }

    /// Refuses a pass whose lengths disagree, or exceed `max_tokens`.
    pub fn check(&self, max_tokens: usize) -> Result<()> {
        let Shape { segments, width, is_narrowed } = &self.shape;
        if segments.is_empty() || !segments.iter().all(|segment| segment.is_within(max_tokens)) {
            return Err(Error::input(format!(
                "a pass has rows outside its sequences, or beyond the limit of {max_tokens} tokens"
            )));
        }
        let all_rows: usize = segments.iter().map(|segment| segment.length).sum();
        let read = segments.iter().filter(|segment| segment.is_read);
        let rows = if *is_narrowed { read.map(|own| own.wanted.len()).sum() } else { all_rows };
        let has_rows = |array: &Array, rows: usize| array.dim(1) as usize == rows;
        let is_wide = |array: &Array| array.dim(2) == *width;
        let mut extra_inputs = segments.iter().zip(&self.extra_inputs);
        let agrees = all_rows <= i32::MAX as usize
            && *width > 0
            && self.hidden.as_ref().map_or(rows == 0, |hidden| {
                hidden.dim(0) == 1 && has_rows(hidden, rows) && is_wide(hidden)
            })
            && self.layer_inputs.iter().all(|inputs| has_rows(inputs, all_rows))
            && extra_inputs.all(|(segment, sets)| {
                sets.iter().all(|sets| has_rows(sets, segment.length) && is_wide(sets))
            });
        if !agrees {
            return Err(Error::input("a pass's arrays do not have the rows that it names"));
        }
        Ok(())
    }

    /// The rows that a model deals in. Any that nobody reads, and so did not come, are filler.
    pub fn rows(&self) -> Result<Array> {
        let Some(hidden) = &self.hidden else {
            return self.shape.filler();
        };
        if !self.shape.is_narrowed {
            return Ok(hidden.clone());
        }
        let mut arrived = 0..;
        let wanted = self.shape.wanted_rows();
        let places = wanted.map(|is_read| if is_read { arrived.next() } else { None });
        select_rows(hidden, 1, &Vec::from_iter(places.map(Option::unwrap_or_default)))
    }

    /// Starts the step that `stage` runs on [`Self::rows`].
    pub fn enter<'a>(self, stage: &PipelineStage, cache: &'a mut Cache) -> Result<Step<'a>> {
        let mut step = cache.step_of(&self.shape.segments, self.extra_inputs)?;
        if let Some(inputs) = self.layer_inputs {
            // The layers before this stage never ask for theirs.
            let earlier = std::iter::repeat_n(0, stage.layers.start);
            let each = earlier.chain(0..inputs.dim(0)).map(|at| narrow(&inputs, 0, at..at + 1));
            step.layer_inputs = each.collect::<Result<_>>()?;
        }
        Ok(step)
    }
}

impl Shape {
    pub fn is_read(&self) -> bool {
        self.segments.iter().any(|segment| segment.is_read)
    }

    /// Wanted rows that are never computed.
    pub fn filler(&self) -> Result<Array> {
        Ok(ops::zeros::<f32>(&[1, self.wanted_rows().count() as i32, self.width])?)
    }

    /// For each wanted row, whether it is read.
    fn wanted_rows(&self) -> impl Iterator<Item = bool> {
        self.segments.iter().flat_map(|segment| segment.wanted.clone().map(|_| segment.is_read))
    }
}
