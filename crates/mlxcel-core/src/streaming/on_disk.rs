//! A matrix that is read each time it is used: a few rows of a table, or the whole of a tower's layer.

use std::ops::Range;
use std::rc::Rc;
use std::thread;

use mlx_rs::{Array, Dtype};

use super::place::{Form, Place, Plane};
use super::readers::THREADS;
use crate::backend::ops::cast;
use crate::backend::{Chosen, Fusion, Kernels, Matrix, Projection, sharing};
use crate::{Error, ErrorKind, Result};

/// The fewest rows that are worth a thread, which lets the disk seek for several at once.
const ROWS_PER_THREAD: usize = 4;

pub(crate) struct OnDisk {
    place: Place,
    form: Form,
    height: usize,
    kernels: &'static dyn Kernels,
}

impl OnDisk {
    /// The matrix at `place`, which is `like` once it is loaded.
    pub fn new(place: Place, like: &Matrix, kernels: &'static dyn Kernels) -> Self {
        Self { place, form: Form::of(like), height: like.outputs() as usize, kernels }
    }

    /// Loads the whole matrix. It first waits for `x`, which frees the matrices that `x` came from.
    fn load_after(&self, x: &Array) -> Result<Rc<dyn Projection>> {
        sharing::eval([x], usize::MAX)?;
        let matrix =
            self.read(self.height, |plane, out| self.place.read(0, plane, 0..self.height, out))?;
        self.kernels.arrange(matrix)
    }

    fn read_rows(&self, ids: &[u32]) -> Result<Matrix> {
        let (place, each) = (&self.place, ids.len().div_ceil(THREADS).max(ROWS_PER_THREAD));
        self.read(ids.len(), |plane, out| {
            let read = |(ids, out): (&[u32], &mut [u8])| {
                let mut rows =
                    ids.iter().map(|&id| id as usize).zip(out.chunks_mut(plane.row_bytes()));
                rows.try_for_each(|(id, out)| place.read(0, plane, id..id + 1, out))
            };
            let mut shares = ids.chunks(each).zip(out.chunks_mut(each * plane.row_bytes()));
            let own = shares.next();
            thread::scope(|scope| {
                let spawn = |share| thread::Builder::new().spawn_scoped(scope, move || read(share));
                let others = shares.map(spawn).collect::<Result<Vec<_>, _>>();
                let others = others.map_err(|error| Error::new(ErrorKind::Backend, error))?;
                own.map_or(Ok(()), read)?;
                others
                    .into_iter()
                    .try_for_each(|other| other.join().expect("a read does not panic"))
            })
        })
    }

    /// A matrix of so many `rows`. `fill` gets the bytes of each plane.
    fn read(&self, rows: usize, fill: impl Fn(&Plane, &mut [u8]) -> Result<()>) -> Result<Matrix> {
        self.form.matrix(|plane| {
            let mut bytes = vec![0; rows * plane.row_bytes()];
            fill(plane, &mut bytes)?;
            Ok(Array::from_slice(&bytes, &[rows as i32, plane.row_bytes() as i32])
                .view_dtype(plane.dtype)?)
        })
    }
}

impl Projection for OnDisk {
    fn multiply(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        self.load_after(x)?.multiply(x, bias)
    }

    fn multiply_fused(
        &self,
        x: &Array,
        bias: Option<&Array>,
        fusion: Fusion,
    ) -> Option<Result<Array>> {
        // Only the CPU kernels fuse, and only in `f32`. Asking the others would read the matrix twice.
        if self.kernels.is_mlx() || x.dtype() != Dtype::Float32 {
            return None;
        }
        self.load_after(x)
            .map(|matrix| matrix.multiply_fused(x, bias, fusion))
            .transpose()
            .map(Result::flatten)
    }

    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array> {
        self.load_after(x)?.multiply_chosen(x, chosen)
    }

    /// This waits for `ids`.
    fn rows(&self, ids: &Array, dtype: Dtype) -> Result<Array> {
        let flat = cast(ids, Dtype::Uint32)?.reshape(&[-1])?.contiguous()?;
        sharing::eval([&flat], 0)?;
        let last = self.height as u32 - 1;
        let wanted = Vec::from_iter(flat.to_vec_exact::<u32>()?.into_iter().map(|id| id.min(last)));
        let mut distinct = wanted.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let places = wanted.iter().map(|id| distinct.partition_point(|other| other < id) as u32);
        Projection::rows(&self.read_rows(&distinct)?, &Array::from_iter(places, ids.shape()), dtype)
    }

    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>> {
        let rows = range.start as usize..range.end as usize;
        let (height, form) = (rows.len(), self.form.clone());
        Ok(Rc::new(Self { place: self.place.rows(rows), form, height, kernels: self.kernels }))
    }

    fn arrays(&self) -> Vec<&Array> {
        Vec::new()
    }
}
