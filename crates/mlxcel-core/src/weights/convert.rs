//! Quantises, dequantises or retypes a checkpoint, into the layout that mlx-lm reads.

use std::collections::BTreeMap;
use std::path::Path;

use mlx_rs::{Array, Dtype, ops};
use serde_json::{Value, json};

use super::files::{self, FLOATS};
use super::quantization::Quantization;
use super::writer::{self, Named, Planned};
use crate::format::{Format, Mode, Packing};
use crate::matrix::{Matrix, row_scales};
use crate::ops::{cast, split};
use crate::{Config, Error, Precision, Result, ffi};

/// Parts of the names of modules that stay unquantised. Towers and routers are small and
/// sensitive, and latent attention takes its expansion apart when it loads.
const KEPT_WHOLE: [&str; 7] =
    ["vision", "projector", "connector", "conv1d", "kv_b_proj", ".gate.", ".router."];
/// Tensors that are never narrowed, since half precision would spoil them.
const KEPT_WIDE: [&str; 3] = ["A_log", "e_score_correction_bias", "global_scale"];
/// The tensors of a quantised module.
const PARTS: [&str; 4] = ["weight", "scales", "biases", "global_scale"];

type Tensors = BTreeMap<String, Planned>;

/// What to do to a checkpoint.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Conversion {
    pub quantize: bool,
    pub mode: Option<String>,
    pub bits: Option<i32>,
    pub group_size: Option<i32>,
    pub dequantize: bool,
    /// `Auto` keeps the stored type.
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
            (Quantization::Mlx { .. }, true, _) => Err(Error::input(
                "the model is quantised already; start from the original, or dequantise it first",
            )),
            _ => Ok(()),
        }
    }

    /// Writes the weights and `config.json` of the model in `source` to `target`.
    pub fn write(&self, source: &Path, config: &Config, target: &Path) -> Result<()> {
        let tensors = self.plan(source, config)?;
        // mlx-vlm renames and transposes a tower's tensors unless a file claims to be in its layout.
        let has_tower = tensors.iter().any(|(name, _)| name.contains("vision"));
        writer::write(target, tensors, if has_tower { "pt" } else { "mlx" })
            .map_err(|error| files::explain(source, error))?;
        let path = target.join("config.json");
        std::fs::write(&path, format!("{:#}\n", self.converted_config(config)?))
            .map_err(|error| Error::writing(&path, error))
    }

    /// The converted tensors, with nothing read or computed yet.
    pub(super) fn plan(&self, source: &Path, config: &Config) -> Result<Named> {
        let format = self.format()?;
        let dtype = self.dtype().map(|(dtype, _)| dtype);
        let stored = files::open(source)?.tensors.into_iter();
        let mut tensors: Tensors =
            stored.map(|(name, tensor)| (name, Planned::stored(tensor))).collect();
        if self.dequantize {
            dequantize(&mut tensors, &Quantization::read(config)?, dtype)?;
        }
        if format.is_some() {
            stack_experts(&mut tensors)?;
        }
        if let Some(dtype) = dtype {
            retype(&mut tensors, dtype)?;
        }
        match format {
            Some(format) => quantize(tensors, format),
            None => Ok(tensors.into_iter().collect()),
        }
    }

    fn converted_config(&self, config: &Config) -> Result<Value> {
        const KEYS: [&str; 2] = ["quantization", "quantization_config"];
        let mut fields = config.fields().clone();
        if self.dequantize {
            fields.retain(|key, _| !KEYS.contains(&key.as_str()));
        }
        if let Some(Format { mode, bits, group }) = self.format()? {
            let settings =
                json!({"group_size": group, "bits": bits, "mode": mode.name().to_string_lossy()});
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

fn quantize(tensors: Tensors, format: Format) -> Result<Named> {
    let count = tensors.len();
    let mut converted = Vec::new();
    for (name, tensor) in tensors {
        match name.strip_suffix(".weight") {
            Some(module) if is_quantisable(&name, &tensor.array, format) => {
                for (part, array) in PARTS.into_iter().zip(ffi::quantize(&tensor.array, format)?) {
                    converted.push((format!("{module}.{part}"), tensor.with(array)));
                }
            }
            _ => converted.push((name, tensor)),
        }
    }
    if converted.len() == count {
        return Err(Error::input(format!(
            "no matrix of this model divides into groups of {}; try a smaller group size",
            format.group
        )));
    }
    Ok(converted)
}

fn is_quantisable(name: &str, tensor: &Array, format: Format) -> bool {
    tensor.ndim() >= 2
        && FLOATS.contains(&tensor.dtype())
        && format.widths(tensor.dim(-1)).is_some()
        && !KEPT_WHOLE.iter().any(|kept| name.contains(kept))
}

fn dequantize(
    tensors: &mut Tensors,
    quantization: &Quantization,
    dtype: Option<Dtype>,
) -> Result<()> {
    let modules: Vec<String> =
        tensors.keys().filter_map(|name| Some(name.strip_suffix(".scales")?.into())).collect();
    for module in modules {
        let damaged = || {
            Error::model(format!("tensor {module}.weight does not match its scales in any format"))
        };
        let parts = PARTS.map(|part| tensors.remove(&format!("{module}.{part}")));
        let sources = parts.iter().flatten().flat_map(|part| part.sources.clone()).collect();
        let [values, scales, biases, global_scale] = parts.map(|part| Some(part?.array));
        let (values, scales) = values
            .zip(scales)
            .filter(|(values, scales)| values.ndim() > 1 && scales.ndim() > 1)
            .ok_or_else(damaged)?;
        let fits = |format: &Format| {
            format.widths(scales.dim(-1).saturating_mul(format.group))
                == Some([values.dim(-1), scales.dim(-1)])
                && (format.mode == Mode::Affine) == biases.is_some()
        };
        let format = quantization.candidates(&module).into_iter().find(fits).ok_or_else(damaged)?;
        let dtype =
            dtype.unwrap_or(if biases.is_some() { scales.dtype() } else { Dtype::Bfloat16 });
        let row_scales = global_scale.map(|scale| row_scales(&scale, &values)).transpose()?;
        let matrix =
            Matrix { values, packing: Some(Packing { scales, biases, row_scales, format }) };
        let array = matrix.to_floats(dtype)?;
        tensors.insert(format!("{module}.weight"), Planned { array, sources });
    }
    Ok(())
}

/// mlx-lm stacks separate experts as it loads them, but in some families only unquantised ones.
fn stack_experts(tensors: &mut Tensors) -> Result<()> {
    for name in Vec::from_iter(tensors.keys().cloned()) {
        if let Some(module) = name.strip_suffix(".experts.down_proj") {
            // Llama 4's originals are stacked already, but transposed, with gate and up joined.
            let mut take = |part: &str| {
                tensors
                    .remove(&format!("{module}.experts.{part}"))
                    .filter(|stack| stack.array.ndim() == 3)
            };
            let (joined, down) = take("gate_up_proj").zip(take("down_proj")).ok_or_else(|| {
                Error::model(format!("tensor {name} has no gate_up_proj to match"))
            })?;
            let halves = split(&joined.array, 2, [joined.array.dim(2) / 2; 2])?;
            let [gate, up] = halves.map(|half| joined.with(half));
            for (part, stack) in [("gate", gate), ("up", up), ("down", down)] {
                let transposed = stack.with(stack.array.swap_axes(1, 2)?);
                tensors.insert(format!("{module}.experts.{part}_proj.weight"), transposed);
            }
        } else if let Some((module, part)) =
            name.strip_suffix(".weight").and_then(|name| name.split_once(".experts.0."))
        {
            let experts: Vec<Planned> = (0..)
                .map_while(|expert| {
                    tensors.remove(&format!("{module}.experts.{expert}.{part}.weight"))
                })
                .collect();
            let part = match (part, module.ends_with("mixer")) {
                ("up_proj", true) => "fc1",
                ("down_proj", true) => "fc2",
                ("w1", _) => "gate_proj",
                ("w2", _) => "down_proj",
                ("w3", _) => "up_proj",
                (part, _) => part,
            };
            let arrays: Vec<&Array> = experts.iter().map(|expert| &expert.array).collect();
            let array = ops::stack(&arrays, 0)?;
            let sources = experts.into_iter().flat_map(|expert| expert.sources).collect();
            tensors
                .insert(format!("{module}.switch_mlp.{part}.weight"), Planned { array, sources });
        }
    }
    Ok(())
}
