//! Prism's packs, whose config lists the modules that are quantised in a rotated basis.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::backend::{Format, Mode};
use crate::{Config, Result};

pub(super) const MODEL_TYPE: &str = "prism_hadamard_qwen35";
const BLOCKS: std::ops::RangeInclusive<i32> = 32..=8192;

/// An entry of the config's `modules`.
#[derive(Deserialize)]
pub(crate) struct PackedModule {
    pub path: String,
    /// The size of the rotation's blocks, or 0 for a module without one.
    pub block: i32,
}

/// Reads the list of modules, which are all in `format`.
pub(super) fn read(config: &Config, format: Format) -> Result<Vec<PackedModule>> {
    // The versions differ only in the prefixes of their tensors' names.
    if !matches!(config.optional("schema_version")?, None | Some(1 | 2)) {
        return Err(config.unsupported("schema_version"));
    }
    config.only("base_model_type", "qwen3_5")?;
    config.only("gdn_activation_layout", "grouped")?;
    if format.mode != Mode::Affine {
        return Err(config.unsupported("quantization"));
    }
    let modules: Vec<PackedModule> = config.get("modules")?;
    let is_valid = |block: i32| block == 0 || BLOCKS.contains(&block) && block.count_ones() == 1;
    match modules.iter().find(|module| !is_valid(module.block)) {
        Some(PackedModule { path, block }) => Err(config.invalid(
            "modules",
            format!("gives {path} blocks of {block}, which is no power of two from 32 to 8192"),
        )),
        None => Ok(modules),
    }
}

/// Turns a pack's config into that of the plain model, for weights that have been rotated back.
pub(super) fn make_plain(fields: &mut Map<String, Value>) {
    const OF_PACKS: [&str; 5] = [
        "base_model_type",
        "gdn_activation_layout",
        "modules",
        "schema_version",
        "tensor_namespace",
    ];
    if fields.get("tensor_namespace").is_some_and(|name| name == "mlx-lm-text") {
        fields.shift_remove("vision_config");
    }
    fields.retain(|key, _| !OF_PACKS.contains(&key.as_str()));
    fields.insert("model_type".into(), "qwen3_5".into());
}
