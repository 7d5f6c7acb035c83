//! A step's attention layers: what they add to each sequence, and what each query then sees.

use mlx_rs::Array;

use super::span::{Attend, Span};
use super::step::{Side, Step};
use super::{AttentionPattern, View};
use crate::backend::ops::join;
use crate::backend::{AttentionOptions, Kernels, Matrix, MlxKernels};
use crate::{Error, Result};

impl<'a> Step<'a> {
    /// Causal attention for a family that has its own layers. It adds `keys` and `values`,
    /// `[B, Hk, L, D]`, to what each sequence remembers for `layer`, and attends `queries`,
    /// `[B, H, L, D]`, to all of that with MLX's operations. The result is `[B, L, H · D]`.
    pub fn attend(
        &mut self,
        layer: usize,
        [queries, keys, values]: [&Array; 3],
        scale: f32,
    ) -> Result<Array> {
        let rows = self.row_count();
        if let Some(odd) =
            [queries, keys, values].iter().find(|x| x.ndim() != 4 || x.dim(2) != rows || rows == 0)
        {
            return Err(Error::input(format!(
                "attention takes [batch, heads, {rows}, width], not {:?}",
                odd.shape()
            )));
        }
        self.enter_whole(layer);
        self.append_kv(&[keys.clone(), values.clone()], AttentionPattern::Causal)?;
        self.attend_to(View::default(), queries, &|queries, seen, visible| {
            let seen = [0, 1].map(|side| Matrix::dense(seen[side].clone()));
            MlxKernels.attention(queries, &seen, &AttentionOptions::scaled(scale), visible)
        })
    }

    /// Adds `entries`, each `[B, Hk, L, D]`, to the running layer's kv of each sequence.
    pub(crate) fn append_kv(&mut self, entries: &[Array], pattern: AttentionPattern) -> Result<()> {
        for spans in self.spans.chunk_by_mut(share_a_slab) {
            match spans[0].class().and_then(|class| self.slabs.get_mut(&class)) {
                Some(slab) => slab.append_kv(self.layer, spans, entries)?,
                None => spans[0].append_kv(self.layer, entries, pattern)?,
            }
        }
        Ok(())
    }

    /// Attends `queries`, which are the rows to yield, to what `view` shows of each sequence.
    pub(crate) fn attend_to(
        &mut self,
        view: View,
        queries: &Array,
        attend: Attend,
    ) -> Result<Array> {
        let layer = view.source.unwrap_or(self.layer);
        let is_narrowed = self.is_narrowed(Side::Output);
        let mut outputs = Vec::new();
        for spans in self.spans.chunk_by(share_a_slab) {
            outputs.push(match spans[0].class().and_then(|class| self.slabs.get_mut(&class)) {
                Some(slab) => slab.attend(layer, spans, view, is_narrowed, queries, attend)?,
                None => spans[0].attend(layer, view, is_narrowed, queries, attend)?,
            });
        }
        join(&outputs, 1)
    }
}

fn share_a_slab(a: &Span, b: &Span) -> bool {
    a.class().is_some() && a.class() == b.class() && a.slot() < b.slot()
}
