//! What a step tells a model about its rows, besides their embeddings.

use mlx_rs::{Array, Dtype, ops};

use super::kv::zeros;
use super::span::{Span, by_axis};
use super::step::Step;
use crate::backend::ops::{cast, join, narrow};
use crate::{Digest, Error, Result};

impl Step<'_> {
    /// The id of each packed row, `[B, L]`, for a family that looks tokens up in its layers.
    /// It is an error if the step was started without them, by [`Cache::step`](crate::Cache::step).
    pub fn token_ids(&self) -> Result<&Array> {
        self.token_ids.as_ref().ok_or_else(|| {
            Error::input(
                "this model needs each row's token id; start its step with `Cache::step_with_ids`",
            )
        })
    }

    /// [`Self::token_ids`], with `filler` in the rows that an image fills.
    pub(crate) fn text_ids(&self, filler: u32) -> Result<Array> {
        let ids = self.token_ids()?;
        let mut is_image = Vec::new();
        for span in &self.spans {
            let images = &span.sequence.content.images;
            let is_filled =
                |at: i32| images.iter().any(|image| image.positions.contains(&(at as usize)));
            is_image.extend(span.positions.clone().map(is_filled));
        }
        if !is_image.contains(&true) {
            return Ok(ids.clone());
        }
        let is_image = Array::from_slice(&is_image, &[is_image.len() as i32]);
        Ok(ops::select(is_image, Array::from_slice(&[filler], &[]), cast(ids, Dtype::Uint32)?)?)
    }

    /// The time, row and column of each packed row, as `[3, L]` integers.
    #[doc(hidden)]
    pub fn positions_by_axis(&self) -> Result<Array> {
        let positions = by_axis(&self.spans, false);
        Ok(Array::from_slice(positions.as_flattened(), &[positions.len() as i32, 3])
            .swap_axes(0, 1)?)
    }

    /// Set `index` of the features that images bring for early layers, `[1, L, D]`, with zeros for
    /// text. `None` if no row has such a set.
    #[doc(hidden)]
    pub fn extra_input(&self, index: i32) -> Result<Option<Array>> {
        let own = |span: &Span| span.extra_inputs.clone().filter(|sets| index < sets.dim(0));
        let Some(like) = self.spans.iter().find_map(own) else {
            return Ok(None);
        };
        let rows = |span: &Span| match own(span) {
            Some(sets) => narrow(&sets, 0, index..index + 1),
            None => zeros(&[1, span.rows.len() as i32, like.dim(2)], &like),
        };
        join(&self.spans.iter().map(rows).collect::<Result<Vec<_>>>()?, 1).map(Some)
    }

    /// The adapter of each packed row's sequence.
    #[doc(hidden)]
    pub fn adapters(&self) -> Vec<Option<Digest>> {
        let own = |span: &Span| std::iter::repeat_n(span.sequence.content.adapter, span.rows.len());
        self.spans.iter().flat_map(own).collect()
    }
}
