//! Finds the longest stored prefix of a prompt, and reads its state.

use std::io::{self, Read};

use mlx_rs::Array;

use super::entry::{Checkpoint, Part};
use super::file::damaged;
use super::folder::Folder;
use super::index::{Index, Stored};
use super::listing::Names;
use crate::Digest;
use crate::cache::{Content, LayerShape, RawLayers, RawSnapshot, RawState, TensorShape};

/// Fewer tokens are read by the model about as soon as a file is opened.
const MIN_TOKENS: usize = 12;
/// About how many tokens come from the disk in the time that the model takes for one.
const DISK_SPEEDUP: usize = 32;

/// Whether to read `len` tokens from the disk, if the first `known` of them are in memory.
pub(crate) fn is_worth_reading(len: usize, known: usize) -> bool {
    len.saturating_sub(known) >= MIN_TOKENS.max(len / DISK_SPEEDUP)
}

pub(crate) struct Lookup {
    pub root: Digest,
    pub weights: Option<Digest>,
    pub content: Content,
    /// The most tokens that are wanted, and how many are in memory.
    pub limit: usize,
    pub known: usize,
    /// The tokens to allocate for, so that the engine need not copy the state to go on.
    pub capacity: usize,
}

#[derive(Default)]
pub(crate) struct Found {
    /// The most tokens that any entry shares with the prompt, even if it cannot go back there.
    pub shared: usize,
    /// The state after this many tokens.
    pub state: Option<(usize, RawState)>,
}

impl Lookup {
    pub(super) fn run(&self, index: &Index) -> Found {
        index.folder.catch_up();
        let mut entries = index.entries(&self.root);
        entries.retain(|stored| stored.entry.is_of(self.weights));
        let shared = |stored: &Stored| stored.entry.content.shared_len(&self.content, self.limit);
        let mut entries = Vec::from_iter(entries.iter().map(|stored| (stored, shared(stored))));
        let shared = entries.iter().map(|(_, shared)| *shared).max().unwrap_or(0);
        entries.retain(|&(_, shared)| is_worth_reading(shared, self.known));
        let mut unreadable = Names::new();
        loop {
            let is_there = |name: &str| {
                !unreadable.contains(name) && index.folder.listing().get(name).is_some()
            };
            let offers = entries.iter().map(|&(stored, shared)| {
                (stored.entry.restorable(&stored.parts, is_there, shared), stored)
            });
            let best = offers.max_by_key(|((len, _), _)| *len);
            let Some(((len, checkpoint), stored)) =
                best.filter(|((len, _), _)| is_worth_reading(*len, self.known))
            else {
                return Found { shared, state: None };
            };
            if let Ok(state) = read_state(&index.folder, stored, len, self.capacity, checkpoint) {
                return Found { shared, state: Some((len, state)) };
            }
            if !weed_out(&index.folder, stored, &mut unreadable) {
                return Found { shared, state: None };
            }
        }
    }
}

/// Adds every file of `stored` that cannot be read to `unreadable`, and says whether one was new.
fn weed_out(folder: &Folder, stored: &Stored, unreadable: &mut Names) -> bool {
    let count = unreadable.len();
    for part in stored.parts.all() {
        if !unreadable.contains(&part.name)
            && let Err(error) = folder.read(&part.name, part.bytes, |_| Ok(()))
        {
            folder.discard(&part.name, &error);
            unreadable.insert(part.name.clone());
        }
    }
    unreadable.len() > count
}

fn read_state(
    folder: &Folder,
    stored: &Stored,
    len: usize,
    capacity: usize,
    checkpoint: Option<usize>,
) -> io::Result<RawState> {
    let blocks = &stored.parts.blocks;
    let blocks = &blocks[..blocks.partition_point(|block| block.positions.start < len)];
    let mut used = Vec::from_iter(blocks);
    used.extend(checkpoint.map(|index| &stored.parts.checkpoints[index]));
    // Before any memory is allocated on the entry's word.
    used.iter().try_for_each(|part| check_size(folder, part))?;
    folder.touch([stored.name.as_str()].into_iter().chain(used.iter().map(|part| &*part.name)));

    let history = read_history(folder, stored, blocks, len, capacity.max(len))?;
    let checkpoint = checkpoint.map(|index| {
        read_checkpoint(folder, &stored.entry.checkpoints[index], &stored.parts.checkpoints[index])
    });
    Ok(RawState { kv: history, snapshots: Vec::from_iter(checkpoint.transpose()?) })
}

fn read_history(
    folder: &Folder,
    stored: &Stored,
    blocks: &[Part],
    len: usize,
    capacity: usize,
) -> io::Result<RawLayers> {
    let entry = &stored.entry;
    if !entry.history.iter().all(|layer| layer.is_possible(capacity, capacity)) {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    let wholes = entry.slices(&(0..capacity));
    let mut buffers = Vec::from_iter(wholes.iter().map(|all| vec![0; all.heads * all.bytes.end]));
    for block in blocks {
        // The last block may go on beyond `len`.
        let wanted = entry.slices(&(block.positions.start..block.positions.end.min(len)));
        let slices = entry.slices(&block.positions).into_iter().zip(wanted);
        folder.read(&block.name, block.bytes, |payload| {
            for ((slice, wanted), buffer) in slices.zip(&mut buffers) {
                let head_bytes = buffer.len() / slice.heads;
                let beyond = (slice.bytes.len() - wanted.bytes.len()) as u64;
                for head in buffer.chunks_exact_mut(head_bytes) {
                    payload.read_exact(&mut head[wanted.bytes.clone()])?;
                    io::copy(&mut (&mut *payload).take(beyond), &mut io::sink())?;
                }
            }
            Ok(())
        })?;
    }
    let mut buffers = buffers.into_iter();
    let layer = |shape: &LayerShape| {
        let tensors = shape.tensors(capacity).into_iter().zip(&mut buffers);
        tensors.map(|(tensor, bytes)| array(&tensor, &bytes)).collect()
    };
    Ok(RawLayers {
        arrays: entry.history.iter().map(layer).collect(),
        shapes: entry.history.clone(),
    })
}

fn read_checkpoint(
    folder: &Folder,
    checkpoint: &Checkpoint,
    part: &Part,
) -> io::Result<RawSnapshot> {
    let Checkpoint { earliest, len, ref layers } = *checkpoint;
    let mut bytes = Vec::new();
    let arrays = folder.read(&part.name, part.bytes, |payload| {
        let mut next = |tensor: &TensorShape| {
            bytes.resize(tensor.bytes() as usize, 0);
            payload.read_exact(&mut bytes).map(|()| array(tensor, &bytes))
        };
        layers.iter().map(|layer| layer.tensors(len).iter().map(&mut next).collect()).collect()
    })?;
    Ok(RawSnapshot { earliest, len, layers: RawLayers { shapes: layers.clone(), arrays } })
}

/// This only allocates and copies, which any thread may do.
fn array(tensor: &TensorShape, bytes: &[u8]) -> Array {
    Array::from_slice(bytes, &tensor.byte_dims())
}

fn check_size(folder: &Folder, part: &Part) -> io::Result<()> {
    if folder.look_at(&part.name).is_some_and(|file| file.bytes == part.bytes) {
        return Ok(());
    }
    Err(damaged("it has the wrong size"))
}
