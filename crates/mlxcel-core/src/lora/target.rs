//! A layer that adapters can change, and how their updates are applied.
//!
//! The base layer runs on all rows at once. Each adapter in the pass then adds a fixed number of
//! operations, however many rows use it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::origin::TargetKind;
use super::rows::{AdaptedRows, LoraRows, MixedRows};
use super::update::{BaseLayer, Update};
use crate::backend::Chosen;
use crate::backend::ops::{cast, narrow};
use crate::{Digest, Result};

/// A linear layer or an embedding, with the update of each installed adapter that changes it.
pub(crate) struct LoraTarget {
    pub(super) base: BaseLayer,
    pub(super) updates: RefCell<HashMap<Digest, Rc<Update>>>,
}

/// A LoRA target in a pass where the adapter of at least one row changes it.
pub(crate) struct ActiveLora<'a> {
    base: &'a BaseLayer,
    rows: &'a AdaptedRows,
    /// The update of each adapter of `rows`, if that adapter changes this target.
    updates: Vec<Option<Rc<Update>>>,
}

/// The rows that go through a stack of experts.
pub(crate) struct ExpertRows<'a> {
    pub chosen: Chosen<'a>,
    /// The index of each row in the mixture's input, which has `rows_per_token` rows for each of
    /// `tokens`.
    pub sources: &'a Array,
    pub rows_per_token: i32,
    pub tokens: i32,
}

impl LoraTarget {
    /// `None` if no row's adapter changes this target.
    pub fn active<'a>(&'a self, lora: &'a LoraRows) -> Option<ActiveLora<'a>> {
        let rows = lora.adapted()?;
        let all = self.updates.borrow();
        let updates = Vec::from_iter(rows.adapters.iter().map(|adapter| all.get(adapter).cloned()));
        updates.iter().any(Option::is_some).then_some(ActiveLora {
            base: &self.base,
            rows,
            updates,
        })
    }
}

impl ActiveLora<'_> {
    /// Applies the adapters to `output`, the base layer's result for `x`. `outputs` is the range of
    /// the target's outputs that it holds.
    pub fn project(&self, x: &Array, output: Array, outputs: &Range<i32>) -> Result<Array> {
        if self.base.origin.kind != TargetKind::Linear {
            return self.project_heads(x, output);
        }
        let count = x.size() / x.dim(-1) as usize;
        let rows = self.rows.mixed(count)?;
        let like_x = |mask: &Array| Ok(mask.reshape(&[&x.shape()[..x.ndim() - 1], &[1]].concat())?);
        let output = self.apply_each(output, rows, like_x, |update, _| {
            let Some(weight) = &update.weight else { return Ok(None) };
            let bias = self.base.bias.as_ref().map(|bias| narrow(bias, 0, outputs.clone()));
            weight.outputs(outputs.clone())?.multiply(x, bias.transpose()?.as_ref()).map(Some)
        })?;
        let all =
            Vec::from_iter(self.updates.iter().map(|update| update.as_ref()?.low_rank.as_ref()));
        if all.iter().all(Option::is_none) {
            return Ok(output);
        }
        let indices = rows.map_or_else(|| vec![Some(0); count].into(), |rows| rows.indices.clone());
        let fused = self.base.kernels.add_low_rank(&output, x, &all, indices, outputs);
        fused.unwrap_or_else(|| {
            self.apply_each(output, rows, like_x, |update, output| {
                update
                    .low_rank
                    .as_ref()
                    .map(|low_rank| low_rank.add_to(output, x, outputs))
                    .transpose()
            })
        })
    }

    /// Like [`Self::project`] for MLA's maps, which take `[B, H, L, _]` and have a matrix for each
    /// head.
    fn project_heads(&self, x: &Array, output: Array) -> Result<Array> {
        let rows = self.rows.mixed(x.dim(2) as usize)?;
        self.apply_each(output, rows, unchanged, |update, output| {
            let Some([down, up]) = &update.chain else { return Ok(None) };
            let delta = |x: &Array| up.multiply(&down.multiply(x, None)?, None);
            let scaled = |x: &Array, gains: &Array| cast(&x.multiply(gains)?, x.dtype());
            Ok(Some(match (&update.head_gains, self.base.origin.kind, &self.base.weight) {
                // This matrix is transposed, so DoRA's gains apply to its inputs.
                (Some(gains), TargetKind::LatentKeys { .. }, Some(weight)) => {
                    let x = scaled(x, gains)?;
                    weight.multiply(&x, None)?.add(delta(&x)?)?
                }
                (Some(gains), ..) => scaled(&output.add(delta(x)?)?, gains)?,
                (None, ..) => output.add(delta(x)?)?,
            }))
        })
    }

    /// Applies the adapters to `output`, the result of a stack of experts for `x`, `[.., 1, in]`.
    pub fn project_chosen(&self, x: &Array, output: Array, choices: &ExpertRows) -> Result<Array> {
        let ExpertRows { chosen, sources, rows_per_token, tokens } = *choices;
        let by_choice = |mask: &Array| {
            let by_source = ops::broadcast_to(mask, &[tokens, rows_per_token])?;
            Ok(by_source.reshape(&[-1, 1, 1])?.take_axis(sources, 0)?)
        };
        self.apply_each(output, self.rows.mixed(tokens as usize)?, by_choice, |update, output| {
            let Some([down, up]) = &update.chain else { return Ok(None) };
            let narrowed = down.multiply_chosen(x, chosen.among_all())?;
            Ok(Some(output.add(up.multiply_chosen(&narrowed, chosen.among_all())?)?))
        })
    }

    /// Applies the adapters to `vectors`, the base table's entries for `ids`.
    pub fn look_up(&self, ids: &Array, vectors: Array) -> Result<Array> {
        self.apply_each(vectors, self.rows.mixed(ids.size())?, unchanged, |update, stored| {
            let mut vectors = match &update.weight {
                Some(table) => table.rows(ids, stored.dtype())?,
                None => stored.clone(),
            };
            if let Some([table, up]) = &update.chain {
                vectors = vectors.add(up.multiply(&table.rows(ids, stored.dtype())?, None)?)?;
            }
            Ok(Some(vectors))
        })
    }

    /// Has `adapt` make each adapter's version of `output`, and keeps the rows that use that
    /// adapter. `shape_mask` reshapes a `[rows, 1]` mask to broadcast over `output`.
    fn apply_each(
        &self,
        output: Array,
        rows: Option<&MixedRows>,
        shape_mask: impl Fn(&Array) -> Result<Array>,
        adapt: impl Fn(&Update, &Array) -> Result<Option<Array>>,
    ) -> Result<Array> {
        let mut result = output.clone();
        for (index, update) in self.updates.iter().enumerate() {
            let Some(update) = update else { continue };
            let Some(adapted) = adapt(update, &output)? else { continue };
            result = match rows {
                Some(rows) => ops::select(shape_mask(&rows.masks[index])?, adapted, result)?,
                None => adapted,
            };
        }
        Ok(result)
    }
}

fn unchanged(mask: &Array) -> Result<Array> {
    Ok(mask.clone())
}
