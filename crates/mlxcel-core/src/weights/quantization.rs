//! What a config says about how its matrices are quantised.

use serde_json::Value;

use super::fp8::Fp8;
use super::hadamard_pack::{self, PackedModule};
use super::vendor::Vendor;
use crate::backend::Format;
use crate::{Config, Error, ErrorKind, Result};

/// The sections in which a config may state its quantisation. MLX's own is the first.
pub(super) const CONFIG_KEYS: [&str; 2] = ["quantization", "quantization_config"];

pub(crate) enum Quantization {
    None,
    Mlx {
        default: Format,
        /// `None` leaves a module unquantised.
        modules: Vec<(String, Option<Format>)>,
    },
    /// Only the listed modules are quantised, most of them in a rotated basis.
    HadamardPack {
        format: Format,
        modules: Vec<PackedModule>,
    },
    /// gpt-oss as it is published: its experts in mxfp4, and all else in floats.
    Mxfp4Experts,
    /// Can be measured and converted, but not loaded.
    Fp8(Fp8),
    Vendor(Vendor),
    /// Any other scheme from outside MLX, which can be measured but not loaded.
    Foreign {
        method: String,
        bits: i32,
    },
}

impl Quantization {
    pub fn read(config: &Config) -> Result<Self> {
        if config.model_type().is_ok_and(|name| name == hadamard_pack::MODEL_TYPE) {
            let format = Format::read(&config.section("quantization")?)?;
            return Ok(Self::HadamardPack {
                format,
                modules: hadamard_pack::read(config, format)?,
            });
        }
        let Some(key) = CONFIG_KEYS.into_iter().find(|key| config.raw(key).is_some()) else {
            // Kimi K2.5's original states its format in the text model's config only.
            let text = config.maybe("text_config", Config::section)?;
            let nested = text.and_then(|text| Self::read(&text).ok());
            return Ok(nested
                .filter(|nested| matches!(nested, Self::Vendor(_) | Self::Foreign { .. }))
                .unwrap_or(Self::None));
        };
        let section = config.section(key)?;
        if let Some(method) =
            section.optional::<String>("quant_method")?.filter(|_| key == "quantization_config")
        {
            if method == "mxfp4" && config.model_type().is_ok_and(|name| name == "gpt_oss") {
                return Ok(Self::Mxfp4Experts);
            }
            if let Some(fp8) = Fp8::read(&method, &section, config)? {
                return Ok(Self::Fp8(fp8));
            }
            let name = match section.optional::<String>("quant_algo")? {
                Some(algorithm) => format!("{method} {algorithm}"),
                None => method.clone(),
            };
            if let Some(vendor) = Vendor::read(&method, &name, &section)? {
                return Ok(Self::Vendor(vendor));
            }
            let four_bits = section.flag("load_in_4bit")? || name.to_lowercase().contains("fp4");
            let stated = section.maybe("bits", Config::count)?.or(compressed_bits(&section));
            let bits = stated.unwrap_or(if four_bits { 4 } else { 8 });
            return Ok(Self::Foreign { method: name, bits });
        }
        let default = Format::read(&section)?;
        let mut modules = Vec::new();
        for module in section.keys() {
            let format = match section.raw(module) {
                Some(Value::Object(_)) => Some(Format::read(&section.section(module)?)?),
                Some(Value::Bool(quantised)) => quantised.then_some(default),
                _ => continue,
            };
            modules.push((without_wrappers(module).to_owned(), format));
        }
        Ok(Self::Mlx { default, modules })
    }

