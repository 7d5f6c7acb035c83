//! Where the rows of a matrix lie in a checkpoint's files, and how to read them as its kernels take them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use mlx_rs::{Array, Dtype};

use super::file::Extent;
use crate::Result;
use crate::backend::{Format, Matrix, Packing};

/// The rows of a matrix, or of each matrix of a stack. Empty for a model that is only measured.
#[derive(Clone, Default)]
pub(crate) struct Place {
    runs: Vec<Run>,
    /// Whether a run's rows lie between others, so that whole tensors are read and then taken apart.
    pub(super) is_scattered: bool,
}

/// Neighbouring rows of one module.
#[derive(Clone)]
struct Run {
    source: Arc<Source>,
    rows: Range<usize>,
}

/// One module, or the same module of each expert.
#[derive(Clone)]
struct Source {
    /// The values, and any scales and biases: of the whole stack, or of each matrix in turn.
    tensors: Vec<Vec<Extent>>,
    /// The matrices in each of those tensors, and the rows of one.
    matrices: usize,
    height: usize,
    is_transposed: bool,
}

impl Place {
    /// The place of `matrix`, whose arrays are the `tensors`.
    pub fn new(matrix: &Matrix, tensors: Vec<Extent>) -> Result<Self> {
        tensors.iter().try_for_each(|tensor| tensor.file.hold().map(drop))?;
        let matrices = if matrix.values.ndim() == 3 { matrix.values.dim(0) as usize } else { 1 };
        let height = matrix.outputs() as usize;
        Ok(Self::of(Source { tensors: vec![tensors], matrices, height, is_transposed: false }))
    }

    fn of(source: Source) -> Self {
        let (rows, is_scattered) = (0..source.height, source.is_transposed);
        Self { runs: vec![Run { source: source.into(), rows }], is_scattered }
    }

    /// Whole matrices as one stack.
    pub(super) fn stacked(matrices: &[&Self]) -> Self {
        let sources =
            Vec::from_iter(matrices.iter().flat_map(|place| &place.runs).map(|run| &*run.source));
        let tensors = sources.iter().flat_map(|source| source.tensors.clone()).collect();
        sources
            .first()
            .map_or_else(Self::default, |&first| Self::of(Source { tensors, ..first.clone() }))
    }

    /// The transpose of a whole module of floats, which has `height` rows.
    pub(super) fn transposed(&self, height: usize) -> Self {
        let turned =
            |run: &Run| Self::of(Source { height, is_transposed: true, ..(*run.source).clone() });
        self.runs.first().map_or_else(Self::default, turned)
    }

    /// The rows of all `parts` in turn.
    pub(super) fn joined(parts: &[&Self]) -> Self {
        Self {
            runs: parts.iter().flat_map(|part| part.runs.clone()).collect(),
            is_scattered: parts.iter().any(|part| part.is_scattered),
        }
    }

    pub(super) fn rows(&self, range: Range<usize>) -> Self {
        Self { runs: self.runs_of(range).collect(), ..*self }
    }

    /// The rows `within` each of so many groups of `period` rows.
    pub(super) fn of_each_group(&self, groups: usize, period: usize, within: Range<usize>) -> Self {
        let starts = (0..if self.runs.is_empty() { 0 } else { groups }).map(|group| group * period);
        let runs = starts.flat_map(|start| self.runs_of(start + within.start..start + within.end));
        Self { runs: runs.collect(), is_scattered: true }
    }

    fn runs_of(&self, range: Range<usize>) -> impl Iterator<Item = Run> {
        let mut first = 0;
        self.runs.iter().filter_map(move |run| {
            let own = first..first + run.rows.len();
            first = own.end;
            let stored = |row: usize| run.rows.start + row.clamp(own.start, own.end) - own.start;
            let rows = stored(range.start)..stored(range.end);
            (!rows.is_empty()).then(|| Run { source: run.source.clone(), rows })
        })
    }

    /// Fills `out` with `rows` of one `plane` of the stack's `matrix`.
    pub(super) fn read(
        &self,
        matrix: usize,
        plane: &Plane,
        rows: Range<usize>,
        mut out: &mut [u8],
    ) -> Result<()> {
        let mut whole: Option<(Arc<Source>, Vec<u8>)> = None;
        for Run { source, rows } in self.runs_of(rows) {
            let out =
                out.split_off_mut(..rows.len() * plane.row_bytes()).expect("`out` holds the rows");
            if !self.is_scattered {
                source.read(matrix, plane, rows, out)?;
                continue;
            }
            let bytes = match whole.take() {
                Some((last, bytes)) if Arc::ptr_eq(&last, &source) => bytes,
                _ => source.read_whole(matrix, plane)?,
            };
            out.copy_from_slice(&bytes[rows.start * plane.row_bytes()..][..out.len()]);
            whole = Some((source, bytes));
        }
        Ok(())
    }
}

