//! What every view of one checkpoint shares.

use std::path::Path;

use mlx_rs::Dtype;

use super::quantization::Quantization;
use super::store::Store;
use super::tally::Tally;
use crate::{Config, Result};

pub(super) struct Checkpoint {
    pub store: Store,
    pub tally: Tally,
    pub quantization: Quantization,
    /// The type that most of its floats are stored in.
    pub stored_dtype: Dtype,
}

impl Checkpoint {
    /// The files in `folder`, which must be in a format that MLX computes with.
    pub fn open(folder: &Path, config: &Config) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        quantization.check_loadable()?;
        Ok(Self::new(Store::open(folder)?, quantization))
    }

    /// Like [`Self::open`], but FP8 is accepted and widened.
    pub fn open_widened(folder: &Path, config: &Config) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        let store = Store::open(folder)?;
        match quantization {
            Quantization::Fp8(fp8) => store.widen(fp8)?,
            _ => quantization.check_loadable()?,
        }
        Ok(Self::new(store, quantization))
    }

    /// No tensors, and only what `config` says of them.
    pub fn without_files(config: &Config) -> Result<Self> {
        let named = config.clone().with_alias("dtype", "torch_dtype");
        let stored_dtype = match named.raw("dtype").and_then(|name| name.as_str()) {
            Some("float32") => Dtype::Float32,
            Some("float16") => Dtype::Float16,
            _ => Dtype::Bfloat16,
        };
        Ok(Self { stored_dtype, ..Self::new(Store::default(), Quantization::read(config)?) })
    }

    fn new(store: Store, quantization: Quantization) -> Self {
        Self { stored_dtype: store.main_dtype(), store, tally: Tally::default(), quantization }
    }
}
