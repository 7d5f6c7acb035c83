//! An indexer's scores, and the keys that they choose.

use mlx_rs::{Array, Dtype};

use super::SCRATCH;
use super::block::{Entries, KEYS_PER_BLOCK, Queries};
use super::panels::KeyPanels;
use crate::buffer::Buffer;
use crate::graph::{are_floats, require};
use crate::panel::COLUMNS;
use crate::tile::{Ahead, DEPTH, Products, ROWS, STRIDE};
use crate::{Cpu, Result, pool};

/// How many keys one task scores.
const KEYS_PER_TASK: usize = 4 * KEYS_PER_BLOCK;

struct IndexerParams {
    counts: Vec<usize>,
    cpu: Cpu,
}

impl Cpu {
    /// For queries `[B, H, L, D]` and keys `[B, 1, S, D]`, the `budget` keys with the highest
    /// `Σₕ weightₕ · max(queryₕ · key, 0)`, in their order, as `[B, L, budget]`. Ties go to the earlier key.
    ///
    /// `weights` are `[B, L, H]`, or all 1. Each position chooses from the first of the keys, as many as
    /// `counts` says. If those are too few, −1 fills its row.
    pub fn top_keys(
        self,
        queries: &Array,
        keys: &Array,
        weights: Option<&Array>,
        counts: &[i32],
        budget: i32,
    ) -> Result<Array> {
        let inputs = Vec::from_iter([queries, keys].into_iter().chain(weights));
        let fits = match (queries.shape(), keys.shape()) {
            (&[batch, heads, length, width], &[same, 1, key_count, key_width]) => {
                [same, key_width] == [batch, width]
                    && weights.is_none_or(|weights| weights.shape() == [batch, length, heads])
                    && [length, batch * length].contains(&(counts.len() as i32))
                    && counts.iter().all(|count| (0..=key_count).contains(count))
            }
            _ => false,
        };
        require(c"TopKeys", fits && are_floats(&inputs), &inputs)?;
        let params = IndexerParams {
            counts: counts.iter().map(|&count| count as usize).collect(),
            cpu: self,
        };
        let shape = [queries.dim(0), queries.dim(2), budget];
        let [chosen] =
            self.launch_typed(c"TopKeys", kernel, params, &inputs, [(&shape[..], Dtype::Int32)])?;
        Ok(chosen)
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(
    IndexerParams { counts, cpu }: &IndexerParams,
    inputs: &[Buffer],
    outputs: &mut [&mut [i32]],
) {
    let ([batch, heads, length, width], [_, _, key_count, _]) =
        (inputs[0].dims(), inputs[1].dims());
    let (queries, keys) =
        (inputs[0].rows(), Entries::Floats(inputs[1].byte_rows(), inputs[1].scalar()));
    let weights = inputs.get(2).map(Buffer::dense_f32);
    let tasks = key_count.div_ceil(KEYS_PER_TASK);
    let mut scores = vec![0.0; batch * length * tasks * KEYS_PER_TASK];
    pool::for_each_costly_row(&mut scores, KEYS_PER_TASK, KEYS_PER_TASK * width, |task, sums| {
        let (token, first) = (task / tasks, task % tasks * KEYS_PER_TASK);
        let (sequence, end) =
            (token / length, counts[token % counts.len()].min(first + KEYS_PER_TASK));
        SCRATCH.with_borrow_mut(|[laid_out, products, room]| {
            let values = laid_out.take(width.div_ceil(DEPTH) * heads * STRIDE);
            for head in 0..heads {
                let query = &queries.from(&[sequence, head, token % length])[..width];
                for (slice, query) in query.chunks(DEPTH).enumerate() {
                    values[(slice * heads + head) * STRIDE..][..query.len()].copy_from_slice(query);
                }
            }
            let visible = vec![first..end; heads];
            let queries = Queries {
                values,
                first_row: 0,
                visible: &visible,
                head: [sequence, 0],
                chosen: None,
            };
            let (products, room) =
                (products.take(ROWS * STRIDE), room.take((width + COLUMNS) * KEYS_PER_BLOCK));
            for (start, sums) in
                (first..end).step_by(KEYS_PER_BLOCK).zip(sums.chunks_mut(KEYS_PER_BLOCK))
            {
                let count = KEYS_PER_BLOCK.min(end - start);
                let mut panels = KeyPanels {
                    keys: keys.block(queries.head, start..start + count, None, &mut []),
                    size: [count, width],
                    room,
                    is_read_again: heads > ROWS,
                    prefetches: true,
                    transposed: 0,
                };
                for rows in (0..heads).step_by(ROWS).map(|head| head..heads.min(head + ROWS)) {
                    products.fill(0.0);
                    let how = (*cpu, Products::Single);
                    queries.score(how, rows.clone(), (&mut panels, count), products, |_, _| {
                        Ahead::Nothing
                    });
                    for (head, products) in rows.zip(products.chunks_exact(STRIDE)) {
                        let weight =
                            weights.as_ref().map_or(1.0, |weights| weights[token * heads + head]);
                        sums.iter_mut()
                            .zip(products)
                            .for_each(|(sum, product)| *sum += weight * product.max(0.0));
                    }
                }
            }
        });
    });
    let budget = outputs[0].len() / (batch * length);
    pool::for_each_costly_row(outputs[0], budget, 8 * key_count, |token, out| {
        let scores: &[f32] = &scores[token * tasks * KEYS_PER_TASK..];
        let mut keys = Vec::from_iter(0..counts[token % counts.len()] as i32);
        if keys.len() > budget {
            keys.select_nth_unstable_by(budget, |&a, &b| {
                scores[b as usize].total_cmp(&scores[a as usize]).then(a.cmp(&b))
            });
            keys.truncate(budget);
            keys.sort_unstable();
        }
        keys.resize(budget, -1);
        out.copy_from_slice(&keys);
    });
}
