//! A sequence's state as plain bytes, which another thread can read or make.

use mlx_rs::{Array, Dtype, transforms};

use super::content::Content;
use super::kv::KvCache;
use super::recurrent::RecurrentState;
use super::sequence::{Sequence, State};
use super::shapes::{LayerShape, TensorShape};
use crate::Result;

/// A sequence's layers, some of which may be left empty.
#[derive(Default)]
pub(crate) struct RawLayers {
    pub shapes: Vec<LayerShape>,
    /// The values of each layer's [`LayerShape::tensors`], as evaluated arrays of bytes. A
    /// KV cache that was loaded from a file has room after its entries.
    pub arrays: Vec<Vec<Array>>,
}

/// The sliding windows and recurrent states, as they were after `len` tokens.
pub(crate) struct RawSnapshot {
    /// The shortest length that these layers can rewind to.
    pub earliest: usize,
    pub len: usize,
    pub layers: RawLayers,
}

pub(crate) struct RawState {
    /// The layers that keep an entry for every token.
    pub kv: RawLayers,
    /// The earliest first. There are none if every layer keeps every token.
    pub snapshots: Vec<RawSnapshot>,
}

impl RawState {
    pub fn bytes(&self) -> u64 {
        let snapshots = self.snapshots.iter().map(|snapshot| &snapshot.layers);
        let arrays = snapshots.chain([&self.kv]).flat_map(|layers| &layers.arrays);
        arrays.flatten().map(|array| array.nbytes() as u64).sum()
    }

    /// Shares the memory of a sequence that has been compacted, and so copies nothing.
    pub fn of(sequence: &Sequence) -> Result<Self> {
        let kv = raw_layers(&sequence.layers, sequence.len, |state| !needs_snapshots(state))?;
        let kept = sequence.snapshots.iter().map(|snapshot| (snapshot.len, &snapshot.layers));
        let mut snapshots = Vec::new();
        for (len, layers) in kept.chain([(sequence.len, &sequence.layers)]) {
            if layers.iter().any(needs_snapshots) {
                let resumes_at = |len: &usize| layers.iter().all(|state| state.resumes_at(*len));
                let earliest = (1..=len).rev().take_while(resumes_at).last().unwrap_or(len);
                let layers = raw_layers(layers, len, needs_snapshots)?;
                snapshots.push(RawSnapshot { earliest, len, layers });
            }
        }
        Ok(Self { kv, snapshots })
    }

    /// The sequence whose tokens are those of `content`. This state must reach that far, and has at
    /// most one snapshot, which can rewind there.
    pub fn into_sequence(self, content: Content) -> Result<Sequence> {
        let len = content.tokens.len();
        let mut sequence = Sequence { len, content, batch_size: 1, ..Sequence::default() };
        fill(&mut sequence, self.kv, len)?;
        for snapshot in self.snapshots {
            fill(&mut sequence, snapshot.layers, snapshot.len)?;
        }
        transforms::eval(sequence.arrays())?;
        Ok(sequence)
    }
}

fn fill(sequence: &mut Sequence, layers: RawLayers, len: usize) -> Result<()> {
    for (layer, (shape, bytes)) in layers.shapes.iter().zip(layers.arrays).enumerate() {
        let mut arrays = Vec::new();
        for (tensor, bytes) in shape.tensors(len).iter().zip(bytes) {
            arrays.push(bytes.view_dtype(tensor.element.dtype())?);
        }
        *sequence.state(layer) = match *shape {
            LayerShape::Empty => continue,
            LayerShape::Kv { pattern, start, .. } => {
                let empty = KvCache::new(pattern, &arrays);
                State::Kv(KvCache { buffers: arrays, start, ..empty })
            }
            LayerShape::Recurrent { len, arrays: ref shapes, .. } => {
                let replay = arrays.split_off(shapes.len());
                let mut recurrent = RecurrentState::unstack(arrays, &[len]).remove(0);
                recurrent.replay = replay;
                State::Recurrent(recurrent)
            }
        };
    }
    Ok(())
}

fn needs_snapshots(state: &State) -> bool {
    match state {
        State::Empty => false,
        State::Kv(kv) => kv.pattern.limit().is_some(),
        State::Recurrent(_) => true,
    }
}

fn raw_layers(layers: &[State], len: usize, is_wanted: fn(&State) -> bool) -> Result<RawLayers> {
    let mut raw = RawLayers::default();
    for state in layers {
        let (shape, arrays) = raw_layer(if is_wanted(state) { state } else { &State::Empty }, len)?;
        let as_bytes = |array: &Array| Ok(array.contiguous()?.view_dtype(Dtype::Uint8)?);
        raw.shapes.push(shape);
        raw.arrays.push(arrays.iter().map(as_bytes).collect::<Result<_>>()?);
    }
    transforms::eval(raw.arrays.iter().flatten())?;
    Ok(raw)
}

fn raw_layer(state: &State, len: usize) -> Result<(LayerShape, Vec<Array>)> {
    let shapes = |arrays: &[Array]| arrays.iter().map(TensorShape::of).collect::<Result<Vec<_>>>();
    Ok(match state {
        State::Empty => (LayerShape::Empty, Vec::new()),
        State::Kv(kv) => {
            let KvCache { pattern, mut start, .. } = *kv;
            if pattern.limit().is_none() {
                // A fixed start, so that blocks of different sequences match.
                start = pattern.first_visible(len as i32);
            }
            let arrays = kv.entries(start..len as i32)?;
            let token = shapes(&arrays)?.iter().map(|shape| shape.with_tokens(1)).collect();
            (LayerShape::Kv { pattern, start, token }, arrays)
        }
        State::Recurrent(recurrent) => {
            let shape = LayerShape::Recurrent {
                len: recurrent.len,
                arrays: shapes(&recurrent.arrays)?,
                replay: shapes(&recurrent.replay)?,
            };
            (shape, state.arrays().cloned().collect())
        }
    })
}
