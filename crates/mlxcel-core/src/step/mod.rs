//! A forward pass as a model's layers see it: a [`Batch`], and the cache that it advances.

mod batch;
mod cells;
mod cross_kv;
mod readers;
mod recurrence;
mod slab;
mod span;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

pub use self::batch::Batch;
pub(crate) use self::batch::{ImageFeatures, RowPositions, Segment};
use self::cells::Cells;
pub use self::cross_kv::CrossKv;
pub(crate) use self::readers::Readers;
use self::recurrence::NoRecurrence;
pub(crate) use self::recurrence::Recurrence;
use self::slab::SlabPass;
pub use self::span::ImageSight;
use self::span::{Attend, Span};
pub(crate) use self::span::{Reach, View};
use crate::backend::ops::{cast, join, narrow, select_rows};
use crate::backend::{AttentionOptions, Kernels, Matrix, MlxKernels, Positions, ffi};
use crate::cache::{AttentionPattern, Cache, SequenceId, State, StateSize, TIME, separate_stacks};
use crate::lora::LoraRows;
use crate::{Error, Result};

/// One forward pass, as a model's layers see it.
///
/// The tokens of its sequences are packed along axis 1. Norms and linear layers run over all of them
/// at once. A layer with state asks the step for each sequence's own.
pub struct Step<'a> {
    batch: Cow<'a, Batch>,
    /// One for each segment of the batch.
    spans: Vec<Span<'a>>,
    /// By length class.
    slabs: BTreeMap<usize, SlabPass<'a>>,
    /// For each layer, `[B, L, _]`: an input that the decoder has computed before its first layer.
    pub(crate) layer_inputs: Vec<Array>,
    /// What the last indexer has chosen, for the layers that share its choice.
    pub(crate) chosen_keys: Option<Array>,
    /// The queries of each cross-attention layer so far, if the batch asks for them.
    pub(crate) cross_queries: Vec<Array>,
    /// The index of the running layer, which is also the index of its state.
    layer: usize,
    rows: Rows,
}

/// The rows that the running layer works on.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Rows {
    All,
    /// The layer is the last that writes state, so it takes every row and yields the wanted ones.
    Narrowing,
    Wanted,
}

/// The rows that a layer takes, or the rows that it yields.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Input,
    Output,
}

impl Cache {
    /// Starts a forward pass over `ids`, `[B, L]`, and their `embeddings`, `[B, L, D]`. Only the rows
    /// in `wanted` will be read. The sequence advances by `L`.
    pub fn step_with_ids(
        &mut self,
        id: SequenceId,
        ids: &Array,
        embeddings: &Array,
        wanted: Range<usize>,
    ) -> Result<Step<'_>> {
        if embeddings.ndim() != 3 || embeddings.shape()[..2] != *ids.shape() {
            return Err(Error::input(format!(
                "embeddings of shape {:?} do not match ids of shape {:?}",
                embeddings.shape(),
                ids.shape()
            )));
        }
        let adapter = self.get(id).and_then(|sequence| sequence.content.adapter);
        Step::new(Cow::Owned(Batch::single(self, id, ids, wanted, adapter)?), self)
    }
}

impl<'a> Step<'a> {
    /// Advances each sequence of `cache` by its segment of `batch`.
    pub(crate) fn new(batch: Cow<'a, Batch>, cache: &'a mut Cache) -> Result<Self> {
        batch.check_continues(cache)?;
        let ids = Vec::from_iter(batch.segments.iter().map(|segment| segment.id));
        separate_stacks(cache, &ids)?;
        for id in ids {
            cache.sequence(id).batch_size = batch.size();
        }
        let mut sequences: HashMap<_, _> = cache.sequences.iter_mut().collect();
        let mut spans: Vec<Span> = Vec::new();
        for segment in &batch.segments {
            let sequence = sequences.remove(&segment.id).expect("a batch names a sequence once");
            segment.identify(sequence);
            sequence.len += segment.length;
            spans.push(Span::after(spans.last(), segment, sequence));
        }
        let slabs = cache.slabs.iter_mut().map(|(&class, slab)| (class, SlabPass::new(slab)));
        let slabs = slabs.collect();
        Ok(Self {
            batch,
            spans,
            slabs,
            layer_inputs: Vec::new(),
            chosen_keys: None,
            cross_queries: Vec::new(),
            layer: 0,
            rows: Rows::All,
        })
    }

