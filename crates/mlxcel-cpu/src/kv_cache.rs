//! Writes to the buffers of a KV cache, each `[B, H, capacity, D]` in any type.
//!
//! The nodes have the names of the operations of MLX that they stand in for. The scheduler tells by
//! those names that a buffer is its cache's alone, so that the next pass may write it in place.

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{Outputs, require};
use crate::{Cpu, Result, pool};

impl Cpu {
    /// `buffers` with their `entries`, each `[B, H, L, D]`, written from token `start` on. The write
    /// is in place for a buffer that nothing else holds when it is evaluated.
    pub fn write_entries(
        self,
        buffers: &[Array],
        entries: &[Array],
        start: i32,
    ) -> Result<Vec<Array>> {
        let inputs = Vec::from_iter(buffers.iter().chain(entries));
        let has_room = |(buffer, entries): (&Array, &Array)| {
            are_alike(buffer, entries) && (0..=buffer.dim(2) - entries.dim(2)).contains(&start)
        };
        let fits = buffers.len() == entries.len() && buffers.iter().zip(entries).all(has_room);
        require(c"SliceUpdate", fits && !buffers.is_empty(), &inputs)?;
        let outputs = Outputs::Overwritten(buffers.len());
        self.add_node(c"SliceUpdate", write, start as usize, &inputs, outputs)
    }

    /// A buffer that holds `parts`, each `[B, H, L, D]`, and then zeros for `room` tokens.
    pub fn join_entries(self, parts: &[Array], room: i32) -> Result<Array> {
        let inputs = Vec::from_iter(parts.iter().filter(|part| part.size() > 0));
        let fits = !inputs.is_empty() && inputs.iter().all(|part| are_alike(inputs[0], part));
        require(c"Concatenate", fits && room >= 0, &inputs)?;
        let mut shape = inputs[0].shape().to_vec();
        shape[2] = inputs.iter().fold(room, |tokens, part| tokens.saturating_add(part.dim(2)));
        let outputs = [(&shape[..], inputs[0].dtype())];
        self.launch_typed(c"Concatenate", join, (), &inputs, outputs).map(|[joined]| joined)
    }
}

/// Whether two arrays differ at most in their number of tokens.
fn are_alike(a: &Array, b: &Array) -> bool {
    let sizes = |x: &Array| <[i32; 4]>::try_from(x.shape()).ok().map(|[b, h, _, d]| [b, h, d]);
    sizes(a).is_some() && sizes(a) == sizes(b) && a.dtype() == b.dtype() && a.item_size() <= 4
}

fn write(&start: &usize, entries: &[Buffer], buffers: &mut [&mut [u8]]) {
    for (entries, buffer) in entries.iter().zip(buffers) {
        place(entries, buffer, start, false);
    }
}

fn join(_: &(), parts: &[Buffer], outputs: &mut [&mut [u8]]) {
    let mut start = 0;
    for (index, part) in parts.iter().enumerate() {
        place(part, outputs[0], start, index + 1 == parts.len());
        start += part.shape()[2];
    }
}

/// Copies `entries` into each head of `buffer` from token `start` on.
fn place(entries: &Buffer, buffer: &mut [u8], start: usize, clears_the_rest: bool) {
    let [batch, heads, tokens, width] = entries.dims();
    let (rows, row_bytes) = (entries.byte_rows(), width * entries.item_size());
    let head_bytes = buffer.len() / (batch * heads);
    pool::for_each_costly_row(buffer, head_bytes, tokens * width, |head, out| {
        let (out, rest) = out[start * row_bytes..].split_at_mut(tokens * row_bytes);
        for (token, out) in out.chunks_exact_mut(row_bytes).enumerate() {
            out.copy_from_slice(&rows.from(&[head / heads, head % heads, token])[..row_bytes]);
        }
        if clears_the_rest {
            rest.fill(0);
        }
    });
}
