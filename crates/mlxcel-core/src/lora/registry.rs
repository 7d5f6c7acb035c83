//! The LoRA targets of one model, and the adapters that are installed in them.

use std::cell::RefCell;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::fit::{FittedAdapter, Origins};
use super::origin::Origin;
use super::target::LoraTarget;
use super::update::{BaseLayer, Update};
use crate::backend::{Kernels, Projection};
use crate::{Digest, Result};

/// The adapters of one model. Its layers register here as they load, and a clone shares them.
#[derive(Clone, Default)]
pub struct Adapters {
    targets: Rc<RefCell<Vec<Rc<LoraTarget>>>>,
}

impl Adapters {
    /// Describes the targets, for fitting an adapter to them.
    pub fn origins(&self) -> Origins {
        Origins(self.targets.borrow().iter().map(|target| target.base.origin.clone()).collect())
    }

    /// Installs an adapter in one more target, so that the model can decode between calls. Returns
    /// whether the adapter is now complete. It must have been fitted to [`Self::origins`].
    pub fn install_next(&self, adapter: &mut FittedAdapter) -> Result<bool> {
        if let Some((index, pending)) = adapter.updates.pop() {
            let target = &self.targets.borrow()[index];
            let update = Update::new(&target.base, pending)?;
            target.updates.borrow_mut().insert(adapter.digest, update.into());
        }
        Ok(adapter.updates.is_empty())
    }

    /// Installs a whole adapter at once, and returns its digest.
    pub fn install(&self, mut adapter: FittedAdapter) -> Result<Digest> {
        while !self.install_next(&mut adapter)? {}
        Ok(adapter.digest)
    }

    /// Frees an adapter's arrays.
    pub fn remove(&self, adapter: Digest) {
        for target in self.targets.borrow().iter() {
            target.updates.borrow_mut().remove(&adapter);
        }
    }

    /// Makes a layer a LoRA target.
    pub(crate) fn register(
        &self,
        origin: Origin,
        weight: Option<Rc<dyn Projection>>,
        bias: Option<Array>,
        kernels: &'static dyn Kernels,
        dtype: Dtype,
    ) -> Rc<LoraTarget> {
        let base = BaseLayer { origin, weight, bias, kernels, dtype };
        let target = Rc::new(LoraTarget { base, updates: RefCell::default() });
        self.targets.borrow_mut().push(target.clone());
        target
    }
}