    /// The position of each packed row within its own sequence, as `[L]` integers.
    pub fn positions(&self) -> Array {
        Array::from_slice(&self.batch.positions[0].in_sequence.values, &[self.row_count()])
    }

    /// The id of each packed row, `[B, L]`, for a family that looks tokens up in its layers.
    pub fn token_ids(&self) -> Result<&Array> {
        self.batch.ids()
    }

    /// Causal attention for a family that has its own layers. It appends `keys` and `values`,
    /// `[B, Hk, L, D]`, to each sequence's KV cache for `layer`, and attends `queries`,
    /// `[B, H, L, D]`, to that cache with MLX's operations. The result is `[B, L, H · D]`.
    pub fn attend(
        &mut self,
        layer: usize,
        [queries, keys, values]: [&Array; 3],
        scale: f32,
    ) -> Result<Array> {
        let rows = self.row_count();
        if let Some(odd) =
            [queries, keys, values].iter().find(|x| x.ndim() != 4 || x.dim(2) != rows)
        {
            return Err(Error::input(format!(
                "attention takes [batch, heads, {rows}, width], not {:?}",
                odd.shape()
            )));
        }
        (self.layer, self.rows) = (layer, Rows::All);
        self.append_kv(
            &[keys.clone(), values.clone()],
            AttentionPattern::Causal,
            &MlxKernels::DEFAULT,
        )?;
        self.attend_to(View::default(), queries, &|queries, seen, visible| {
            let seen = [0, 1].map(|side| Matrix::dense(seen[side].clone()));
            MlxKernels::DEFAULT.attention(queries, &seen, &AttentionOptions::scaled(scale), visible)
        })
    }
}

/// What the batch says about the rows.
impl Step<'_> {
    pub(crate) fn segments(&self) -> &[Segment] {
        &self.batch.segments
    }

    pub(crate) fn row_count(&self) -> i32 {
        self.batch.positions[0].in_sequence.values.len() as i32
    }

    /// The adapter of each row, which every linear layer takes.
    pub fn lora(&self) -> LoraRows {
        self.batch.lora.clone()
    }

    pub(crate) fn positions_of(&self, side: Side) -> &Positions {
        &self.rows_of(side).in_sequence
    }

    pub(crate) fn rows_of(&self, side: Side) -> &RowPositions {
        &self.batch.positions[usize::from(self.is_narrowed(side))]
    }

    /// The first token of each pool of `size` tokens that the step finishes.
    pub(crate) fn finished_pools(&self, size: i32) -> RowPositions {
        let size = size as usize;
        RowPositions::new(self.segments(), |segment| {
            let Range { start, end } = segment.positions();
            (start / size..end / size).map(move |pool| pool * size)
        })
    }

    /// [`Self::token_ids`], with `filler` in the rows that an image fills.
    pub(crate) fn text_ids(&self, filler: u32) -> Result<Array> {
        let ids = self.token_ids()?;
        let mut is_image = Vec::new();
        for segment in self.segments() {
            let is_filled = |at| segment.images.iter().any(|image| image.positions.contains(&at));
            is_image.extend(segment.positions().map(is_filled));
        }
        if !is_image.contains(&true) {
            return Ok(ids.clone());
        }
        let is_image = Array::from_slice(&is_image, &[is_image.len() as i32]);
        Ok(ops::select(is_image, Array::from_slice(&[filler], &[]), cast(ids, Dtype::Uint32)?)?)
    }
}