    pub fn check_loadable(&self) -> Result<()> {
        let message = match self {
            Self::Fp8(_) => "the weights are in FP8, which MLX cannot compute with\nconvert them \
                             first: mlxcel convert MODEL -q --mlx-path FOLDER"
                .into(),
            Self::Vendor(vendor) => return vendor.check_held(vendor.obstacle),
            Self::Foreign { method, .. } => format!(
                "the weights are quantised with `{method}`, in a form that is not supported; use an \
                 MLX conversion of this model, such as one from mlx-community"
            ),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Whether `convert` can read the weights, if only by widening them.
    pub fn is_convertible(&self) -> bool {
        !matches!(self, Self::Foreign { .. })
    }

    /// The format that the config gives `module`.
    pub fn of(&self, module: &str) -> Option<Format> {
        if matches!(self, Self::Mxfp4Experts | Self::Fp8(Fp8 { has_fp4_experts: true, .. })) {
            let is_expert = [".experts.", ".switch_mlp."].iter().any(|part| module.contains(part));
            return is_expert.then_some(Format::MXFP4);
        }
        if let Self::Vendor(vendor) = self {
            return vendor.format_of(module);
        }
        if let Self::HadamardPack { format, .. } = self {
            return self.packed_module(module).map(|_| *format);
        }
        let Self::Mlx { default, modules } = self else {
            return None;
        };
        let listed = modules.iter().find(|(name, _)| name == without_wrappers(module));
        listed.map_or(Some(*default), |(_, format)| *format)
    }

    /// The size of the blocks in which `module` rotates its inputs, if it does.
    pub fn hadamard_block(&self, module: &str) -> Option<i32> {
        Some(self.packed_module(module)?.block).filter(|&block| block > 0)
    }

    fn packed_module(&self, module: &str) -> Option<&PackedModule> {
        let Self::HadamardPack { modules, .. } = self else {
            return None;
        };
        modules.iter().find(|listed| without_wrappers(&listed.path) == without_wrappers(module))
    }

    /// The formats that a quantised `module` may have, the likeliest first. Converters do not list
    /// every module's format in the config.
    pub fn candidates(&self, module: &str) -> Vec<Format> {
        let default = match self {
            Self::Mlx { default, .. } => default,
            Self::Vendor(_) => return Format::all().collect(),
            _ => return Vec::from_iter(self.of(module)),
        };
        let (same_group, others): (Vec<_>, Vec<_>) =
            Format::all().partition(|format| format.group == default.group);
        [Vec::from_iter(self.of(module)), self.formats(), same_group, others].concat()
    }

    /// Every format that the config mentions, the default first.
    fn formats(&self) -> Vec<Format> {
        let Self::Mlx { default, modules } = self else {
            return Vec::new();
        };
        let mut formats = vec![*default];
        for format in modules.iter().filter_map(|(_, format)| *format) {
            if !formats.contains(&format) {
                formats.push(format);
            }
        }
        formats
    }

    pub fn describe(&self) -> Option<String> {
        match self {
            Self::None => None,
            Self::Mlx { .. } => {
                Some(self.formats().iter().map(Format::to_string).collect::<Vec<_>>().join("; "))
            }
            Self::HadamardPack { format, .. } => Some(format!("{format}, rotated")),
            Self::Mxfp4Experts => Some(Format::MXFP4.to_string()),
            Self::Fp8(fp8) if fp8.has_fp4_experts => Some(format!("fp8; {}", Format::MXFP4)),
            Self::Fp8(_) => Some("fp8".into()),
            Self::Vendor(vendor) => Some(vendor.name.clone()),
            Self::Foreign { method, .. } => Some(method.clone()),
        }
    }
}

/// The bits of a weight in the first group of a compressed-tensors config.
fn compressed_bits(settings: &Config) -> Option<i32> {
    let group = settings.raw("config_groups")?.as_object()?.values().next()?;
    Config::from_value(group["weights"].clone()).count("num_bits").ok()
}

/// `module` without its `model.` and `language_model.` prefixes. Converters disagree on those, even
/// between one checkpoint's config and its tensors.
fn without_wrappers(mut module: &str) -> &str {
    while let Some(rest) =
        ["model.", "language_model."].iter().find_map(|prefix| module.strip_prefix(prefix))
    {
        module = rest;
    }
    module
}
