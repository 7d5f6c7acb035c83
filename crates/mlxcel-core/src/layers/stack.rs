//! A decoder's numbered layers, each of one block or several.

use super::Residual;
use crate::layout::LayerSize;
use crate::{StateSize, Weights};

/// Collects the blocks of each layer as a family loads them.
pub struct Layers {
    weights: Weights,
    /// Each with the index of its layer.
    pub(super) blocks: Vec<(usize, Residual)>,
    pub(super) sizes: Vec<LayerSize>,
    /// What the weights had handed out before the latest layer.
    bytes_before: u64,
}

impl Layers {
    /// `weights` is the module whose children are the layers, such as `model.layers`.
    pub fn new(weights: Weights) -> Self {
        Self { weights, blocks: Vec::new(), sizes: Vec::new(), bytes_before: 0 }
    }

    /// Starts the next layer, and returns its weights.
    pub fn begin(&mut self) -> Weights {
        self.bytes_before = self.weights.bytes();
        self.sizes.push(LayerSize::default());
        self.weights.at(self.sizes.len() - 1)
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
}