impl Source {
    /// Reads rows as they are stored, but in the type of `plane`.
    fn read(&self, matrix: usize, plane: &Plane, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let tensor = &self.tensors[matrix / self.matrices][plane.index];
        let row_bytes = tensor.bytes as usize / (self.matrices * self.height);
        let offset = (matrix % self.matrices * self.height + rows.start) * row_bytes;
        if tensor.dtype == plane.dtype || !tensor.dtype.is_float() {
            return tensor.read(offset, out);
        }
        let mut stored = vec![0; rows.len() * row_bytes];
        tensor.read(offset, &mut stored)?;
        convert(&stored, tensor.dtype, out, plane.dtype);
        Ok(())
    }

    fn read_whole(&self, matrix: usize, plane: &Plane) -> Result<Vec<u8>> {
        let mut stored = vec![0; self.height * plane.row_bytes()];
        self.read(matrix, plane, 0..self.height, &mut stored)?;
        Ok(match (self.is_transposed, plane.item_bytes) {
            (false, _) => stored,
            (true, 2) => transposed::<2>(&stored, self.height),
            (true, _) => transposed::<4>(&stored, self.height),
        })
    }
}

/// The transpose of a matrix with so many `columns` of `N` bytes.
fn transposed<const N: usize>(bytes: &[u8], columns: usize) -> Vec<u8> {
    /// The rows that are turned together, so that each cache line is written whole.
    const BAND: usize = 32;
    let (values, _) = bytes.as_chunks::<N>();
    let mut turned = vec![[0; N]; values.len()];
    for (band, rows) in values.chunks(BAND * columns).enumerate() {
        for (column, out) in turned.chunks_exact_mut(values.len() / columns).enumerate() {
            let values = rows[column..].iter().step_by(columns);
            out[band * BAND..].iter_mut().zip(values).for_each(|(out, value)| *out = *value);
        }
    }
    turned.into_flattened()
}

/// Rounds to the nearest even value, as MLX does.
fn convert(stored: &[u8], from: Dtype, out: &mut [u8], to: Dtype) {
    let halves = || stored.as_chunks::<2>().0.iter().copied();
    let floats: Vec<f32> = match from {
        Dtype::Bfloat16 => halves().map(|bytes| bf16::from_le_bytes(bytes).into()).collect(),
        Dtype::Float16 => halves().map(|bytes| f16::from_le_bytes(bytes).into()).collect(),
        _ => stored.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
    };
    let narrowed = |round: fn(f32) -> [u8; 2]| floats.iter().copied().flat_map(round).collect();
    out.copy_from_slice(&match to {
        Dtype::Bfloat16 => Cow::Owned(narrowed(|value| bf16::from_f32(value).to_le_bytes())),
        Dtype::Float16 => Cow::Owned(narrowed(|value| f16::from_f32(value).to_le_bytes())),
        _ => Cow::Borrowed(cast_slice(&floats)),
    });
}

/// One of a matrix's arrays: its values, its scales or its biases.
#[derive(Clone, Copy)]
pub(super) struct Plane {
    index: usize,
    pub dtype: Dtype,
    pub width: i32,
    item_bytes: usize,
}

impl Plane {
    pub fn row_bytes(&self) -> usize {
        self.width as usize * self.item_bytes
    }
}

/// What a matrix is like once it is loaded, whatever its rows.
#[derive(Clone)]
pub(super) struct Form {
    pub planes: Vec<Plane>,
    format: Option<Format>,
}

impl Form {
    pub fn of(matrix: &Matrix) -> Self {
        let types = Vec::from_iter(matrix.planes().map(Array::dtype));
        // Kernels take scales and biases in one type.
        let are_unlike = matches!(types[..], [_, scales, biases] if scales != biases);
        let plane = |(index, array): (usize, &Array)| {
            let (dtype, item_bytes) = match index {
                1.. if are_unlike => (Dtype::Float32, size_of::<f32>()),
                _ => (array.dtype(), array.item_size()),
            };
            Plane { index, dtype, width: array.dim(-1), item_bytes }
        };
        let format = matrix.packing.as_ref().map(|packing| packing.format);
        Self { planes: matrix.planes().enumerate().map(plane).collect(), format }
    }

    /// The matrix that has `array(plane)` for each plane.
    pub fn matrix(&self, array: impl FnMut(&Plane) -> Result<Array>) -> Result<Matrix> {
        let mut arrays = self.planes.iter().map(array).collect::<Result<Vec<_>>>()?.into_iter();
        let values = arrays.next().expect("a matrix has values");
        let packing = self.format.zip(arrays.next()).map(|(format, scales)| Packing {
            scales,
            biases: arrays.next(),
            row_scales: None,
            hadamard: None,
            format,
        });
        Ok(Matrix { values, packing })
    }
}

/// Room for bytes that is aligned for words, and keeps its allocation.
#[derive(Default)]
pub(super) struct Room(Vec<u32>);

impl Room {
    pub fn take(&mut self, bytes: usize) -> &mut [u8] {
        self.0.resize(self.0.len().max(bytes.div_ceil(4)), 0);
        &mut cast_slice_mut(&mut self.0)[..bytes]
    }
}
