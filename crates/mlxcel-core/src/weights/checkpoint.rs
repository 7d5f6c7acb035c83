//! What every view of one checkpoint shares.

use std::path::Path;

use mlx_rs::Dtype;

use super::quantization::Quantization;
use super::store::Store;
use super::tally::Tally;
use super::writer::Tensors;
use crate::{Config, Precision, Result};

pub(super) struct Checkpoint {
    pub store: Store,
    pub tally: Tally,
    pub quantization: Quantization,
    /// The type that most of its floats are stored in.
    pub stored_dtype: Dtype,
}

impl Checkpoint {
    /// The files in `folder`, which must be in a format that MLX computes with.
    pub fn open(folder: &Path, config: &Config, precision: Precision) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        quantization.check_loadable()?;
        let store = Store::open(folder)?;
        if let Quantization::Vendor(vendor) = &quantization {
            // A zero point times its scale needs more bits than the scale has.
            let dtype = (precision == Precision::F32).then_some(Dtype::Float32);
            vendor.check_held(store.translate(vendor, dtype)?)?;
        }
        Ok(Self::new(store, quantization))
    }

    /// Like [`Self::open`], but what MLX cannot compute with is widened.
    pub fn open_widened(folder: &Path, config: &Config) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        let store = Store::open(folder)?;
        match &quantization {
            Quantization::Fp8(fp8) => {
                store.rewrite(|tensors| fp8.widen(tensors, Dtype::Bfloat16))?
            }
            Quantization::Vendor(vendor) => _ = store.translate(vendor, None)?,
            _ => quantization.check_loadable()?,
        }
        Ok(Self::new(store, quantization))
    }

    /// Whether its quantised matrices lie in their files as the kernels read them, and so can stay there.
    pub fn can_stream(&self) -> bool {
        !matches!(self.quantization, Quantization::Vendor(_))
    }

    /// Lazy `tensors`, which `config` describes.
    pub fn of_tensors(tensors: Tensors, config: &Config) -> Result<Self> {
        Ok(Self::new(Store::of_tensors(tensors), Quantization::read(config)?))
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
