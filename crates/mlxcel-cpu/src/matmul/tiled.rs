//! A matrix in the layout that the matmul takes.

use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::{Array, Dtype};

use super::arrange::{self, Tiler, first_tile};
use super::floats::Floats;
use super::layout::{Layout, Mode, Tiles};
use crate::buffer::Buffer;
use crate::forecast::Successor;
use crate::graph::{are_floats, joined_parts, require};
use crate::lanes::Scalar;
use crate::panel::{COLUMNS, Scratch};
use crate::pool::SharedOutput;
use crate::read_ahead::CACHE_LINE;
use crate::tile::DEPTH;
use crate::{Cpu, Result, pool};

/// A matrix `[outputs, inputs]`, or a stack of them, as MLX stores it.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    /// Floats, or packed codes.
    pub values: &'a Array,
    /// How to read packed codes.
    pub packing: Option<Packing<'a>>,
}

/// The parameters of MLX's quantisation.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    /// What a code stands for.
    pub mode: Mode,
    /// One for each group.
    pub scales: &'a Array,
    /// One for each group, in the affine mode.
    pub biases: Option<&'a Array>,
    /// The width of a code.
    pub bits: i32,
    /// The inputs that share a scale.
    pub group: i32,
}

impl<'a> Weight<'a> {
    pub(crate) fn arrays(&self) -> impl Iterator<Item = &'a Array> + use<'a> {
        let factors = self.packing.map(|packing| [Some(packing.scales), packing.biases]);
        [self.values].into_iter().chain(factors.into_iter().flatten().flatten())
    }

    /// The number of weights in a row, or `None` if the arrays fit no format.
    pub(crate) fn inputs(&self) -> Option<i32> {
        let (&stored, leading) = self.values.shape().split_last()?;
        let Some(Packing { mode, scales, biases, bits, group }) = self.packing else {
            return are_floats(&[self.values]).then_some(stored);
        };
        let is_known = match (mode, biases) {
            (Mode::Affine, Some(biases)) => {
                matches!((bits, group), (2..=6 | 8, 32 | 64 | 128))
                    && are_floats(&[scales, biases])
                    && biases.shape() == scales.shape()
            }
            (_, None) => {
                let formats = [(Mode::Mxfp4, 4, 32), (Mode::Mxfp8, 8, 32), (Mode::Nvfp4, 4, 16)];
                formats.contains(&(mode, bits, group)) && scales.dtype() == Dtype::Uint8
            }
            _ => false,
        };
        let (&groups, same) = scales.shape().split_last()?;
        let fits = is_known
            && self.values.dtype() == Dtype::Uint32
            && same == leading
            && groups.checked_mul(group * bits / 32) == Some(stored);
        groups.checked_mul(group).filter(|_| fits)
    }
}

/// A [`Weight`] in tiles, or some of its outputs.
#[derive(Clone)]
pub struct Tiled {
    pub(super) array: Array,
    pub(super) view: View,
}

/// What a kernel needs to find its way in the array.
#[derive(Clone)]
pub(super) struct View {
    pub cpu: Cpu,
    pub layout: Layout,
    /// The number of matrices, if it is a stack.
    pub stack: Option<usize>,
    pub outputs: Range<usize>,
    pub successor: Successor,
    tiles_per_matrix: usize,
}

impl Cpu {
    /// Lays `weight` out for matmuls, in as much memory as it takes now.
    pub fn tile(self, weight: Weight) -> Result<Tiled> {
        let (stored, view) = self.view_of(weight)?;
        let stored = rows_to_be_joined(&stored).unwrap_or(stored);
        let (stored, params) = (Vec::from_iter(&stored), (self, view.layout));
        let [array] =
            self.launch_many(c"Tile", arrange::kernel, params, &stored, [&view.shape()])?;
        Ok(Tiled { array, view })
    }

    /// Tiles of zeros for a stack like `weight`, which is not read, and what fills them.
    pub fn empty_tiles(self, weight: Weight) -> Result<(Tiled, Tiler)> {
        let (_, view) = self.view_of(weight)?;
        let tiler =
            Tiler { cpu: self, layout: view.layout, tiles_per_matrix: view.tiles_per_matrix };
        Ok((Tiled { array: mlx_rs::ops::zeros::<f32>(&view.shape())?, view }, tiler))
    }

    /// The arrays of `weight` in the types that its tiles have, and the view of those tiles.
    fn view_of(self, weight: Weight) -> Result<(Vec<Array>, View)> {
        let stored: Vec<&Array> = weight.arrays().collect();
        let inputs = weight.inputs().filter(|_| matches!(weight.values.ndim(), 2 | 3));
        require(c"Tile", inputs.is_some(), &stored)?;
        let mut stored: Vec<Array> = stored.into_iter().cloned().collect();
        if let [_, scales, biases] = &mut stored[..]
            && scales.dtype() != biases.dtype()
        {
            *scales = scales.as_dtype(Dtype::Float32)?;
            *biases = biases.as_dtype(Dtype::Float32)?;
        }
        let mode = weight.packing.map(|packing| packing.mode);
        let scalar = match (mode, stored[stored.len() - 1].dtype()) {
            (Some(Mode::Mxfp4 | Mode::Mxfp8), _) => Scalar::E8m0,
            (Some(Mode::Nvfp4), _) => Scalar::E4m3,
            (_, Dtype::Bfloat16) => Scalar::Bf16,
            (_, Dtype::Float16) => Scalar::F16,
            _ => Scalar::F32,
        };
        let (bits, group) = match weight.packing {
            Some(packing) => (packing.bits as usize, packing.group as usize),
            None => (8 * scalar.bytes(), 1),
        };
        let layout = Layout { mode, scalar, bits, group, inputs: inputs.unwrap_or(0) as usize };
        let outputs = weight.values.dim(-2) as usize;
        let stack = (weight.values.ndim() == 3).then(|| weight.values.dim(0) as usize);
        let view = View {
            cpu: self,
            layout,
            stack,
            outputs: 0..outputs,
            successor: Successor::default(),
            tiles_per_matrix: outputs.div_ceil(COLUMNS),
        };
        Ok((stored, view))
    }
}

