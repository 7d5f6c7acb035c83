//! Quantises, dequantises or retypes a checkpoint, into the layout that mlx-lm reads.

mod fuse;
mod layout;
mod packing;
mod plan;
mod recipe;

use std::collections::HashMap;
use std::path::Path;

use mlx_rs::Dtype;
use serde_json::{Map, Value, json};

use self::packing::Formats;
pub use self::plan::Plan;
use self::recipe::Recipe;
use super::files::{self, FLOATS};
use super::hadamard_pack;
use super::quantization::{CONFIG_KEYS, Quantization};
use super::vendor::Wanted;
use super::writer::{Planned, Tensors};
use crate::backend::ops::cast;
use crate::backend::{Format, Mode};
use crate::lora::Origins;
use crate::{Config, Error, Precision, Result};

/// Tensors that are never narrowed, since half precision would spoil them.
const KEPT_WIDE: [&str; 6] = [
    "A_log",
    "e_score_correction_bias",
    "expert_bias",
    "gate.bias",
    "global_scale",
    "softmax_offset",
];

/// What to do to a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Conversion {
    /// Whether to quantise the matrices.
    pub quantize: bool,
    /// `affine`, `mxfp4`, `mxfp8` or `nvfp4`. `None` is `affine`.
    pub mode: Option<String>,
    /// The bits of each weight. `None` is the mode's default.
    pub bits: Option<i32>,
    /// The weights that share a scale. `None` is the mode's default.
    pub group_size: Option<i32>,
    /// One of mlx-lm's mixed recipes, such as `mixed_4_6`, in place of `bits`.
    pub recipe: Option<String>,
    /// Whether to turn quantised matrices back into floats.
    pub dequantize: bool,
    /// The type of the floats. `Auto` keeps the stored type.
    pub precision: Precision,
    /// The names of tensors to leave out.
    pub omitted: Vec<String>,
}

