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
    /// Nothing runs here: the place is a further state of the block before it, or of another host.
    Idle,
}

/// A place in the cache. A block has one for each of its states, and one if it has none.
struct Place {
    layer: usize,
    /// Only a block's first place has it.
    block: Option<Residual>,
    state: Option<StateSize>,
}

/// Collects the blocks of each layer as a family loads them.
pub struct Layers {
    weights: Weights,
    places: Vec<Place>,
    pub(super) sizes: Vec<LayerSize>,
    /// The bytes of weights that were loaded before the current layer.
    bytes_before: u64,
}

impl Layers {
    /// `weights` is the module whose children are the layers, such as `model.layers`.
    pub fn new(weights: Weights) -> Self {
        Self { weights, places: Vec::new(), sizes: Vec::new(), bytes_before: 0 }
    }

    /// Starts the next layer, and returns its weights. The weights of another host's layer are
    /// never loaded.
    pub fn begin(&mut self) -> Weights {
        self.bytes_before = self.weights.bytes();
        let index = self.sizes.len();
        self.sizes.push(LayerSize::default());
        self.of_last_layer(&self.weights.at(index))
    }

    /// A view of `weights` for a block of the layer that was begun last, wherever they are stored.
    pub fn of_last_layer(&self, weights: &Weights) -> Weights {
        let is_local = self.stage().layers.contains(&(self.sizes.len() - 1));
        if is_local { weights.clone() } else { weights.skipped() }
    }

    pub(super) fn streamed_row_bytes(&self) -> Option<u64> {
        self.weights.streamer().row_bytes()
    }

    /// Adds a block to the layer that was begun last.
    pub fn push(&mut self, block: Residual) {
        let layer = self.sizes.len() - 1;
        let source = block.source().and_then(|source| self.places.get(source));
        let size = &mut self.sizes[layer];
        size.weight_bytes = self.weights.bytes() - self.bytes_before;
        size.states.extend(block.states());
        size.source = size.source.or(source.map(|source| source.layer));
        let mut states = block.states().into_iter();
        self.places.push(Place { layer, block: Some(block), state: states.next() });
        self.places.extend(states.map(|state| Place { layer, block: None, state: Some(state) }));
    }

    /// The index that the next block will have.
    pub fn next_index(&self) -> usize {
        self.places.len()
    }

    /// Whether more than one vector of the model's width goes from a block to the next.
    pub(super) fn has_streams(&self) -> bool {
        self.places.iter().flat_map(|place| &place.block).any(Residual::replaces)
    }

    pub(super) fn states(&self) -> Vec<StateSize> {
        self.sizes.iter().flat_map(|layer| &layer.states).copied().collect()
    }

    pub(super) fn stage(&self) -> &PipelineStage {
        self.weights.stage()
    }

    /// The index of the last block that writes state.
    pub(super) fn last_writer(&self) -> Option<usize> {
        self.places.iter().rposition(|place| place.block.is_some() && place.state.is_some())
    }

    /// The index of each layer's last block.
    pub(super) fn ends(&self) -> Vec<usize> {
        let end = |layer| self.places.partition_point(|place| place.layer <= layer);
        (0..self.sizes.len()).map(|layer| end(layer).saturating_sub(1)).collect()
    }

    /// Keeps this host's blocks, and replaces the others.
    pub(super) fn into_blocks(self) -> Vec<Block> {
        let local_layers = self.stage().layers.clone();
        let mut blocks = Vec::new();
        for Place { layer, block, state } in self.places {
            let is_local = local_layers.contains(&layer);
            let Some(state) = state.filter(|_| !is_local) else {
                blocks.push(block.filter(|_| is_local).map_or(Block::Idle, Block::Local));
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
                    Block::Idle
                }
                None => Block::StandIn(state),
            };
            blocks.push(block);
        }
        blocks
    }
}
