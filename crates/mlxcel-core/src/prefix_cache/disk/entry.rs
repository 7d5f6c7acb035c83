//! An entry: the tokens of one stored sequence, and the files that hold its state.
//!
//! A state file is named after everything that its contents depend on, so entries with a common
//! prefix share files.

use std::io;
use std::ops::Range;

use blake3::Hasher;
use serde::{Deserialize, Serialize};

use super::file::{OVERHEAD, damaged, to_json};
use super::folder::STATE;
use super::root::Owner;
use crate::Digest;
use crate::cache::{AttentionPattern, Content, LayerShape, MAX_LEN, TensorShape};

/// The number of tokens in a block: one file of keys and values.
const BLOCK: usize = 256;

/// One stored sequence. Its JSON is a file's payload and is hashed, so the fields' stored names and
/// their order must not change.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Entry {
    pub content: Content,
    /// See [`DiskKey::weights`](crate::DiskKey::weights). Entries of earlier releases have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<Digest>,
    /// The length of the prefix that the next turn of a conversation is sure to repeat. A sequence
    /// that repeats it replaces this entry.
    pub history_len: usize,
    /// The `history_len` of the conversation's first entry, which each later turn inherits. See
    /// [`Sequence::branch_len`](crate::cache::Sequence::branch_len).
    pub branch_len: usize,
    /// The layers that keep the keys and values of every token.
    #[serde(rename = "history")]
    pub kv_layers: Vec<LayerShape>,
    /// The snapshots of the other layers, earliest first. Empty if the model has no other layers.
    #[serde(rename = "checkpoints")]
    pub snapshots: Vec<Snapshot>,
}

/// The sliding windows and recurrent layers after `len` tokens. They can rewind to `earliest`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Snapshot {
    pub earliest: usize,
    pub len: usize,
    pub layers: Vec<LayerShape>,
}

/// A state file: a block of the KV cache, or a snapshot.
pub(super) struct StateFile {
    pub name: String,
    pub bytes: u64,
    /// The tokens in a block, or all the tokens before a snapshot.
    pub positions: Range<usize>,
}

/// An entry's state files, in the order of their tokens.
pub(super) struct StateFiles {
    pub blocks: Vec<StateFile>,
    pub snapshots: Vec<StateFile>,
}

/// Where a block lies in one buffer of the KV cache, `[1, heads, tokens, width]`.
pub(super) struct Slice {
    pub layer: usize,
    pub buffer: usize,
    pub heads: usize,
    /// The block's range within the bytes of each head.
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

    /// Whether the entry was made with these weights. One that names no weights matches any.
    pub fn is_of(&self, weights: Option<Digest>) -> bool {
        self.weights.is_none() || self.weights == weights
    }

    /// Whether a model could have this state. A file can claim anything, even with a right
    /// checksum.
    pub fn is_possible(&self) -> bool {
        let len = self.len();
        let keeps_every_token = |layer: &LayerShape| match layer {
            LayerShape::Empty => true,
            LayerShape::Kv { pattern, .. } => {
                pattern.limit().is_none() && *pattern != AttentionPattern::Bidirectional
            }
            LayerShape::Recurrent { .. } => false,
        };
        let fits = |snapshot: &Snapshot| {
            let Snapshot { earliest, len: snapshot_len, ref layers } = *snapshot;
            (1..=snapshot_len).contains(&earliest)
                && snapshot_len <= len
                && layers.iter().all(|layer| layer.is_possible(earliest, snapshot_len))
        };
        (1..=MAX_LEN).contains(&len)
            && self
                .kv_layers
                .iter()
                .all(|layer| keeps_every_token(layer) && layer.is_possible(len, len))
            && self.snapshots.iter().all(fits)
    }

