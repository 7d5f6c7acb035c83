//! An entry: what one stored sequence has read, and the files that hold its state.
//!
//! Those are named after all that their state depends on, so entries that start alike share them.

use std::io;
use std::ops::Range;

use blake3::Hasher;
use serde::{Deserialize, Serialize};

use super::file::{OVERHEAD, damaged};
use super::folder::STATE;
use super::owner::Owner;
use crate::Digest;
use crate::cache::{AttentionPattern, Content, LayerShape, MAX_LEN, TensorShape};

/// The tokens in one file of keys and values.
const BLOCK: usize = 256;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Entry {
    pub content: Content,
    /// See [`DiskKey::weights`](crate::DiskKey::weights). Entries of earlier releases have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<Digest>,
    /// The start of it that a later turn is sure to repeat. Such a turn replaces the entry.
    pub history_len: usize,
    /// The `history_len` of the first of the entries that led to this one. See
    /// [`Sequence::branch_len`](crate::cache::Sequence::branch_len).
    pub branch_len: usize,
    /// The layers that remember every token.
    pub history: Vec<LayerShape>,
    /// The earliest first. There are none if no layer forgets.
    pub checkpoints: Vec<Checkpoint>,
}

/// The layers that forget, as they were after `len` tokens. They can go back to `earliest`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Checkpoint {
    pub earliest: usize,
    pub len: usize,
    pub layers: Vec<LayerShape>,
}

/// A file of state: a block of the history, or a checkpoint.
pub(super) struct Part {
    pub name: String,
    pub bytes: u64,
    /// The tokens of a block. For a checkpoint, those that it follows.
    pub positions: Range<usize>,
}

/// An entry's files of state, in order.
pub(super) struct Parts {
    pub blocks: Vec<Part>,
    pub checkpoints: Vec<Part>,
}

/// Where a block lies in one buffer of the history, `[1, heads, tokens, width]`.
pub(super) struct Slice {
    pub layer: usize,
    pub buffer: usize,
    pub heads: usize,
    /// Within each head's bytes.
    pub bytes: Range<usize>,
}

impl Entry {
    pub fn parse(json: &[u8]) -> io::Result<Self> {
        let entry: Option<Self> = serde_json::from_slice(json).ok();
        entry.filter(Self::is_possible).ok_or_else(|| damaged("it describes no possible state"))
    }

    pub fn len(&self) -> usize {
        self.content.tokens.len()
    }

    /// Whether it was made with these weights, as far as it says.
    pub fn is_of(&self, weights: Option<Digest>) -> bool {
        self.weights.is_none() || self.weights == weights
    }

    pub fn is_possible(&self) -> bool {
        let len = self.len();
        let remembers = |layer: &LayerShape| match layer {
            LayerShape::Empty => true,
            LayerShape::Kv { pattern, .. } => {
                matches!(pattern, AttentionPattern::Causal | AttentionPattern::AfterFirst)
            }
            LayerShape::Recurrent { .. } => false,
        };
        let fits = |checkpoint: &Checkpoint| {
            let Checkpoint { earliest, len: own_len, ref layers } = *checkpoint;
            (1..=own_len).contains(&earliest)
                && own_len <= len
                && layers.iter().all(|layer| layer.is_possible(earliest, own_len))
        };
        (1..=MAX_LEN).contains(&len)
            && self.history.iter().all(|layer| remembers(layer) && layer.is_possible(len, len))
            && self.checkpoints.iter().all(fits)
    }

    pub fn parts(&self, root: &Digest) -> Parts {
        let mut blocks = Vec::new();
        if self.history.iter().any(|layer| *layer != LayerShape::Empty) {
            let mut hasher = self.hasher(root, &self.history);
            for start in (0..self.len()).step_by(BLOCK) {
                let positions = start..self.len().min(start + BLOCK);
                let slices = self.slices(&positions);
                let bytes = slices.iter().map(|slice| (slice.heads * slice.bytes.len()) as u64);
                blocks.push(self.part(&mut hasher, positions, bytes.sum()));
            }
        }
        let part = |checkpoint: &Checkpoint| {
            let bytes = checkpoint.tensors().map(|tensor| tensor.bytes()).sum();
            self.part(&mut self.hasher(root, &checkpoint.layers), 0..checkpoint.len, bytes)
        };
        let mut checkpoints: Vec<Part> = self.checkpoints.iter().map(part).collect();
        // As an entry's name does, each then tells whose it is.
        let owner = Owner::of(root).name_start();
        for part in blocks.iter_mut().chain(&mut checkpoints) {
            part.name.replace_range(..owner.len(), &owner);
        }
        Parts { blocks, checkpoints }
    }

    /// What a block's file holds, in order, and for each head in turn.
    pub fn slices(&self, positions: &Range<usize>) -> Vec<Slice> {
        let mut slices = Vec::new();
        for (layer, shape) in self.history.iter().enumerate() {
            let LayerShape::Kv { start, token, .. } = shape else { continue };
            for (buffer, token) in token.iter().enumerate() {
                let heads = token.dims[1] as usize;
                let width = token.bytes() as usize / heads;
                let offset = |position: usize| position.saturating_sub(*start as usize) * width;
                let bytes = offset(positions.start)..offset(positions.end);
                slices.push(Slice { layer, buffer, heads, bytes });
            }
        }
        slices
    }

    /// The most tokens, up to `len`, that the files that are there restore, and by which checkpoint.
    pub fn restorable(
        &self,
        parts: &Parts,
        is_there: impl Fn(&str) -> bool,
        len: usize,
    ) -> (usize, Option<usize>) {
        let missing = parts.blocks.iter().find(|block| !is_there(&block.name));
        let len = missing.map_or(len, |block| len.min(block.positions.start));
        let len = self.content.whole_images_in(len);
        if self.checkpoints.is_empty() {
            return (len, None);
        }
        let usable = self.checkpoints.iter().enumerate().filter(|(index, checkpoint)| {
            checkpoint.earliest <= len && is_there(&parts.checkpoints[*index].name)
        });
        let reached = usable.map(|(index, checkpoint)| (checkpoint.len.min(len), Some(index)));
        reached.max().unwrap_or((0, None))
    }

    fn hasher(&self, root: &Digest, layers: &[LayerShape]) -> Hasher {
        let mut hasher = Hasher::new_keyed(root);
        hasher.update(blake3::hash(&to_json(&layers)).as_bytes());
        hasher.update(self.weights.as_slice().as_flattened());
        hasher
    }

    /// `hasher` has seen the tokens before `positions`, and goes on to their end.
    fn part(&self, hasher: &mut Hasher, positions: Range<usize>, bytes: u64) -> Part {
        hasher.update(bytemuck::cast_slice(&self.content.tokens[positions.clone()]));
        let images = self.content.images.iter();
        let images = Vec::from_iter(images.filter(|image| image.positions.start < positions.end));
        let digest = hasher.clone().update(blake3::hash(&to_json(&images)).as_bytes()).finalize();
        Part { name: format!("{digest}{STATE}"), bytes: bytes + OVERHEAD, positions }
    }
}

impl Checkpoint {
    pub fn tensors(&self) -> impl Iterator<Item = TensorShape> {
        self.layers.iter().flat_map(|layer| layer.tensors(self.len))
    }
}

impl Parts {
    /// Those that are of use without the others come first.
    pub fn all(&self) -> impl Iterator<Item = &Part> {
        let mut parts = Vec::from_iter(self.blocks.iter().chain(&self.checkpoints));
        parts.sort_by_key(|part| part.positions.end);
        parts.into_iter()
    }
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("an entry holds no map, and so is always JSON")
}
