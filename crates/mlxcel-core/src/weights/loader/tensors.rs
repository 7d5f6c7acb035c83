//! Finding single tensors, taking them and reading them.

use std::fmt::Display;

use mlx_rs::{Array, Dtype};

use super::{Access, Checkpoint, Weights};
use crate::backend::ops::{cast, count_to};
use crate::weights::files::FLOATS;
use crate::weights::tally::byte_size;
use crate::{Error, Result};

#[doc(hidden)]
impl Weights {
    /// The first of `modules` that holds the tensor `witness`; if none does, the first of all.
    pub fn find<'a>(&self, modules: &[&'a str], witness: &str) -> &'a str {
        modules.iter().find(|module| self.at(module).has(witness)).unwrap_or(&modules[0])
    }

    pub fn shape_of(&self, name: &str) -> Option<Vec<i32>> {
        Some(self.peek(name)?.shape().to_vec())
    }

    pub fn tensor_as(&self, name: &str, shape: &[i32], dtype: Dtype) -> Result<Array> {
        let tensor = cast(&self.take(name, shape, &FLOATS)?, dtype)?;
        self.count(shape, byte_size(&tensor));
        self.read([&tensor])?;
        Ok(tensor)
    }

    /// The numbers below `count` in some order, as `u32`.
    pub(crate) fn permutation(&self, name: &str, count: i32) -> Result<Array> {
        let stored = self.take(name, &[count], &[Dtype::Int64, Dtype::Int32, Dtype::Uint32])?;
        let indices = cast(&stored, Dtype::Uint32)?;
        self.count(&[0], byte_size(&indices));
        self.read([&indices])?;
        if self.access == Access::Read
            && !mlx_rs::ops::sort(&indices)?.eq_values(count_to(count))?
        {
            return Err(self.invalid(name, format!("does not hold each number below {count} once")));
        }
        Ok(indices)
    }

    /// A large tensor that is never quantised, in the type that matrices are kept in.
    pub(crate) fn unread_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let floats = self.take_floats(name, shape)?;
        self.count(shape, byte_size(&floats));
        Ok(floats)
    }

    /// Reads every tensor taken so far from the disk, and only then computes `arrays` from them.
    pub(crate) fn read<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        if self.access == Access::Read {
            self.checkpoint.store.read_queued()?;
            mlx_rs::transforms::eval(arrays)?;
        }
        Ok(())
    }

    pub(crate) fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        self.checkpoint.store.invalid(&self.scope.full_name(name), complaint)
    }

    pub(super) fn peek(&self, name: &str) -> Option<Array> {
        if self.is_blueprint() {
            return None;
        }
        self.checkpoint.store.peek(&self.scope.full_name(name))
    }

    pub(super) fn take_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let stored = self.take(name, shape, &FLOATS)?;
        cast(&stored, self.kernels().weight_dtype(stored.dtype(), self.dtype()))
    }

    pub(super) fn take(&self, name: &str, shape: &[i32], allowed: &[Dtype]) -> Result<Array> {
        let Checkpoint { store, stored_dtype, .. } = self.checkpoint.as_ref();
        let name = self.scope.full_name(name);
        let placeholder = || {
            let dtype = if allowed.contains(stored_dtype) { *stored_dtype } else { allowed[0] };
            Ok(mlx_rs::ops::zeros_dtype(shape, dtype)?)
        };
        match self.access {
            Access::Read => {
                let tensor = store.take(&name, shape, allowed)?;
                store.queue(tensor.clone());
                Ok(tensor)
            }
            Access::Verify => store.take(&name, shape, allowed),
            Access::Blueprint => placeholder(),
            Access::Skip => {
                store.skip(&name);
                placeholder()
            }
        }
    }

    pub(super) fn count(&self, shape: &[i32], bytes: u64) {
        self.checkpoint.tally.add(shape, if self.access == Access::Skip { 0 } else { bytes });
    }
}
