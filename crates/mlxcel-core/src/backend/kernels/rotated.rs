//! A matrix that is stored in a rotated basis.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::{Chosen, Kernels, Projection};
use crate::Result;
use crate::backend::Hadamard;

/// A matrix that is stored in a rotated basis.
pub(crate) struct Rotated {
    pub inner: Rc<dyn Projection>,
    pub hadamard: Hadamard,
    pub kernels: &'static dyn Kernels,
}

impl Projection for Rotated {
    fn multiply(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        self.inner.multiply(&self.kernels.hadamard(x, &self.hadamard)?, bias)
    }

    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array> {
        self.inner.multiply_chosen(&self.kernels.hadamard(x, &self.hadamard)?, chosen)
    }

    fn rows(&self, ids: &Array, dtype: Dtype) -> Result<Array> {
        self.hadamard.rotate_back(&self.inner.rows(ids, Dtype::Float32)?, dtype)
    }

    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>> {
        let (hadamard, kernels) = (self.hadamard.clone(), self.kernels);
        Ok(Rc::new(Self { inner: self.inner.outputs(range)?, hadamard, kernels }))
    }

    fn arrays(&self) -> Vec<&Array> {
        [self.inner.arrays(), vec![&self.hadamard.signs]].concat()
    }
}
