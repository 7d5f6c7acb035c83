//! A matrix that a layer has taken from a checkpoint, and has yet to load.

use std::collections::BTreeSet;
use std::ops::Range;

use mlx_rs::ops;

use super::Place;
use crate::Result;
use crate::backend::Matrix;
use crate::backend::ops::join;

/// Each rearrangement applies to both ways of getting at the matrix.
#[derive(Clone)]
pub(crate) struct StoredMatrix {
    /// Evaluating this loads the matrix.
    pub lazy: Matrix,
    /// Set if the matrix may stay on the disk.
    pub place: Option<Place>,
    /// The names of the tensors that it comes from, if the model is being calibrated.
    pub tensors: Vec<String>,
}

impl From<Matrix> for StoredMatrix {
    fn from(lazy: Matrix) -> Self {
        Self { lazy, place: None, tensors: Vec::new() }
    }
}

impl StoredMatrix {
    /// The rows of all `parts` in turn. `None` if they are not all stored in the same way.
    pub fn joined(parts: &[Self]) -> Result<Option<Self>> {
        let lazy = Matrix::combine(&lazies(parts), |arrays| join(arrays, -2))?;
        let place = places(parts).filter(|_| lazy.is_some()).map(|parts| Place::joined(&parts));
        Ok(lazy.map(|lazy| Self { lazy, place, tensors: tensors(parts) }))
    }

    /// Whole `matrices` as a stack. `None` if they are not all stored in the same way.
    pub fn stacked(matrices: &[Self]) -> Result<Option<Self>> {
        let lazy = Matrix::combine(&lazies(matrices), |arrays| Ok(ops::stack(arrays, 0)?))?;
        let place = places(matrices).filter(|_| lazy.is_some()).map(|each| Place::stacked(&each));
        Ok(lazy.map(|lazy| Self { lazy, place, tensors: tensors(matrices) }))
    }

    /// A whole stack of floats, with each matrix transposed.
    pub fn transposed(&self) -> Result<Self> {
        let lazy = Matrix::dense(self.lazy.values.swap_axes(1, 2)?.contiguous()?);
        let place = self.place.as_ref().map(|place| place.transposed(lazy.outputs() as usize));
        Ok(Self { lazy, place, tensors: self.tensors.clone() })
    }

    pub fn rows(&self, range: Range<i32>) -> Result<Self> {
        let rows = range.start as usize..range.end as usize;
        Ok(Self {
            lazy: self.lazy.rows(range)?,
            place: self.place.as_ref().map(|place| place.rows(rows)),
            tensors: self.tensors.clone(),
        })
    }

    /// Splits rows that are interleaved, as [`Matrix::deinterleave`] does.
    pub fn deinterleave<const N: usize>(&self, groups: i32, sizes: [i32; N]) -> Result<[Self; N]> {
        let start = |part: usize| sizes[..part].iter().sum::<i32>() as usize;
        let parts = self.lazy.deinterleave(groups, sizes)?;
        Ok(std::array::from_fn(|part| Self {
            lazy: parts[part].clone(),
            tensors: self.tensors.clone(),
            place: (self.place.as_ref()).map(|place| {
                place.of_each_group(groups as usize, start(N), start(part)..start(part + 1))
            }),
        }))
    }
}

fn lazies(matrices: &[StoredMatrix]) -> Vec<Matrix> {
    matrices.iter().map(|matrix| matrix.lazy.clone()).collect()
}

fn places(matrices: &[StoredMatrix]) -> Option<Vec<&Place>> {
    matrices.iter().map(|matrix| matrix.place.as_ref()).collect()
}

fn tensors(matrices: &[StoredMatrix]) -> Vec<String> {
    BTreeSet::from_iter(matrices.iter().flat_map(|matrix| matrix.tensors.clone()))
        .into_iter()
        .collect()
}
