//! A forward pass between two stages.

use std::borrow::Cow;

use mlx_rs::{Array, Dtype, ops};
use serde::{Deserialize, Serialize};

use crate::backend::ops::{cast, join, narrow, select_rows};
use crate::cache::ImageSpan;
use crate::step::{Batch, Segment};
use crate::{Cache, Error, PipelineStage, Result, Step};

/// The sizes of a pass.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Shape {
    pub segments: Vec<Segment>,
    pub width: i32,
    /// Whether the last layer that writes state has run, so that only rows that need logits go on.
    pub is_narrowed: bool,
}

pub(super) struct Pass {
    pub shape: Shape,
    /// `[1, R, D]`, or `None` if there are no rows.
    pub hidden: Option<Array>,
    /// `[N, L, _]`: [`Step::layer_inputs`], for the layers that are still to run.
    pub layer_inputs: Option<Array>,
    /// `[1, L, 1]` in `u32`: each row's token, which some families look up in their layers.
    pub ids: Option<Array>,
}

impl Pass {
    /// What the next host needs of `step`, in which `stage` has made `hidden`.
    pub fn leaving(stage: &PipelineStage, step: &Step, hidden: &Array) -> Result<Self> {
        let has_every_row = hidden.dim(1) == step.row_count();
        let is_narrowed = !has_every_row || stage.is_last();
        let mut segments = step.segments().to_vec();
        for segment in &mut segments {
            // Other images change nothing that a later layer does.
            segment.images.retain(|image| image.bidirectional || image.grid.is_some());
        }
        let shape = Shape { segments, width: hidden.dim(2), is_narrowed };
        let hidden = if is_narrowed {
            let wanted = if has_every_row { step.wanted_rows(hidden)? } else { hidden.clone() };
            let rows = Batch::rows_with_logits(&shape.segments);
            (!rows.is_empty()).then(|| select_rows(&wanted, 1, &rows)).transpose()?
        } else {
            Some(hidden.clone())
        };
        let later = step.layer_inputs.get(stage.layers.end..).filter(|later| !later.is_empty());
        let layer_inputs = later.map(|later| join(later, 0)).transpose()?;
        let ids = step.token_ids().ok().filter(|_| !is_narrowed);
        let ids = ids.map(|ids| cast(&ids.expand_dims(2)?, Dtype::Uint32)).transpose()?;
        Ok(Self { shape, hidden, layer_inputs, ids })
    }

    /// Refuses a pass whose lengths disagree, or exceed `max_tokens`.
    pub fn check(&self, max_tokens: usize) -> Result<()> {
        let Shape { segments, width, is_narrowed } = &self.shape;
        if segments.is_empty() || !segments.iter().all(|segment| is_within(segment, max_tokens)) {
            return Err(Error::input(format!(
                "a pass has rows outside its sequences, or beyond the limit of {max_tokens} tokens"
            )));
        }
        let all_rows: usize = segments.iter().map(|segment| segment.length).sum();
        let with_logits = segments.iter().filter(|segment| segment.needs_logits);
        let narrowed_rows = with_logits.map(|segment| segment.wanted.len()).sum();
        let rows = if *is_narrowed { narrowed_rows } else { all_rows };
        let has_rows = |array: &Array, rows: usize| array.dim(1) as usize == rows;
        let agrees = all_rows <= i32::MAX as usize
            && *width > 0
            && self.hidden.as_ref().map_or(rows == 0, |hidden| {
                hidden.dim(0) == 1 && has_rows(hidden, rows) && hidden.dim(2) == *width
            })
            && self.layer_inputs.iter().all(|inputs| has_rows(inputs, all_rows))
            && self
                .ids
                .iter()
                .all(|ids| ids.shape() == [1, all_rows as i32, 1] && ids.dtype() == Dtype::Uint32);
        if !agrees {
            return Err(Error::input("a pass's arrays do not have the rows that it names"));
        }
        Ok(())
    }

    /// The hidden states for the next stage. Wanted rows that need no logits were not sent, so filler
    /// takes their places.
    pub fn rows(&self) -> Result<Array> {
        let Some(hidden) = &self.hidden else {
            return self.shape.filler();
        };
        if !self.shape.is_narrowed {
            return Ok(hidden.clone());
        }
        let mut arrived = 0..;
        let wanted = Batch::needs_logits(&self.shape.segments);
        let places = wanted.map(|was_sent| if was_sent { arrived.next() } else { None });
        select_rows(hidden, 1, &Vec::from_iter(places.map(Option::unwrap_or_default)))
    }

    /// Starts the step that `stage` runs on [`Self::rows`].
    pub fn enter<'a>(self, stage: &PipelineStage, cache: &'a mut Cache) -> Result<Step<'a>> {
        let ids = self.ids.map(|ids| ids.flatten(1, 2)).transpose()?;
        let mut step = Step::new(Cow::Owned(Batch::new(self.shape.segments, ids)?), cache)?;
        if let Some(inputs) = self.layer_inputs {
            // Inputs are found by layer, so the layers of earlier stages get placeholders.
            let earlier = std::iter::repeat_n(0, stage.layers.start);
            let each = earlier.chain(0..inputs.dim(0)).map(|at| narrow(&inputs, 0, at..at + 1));
            step.layer_inputs = each.collect::<Result<_>>()?;
        }
        Ok(step)
    }
}

impl Shape {
    pub fn needs_logits(&self) -> bool {
        self.segments.iter().any(|segment| segment.needs_logits)
    }

    /// Zeros in place of the wanted rows, for a pass whose hidden states nobody reads.
    pub fn filler(&self) -> Result<Array> {
        let rows = Batch::needs_logits(&self.segments).count();
        Ok(ops::zeros::<f32>(&[1, rows as i32, self.width])?)
    }
}

/// Whether `segment` lies within a sequence of `max_tokens`, with images that fill their positions.
fn is_within(segment: &Segment, max_tokens: usize) -> bool {
    let Segment { position, length, wanted, expected_len, draft_tokens, images, .. } = segment;
    let is_whole = |ImageSpan { positions, grid, time, .. }: &ImageSpan| {
        let cells = grid.map(|sides| sides.into_iter().fold(1, usize::saturating_mul));
        !positions.is_empty()
            && positions.end <= max_tokens
            && time.is_none_or(|time| i32::try_from(time).is_ok())
            && cells.is_none_or(|cells| cells == positions.len())
    };
    position.saturating_add(*length).max(*expected_len).max(*draft_tokens) <= max_tokens
        && !wanted.is_empty()
        && wanted.end <= *length
        && images.iter().all(is_whole)
        && images.is_sorted_by(|a, b| a.positions.end <= b.positions.start)
}
