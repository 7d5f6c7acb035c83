//! Quantises, dequantises or retypes a checkpoint, into the layout that mlx-lm reads.

mod fuse;
mod layout;
mod packing;

use std::collections::HashMap;
use std::path::Path;

use mlx_rs::Dtype;
use serde_json::{Value, json};

use self::packing::Formats;
use super::files::{self, FLOATS};
use super::hadamard_pack;
use super::quantization::Quantization;
use super::writer::{self, Named, Planned, Tensors};
use crate::backend::Format;
use crate::backend::ops::cast;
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
    /// Whether to turn quantised matrices back into floats.
    pub dequantize: bool,
    /// The type of the floats. `Auto` keeps the stored type.
    pub precision: Precision,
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

    /// Writes the weights and `config.json` of the model in `source` to `target`.
    pub fn write(&self, source: &Path, config: &Config, target: &Path) -> Result<()> {
        let (tensors, formats) = self.plan(source, config)?;
        let converted_config = self.converted_config(config, &tensors, &formats)?;
        Self::write_planned(tensors, &converted_config, source, target)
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
        source: &Path,
        config: &Config,
        target: &Path,
        folder: &Path,
        origins: &Origins,
        new_names: &HashMap<String, String>,
    ) -> Result<()> {
        let changes_experts = origins.fit(folder)?.changes_experts(origins);
        let dequantize = !matches!(Quantization::read(config)?, Quantization::None);
        let exact = Self { dequantize, precision: Precision::F32, ..Self::default() };
        let mut tensors = Tensors::from_iter(exact.plan(source, config)?.0);
        if changes_experts && !matches!(Quantization::read(config)?, Quantization::Mxfp4Experts) {
            layout::rearrange(&mut tensors, config)?;
        }
        let is_untied = fuse::fuse(&mut tensors, folder, origins, new_names)?;
        let tensors = Named::from_iter(tensors);
        let mut fused_config = exact.converted_config(config, &tensors, &Formats::new())?;
        if is_untied {
            fused_config["tie_word_embeddings"] = false.into();
            if let Some(Value::Object(text)) = fused_config.get_mut("text_config") {
                text.insert("tie_word_embeddings".into(), false.into());
            }
        }
        Self::write_planned(tensors, &fused_config, source, target)
    }

    fn write_planned(
        tensors: Named,
        converted_config: &Value,
        source: &Path,
        target: &Path,
    ) -> Result<()> {
        // mlx-vlm renames and transposes a tower's tensors unless a file claims to be in its layout.
        let has_tower = tensors
            .iter()
            .any(|(name, _)| packing::TOWERS.iter().any(|tower| name.contains(tower)));
        writer::write(target, tensors, if has_tower { "pt" } else { "mlx" })
            .map_err(|error| files::explain(source, error))?;
        let path = target.join("config.json");
        std::fs::write(&path, format!("{converted_config:#}\n"))
            .map_err(|error| Error::writing(&path, error))
    }

    /// The converted tensors, with nothing loaded or computed yet.
    pub(super) fn plan(&self, source: &Path, config: &Config) -> Result<(Named, Formats)> {
        let format = self.format()?;
        let dtype = self.dtype().map(|(dtype, _)| dtype);
        let mut tensors = Planned::all_stored(files::open(source)?.tensors);
        let quantization = Quantization::read(config)?;
        if let Quantization::Fp8(fp8) = quantization {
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
        if self.quantize {
            layout::rearrange(&mut tensors, config)?;
        }
        match format {
            Some(format) => packing::quantize(tensors, format),
            None => Ok((tensors.into_iter().collect(), Formats::new())),
        }
    }

    fn converted_config(
        &self,
        config: &Config,
        tensors: &Named,
        formats: &Formats,
    ) -> Result<Value> {
        const KEYS: [&str; 2] = ["quantization", "quantization_config"];
        let describe = |Format { mode, bits, group }| json!({"group_size": group, "bits": bits, "mode": mode.name().to_string_lossy()});
        let quantization = Quantization::read(config)?;
        let mut fields = config.fields().clone();
        if self.dequantize || matches!(quantization, Quantization::Fp8(_)) {
            fields.retain(|key, _| !KEYS.contains(&key.as_str()));
            if let Some(Value::Object(text)) = fields.get_mut("text_config") {
                text.retain(|key, _| !KEYS.contains(&key.as_str()));
            }
            if matches!(quantization, Quantization::HadamardPack { .. }) {
                hadamard_pack::make_plain(&mut fields);
            }
        }
        if let Some(format) = self.format()? {
            let mut settings = describe(format);
            // A module that was already quantised keeps its format.
            let kept = tensors.iter().filter_map(|(name, _)| {
                let module = name.strip_suffix(".scales")?;
                Some((module, quantization.of(module)?))
            });
            let fitted = formats.iter().filter(|(_, fitted)| *fitted != format);
            for (module, own) in kept.chain(fitted.map(|(module, own)| (module.as_str(), *own))) {
                for name in layout::names_in_mlx(module, config) {
                    settings[name] = describe(own);
                }
            }
            fields.extend(KEYS.map(|key| (key.to_owned(), settings.clone())));
        }
        if let Some((_, name)) = self.dtype() {
            fields.shift_remove("dtype");
            fields.insert("torch_dtype".into(), name.into());
        }
        Ok(fields.into())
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

    fn format(&self) -> Result<Option<Format>> {
        let settings = Config::from_value(
            json!({"mode": self.mode, "bits": self.bits, "group_size": self.group_size}),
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
