//! A stack of layers with RoPE, some of which attend only within square windows of patches.

use std::ops::Range;

use mlx_rs::Array;
use mlxcel_core::backend::ops::{join, narrow, select_rows};
use mlxcel_core::layers::Functions;
use mlxcel_core::{Config, Result, Weights};

use super::{Block, BlockSpec, rope_frequencies};

const NAMES: [(&str, &str); 4] = [
    ("input_layernorm", "norm1"),
    ("post_attention_layernorm", "norm2"),
    ("self_attn", "attn"),
    ("o_proj", "proj"),
];

pub(crate) struct Stack {
    /// Each layer, and whether it attends within windows.
    blocks: Vec<(Block, bool)>,
    /// The side of a window, in patches.
    side: i32,
    /// The frequency of each pair for a patch's row, and for its column.
    frequencies: [Vec<f32>; 2],
    functions: Functions,
}

impl Stack {
    /// Loads `depth` layers in which every patch sees every other. The first half of RoPE's pairs
    /// turn with the row, and the others with the column.
    pub fn load(config: &Config, spec: &BlockSpec, depth: i32, weights: &Weights) -> Result<Self> {
        let turning = rope_frequencies(config, spec.head_dim(), spec.head_dim() / 4)?;
        let still = vec![0.0; turning.len()];
        let layers = weights.renamed(&NAMES);
        let block = |index| Ok((Block::load(spec, &layers.at(index))?, false));
        Ok(Self {
            blocks: (0..depth).map(block).collect::<Result<_>>()?,
            side: i32::MAX,
            frequencies: [[&turning[..], &still].concat(), [&still[..], &turning].concat()],
            functions: Functions::of(weights),
        })
    }

    /// Confines the layers that `is_windowed` picks to squares of `side` patches.
    pub fn with_windows(mut self, side: i32, is_windowed: impl Fn(usize) -> bool) -> Self {
        for (index, (_, windowed)) in self.blocks.iter_mut().enumerate() {
            *windowed = is_windowed(index);
        }
        Self { side, ..self }
    }

    /// Gives the first half of RoPE's pairs to the column.
    pub fn with_column_first(mut self) -> Self {
        self.frequencies.reverse();
        self
    }

    /// Runs the layers on `[1, rows · columns, width]`, in reading order.
    pub fn forward(&self, x: &Array, grid: [i32; 2]) -> Result<Array> {
        let windows = Windows::new(grid, self.side);
        let rope = self.functions.patch_rope(self.frequencies.clone(), &windows.places, false);
        let rotate = |heads| rope.forward(heads);
        let order =
            Vec::from_iter(windows.places.iter().map(|[row, column]| row * grid[1] + column));
        let mut x = select_rows(x, 1, &order)?;
        for (block, windowed) in &self.blocks {
            x = if *windowed {
                block
                    .forward_attending(&x, rotate, |heads| windows.attend(heads, self.functions))?
            } else {
                block.forward(&x, rotate)?
            };
        }
        let mut back = vec![0; order.len()];
        for (place, &patch) in order.iter().enumerate() {
            back[patch as usize] = place as i32;
        }
        select_rows(&x, 1, &back)
    }
}

/// A picture's patches, window by window. Windows at the right and the bottom may be smaller, so
/// there are four shapes at most. Those of one shape lie together and attend as one batch, with no
/// mask and no padding.
struct Windows {
    /// The row and the column of each patch.
    places: Vec<[i32; 2]>,
    /// For each shape: its range of `places`, and how many windows share it.
    batches: Vec<(Range<i32>, i32)>,
}

impl Windows {
    fn new([rows, columns]: [i32; 2], side: i32) -> Self {
        let mut windows = Self { places: Vec::new(), batches: Vec::new() };
        for down in &spans(rows, side) {
            for across in &spans(columns, side) {
                windows.add_batch(down, across);
            }
        }
        windows
    }

    fn add_batch(&mut self, down: &[Range<i32>], across: &[Range<i32>]) {
        let start = self.places.len() as i32;
        for rows in down {
            for columns in across {
                let row = |row| columns.clone().map(move |column| [row, column]);
                self.places.extend(rows.clone().flat_map(row));
            }
        }
        self.batches.push((start..self.places.len() as i32, (down.len() * across.len()) as i32));
    }

    /// Queries, keys and values of `[1, H, L, D]` to `[1, L, H · D]`.
    fn attend(&self, heads: [&Array; 3], functions: Functions) -> Result<Array> {
        let batch = |(patches, count): &(Range<i32>, i32)| {
            let [queries, keys, values] = heads.map(|x| -> Result<Array> {
                let by_window = [x.dim(1), *count, -1, x.dim(3)];
                Ok(narrow(x, 2, patches.clone())?.reshape(&by_window)?.swap_axes(0, 1)?)
            });
            let attended = functions.full_attention([&queries?, &keys?, &values?])?;
            Ok(attended.reshape(&[1, patches.len() as i32, -1])?)
        };
        join(&self.batches.iter().map(batch).collect::<Result<Vec<_>>>()?, 1)
    }
}

/// Cuts `0..length` into spans of `side`, grouped by their length: the whole ones, and the rest.
fn spans(length: i32, side: i32) -> Vec<Vec<Range<i32>>> {
    let span = |start: i32| start..length.min(start.saturating_add(side));
    let all = Vec::from_iter((0..length).step_by(side as usize).map(span));
    all.chunk_by(|one, next| one.len() == next.len()).map(<[_]>::to_vec).collect()
}
