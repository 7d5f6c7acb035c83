//! One product of a model, with what each adapter does to it.
//!
//! The base multiplies all rows at once. Each adapter in use then adds a fixed number of operations,
//! whichever rows are its own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::origin::Kind;
use super::rows::{AdaptedRows, LoraRows, MixedRows};
use super::update::{Base, Update};
use crate::backend::ops::{cast, narrow};
use crate::{Digest, Result};

pub(crate) struct LoraTarget {
    pub(super) base: Base,
    pub(super) updates: RefCell<HashMap<Digest, Rc<Update>>>,
}

/// A site that some row of the running pass has an update for.
pub(crate) struct ActiveLora<'a> {
    base: &'a Base,
    rows: &'a AdaptedRows,
    /// One for each of the batch's adapters.
    updates: Vec<Option<Rc<Update>>>,
}

/// The rows that go through a stack of experts.
pub(crate) struct Choices<'a> {
    /// The expert of each.
    pub experts: &'a Array,
    pub are_sorted: bool,
    /// Where each lay in the mixture's input, which has `rows_per_token` for each of `tokens`.
    pub sources: &'a Array,
    pub rows_per_token: i32,
    pub tokens: i32,
}

impl LoraTarget {
    pub fn active<'a>(&'a self, lora: &'a LoraRows) -> Option<ActiveLora<'a>> {
        let rows = lora.adapted()?;
        let all = self.updates.borrow();
        let updates = Vec::from_iter(rows.adapters.iter().map(|own| all.get(own).cloned()));
        updates.iter().any(Option::is_some).then_some(ActiveLora {
            base: &self.base,
            rows,
            updates,
        })
    }
}

impl ActiveLora<'_> {
    /// Adapts `product`, which is the base's for `x` and these `outputs`.
    pub fn project(&self, x: &Array, product: Array, outputs: &Range<i32>) -> Result<Array> {
        if self.base.origin.kind != Kind::Linear {
            return self.project_heads(x, product);
        }
        let count = x.size() / x.dim(-1) as usize;
        let rows = self.rows.mixed(count)?;
        let like_x = |mask: &Array| Ok(mask.reshape(&[&x.shape()[..x.ndim() - 1], &[1]].concat())?);
        let product = self.each(product, rows, like_x, |update, _| {
            let Some(weight) = &update.weight else { return Ok(None) };
            let bias = self.base.bias.as_ref().map(|bias| narrow(bias, 0, outputs.clone()));
            weight.outputs(outputs.clone())?.multiply(x, bias.transpose()?.as_ref()).map(Some)
        })?;
        let all = Vec::from_iter(self.updates.iter().map(|own| own.as_ref()?.low_rank.as_ref()));
        if all.iter().all(Option::is_none) {
            return Ok(product);
        }
        let owners = rows.map_or_else(|| vec![Some(0); count].into(), |rows| rows.indices.clone());
        let fused = self.base.kernels.add_low_rank(&product, x, &all, owners, outputs);
        fused.unwrap_or_else(|| {
            self.each(product, rows, like_x, |update, product| {
                update.low_rank.as_ref().map(|own| own.add_to(product, x, outputs)).transpose()
            })
        })
    }

    /// For `[B, H, L, _]`, and a matrix for each head.
    fn project_heads(&self, x: &Array, product: Array) -> Result<Array> {
        let rows = self.rows.mixed(x.dim(2) as usize)?;
        self.each(product, rows, same, |update, product| {
            let Some([down, up]) = &update.chain else { return Ok(None) };
            let change = |x: &Array| up.multiply(&down.multiply(x, None)?, None);
            let scaled = |x: &Array, gains: &Array| cast(&x.multiply(gains)?, x.dtype());
            Ok(Some(match (&update.head_gains, self.base.origin.kind, &self.base.weight) {
                // This matrix is transposed, so the rows that DoRA scales meet the inputs.
                (Some(gains), Kind::LatentKeys { .. }, Some(weight)) => {
                    let x = scaled(x, gains)?;
                    weight.multiply(&x, None)?.add(change(&x)?)?
                }
                (Some(gains), ..) => scaled(&product.add(change(x)?)?, gains)?,
                (None, ..) => product.add(change(x)?)?,
            }))
        })
    }

    /// Adapts the `product` of `x`, `[R, 1, in]`, with a stack of experts.
    pub fn project_chosen(&self, x: &Array, product: Array, choices: &Choices) -> Result<Array> {
        let Choices { experts, are_sorted, sources, rows_per_token, tokens } = *choices;
        let by_choice = |mask: &Array| {
            let by_source = ops::broadcast_to(mask, &[tokens, rows_per_token])?;
            Ok(by_source.reshape(&[-1, 1, 1])?.take_axis(sources, 0)?)
        };
        self.each(product, self.rows.mixed(tokens as usize)?, by_choice, |update, product| {
            let Some([down, up]) = &update.chain else { return Ok(None) };
            let narrowed = down.multiply_chosen(x, experts, are_sorted)?;
            Ok(Some(product.add(up.multiply_chosen(&narrowed, experts, are_sorted)?)?))
        })
    }

    /// Adapts the `vectors` that the base's table has for `ids`.
    pub fn look_up(&self, ids: &Array, vectors: Array) -> Result<Array> {
        self.each(vectors, self.rows.mixed(ids.size())?, same, |update, stored| {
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

    /// Has `adapt` make each adapter's version of `product`, and keeps that adapter's rows of it.
    fn each(
        &self,
        product: Array,
        rows: Option<&MixedRows>,
        shape_mask: impl Fn(&Array) -> Result<Array>,
        adapt: impl Fn(&Update, &Array) -> Result<Option<Array>>,
    ) -> Result<Array> {
        let mut result = product.clone();
        for (index, update) in self.updates.iter().enumerate() {
            let Some(update) = update else { continue };
            let Some(adapted) = adapt(update, &product)? else { continue };
            result = match rows {
                Some(rows) => ops::select(shape_mask(&rows.masks[index])?, adapted, result)?,
                None => adapted,
            };
        }
        Ok(result)
    }
}

fn same(mask: &Array) -> Result<Array> {
    Ok(mask.clone())
}
