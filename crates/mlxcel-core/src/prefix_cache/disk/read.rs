//! Finds the longest stored prefix of a prompt, and loads its state.

use std::io::{self, Read};

use mlx_rs::Array;

use super::entry::{Snapshot, StateFile};
use super::file::damaged;
use super::folder::Folder;
use super::index::{Index, StoredEntry};
use super::listing::Names;
use crate::Digest;
use crate::cache::{Content, LayerShape, RawLayers, RawSnapshot, RawState, TensorShape};

/// The model prefills fewer tokens than this about as fast as a file is opened.
const MIN_TOKENS: usize = 12;
/// Roughly how many tokens load from the disk in the time that the model takes to prefill one.
const DISK_SPEEDUP: usize = 32;

/// Whether to load the state of `len` tokens from the disk, if the first `known` are in memory.
pub(crate) fn is_worth_reading(len: usize, known: usize) -> bool {
    len.saturating_sub(known) >= MIN_TOKENS.max(len / DISK_SPEEDUP)
}

/// A search for the longest stored prefix of a prompt.
pub(crate) struct Lookup {
    pub root: Digest,
    pub weights: Option<Digest>,
    pub content: Content,
    /// The most tokens to restore.
    pub limit: usize,
    /// How many of the tokens the prefix cache in memory has.
    pub known: usize,
    /// The number of tokens to allocate for, so that the engine can append without copying the
    /// state.
    pub capacity: usize,
}

/// The result of a [`Lookup`].
#[derive(Default)]
pub(crate) struct Found {
    /// The longest prefix that any entry shares with the prompt, even if its state cannot be
    /// restored there.
    pub shared: usize,
    /// The number of restored tokens, and their state.
    pub state: Option<(usize, RawState)>,
}

impl Lookup {
    pub(super) fn run(&self, index: &Index) -> Found {
        index.folder.catch_up();
        let mut entries = index.entries(&self.root);
        entries.retain(|stored| stored.entry.is_of(self.weights));
        let shared =
            |stored: &StoredEntry| stored.entry.content.shared_len(&self.content, self.limit);
        let mut entries = Vec::from_iter(entries.iter().map(|stored| (stored, shared(stored))));
        let shared = entries.iter().map(|(_, shared)| *shared).max().unwrap_or(0);
        entries.retain(|&(_, shared)| is_worth_reading(shared, self.known));
        let mut unreadable = Names::new();
        loop {
            let exists = |name: &str| {
                !unreadable.contains(name) && index.folder.listing().get(name).is_some()
            };
            let offers = entries.iter().map(|&(stored, shared)| {
                (stored.entry.restorable(&stored.files, exists, shared), stored)
            });
            let best = offers.max_by_key(|((len, _), _)| *len);
            let Some(((len, snapshot), stored)) =
                best.filter(|((len, _), _)| is_worth_reading(*len, self.known))
            else {
                return Found { shared, state: None };
            };
            if let Ok(state) = load_state(&index.folder, stored, len, self.capacity, snapshot) {
                return Found { shared, state: Some((len, state)) };
            }
            if !find_unreadable(&index.folder, stored, &mut unreadable) {
                return Found { shared, state: None };
            }
        }
    }
}

/// Adds every file of `stored` that cannot be read to `unreadable`, and says whether one was new.
fn find_unreadable(folder: &Folder, stored: &StoredEntry, unreadable: &mut Names) -> bool {
    let count = unreadable.len();
    for file in stored.files.all() {
        if !unreadable.contains(&file.name)
            && let Err(error) = folder.read(&file.name, file.bytes, |_| Ok(()))
        {
            folder.discard(&file.name, &error);
            unreadable.insert(file.name.clone());
        }
    }
    unreadable.len() > count
}

fn load_state(
    folder: &Folder,
    stored: &StoredEntry,
    len: usize,
    capacity: usize,
    snapshot: Option<usize>,
) -> io::Result<RawState> {
    let blocks = &stored.files.blocks;
    let blocks = &blocks[..blocks.partition_point(|block| block.positions.start < len)];
    let mut used = Vec::from_iter(blocks);
    used.extend(snapshot.map(|index| &stored.files.snapshots[index]));
    // Checks the sizes that the entry claims before allocating any memory for them.
    used.iter().try_for_each(|file| check_size(folder, file))?;
    folder.touch([stored.name.as_str()].into_iter().chain(used.iter().map(|file| &*file.name)));

    let kv = load_kv(folder, stored, blocks, len, capacity.max(len))?;
    let snapshot = snapshot.map(|index| {
        load_snapshot(folder, &stored.entry.snapshots[index], &stored.files.snapshots[index])
    });
    Ok(RawState { kv, snapshots: Vec::from_iter(snapshot.transpose()?) })
}

fn load_kv(
    folder: &Folder,
    stored: &StoredEntry,
    blocks: &[StateFile],
    len: usize,
    capacity: usize,
) -> io::Result<RawLayers> {
    let entry = &stored.entry;
    if !entry.kv_layers.iter().all(|layer| layer.is_possible(capacity, capacity)) {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    let tensors = entry.kv_layers.iter().flat_map(|layer| layer.tensors(capacity));
    let mut buffers = Vec::from_iter(tensors.map(|tensor| vec![0; tensor.bytes() as usize]));
    for block in blocks {
        // The last block may extend beyond `len`.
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
        arrays: entry.kv_layers.iter().map(layer).collect(),
        shapes: entry.kv_layers.clone(),
    })
}

fn load_snapshot(
    folder: &Folder,
    snapshot: &Snapshot,
    file: &StateFile,
) -> io::Result<RawSnapshot> {
    let Snapshot { earliest, len, ref layers } = *snapshot;
    let mut bytes = Vec::new();
    let arrays = folder.read(&file.name, file.bytes, |payload| {
        let mut next = |tensor: &TensorShape| {
            bytes.resize(tensor.bytes() as usize, 0);
            payload.read_exact(&mut bytes).map(|()| array(tensor, &bytes))
        };
        layers.iter().map(|layer| layer.tensors(len).iter().map(&mut next).collect()).collect()
    })?;
    Ok(RawSnapshot { earliest, len, layers: RawLayers { shapes: layers.clone(), arrays } })
}

/// Making an array only allocates and copies, so any thread may do it.
fn array(tensor: &TensorShape, bytes: &[u8]) -> Array {
    Array::from_slice(bytes, &tensor.byte_dims())
}

fn check_size(folder: &Folder, file: &StateFile) -> io::Result<()> {
    if folder.stat(&file.name).is_some_and(|stamp| stamp.bytes == file.bytes) {
        return Ok(());
    }
    Err(damaged("it has the wrong size"))
}
