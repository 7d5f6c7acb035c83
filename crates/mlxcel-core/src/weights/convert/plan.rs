//! A converted checkpoint before any of it is loaded or computed.

use std::path::{Path, PathBuf};

use mlx_rs::Array;
use serde_json::{Map, Value, json};

use super::layout::names_in_mlx;
use super::packing::{self, Formats};
use crate::backend::Format;
use crate::weights::files;
use crate::weights::quantization::{CONFIG_KEYS, Quantization};
use crate::weights::writer::{self, Named, Planned, Tensors};
use crate::{Config, Error, Result};

/// What a [`Conversion`](super::Conversion) will write. A module that is to be quantised stays in floats
/// until then, so that calibration can choose its format or its codes.
pub struct Plan {
    pub(super) source: PathBuf,
    pub(super) source_config: Config,
    /// The fields of the new config, but for the formats.
    pub(super) fields: Map<String, Value>,
    pub(in crate::weights) tensors: Tensors,
    /// The format that the config will give as its default.
    pub(super) default: Option<Format>,
    pub(crate) formats: Formats,
}

impl Plan {
    /// The config of the model that the tensors make up, while none of them is quantised anew.
    pub(crate) fn source_config(&self) -> &Config {
        &self.source_config
    }

    /// The floats of `module` and their future format, if it has yet to be quantised.
    pub(crate) fn floats_of(&self, module: &str) -> Option<(Array, Format)> {
        let floats = &self.tensors.get(&format!("{module}.weight"))?.array;
        Some((floats.clone(), *self.formats.get(module).filter(|_| floats.dtype().is_float())?))
    }

    /// Replaces the floats of `module` with its codes, scales and biases.
    pub(crate) fn set_codes(&mut self, module: &str, parts: [Array; 3]) {
        for (part, array) in packing::PARTS.into_iter().zip(parts) {
            self.tensors.insert(format!("{module}.{part}"), Planned::new(array, Vec::new()));
        }
    }

    /// Writes the weights and `config.json` to the folder `target`.
    pub fn write(self, target: &Path) -> Result<()> {
        let source = self.source.clone();
        let (tensors, config) = self.finish()?;
        // mlx-vlm renames and transposes a tower's tensors unless a file claims to be in its layout.
        let has_tower = tensors
            .iter()
            .any(|(name, _)| packing::TOWERS.iter().any(|tower| name.contains(tower)));
        writer::write(target, tensors, if has_tower { "pt" } else { "mlx" })
            .map_err(|error| files::explain(&source, error))?;
        let path = target.join("config.json");
        std::fs::write(&path, format!("{config:#}\n")).map_err(|error| Error::writing(&path, error))
    }

    /// The lazy tensors, with plain rounding for each module that has no codes yet, and their config.
    pub(in crate::weights) fn finish(self) -> Result<(Named, Value)> {
        let Self { source_config, mut fields, tensors, default, formats, .. } = self;
        if let Some(default) = default {
            let describe = |Format { mode, bits, group }| json!({"group_size": group, "bits": bits, "mode": mode.name().to_string_lossy()});
            let mut settings = describe(default);
            // A module that was already quantised keeps its format.
            let quantization = Quantization::read(&source_config)?;
            let kept = tensors.iter().filter_map(|(name, tensor)| {
                let module = name.strip_suffix(".scales")?;
                match tensor.format {
                    Some(format) => (format != default).then_some((module, format)),
                    None => Some((
                        module,
                        quantization.of(module).filter(|_| !formats.contains_key(module))?,
                    )),
                }
            });
            let others = formats.iter().filter(|(_, format)| **format != default);
            for (module, own) in kept.chain(others.map(|(module, own)| (module.as_str(), *own))) {
                for name in names_in_mlx(module, &source_config) {
                    settings[name] = describe(own);
                }
            }
            fields.extend(CONFIG_KEYS.map(|key| (key.to_owned(), settings.clone())));
        }
        Ok((packing::quantize(tensors, &formats)?, fields.into()))
    }
}
