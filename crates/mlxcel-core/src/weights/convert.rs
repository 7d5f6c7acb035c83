//! Quantises, dequantises or retypes a checkpoint, into the layout that mlx-lm reads.

use std::collections::BTreeMap;
use std::path::Path;

use mlx_rs::{Array, Dtype, ops};
use serde_json::{Value, json};

use super::quantization::Quantization;
use super::{FLOATS, Format, Matrix, Mode, Packing, files, writer};
use crate::ops::{cast, split};
use crate::{Config, Error, Precision, Result, ffi};

/// Parts of the names of modules that stay unquantised. Towers and routers are small and
/// sensitive, and latent attention takes its expansion apart when it loads.
const KEPT_WHOLE: [&str; 7] =
    ["vision", "projector", "connector", "conv1d", "kv_b_proj", ".gate.", ".router."];
/// Tensors that are never narrowed, since half precision would spoil them.
const KEPT_WIDE: [&str; 2] = ["A_log", "e_score_correction_bias"];

type Tensors = BTreeMap<String, Array>;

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
        let (format, mut fields) = (self.format()?, config.fields().clone());
        let dtype = match self.precision {
            Precision::Auto => None,
            Precision::F32 => Some((Dtype::Float32, "float32")),
            Precision::Bf16 => Some((Dtype::Bfloat16, "bfloat16")),
            Precision::F16 => Some((Dtype::Float16, "float16")),
        };
        let mut tensors: Tensors = files::open(source)?.into_iter().collect();
        if self.dequantize {
            dequantize(&mut tensors, &Quantization::read(config)?, dtype.map(|(dtype, _)| dtype))?;
            fields
                .retain(|key, _| !["quantization", "quantization_config"].contains(&key.as_str()));
        }
        if format.is_some() {
            stack_experts(&mut tensors)?;
        }

        let (mut converted, count) = (Vec::new(), tensors.len());
        for (name, mut tensor) in tensors {
            let is_sensitive = KEPT_WIDE.iter().any(|kept| name.ends_with(kept));
            if let Some((dtype, _)) = dtype
                && FLOATS.contains(&tensor.dtype())
                && (dtype == Dtype::Float32 || !is_sensitive)
            {
                tensor = cast(&tensor, dtype)?;
            }
            match (
                name.strip_suffix(".weight"),
                format.filter(|format| is_quantisable(&name, &tensor, *format)),
            ) {
                (Some(module), Some(format)) => {
                    let names =
                        ["weight", "scales", "biases"].map(|part| format!("{module}.{part}"));
                    converted.extend(names.into_iter().zip(ffi::quantize(&tensor, format)?));
                }
                _ => converted.push((name, tensor)),
            }
        }
        if let Some(Format { mode, bits, group }) = format {
            if converted.len() == count {
                return Err(Error::input(format!(
                    "no matrix of this model divides into groups of {group}; try a smaller group size"
                )));
            }
            let settings =
                json!({"group_size": group, "bits": bits, "mode": mode.name().to_string_lossy()});
            fields.extend(
                ["quantization", "quantization_config"]
                    .map(|key| (key.to_owned(), settings.clone())),
            );
        }
        if let Some((_, name)) = dtype {
            fields.shift_remove("dtype");
            fields.insert("torch_dtype".into(), name.into());
        }

        // mlx-vlm renames and transposes a tower's tensors unless a file claims to be in its layout.
        let has_tower = converted.iter().any(|(name, _)| name.contains("vision"));
        writer::write(target, converted, if has_tower { "pt" } else { "mlx" })?;
        let path = target.join("config.json");
        std::fs::write(&path, format!("{:#}\n", Value::from(fields)))
            .map_err(|error| Error::writing(&path, error))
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
            Error::model(format!(
                "tensor {module}.weight does not match its scales in any format that config.json names"
            ))
        };
        let [values, scales, biases] =
            ["weight", "scales", "biases"].map(|part| tensors.remove(&format!("{module}.{part}")));
        let (values, scales) = values
            .zip(scales)
            .filter(|(values, scales)| values.ndim() > 1 && scales.ndim() > 1)
            .ok_or_else(damaged)?;
        let fits = |format: &Format| {
            format.widths(scales.dim(-1).saturating_mul(format.group))
                == Some([values.dim(-1), scales.dim(-1)])
                && (format.mode == Mode::Affine) == biases.is_some()
        };
        let format = quantization
            .of(&module)
            .into_iter()
            .chain(quantization.formats())
            .find(fits)
            .ok_or_else(damaged)?;
        let dtype =
            dtype.unwrap_or(if biases.is_some() { scales.dtype() } else { Dtype::Bfloat16 });
        let matrix = Matrix { values, packing: Some(Packing { scales, biases, format }) };
        tensors.insert(format!("{module}.weight"), matrix.to_floats(dtype)?);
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
                    .filter(|stack| stack.ndim() == 3)
            };
            let (joined, down) = take("gate_up_proj").zip(take("down_proj")).ok_or_else(|| {
                Error::model(format!("tensor {name} has no gate_up_proj to match"))
            })?;
            let [gate, up] = split(&joined, 2, [joined.dim(2) / 2; 2])?;
            for (part, stack) in [("gate", gate), ("up", up), ("down", down)] {
                tensors
                    .insert(format!("{module}.experts.{part}_proj.weight"), stack.swap_axes(1, 2)?);
            }
        } else if let Some((module, part)) =
            name.strip_suffix(".weight").and_then(|name| name.split_once(".experts.0."))
        {
            let experts: Vec<Array> = (0..)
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
            tensors.insert(format!("{module}.switch_mlp.{part}.weight"), ops::stack(&experts, 0)?);
        }
    }
    Ok(())
}
