//! The targets of one model, and the adapters that are installed in them.

use std::cell::RefCell;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::fit::{FittedAdapter, Origins};
use super::origin::Origin;
use super::target::LoraTarget;
use super::update::{Base, Update};
use crate::backend::{Kernels, Projection};
use crate::{Digest, Result};

/// A model's layers enter their products here as they load.
#[derive(Clone, Default)]
#[doc(hidden)]
pub struct Adapters {
    targets: Rc<RefCell<Vec<Rc<LoraTarget>>>>,
}

#[doc(hidden)]
impl Adapters {
    pub fn origins(&self) -> Origins {
        Origins(self.targets.borrow().iter().map(|target| target.base.origin.clone()).collect())
    }

    /// Installs one product's share of an adapter that was fitted to [`Self::origins`], so that
    /// the model can decode in between. Returns whether that was all.
    pub fn install_next(&self, adapter: &mut FittedAdapter) -> Result<bool> {
        if let Some((index, change)) = adapter.changes.pop() {
            let target = &self.targets.borrow()[index];
            let update = Update::new(&target.base, change)?;
            target.updates.borrow_mut().insert(adapter.digest, update.into());
        }
        Ok(adapter.changes.is_empty())
    }

    pub fn install(&self, mut adapter: FittedAdapter) -> Result<Digest> {
        while !self.install_next(&mut adapter)? {}
        Ok(adapter.digest)
    }

    pub fn remove(&self, adapter: Digest) {
        for target in self.targets.borrow().iter() {
            target.updates.borrow_mut().remove(&adapter);
        }
    }

    pub(crate) fn register(
        &self,
        origin: Origin,
        weight: Option<Rc<dyn Projection>>,
        bias: Option<Array>,
        kernels: &'static dyn Kernels,
        dtype: Dtype,
    ) -> Rc<LoraTarget> {
        let base = Base { origin, weight, bias, kernels, dtype };
        let target = Rc::new(LoraTarget { base, updates: RefCell::default() });
        self.targets.borrow_mut().push(target.clone());
        target
    }
}
