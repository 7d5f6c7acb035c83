//! Measuring and verifying a model by loading it, with no tensor read.

use std::fmt::Display;
use std::path::Path;

use mlx_rs::Dtype;

use super::{Access, Checkpoint, Weights};
use crate::weights::quantization::Quantization;
use crate::weights::store::Store;
use crate::weights::tally::Tally;
use crate::weights::unread::Unread;
use crate::{Config, KernelChoice, Precision, Result};

#[doc(hidden)]
impl Weights {
    /// Weights that have every tensor asked for, as a placeholder that is never computed. Loading a
    /// model from them measures it without its files.
    pub fn blueprint(config: &Config, precision: Precision, kernels: KernelChoice) -> Result<Self> {
        let named = config.clone().with_alias("dtype", "torch_dtype");
        let stored_dtype = match named.raw("dtype").and_then(|name| name.as_str()) {
            Some("float32") => Dtype::Float32,
            Some("float16") => Dtype::Float16,
            _ => Dtype::Bfloat16,
        };
        let checkpoint = Checkpoint {
            store: Store::default(),
            tally: Tally::default(),
            quantization: Quantization::read(config)?,
            stored_dtype,
        };
        Ok(Self::new(checkpoint, Access::Blueprint, precision, kernels))
    }

    /// The files in `folder` as a conversion sees them, which is with FP8 widened. A model that is
    /// loaded from them checks each tensor's shape and reads none.
    pub fn to_verify(
        folder: &Path,
        config: &Config,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        let store = Store::open(folder)?;
        match quantization {
            Quantization::Fp8(fp8) => store.widen(fp8)?,
            _ => quantization.check_loadable()?,
        }
        Ok(Self::new(Checkpoint::new(store, quantization), Access::Verify, precision, kernels))
    }

    /// How many weights have been taken, counting packed ones singly.
    pub fn parameters(&self) -> u64 {
        self.checkpoint.tally.parameters()
    }

    /// The memory that the weights taken so far occupy.
    pub fn bytes(&self) -> u64 {
        self.checkpoint.tally.bytes()
    }

    /// The names of the tensors that no layer has taken or [skipped](Self::skipped), in order.
    pub fn unused_tensors(&self) -> Vec<String> {
        self.checkpoint.store.unused()
    }

    /// The unused tensors that the model may have been trained to compute with.
    pub fn unused_within_model(&self) -> Vec<String> {
        self.checkpoint.store.unread(Unread::Within)
    }

    /// The unused tensors that lie outside the model, and are of no known kind.
    pub fn unused_beside_model(&self) -> Vec<String> {
        self.checkpoint.store.unread(Unread::Beside)
    }

    /// Declares that `module` has no part in this model's predictions. It stays on the disk, and is
    /// neither counted nor reported as unused.
    pub fn ignore(&self, module: impl Display) {
        self.checkpoint.store.skip_module(&self.scope.full_name(&module.to_string()));
    }

    /// Whether any tensor that is left has `part` in its name. A blueprint has them all.
    pub fn mentions(&self, part: &str) -> bool {
        self.is_blueprint() || self.unused_tensors().iter().any(|name| name.contains(part))
    }

    pub fn describe_quantization(&self) -> Option<String> {
        self.checkpoint.quantization.describe()
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.checkpoint.quantization, Quantization::Fp8(_))
    }

    pub fn check_loadable(&self) -> Result<()> {
        self.checkpoint.quantization.check_loadable()
    }
}