    /// The names and sizes of the entry's state files.
    pub fn files(&self, root: &Digest) -> StateFiles {
        let mut blocks = Vec::new();
        if self.kv_layers.iter().any(|layer| *layer != LayerShape::Empty) {
            let mut hasher = self.hasher(root, &self.kv_layers);
            for start in (0..self.len()).step_by(BLOCK) {
                let positions = start..self.len().min(start + BLOCK);
                let slices = self.slices(&positions);
                let bytes = slices.iter().map(|slice| (slice.heads * slice.bytes.len()) as u64);
                blocks.push(self.file(&mut hasher, positions, bytes.sum()));
            }
        }
        let file = |snapshot: &Snapshot| {
            let bytes = snapshot.tensors().map(|tensor| tensor.bytes()).sum();
            self.file(&mut self.hasher(root, &snapshot.layers), 0..snapshot.len, bytes)
        };
        let mut snapshots: Vec<StateFile> = self.snapshots.iter().map(file).collect();
        // Every name starts with its owner's tag, so that an owner's files can be removed together.
        let owner = Owner::of(root).name_start();
        for file in blocks.iter_mut().chain(&mut snapshots) {
            file.name.replace_range(..owner.len(), &owner);
        }
        StateFiles { blocks, snapshots }
    }

    /// The contents of a block's file, in order. Each slice is stored one head after another.
    pub fn slices(&self, positions: &Range<usize>) -> Vec<Slice> {
        let mut slices = Vec::new();
        for (layer, shape) in self.kv_layers.iter().enumerate() {
            let LayerShape::Kv { pattern, start, token } = shape else { continue };
            for (buffer, token) in token.iter().enumerate() {
                let heads = token.dims[1] as usize;
                let width = token.bytes() as usize / heads;
                // A pool lies in the block of its last token, so a block depends on no later token.
                let pool = pattern.pool() as usize;
                let offset =
                    |position: usize| position.saturating_sub(*start as usize) / pool * width;
                let bytes = offset(positions.start)..offset(positions.end);
                slices.push(Slice { layer, buffer, heads, bytes });
            }
        }
        slices
    }

    /// The most tokens, up to `len`, that the existing files can restore, and the index of the
    /// snapshot that this needs.
    pub fn restorable(
        &self,
        files: &StateFiles,
        exists: impl Fn(&str) -> bool,
        len: usize,
    ) -> (usize, Option<usize>) {
        let missing = files.blocks.iter().find(|block| !exists(&block.name));
        let len = missing.map_or(len, |block| len.min(block.positions.start));
        let len = self.content.whole_images_in(len);
        if self.snapshots.is_empty() {
            return (len, None);
        }
        let usable = self.snapshots.iter().enumerate().filter(|(index, snapshot)| {
            snapshot.earliest <= len && exists(&files.snapshots[*index].name)
        });
        let reached = usable.map(|(index, snapshot)| (snapshot.len.min(len), Some(index)));
        reached.max().unwrap_or((0, None))
    }

    fn hasher(&self, root: &Digest, layers: &[LayerShape]) -> Hasher {
        let mut hasher = Hasher::new_keyed(root);
        hasher.update(blake3::hash(&to_json(&layers)).as_bytes());
        hasher.update(self.weights.as_slice().as_flattened());
        hasher
    }

    /// The state file for `positions`. `hasher` has seen the tokens before them, and is advanced to
    /// their end.
    fn file(&self, hasher: &mut Hasher, positions: Range<usize>, bytes: u64) -> StateFile {
        hasher.update(bytemuck::cast_slice(&self.content.tokens[positions.clone()]));
        let images = self.content.images.iter();
        let images = Vec::from_iter(images.filter(|image| image.positions.start < positions.end));
        let digest = hasher.clone().update(blake3::hash(&to_json(&images)).as_bytes()).finalize();
        StateFile { name: format!("{digest}{STATE}"), bytes: bytes + OVERHEAD, positions }
    }
}

impl Snapshot {
    pub fn tensors(&self) -> impl Iterator<Item = TensorShape> {
        self.layers.iter().flat_map(|layer| layer.tensors(self.len))
    }
}

impl StateFiles {
    /// All files, earliest tokens first, since a file is useless without the blocks before it.
    pub fn all(&self) -> impl Iterator<Item = &StateFile> {
        let mut files = Vec::from_iter(self.blocks.iter().chain(&self.snapshots));
        files.sort_by_key(|file| file.positions.end);
        files.into_iter()
    }
}
