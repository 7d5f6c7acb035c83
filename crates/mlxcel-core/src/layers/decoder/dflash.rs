//! DFlash: a few layers that draft a whole block in one pass.

use mlx_rs::Array;

use super::{BlockConv, LogitScaling, Selector};
use crate::backend::ffi;
use crate::backend::ops::{join, scale};
use crate::layers::attention::Attention;
use crate::layers::basic::{Layer, Linear, Norm};
use crate::layers::feed_forward::Mlp;
use crate::{Result, StateSize, Step};

/// A drafter whose keys and values lie in the target model's own cache, after those of its blocks.
///
/// The entries of the context are made from the outputs of a few of the target's layers, during the
/// target's passes. A draft appends its block's entries after them, and the cache then rewinds.
pub struct DFlash {
    /// The indices of the target's layers whose outputs make the context, in order.
    pub tapped_layers: Vec<usize>,
    /// Takes those outputs side by side.
    pub mix: Linear,
    /// Follows `mix`.
    pub context_norm: Norm,
    /// A factor on the target's embeddings.
    pub embedding_scale: f32,
    /// The drafter's layers.
    pub layers: Vec<DFlashLayer>,
    /// The final norm, before the target's head.
    pub norm: Norm,
    /// Takes the place of the scaling of the target's head.
    pub scaling: LogitScaling,
    /// Only DFlash 2 has one.
    pub selector: Option<Selector>,
    /// The most rows of a block.
    pub block_size: usize,
    /// The token in the rows that are to be drafted.
    pub mask_token: u32,
}

/// Attention and then a feed-forward network, each after a norm.
pub struct DFlashLayer {
    /// Projects both the context and the block to keys and values.
    pub attention: Attention,
    /// The feed-forward network.
    pub mlp: Mlp,
    /// The norm before each of the two.
    pub norms: [Norm; 2],
    /// DFlash 2's convolutions around each of the two.
    pub convs: [Option<BlockConv>; 2],
}

impl DFlash {
    /// What each layer keeps for a sequence.
    pub fn states(&self) -> impl Iterator<Item = StateSize> {
        self.layers.iter().flat_map(|layer| layer.attention.states())
    }

    /// Appends the context's keys and values, given the outputs of the tapped layers for every row.
    /// `index` is the first layer's place in the cache. Returns the last of `taps`.
    pub(super) fn append_kv(&self, index: usize, taps: &[Array], step: &mut Step) -> Result<Array> {
        let mixed = self.mix.forward(&join(taps, -1)?, &step.lora())?;
        let context = self.context_norm.forward(&mixed)?;
        let mut buffers = Vec::new();
        for (index, layer) in (index..).zip(&self.layers) {
            step.enter(index, false);
            layer.attention.append_kv(&context, step)?;
            buffers.extend(step.kv_buffers()?);
        }
        // The target's logits do not need these entries, so passes with no draft would never compute
        // them, and their graphs would pile up.
        ffi::depends(&taps[taps.len() - 1], &buffers)
    }

    /// The states of the blocks' rows, from which the target's head drafts.
    pub(super) fn forward(
        &self,
        index: usize,
        embeddings: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        let mut x = scale(embeddings, self.embedding_scale)?;
        for (index, layer) in (index..).zip(&self.layers) {
            step.enter(index, false);
            let bodies: [&dyn Layer; 2] = [&layer.attention, &layer.mlp];
            for ((body, norm), conv) in bodies.into_iter().zip(&layer.norms).zip(&layer.convs) {
                x = match conv {
                    Some(conv) => x.add(conv.around(body, &norm.forward(&x)?, step)?)?,
                    None => body.forward_residual(&x, norm, &x, step)?,
                };
            }
        }
        self.norm.forward(&x)
    }
}
