//! Attention a block of keys at a time, so that the scores of a long context never exist at once.

#![allow(unsafe_code)]

mod block;
mod indexer;
mod panels;

use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::{Array, Dtype};

use self::block::{Biases, Entries, KEYS_PER_BLOCK, Queries, Seen, hull, record_len};
use crate::buffer::{Buffer, Rows};
use crate::convert::round_to_pairs;
use crate::graph::{are_floats, require};
use crate::lanes::Scalar;
use crate::packed::Packed;
use crate::panel::Scratch;
use crate::pool::{self, SharedOutput};
use crate::tile::{DEPTH, Products, ROWS, STRIDE};
use crate::{Cpu, Mode, Result, Weight};

const QUERIES_PER_TASK: usize = 16 * ROWS;
/// Up to this many queries for a key head, threads divide the keys among them, not the queries.
const FEW_QUERIES: usize = 4 * ROWS;

/// The keys that each query sees.
#[derive(Clone, Copy)]
pub enum Visible<'a> {
    /// A range for each query, the same in every batch row, and the position of the first key within its
    /// sequence.
    Ranges(&'a [Range<i32>], usize),
    /// `[B, L, K]` in `i32`: the keys of each query. Numbers that name no key are passed over.
    Chosen(&'a Array),
}

/// How queries and keys become weights.
#[derive(Clone, Copy)]
pub struct Scoring {
    /// The factor on each score.
    pub scale: f32,
    /// The limit that scores approach.
    pub soft_cap: Option<f32>,
    /// Whether queries and weights may be rounded to `bf16`, for keys and values of that type on a
    /// processor that has it.
    pub may_use_bf16: bool,
}

struct AttentionParams {
    scoring: Scoring,
    /// The places among the inputs of the sinks, the biases by distance and by age, and the chosen keys.
    optional: [Option<usize>; 4],
    visible: Vec<Range<usize>>,
    origin: usize,
    /// The bits and the group size of a quantised KV cache.
    packing: Option<(usize, usize)>,
    cpu: Cpu,
}

impl Cpu {
    /// Attends `[B, H, L, D]` queries to `[B, Hk, S, D]` keys and `[B, Hk, S, Dv]` values, and
    /// returns `[B, L, H · Dv]`. Keys and values may both be quantised, in the same way.
    /// `sinks`, `[H]`, are scores that have no value. `biases`, `[H, 2R + 1]`, are added to the scores of
    /// the keys from `R` places before a query's to `R` after it. `by_age`, `[B, H, L, E]`, are added to those
    /// of a query's last key and of the keys before that, with the last for all that remain.
    pub fn attention(
        self,
        queries: &Array,
        seen: [Weight; 2],
        scoring: Scoring,
        [sinks, biases, by_age]: [Option<&Array>; 3],
        visible: Visible,
    ) -> Result<Array> {
        let (visible, origin, chosen) = match visible {
            Visible::Ranges(ranges, origin) => (ranges, origin, None),
            Visible::Chosen(chosen) => (&[][..], 0, Some(chosen)),
        };
        let mut inputs = vec![queries];
        inputs.extend(seen.iter().flat_map(Weight::arrays));
        let optional = [sinks, biases, by_age, chosen].map(|optional| {
            inputs.push(optional?);
            Some(inputs.len() - 1)
        });
        let [packing, value_packing] = seen.map(|seen| {
            seen.packing.map(|packing| (packing.bits as usize, packing.group as usize))
        });
        let [keys, values] = seen;
        let value_width = match (queries.shape(), keys.values.shape(), values.values.shape()) {
            (
                &[batch, heads, length, width],
                &[same, key_heads @ (1..), key_count, _],
                &[ref leading @ .., stored],
            ) => {
                let value_width = if packing.is_some() { width } else { stored };
                let fits = same == batch
                    && leading == [batch, key_heads, key_count]
                    && heads % key_heads == 0
                    && sinks.is_none_or(|sinks| sinks.shape() == [heads] && are_floats(&[sinks]))
                    && biases.is_none_or(|biases| {
                        let spans_all = matches!(*biases.shape(), [rows, span] if rows == heads && span % 2 == 1 && span / 2 + 1 >= length.max(key_count));
                        spans_all && are_floats(&[biases])
                    })
                    && packing == value_packing
                    && seen
                        .iter()
                        .flat_map(|seen| seen.packing)
                        .all(|packing| packing.mode == Mode::Affine)
                    && keys.inputs() == Some(width)
                    && values.inputs() == Some(value_width)
                    && by_age.is_none_or(|biases| {
                        biases.ndim() == 4 && biases.shape()[..3] == [batch, heads, length] && are_floats(&[biases])
                    })
                    && chosen.map_or(visible.len() == length as usize, |chosen| {
                        chosen.ndim() == 3 && chosen.shape()[..2] == [batch, length] && chosen.dtype() == Dtype::Int32
                    })
                    && visible.iter().all(|keys| {
                        0 <= keys.start && keys.start < keys.end && keys.end <= key_count
                    });
                fits.then_some(value_width)
            }
            _ => None,
        };
        require(c"Attention", value_width.is_some() && are_floats(&[queries]), &inputs)?;
        let visible = visible.iter().map(|keys| keys.start as usize..keys.end as usize).collect();
        let shape = [queries.dim(0), queries.dim(2), queries.dim(1) * value_width.unwrap_or(0)];
        self.launch(
            c"Attention",
            kernel,
            AttentionParams { scoring, optional, visible, origin, packing, cpu: self },
            &inputs,
            &shape,
        )
    }
}

thread_local!(static SCRATCH: RefCell<[Scratch; 3]> = RefCell::default());

/// The query heads that share a key head are computed together. A row is one such head at one position.
struct Problem<'a> {
    params: &'a AttentionParams,
    queries: Rows<'a>,
    seen: Seen<'a>,
    sinks: Option<&'a [f32]>,
    key_heads: usize,
    sharing: usize,
    /// The number of positions.
    length: usize,
    /// The keys that each row sees, unless they are chosen.
    visible: Vec<Range<usize>>,
    output: SharedOutput<'a, f32>,
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(params: &AttentionParams, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let [batch, heads, length, width] = inputs[0].dims();
    let [_, key_heads, key_count, _] = inputs[1].dims();
    let value_width = outputs[0].len() / (batch * heads * length);
    let [keys, values] = [0, 1].map(|side| match params.packing {
        None => Entries::Floats(inputs[1 + side].byte_rows(), inputs[1 + side].scalar()),
        Some((bits, group)) => Entries::Packed(
            Packed::new(&inputs[1 + 3 * side..], bits, group),
            [batch, key_heads, key_count, width],
        ),
    });
    let [sinks, by_distance, by_age, chosen] = params.optional.map(|at| Some(&inputs[at?]));
    let [sinks, table] = [sinks, by_distance.or(by_age)].map(|input| input.map(Buffer::dense_f32));
    let sharing = heads / key_heads;
    let visible = params.visible.iter().flat_map(|keys| std::iter::repeat_n(keys.clone(), sharing));
    let Scoring { soft_cap, may_use_bf16, .. } = params.scoring;
    let is_bf16 = |entries: &Entries| matches!(entries, Entries::Floats(rows, Scalar::Bf16) if rows.is_in_words());
    let in_pairs = may_use_bf16 && params.cpu.has_bf16() && is_bf16(&keys) && is_bf16(&values);
    let products = if in_pairs { Products::Pairs } else { Products::Single };
    let biases = table.as_deref().zip(by_distance.or(by_age)).map(|(table, input)| {
        let by_query = by_distance.is_none().then_some([heads, length]);
        Biases { table, span: input.width(), sharing, by_query }
    });
    let problem = Problem {
        params,
        queries: inputs[0].rows(),
        seen: Seen {
            keys,
            values,
            width,
            value_width,
            soft_cap,
            biases,
            products,
            cpu: params.cpu,
        },
        sinks: sinks.as_deref(),
        key_heads,
        sharing,
        length,
        visible: visible.collect(),
        output: SharedOutput::new(outputs[0]),
    };
    if let Some(chosen) = chosen {
        problem.share_chosen(batch * key_heads, &chosen.dense(), key_count);
    } else if problem.visible.len() <= FEW_QUERIES {
        problem.share_keys(batch * key_heads);
    } else {
        problem.share_queries(batch * key_heads);
    }
}

/// Each `group` is a sequence and a key head.
impl Problem<'_> {
    #[target_feature(enable = "avx2,fma,f16c")]
    fn share_queries(&self, groups: usize) {
        let all = self.visible.len();
        let rows_per_task = QUERIES_PER_TASK.min((groups * all).div_ceil(pool::threads()));
        let tasks_per_group = all.div_ceil(rows_per_task);
        pool::for_each(groups * tasks_per_group, |task| {
            let group = task / tasks_per_group;
            // Late queries see the most keys. Starting with them evens out the threads' finish.
            let first = (tasks_per_group - 1 - task % tasks_per_group) * rows_per_task;
            let rows = first..all.min(first + rows_per_task);
            self.attend(group, rows.clone(), &self.visible[rows], None);
        });
    }

    /// Each position has its own `chosen` keys, so only the heads of one position share a task.
    #[target_feature(enable = "avx2,fma,f16c")]
    fn share_chosen(&self, groups: usize, chosen: &[i32], key_count: usize) {
        let Self { sharing, length, key_heads, .. } = *self;
        let each = chosen.len() / (groups / key_heads * length);
        let rows_per_task = sharing.min((groups * length * sharing).div_ceil(pool::threads()));
        let parts = sharing.div_ceil(rows_per_task);
        pool::for_each(groups * length * parts, |task| {
            let (group, position) = (task / parts / length, task / parts % length);
            let keys = chosen[(group / key_heads * length + position) * each..][..each].iter();
            let keys = Vec::from_iter(keys.map(|&key| key as usize).filter(|&key| key < key_count));
            let first = position * sharing + task % parts * rows_per_task;
            let rows = first..((position + 1) * sharing).min(first + rows_per_task);
            self.attend(group, rows.clone(), &vec![0..keys.len(); rows.len()], Some(&keys));
        });
    }

    /// Computes `rows` of `group`, which no other task does.
    #[target_feature(enable = "avx2,fma,f16c")]
    fn attend(
        &self,
        group: usize,
        rows: Range<usize>,
        visible: &[Range<usize>],
        chosen: Option<&[usize]>,
    ) {
        let record_len = record_len(self.seen.value_width);
        SCRATCH.with_borrow_mut(|[scaled, records, working]| {
            let queries = Queries { chosen, ..self.queries(group, rows.clone(), visible, scaled) };
            let records = records.take(rows.len() * record_len);
            for (row, record) in rows.clone().zip(records.chunks_exact_mut(record_len)) {
                block::clear(record, self.sink(group, row));
            }
            for keys in self.blocks(hull(visible)) {
                self.seen.attend(&queries, keys, working, |row, record| {
                    block::merge(&mut records[row * record_len..][..record_len], record);
                });
            }
            for (row, record) in rows.zip(records.chunks_exact(record_len)) {
                // SAFETY: each row of each group belongs to one task.
                block::finish(record, unsafe { self.output.part(self.place(group, row)) });
            }
        });
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn share_keys(&self, groups: usize) {
        let (rows, record_len) = (self.visible.len(), record_len(self.seen.value_width));
        let blocks = self.blocks(hull(&self.visible));
        let mut by_block = vec![0.0; groups * blocks.len() * rows * record_len];
        let cost = blocks[0].len() * self.seen.width * rows;
        pool::for_each_costly_row(&mut by_block, rows * record_len, cost, |task, records| {
            SCRATCH.with_borrow_mut(|[scaled, _, working]| {
                let queries = self.queries(task / blocks.len(), 0..rows, &self.visible, scaled);
                self.seen.attend(
                    &queries,
                    blocks[task % blocks.len()].clone(),
                    working,
                    |row, record| {
                        records[row * record_len..][..record_len].copy_from_slice(record);
                    },
                );
            });
        });
        let mut record = vec![0.0; record_len];
        for (group, by_block) in by_block.chunks_exact(blocks.len() * rows * record_len).enumerate()
        {
            for row in 0..rows {
                block::clear(&mut record, self.sink(group, row));
                for records in by_block.chunks_exact(rows * record_len) {
                    block::merge(&mut record, &records[row * record_len..][..record_len]);
                }
                // SAFETY: no other part is alive.
                block::finish(&record, unsafe { self.output.part(self.place(group, row)) });
            }
        }
    }

    /// `keys`, cut wherever a block of the sequence starts.
    fn blocks(&self, keys: Range<usize>) -> Vec<Range<usize>> {
        let mut blocks = Vec::new();
        let mut start = keys.start;
        while start < keys.end {
            let room = KEYS_PER_BLOCK - (self.params.origin + start) % KEYS_PER_BLOCK;
            blocks.push(start..keys.end.min(start + room));
            start += room;
        }
        blocks
    }

    #[inline(always)]
    fn queries<'a>(
        &'a self,
        group: usize,
        rows: Range<usize>,
        visible: &'a [Range<usize>],
        room: &'a mut Scratch,
    ) -> Queries<'a> {
        let Seen { width, products, cpu, .. } = self.seen;
        let (scale, depth) = (self.params.scoring.scale, DEPTH * products.per_word());
        let scaled = room.take(width.div_ceil(depth) * rows.len() * STRIDE);
        for (index, row) in rows.clone().enumerate() {
            let query = &self.queries.from(&self.index(group, row))[..width];
            for (slice, query) in query.chunks(depth).enumerate() {
                let out = &mut scaled[(slice * rows.len() + index) * STRIDE..];
                let scale = |out: &mut [f32]| {
                    out.iter_mut().zip(query).for_each(|(out, query)| *out = query * scale);
                };
                match products {
                    Products::Single => scale(out),
                    Products::Pairs => {
                        let floats = &mut [0.0; 2 * DEPTH][..query.len()];
                        scale(floats);
                        round_to_pairs(cpu, floats, out);
                    }
                }
            }
        }
        let head = [group / self.key_heads, group % self.key_heads];
        Queries { values: scaled, first_row: rows.start, visible, head, chosen: None }
    }

    /// The sequence, head and position of a row.
    fn index(&self, group: usize, row: usize) -> [usize; 3] {
        let head = group % self.key_heads * self.sharing + row % self.sharing;
        [group / self.key_heads, head, row / self.sharing]
    }

    fn sink(&self, group: usize, row: usize) -> Option<f32> {
        Some(self.sinks?[self.index(group, row)[1]])
    }

    /// Where a row's result goes.
    fn place(&self, group: usize, row: usize) -> Range<usize> {
        let [sequence, head, position] = self.index(group, row);
        let token = sequence * self.length + position;
        let start = (token * self.key_heads * self.sharing + head) * self.seen.value_width;
        start..start + self.seen.value_width
    }
}