/// Narrowing: after the last layer that writes state, only the wanted rows are computed.
impl Step<'_> {
    /// Announces a layer, and whether it is the last that writes state.
    pub(crate) fn enter(&mut self, layer: usize, writes_last: bool) {
        let [all, wanted] = self.batch.positions.each_ref().map(|rows| &rows.in_sequence.values);
        self.rows = match self.rows {
            Rows::Narrowing | Rows::Wanted if layer > self.layer => Rows::Wanted,
            _ if writes_last && wanted.len() < all.len() => Rows::Narrowing,
            _ => Rows::All,
        };
        self.layer = layer;
    }

    /// Whether the running layer yields fewer rows than it takes.
    pub(crate) fn is_narrowing(&self) -> bool {
        self.rows == Rows::Narrowing
    }

    fn is_narrowed(&self, side: Side) -> bool {
        match side {
            Side::Input => self.rows == Rows::Wanted,
            Side::Output => self.rows != Rows::All,
        }
    }

    /// The wanted rows of `x`, `[B, L, W]`, which has every row.
    pub(crate) fn wanted_rows(&self, x: &Array) -> Result<Array> {
        select_rows(x, 1, &Vec::from_iter(self.spans.iter().flat_map(Span::wanted_inputs)))
    }

    /// The rows that the running layer must yield, out of an `x` that has the rows that it takes.
    pub(crate) fn output_rows(&self, x: &Array) -> Result<Array> {
        if self.is_narrowing() { self.wanted_rows(x) } else { Ok(x.clone()) }
    }

    /// The rows that the running layer must yield, out of an `x` that has every row of the batch.
    pub(crate) fn yielded_rows(&self, x: &Array) -> Result<Array> {
        if self.is_narrowed(Side::Output) { self.wanted_rows(x) } else { Ok(x.clone()) }
    }

    /// Runs `work` as if the running layer had to yield every row that it takes.
    pub(crate) fn for_every_row<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let rows = self.rows;
        if self.is_narrowing() {
            self.rows = Rows::All;
        }
        let result = work(self);
        self.rows = rows;
        result
    }

    /// The fewest rows that the running layer yields for any sequence.
    pub(crate) fn fewest_outputs(&self) -> usize {
        let is_narrowed = self.is_narrowed(Side::Output);
        self.spans.iter().map(|span| span.outputs(is_narrowed).0.len()).min().unwrap_or(0)
    }
}