/// The arrays of each part in turn, if all of `stored` are yet to be joined from the same runs of whole
/// tiles. Laying those out directly saves a copy of the matrix.
fn rows_to_be_joined(stored: &[Array]) -> Option<Vec<Array>> {
    let parts: Vec<Vec<Array>> = stored.iter().map(joined_parts).collect();
    let heights = |parts: &[Array]| Vec::from_iter(parts.iter().map(|part| part.dim(-2)));
    let first = heights(&parts[0]);
    let fits = first.iter().sum::<i32>() == stored[0].dim(-2)
        && first.iter().all(|&height| height > 0 && (height as usize).is_multiple_of(COLUMNS))
        && parts.iter().all(|parts| heights(parts) == first);
    let of_part = |index: usize| parts.iter().map(move |parts| parts[index].clone());
    (fits && first.len() > 1).then(|| (0..first.len()).flat_map(of_part).collect())
}

impl Tiled {
    /// The tiles. Once this array is evaluated, the checkpoint's arrays can be freed.
    pub fn array(&self) -> &Array {
        &self.array
    }

    /// The number of matrices, if it is a stack.
    pub fn stack(&self) -> Option<usize> {
        self.view.stack
    }

    /// A view of the outputs in `range`, which shares their memory.
    pub fn outputs(&self, range: Range<usize>) -> Result<Self> {
        let whole = &self.view.outputs;
        require(c"Tile", !range.is_empty() && range.end <= whole.len(), &[&self.array])?;
        let outputs = whole.start + range.start..whole.start + range.end;
        Ok(Self {
            array: self.array.clone(),
            view: View { outputs, successor: Successor::default(), ..self.view },
        })
    }

    /// The weights of the outputs `ids`, in `f32`. An id past the end gets the last.
    pub fn rows(&self, ids: &Array) -> Result<Array> {
        let inputs = [&self.array, ids];
        require(c"Rows", self.view.stack.is_none() && ids.dtype() == Dtype::Uint32, &inputs)?;
        let shape = [ids.shape(), &[self.view.layout.inputs as i32]].concat();
        self.view.cpu.launch(c"Rows", read_rows, self.view.clone(), &inputs, &shape)
    }
}

impl View {
    /// The shape of the whole array, in words.
    fn shape(&self) -> [i32; 3] {
        let words = (self.layout.tile_bytes() + CACHE_LINE) / 4;
        [self.stack.unwrap_or(1), self.tiles_per_matrix, words]
            .map(|size| size.try_into().unwrap_or(0))
    }

    /// The tiles in `range` of one matrix, from the `bytes` of the whole array.
    pub fn tiles<'a>(&'a self, bytes: &'a [u8], matrix: usize, range: Range<usize>) -> Tiles<'a> {
        let first = matrix * self.tiles_per_matrix + range.start;
        let bytes = &bytes[first_tile(bytes) + first * self.layout.tile_bytes()..];
        Tiles { layout: &self.layout, bytes, count: range.len() }
    }
}

fn read_rows(view: &View, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    thread_local!(static PANEL: RefCell<Scratch> = RefCell::default());
    let (bytes, ids) = (inputs[0].bytes(), inputs[1].dense::<u32>());
    let floats = Floats::new(view.cpu, &view.layout);
    let width = view.layout.inputs;
    let output = |id: &u32| (view.outputs.start + *id as usize).min(view.outputs.end - 1);
    // Neighbouring ids in one tile share its unpacking, which is most of the work.
    let mut runs: Vec<Range<usize>> = Vec::new();
    for same in ids.chunk_by(|a, b| output(a) / COLUMNS == output(b) / COLUMNS) {
        let start = runs.last().map_or(0, |run| run.end);
        runs.push(start..start + same.len());
    }
    let all = SharedOutput::new(outputs[0]);
    pool::for_each(runs.len(), |task| {
        let run = runs[task].clone();
        // SAFETY: the runs do not overlap.
        let rows = unsafe { all.part(run.start * width..run.end * width) };
        let tile = output(&ids[run.start]) / COLUMNS;
        let tiles = view.tiles(&bytes, 0, tile..tile + 1);
        PANEL.with_borrow_mut(|panel| {
            let panel = panel.take(DEPTH * COLUMNS);
            for inputs in tiles.parts(DEPTH) {
                let piece = tiles.piece(0, &inputs);
                floats.widen(piece, piece.next(), panel);
                for (row, id) in rows.chunks_exact_mut(width).zip(&ids[run.clone()]) {
                    let column = output(id) % COLUMNS;
                    let weights = panel.chunks_exact(COLUMNS).map(|weights| weights[column]);
                    row[inputs.clone()]
                        .iter_mut()
                        .zip(weights)
                        .for_each(|(out, weight)| *out = weight);
                }
            }
        });
    });
}
