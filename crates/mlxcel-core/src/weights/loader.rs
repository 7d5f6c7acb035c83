//! Hands a checkpoint's tensors to layers, in the types that their kernels want.

mod matrices;
mod measure;
mod tensors;
mod views;

use std::fmt::Display;
use std::path::Path;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::quantization::Quantization;
use super::scope::Scope;
use super::store::Store;
use super::tally::Tally;
use crate::backend::Kernels;
use crate::lora::Adapters;
use crate::{Config, KernelChoice, PipelineStage, Precision, Result};

/// The tensors of a checkpoint. Loading a model takes them out, so one `Weights` makes one model.
#[derive(Clone)]
pub struct Weights {
    checkpoint: Rc<Checkpoint>,
    scope: Scope,
    access: Access,
    target: Target,
    hints: Hints,
    /// Where products are entered, if adapters may change them.
    adapters: Option<Adapters>,
    stage: PipelineStage,
}

/// What every view of a checkpoint shares.
struct Checkpoint {
    store: Store,
    tally: Tally,
    quantization: Quantization,
    stored_dtype: Dtype,
}

impl Checkpoint {
    fn new(store: Store, quantization: Quantization) -> Self {
        Self { stored_dtype: store.main_dtype(), store, tally: Tally::default(), quantization }
    }
}

/// What taking a tensor does.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Access {
    /// Checks it and reads it.
    Read,
    /// Checks it and leaves it on the disk.
    Verify,
    /// Makes a placeholder, since there are no files.
    Blueprint,
    /// Makes a placeholder that takes no memory, for a module that will never run.
    Skip,
}

/// How the layers will compute.
#[derive(Clone, Copy)]
struct Target {
    kernels: &'static dyn Kernels,
    dtype: Dtype,
    cache_bits: Option<i32>,
    wants_prediction_layers: bool,
}

/// What a family knows of its tensors, and a config does not say.
#[derive(Clone, Copy, Default)]
struct Hints {
    channels_last: bool,
    /// A placeholder is then not quantised.
    usually_dense: bool,
}

impl Weights {
    /// Opens the safetensors files in `folder`, which `config` describes.
    pub fn open(
        folder: impl AsRef<Path>,
        config: &Config,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        quantization.check_loadable()?;
        let checkpoint = Checkpoint::new(Store::open(folder.as_ref())?, quantization);
        Ok(Self::new(checkpoint, Access::Read, precision, kernels))
    }

    /// The type of activations.
    pub fn dtype(&self) -> Dtype {
        self.target.dtype
    }

    /// A view of the tensors under `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { scope: self.scope.at(name), ..self.clone() }
    }

    /// Whether the files hold `name`.
    pub fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    /// Takes the unquantised tensor `name`, which must have `shape`, in the type of activations.
    pub fn tensor(&self, name: &str, shape: &[i32]) -> Result<Array> {
        self.tensor_as(name, shape, self.dtype())
    }

    fn new(
        checkpoint: Checkpoint,
        access: Access,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Self {
        let kernels = kernels.kernels_for(precision);
        let dtype = precision.dtype(kernels, checkpoint.stored_dtype);
        Self {
            checkpoint: Rc::new(checkpoint),
            scope: Scope::default(),
            access,
            target: Target { kernels, dtype, cache_bits: None, wants_prediction_layers: false },
            hints: Hints::default(),
            adapters: None,
            stage: PipelineStage::WHOLE,
        }
    }
}
