//! A decoder's numbered layers, each of one block or several.

use super::Residual;
use crate::layout::LayerSize;
use crate::{PipelineStage, StateSize, Weights};

/// One of a decoder's blocks. With pipeline parallelism, some run on other hosts.
pub(super) enum Block {
    Local(Residual),
    /// A block on another host. Its place in the cache stands in for the state of all remote blocks
    /// of its kind.
    StandIn(StateSize),
    /// A block on another host that needs no place in this host's cache.
    Remote,
}

/// Collects the blocks of each layer as a family loads them.
pub struct Layers {
    weights: Weights,
    /// Each block, with the index of its layer.
    blocks: Vec<(usize, Residual)>,
    pub(super) sizes: Vec<LayerSize>,
    /// The bytes of weights that were loaded before the current layer.
    bytes_before: u64,
}

impl Layers {
    /// `weights` is the module whose children are the layers, such as `model.layers`.
    pub fn new(weights: Weights) -> Self {
        Self { weights, blocks: Vec::new(), sizes: Vec::new(), bytes_before: 0 }
    }

    /// Starts the next layer, and returns its weights. The weights of another host's layer are
    /// never loaded.
    pub fn begin(&mut self) -> Weights {
        self.bytes_before = self.weights.bytes();
        let index = self.sizes.len();
        self.sizes.push(LayerSize::default());
        let layer = self.weights.at(index);
        if self.stage().layers.contains(&index) { layer } else { layer.skipped() }
    }

    /// Adds a block to the layer that was begun last.
    pub fn push(&mut self, block: Residual) {
        let layer = self.sizes.len() - 1;
        let source = block.source().and_then(|source| self.blocks.get(source));
        let size = &mut self.sizes[layer];
        size.weight_bytes = self.weights.bytes() - self.bytes_before;
        size.states.extend(block.state());
        size.source = size.source.or(source.map(|(source_layer, _)| *source_layer));
        self.blocks.push((layer, block));
    }

    pub(super) fn states(&self) -> Vec<StateSize> {
        self.sizes.iter().flat_map(|layer| &layer.states).copied().collect()
    }

    pub(super) fn stage(&self) -> &PipelineStage {
        self.weights.stage()
    }

    /// The index of the last block that writes state.
    pub(super) fn last_writer(&self) -> Option<usize> {
        self.blocks.iter().rposition(|(_, block)| block.state().is_some())
    }

    /// The index of each layer's last block.
    pub(super) fn ends(&self) -> Vec<usize> {
        let end = |layer| self.blocks.partition_point(|(other, _)| *other <= layer);
        (0..self.sizes.len()).map(|layer| end(layer).saturating_sub(1)).collect()
    }

    /// Keeps this host's blocks, and replaces the others.
    pub(super) fn into_blocks(self) -> Vec<Block> {
        let local_layers = self.stage().layers.clone();
        let mut blocks = Vec::new();
        for (layer, block) in self.blocks {
            if local_layers.contains(&layer) {
                blocks.push(Block::Local(block));
                continue;
            }
            let Some(state) = block.state() else {
                blocks.push(Block::Remote);
                continue;
            };
            let stand_in = blocks.iter_mut().find_map(|block| match block {
                Block::StandIn(sum) if sum.is_same_kind(&state) => Some(sum),
                _ => None,
            });
            let block = match stand_in {
                Some(sum) => {
                    sum.bytes_per_token += state.bytes_per_token;
                    sum.fixed_bytes += state.fixed_bytes;
                    Block::Remote
                }
                None => Block::StandIn(state),
            };
            blocks.push(block);
        }
        blocks
    }
}