/// The running layer's state.
impl Step<'_> {
    /// Runs `work` on the running layer's states from the one with this index on.
    pub(crate) fn at_state<T>(&mut self, index: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        self.layer += index;
        let result = work(self);
        self.layer -= index;
        result
    }

    /// Appends `entries`, each `[B, Hk, L, D]`, to the running layer's KV cache of each sequence.
    pub(crate) fn append_kv(
        &mut self,
        entries: &[Array],
        pattern: AttentionPattern,
        kernels: &dyn Kernels,
    ) -> Result<()> {
        for spans in self.spans.chunk_by_mut(Span::shares_a_slab_with) {
            match spans[0].class().and_then(|class| self.slabs.get_mut(&class)) {
                Some(slab) => slab.append_kv(self.layer, spans, entries)?,
                None => spans[0].append_kv(self.layer, entries, pattern, kernels)?,
            }
        }
        Ok(())
    }

    /// Appends `entries`, each `[B, 1, N, D]`, for the [pools](Self::finished_pools) of `size` tokens that
    /// the step finishes. There are none if it finishes none. `blank` is an entry of zeros.
    pub(crate) fn append_pools(
        &mut self,
        [entries, blank]: [&[Array]; 2],
        size: i32,
        kernels: &dyn Kernels,
    ) -> Result<()> {
        let mut rows = 0..0;
        for spans in self.spans.chunk_by_mut(Span::shares_a_slab_with) {
            let count: usize = spans.iter().map(|span| span.finished_pools(size).len()).sum();
            rows = rows.end..rows.end + count as i32;
            let own =
                entries.iter().filter(|_| count > 0).map(|all| narrow(all, TIME, rows.clone()));
            let own = own.collect::<Result<Vec<_>>>()?;
            match spans[0].class().and_then(|class| self.slabs.get_mut(&class)) {
                Some(slab) => slab.append_pools(self.layer, spans, &own, size)?,
                None => spans[0].append_pools(self.layer, [&own, blank], size, kernels)?,
            }
        }
        Ok(())
    }

    /// For each pool of `size` tokens that the step finishes, the running layer's last `count` entries up
    /// to that pool's end: `[B, pools · count, D]`. The first token stands in for any before it. The cache
    /// must have one buffer with one head, and some pool must finish.
    pub(crate) fn entries_of_pools(&self, size: i32, count: i32) -> Result<Array> {
        let tokens = |span: &Span| {
            let ends = span.finished_pools(size).map(move |pool| (pool + 1) * size);
            ends.flat_map(move |end| end - count..end).map(|position| position.max(0))
        };
        let mut parts = Vec::new();
        for spans in self.spans.chunk_by(Span::shares_a_slab_with) {
            let kv = spans[0].kv(self.layer)?;
            let (buffer, rows) = match spans[0].class().and_then(|class| self.slabs.get(&class)) {
                Some(slab) => {
                    let buffer = &slab.arrays_of(self.layer)[0];
                    let ring = buffer.dim(TIME);
                    let rows = spans.iter().flat_map(|span| {
                        tokens(span).map(move |at| span.slot() * ring + at % ring)
                    });
                    (buffer.reshape(&[1, -1, buffer.dim(3)])?, Vec::from_iter(rows))
                }
                None => (
                    kv.buffers[0].flatten(1, 2)?,
                    Vec::from_iter(tokens(&spans[0]).map(|at| at - kv.start)),
                ),
            };
            if !rows.is_empty() {
                parts.push(select_rows(&buffer, 1, &rows)?);
            }
        }
        join(&parts, 1)
    }

    /// `x`, which now waits for the running layer's KV caches with these indices. Writes that nothing reads
    /// would otherwise never be computed, and their graphs would pile up.
    pub(crate) fn after_writing(&mut self, x: &Array, states: Range<usize>) -> Result<Array> {
        let buffers = states.map(|state| self.at_state(state, |step| step.kv_buffers()));
        ffi::depends(x, &buffers.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Calls `read` for each group of sequences whose caches lie together. It returns a result for each
    /// cell, `[slots, depth, W]`, and those become the rows to yield.
    pub(crate) fn read_caches(&self, read: impl Fn(&Readers) -> Result<Array>) -> Result<Array> {
        let of_group = |spans: &[Span]| {
            let cells = Cells::new(spans, self.is_narrowed(Side::Output));
            let slab = spans[0].class().and_then(|class| self.slabs.get(&class));
            let readers = Readers { cells, first: &spans[0], slab, layer: self.layer };
            readers.cells.packed(&read(&readers)?)
        };
        join(
            &self
                .spans
                .chunk_by(Span::shares_a_slab_with)
                .map(of_group)
                .collect::<Result<Vec<_>>>()?,
            1,
        )
    }

    /// The buffers that [`Self::append_kv`] has written for the running layer.
    pub(crate) fn kv_buffers(&self) -> Result<Vec<Array>> {
        let mut buffers = Vec::new();
        for spans in self.spans.chunk_by(Span::shares_a_slab_with) {
            buffers.extend_from_slice(
                match spans[0].class().and_then(|class| self.slabs.get(&class)) {
                    Some(slab) => slab.arrays_of(self.layer),
                    None => &spans[0].kv(self.layer)?.buffers,
                },
            );
        }
        Ok(buffers)
    }

    /// Attends `queries`, which are the rows to yield, to what `view` shows of each KV cache.
    pub(crate) fn attend_to(
        &mut self,
        view: View,
        queries: &Array,
        attend: Attend,
    ) -> Result<Array> {
        let layer = view.source.unwrap_or(self.layer);
        let is_narrowed = self.is_narrowed(Side::Output);
        let mut outputs = Vec::new();
        for spans in self.spans.chunk_by(Span::shares_a_slab_with) {
            outputs.push(match spans[0].class().and_then(|class| self.slabs.get_mut(&class)) {
                Some(slab) => slab.attend(layer, spans, view, is_narrowed, queries, attend)?,
                None => spans[0].attend(layer, view, is_narrowed, queries, attend)?,
            });
        }
        join(&outputs, 1)
    }

    /// Attends each sequence's `queries`, which are the rows to yield, to its [`CrossKv`].
    pub(crate) fn attend_across(
        &mut self,
        queries: &Array,
        attend: impl Fn(&Array, &CrossKv) -> Result<Array>,
    ) -> Result<Array> {
        if self.batch.cross_kvs.len() != self.spans.len() {
            return Err(Error::input("this model decodes only the output of its encoder"));
        }
        if self.batch.returns_cross_queries {
            self.cross_queries.push(queries.clone());
        }
        let is_narrowed = self.is_narrowed(Side::Output);
        let outputs = self.spans.iter().zip(&self.batch.cross_kvs).map(|(span, cross_kv)| {
            attend(&narrow(queries, TIME, span.outputs(is_narrowed).1)?, cross_kv)
        });
        join(&outputs.collect::<Result<Vec<_>>>()?, 1)
    }

    /// Runs a recurrent layer over the packed `inputs`, and returns the rows to yield.
    pub(crate) fn recur(&mut self, layer: &dyn Recurrence, inputs: &[Array]) -> Result<Array> {
        let stacks = self.spans.chunk_by_mut(|a, b| a.rows.len() == b.rows.len());
        let outputs = stacks.map(|spans| recurrence::advance(spans, self.layer, layer, inputs));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        self.output_rows(&join(&outputs, 1)?)
    }

    /// For each row, whether its whole sequence is longer than `limit`, where LongRoPE changes
    /// its table.
    pub(crate) fn rows_longer_than(&mut self, limit: usize, side: Side) -> Result<Vec<bool>> {
        let is_narrowed = self.is_narrowed(side);
        let mut rows = Vec::new();
        for span in &mut self.spans {
            let is_long = span.sequence.len.max(span.sequence.expected_len) > limit;
            if span.positions.start > 0 && is_long != span.sequence.long_rope {
                return Err(Error::input(format!(
                    "the sequence crossed {limit} tokens, where LongRoPE changes its table; prefill it \
                     again after `Cache::expect_len`"
                )));
            }
            span.sequence.long_rope = is_long;
            rows.extend(span.outputs(is_narrowed).0.map(|_| is_long));
        }
        Ok(rows)
    }

    /// Advances a stand-in for state of `size` that another host keeps.
    ///
    /// A stand-in holds one value a token, and counts as the whole `size`. So every host agrees on
    /// the lengths that a sequence can go back to, and the first host can plan for the whole model.
    pub(crate) fn stand_in(&mut self, size: &StateSize) -> Result<()> {
        let rows = self.row_count();
        let zeros = |shape: &[i32]| Array::from_slice(&vec![0.0_f32; rows as usize], shape);
        if size.is_recurrent() {
            self.recur(&NoRecurrence, &[zeros(&[1, rows, 1])])?;
        } else {
            let pattern = match size.pattern {
                AttentionPattern::Pooled(_) => AttentionPattern::Causal,
                pattern => pattern,
            };
            self.append_kv(&[zeros(&[1, 1, rows, 1])], pattern, &MlxKernels::DEFAULT)?;
        }
        if let Some(limit) = size.rope_switch {
            self.rows_longer_than(limit, Side::Input)?;
        }
        for span in &mut self.spans {
            match span.sequence.state(self.layer) {
                State::Kv(kv) => kv.bytes_per_token = size.bytes_per_token,
                State::Recurrent(recurrent) => recurrent.bytes_elsewhere = Some(size.fixed_bytes),
                State::Empty => {}
            }
        }
        Ok(())
    }

    /// All the state that the step may have written.
    pub(crate) fn state_arrays(&self) -> impl Iterator<Item = &Array> {
        let of_sequences = self.spans.iter().flat_map(|span| span.sequence.arrays());
        of_sequences.chain(self.slabs.values().flat_map(SlabPass::arrays))
    }
}