impl Conversion {
    /// Refuses what cannot be done to the model of `config`.
    pub fn check(&self, config: &Config) -> Result<()> {
        self.format()?;
        match (Quantization::read(config)?, self.quantize, self.dequantize) {
            (Quantization::None, _, true) => {
                Err(Error::input("the model is not quantised, so it cannot be dequantised"))
            }
            (Quantization::Mlx { .. } | Quantization::HadamardPack { .. }, true, _) => {
                Err(Error::input(
                    "the model is quantised already; start from the original, or dequantise it first",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Refuses to calibrate what has no original that runs, or no scales and biases to choose.
    pub fn check_calibrating(&self, config: &Config) -> Result<()> {
        if self.format()?.is_none_or(|format| format.mode != Mode::Affine) {
            return Err(Error::input("only affine quantisation can be calibrated"));
        }
        if matches!(Quantization::read(config)?, Quantization::Fp8(_) | Quantization::Vendor(_)) {
            return Err(Error::input(
                "calibration needs a model in floats, and this one is quantised\nstart from the original, or \
                 convert this one with --dequantize first",
            ));
        }
        Ok(())
    }

    /// Refuses to quantise or narrow a fused model: an adapter's changes are often smaller than one
    /// rounding step.
    pub fn check_fusing(&self) -> Result<()> {
        if self.quantize || !matches!(self.precision, Precision::Auto | Precision::F32) {
            return Err(Error::input(
                "a fused model is written in f32, since rounding can erase much of an adapter\nto \
                 accept that, fuse first and then convert the result",
            ));
        }
        Ok(())
    }

    /// Writes the model in `f32`, with the adapter in `folder` fused in. `origins` describes the
    /// model's linear layers, which know some tensors by `new_names`.
    pub fn write_fused(
        &self,
        source: &Path,
        config: &Config,
        target: &Path,
        folder: &Path,
        origins: &Origins,
        new_names: &HashMap<String, String>,
    ) -> Result<()> {
        let changes_experts = origins.fit(folder)?.changes_experts(origins);
        let dequantize = !matches!(Quantization::read(config)?, Quantization::None);
        let exact = Self { dequantize, precision: Precision::F32, ..self.clone() };
        let mut plan = exact.plan(source, config)?;
        if changes_experts && !matches!(Quantization::read(config)?, Quantization::Mxfp4Experts) {
            layout::rearrange(&mut plan.tensors, config)?;
        }
        if fuse::fuse(&mut plan.tensors, folder, origins, new_names)? {
            plan.fields.insert("tie_word_embeddings".into(), false.into());
            if let Some(Value::Object(text)) = plan.fields.get_mut("text_config") {
                text.insert("tie_word_embeddings".into(), false.into());
            }
        }
        plan.write(target)
    }

    /// What this conversion makes of the model in `source`, with nothing loaded or computed yet.
    pub fn plan(&self, source: &Path, config: &Config) -> Result<Plan> {
        let format = self.format()?;
        let dtype = self.dtype().map(|(dtype, _)| dtype);
        let mut tensors = Planned::all_stored(files::open(source)?.tensors);
        let quantization = Quantization::read(config)?;
        tensors.retain(|name, _| !self.omitted.contains(name));
        if let Quantization::Vendor(vendor) = &quantization {
            let wanted = if self.dequantize { Wanted::Floats } else { Wanted::Storable };
            vendor.translate(&mut tensors, wanted, dtype)?;
        } else if let Quantization::Fp8(fp8) = quantization {
            fp8.widen(&mut tensors, dtype.unwrap_or(Dtype::Bfloat16))?;
            // Quantising would round experts in FP4 a second time, so they stay as they are.
            if !self.quantize {
                packing::dequantize(&mut tensors, &quantization, dtype)?;
            }
        } else if self.dequantize {
            if matches!(quantization, Quantization::Mxfp4Experts) {
                layout::rearrange(&mut tensors, config)?;
            }
            packing::dequantize(&mut tensors, &quantization, dtype)?;
        }
        if let Some(dtype) = dtype {
            retype(&mut tensors, dtype)?;
        }
        let mut formats = Formats::new();
        let kept = tensors.values().find_map(|tensor| tensor.format);
        if format.or(kept).is_some() {
            layout::rearrange(&mut tensors, config)?;
        }
        if let Some(format) = format {
            if kept.is_some() {
                tracing::warn!(
                    "the modules that are quantised already keep their bits; only the others are quantised"
                );
            }
            formats = packing::choose_formats(&tensors, format)?;
            if let Some(recipe) = self.recipe()? {
                recipe.apply(&mut formats, config)?;
            }
        }
        Ok(Plan {
            source: source.to_owned(),
            source_config: config.clone(),
            fields: self.converted_fields(config, &quantization),
            tensors,
            default: format.or(kept),
            formats,
        })
    }

    fn converted_fields(&self, config: &Config, quantization: &Quantization) -> Map<String, Value> {
        let mut fields = config.fields().clone();
        if self.dequantize || matches!(quantization, Quantization::Fp8(_) | Quantization::Vendor(_))
        {
            fields.retain(|key, _| !CONFIG_KEYS.contains(&key.as_str()));
            if let Some(Value::Object(text)) = fields.get_mut("text_config") {
                text.retain(|key, _| !CONFIG_KEYS.contains(&key.as_str()));
            }
            if matches!(quantization, Quantization::HadamardPack { .. }) {
                hadamard_pack::make_plain(&mut fields);
            }
        }
        if let Some((_, name)) = self.dtype() {
            fields.shift_remove("dtype");
            fields.insert("torch_dtype".into(), name.into());
        }
        fields
    }

    /// The type to convert to, and its name in a config.
    fn dtype(&self) -> Option<(Dtype, &'static str)> {
        match self.precision {
            Precision::Auto => None,
            Precision::F32 => Some((Dtype::Float32, "float32")),
            Precision::Bf16 => Some((Dtype::Bfloat16, "bfloat16")),
            Precision::F16 => Some((Dtype::Float16, "float16")),
        }
    }

    fn recipe(&self) -> Result<Option<Recipe>> {
        let is_affine = self.mode.as_ref().is_none_or(|mode| mode == "affine");
        if self.recipe.is_some() && (self.bits.is_some() || !is_affine) {
            return Err(Error::input("a mixed recipe is affine, and chooses the bits itself"));
        }
        self.recipe.as_deref().map(Recipe::named).transpose()
    }

    fn format(&self) -> Result<Option<Format>> {
        let bits = self.recipe()?.map(|recipe| recipe.fewer_bits).or(self.bits);
        let settings = Config::from_value(
            json!({"mode": self.mode, "bits": bits, "group_size": self.group_size}),
        );
        let unknown = |_| {
            Error::input(
                "there is no such quantisation\naffine takes 2, 3, 4, 5, 6 or 8 bits in groups of \
                 32, 64 or 128; mxfp4, mxfp8 and nvfp4 have their own",
            )
        };
        self.quantize.then(|| Format::read(&settings).map_err(unknown)).transpose()
    }
}

fn retype(tensors: &mut Tensors, dtype: Dtype) -> Result<()> {
    for (name, Planned { array, .. }) in tensors {
        let is_sensitive = KEPT_WIDE.iter().any(|kept| name.ends_with(kept));
        if FLOATS.contains(&array.dtype()) && (dtype == Dtype::Float32 || !is_sensitive) {
            *array = cast(array, dtype)?;
        }
    }
    Ok(())
}
