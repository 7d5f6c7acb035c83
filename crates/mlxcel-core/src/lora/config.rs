//! What `adapter_config.json` says, as PEFT or mlx-lm wrote it.

use regex::Regex;
use serde_json::Value;

use crate::{Config, Result};

/// The options of PEFT that are supported: those that are read here, that only training uses, or
/// that show in the tensors.
const PEFT_OPTIONS: [&str; 33] = [
    "alpha_pattern",
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_alpha",
    "lora_bias",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "modules_to_save",
    "monteclora_config",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "target_parameters",
    "task_type",
    "use_dora",
    "use_rslora",
    "velora_config",
];
/// The initialisations that leave the base's weights alone. Others, such as PiSSA, change them.
const PLAIN_INITIALISATIONS: [&str; 5] = ["eva", "gaussian", "mica", "nora", "orthogonal"];

/// The library that wrote an adapter.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Library {
    Peft,
    MlxLm,
}

pub(super) struct AdapterConfig {
    pub library: Library,
    pub is_dora: bool,
    /// The parameters, such as stacks of experts, that PEFT adapted.
    pub parameters: Vec<String>,
    rank: ByModule<usize>,
    /// PEFT's `lora_alpha`, or mlx-lm's `scale`.
    alpha: ByModule<f64>,
    is_rank_stabilised: bool,
}

/// A value that can differ for the modules whose names match a pattern.
struct ByModule<T> {
    default: T,
    patterns: Vec<(Regex, T)>,
}

impl AdapterConfig {
    pub fn read(config: &Config) -> Result<Self> {
        if config.raw("peft_type").is_none() && config.raw("lora_parameters").is_some() {
            Self::from_mlx_lm(config)
        } else {
            Self::from_peft(config)
        }
    }

    fn from_peft(config: &Config) -> Result<Self> {
        config.get::<String>("peft_type")?;
        config.only("peft_type", "LORA")?;
        refuse_others(config, &PEFT_OPTIONS)?;
        if let Some(Value::String(name)) = config.raw("init_lora_weights")
            && !PLAIN_INITIALISATIONS.contains(&name.to_lowercase().as_str())
        {
            let complaint = format!(
                "is `{name}`, which changes the base's weights; have PEFT convert it to a plain LoRA"
            );
            return Err(config.invalid("init_lora_weights", complaint));
        }
        Ok(Self {
            library: Library::Peft,
            is_dora: config.flag("use_dora")?,
            parameters: config.optional("target_parameters")?.unwrap_or_default(),
            rank: ByModule::read(config, "r", Some("rank_pattern"), rank)?,
            alpha: ByModule::read(config, "lora_alpha", Some("alpha_pattern"), Config::get)?,
            is_rank_stabilised: config.flag("use_rslora")?,
        })
    }

    /// The file's other fields are ignored. They record a training run, or, like `alpha`, are used
    /// by neither mlx-lm's trainer nor its loader.
    fn from_mlx_lm(config: &Config) -> Result<Self> {
        let is_dora = match config.optional::<String>("fine_tune_type")?.as_deref() {
            None => config.flag("use_dora")?,
            Some("lora") => false,
            Some("dora") => true,
            Some(_) => return Err(config.unsupported("fine_tune_type")),
        };
        let lora = config.section("lora_parameters")?;
        Ok(Self {
            library: Library::MlxLm,
            is_dora,
            parameters: Vec::new(),
            rank: ByModule::read(&lora, "rank", None, rank)?,
            alpha: ByModule::read(&lora, "scale", None, Config::get)?,
            is_rank_stabilised: false,
        })
    }

    /// The rank of `module`, and the scale of its update. The name is spelt as the adapter's
    /// library spells it.
    pub fn rank_and_scale(&self, module: &str) -> (usize, f32) {
        let rank = self.rank.of(module);
        let divisor = match self.library {
            Library::MlxLm => 1.0,
            Library::Peft if self.is_rank_stabilised => (rank as f64).sqrt(),
            Library::Peft => rank as f64,
        };
        (rank, (self.alpha.of(module) / divisor) as f32)
    }
}

impl<T: Copy> ByModule<T> {
    fn read(
        config: &Config,
        key: &str,
        patterns_key: Option<&str>,
        read: impl Fn(&Config, &str) -> Result<T>,
    ) -> Result<Self> {
        let mut patterns = Vec::new();
        if let Some(key) = patterns_key.filter(|key| config.raw(key).is_some()) {
            let section = config.section(key)?;
            for pattern in section.keys() {
                let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| {
                    section.invalid(pattern, "is not a regular expression that mlxcel can read")
                })?;
                patterns.push((regex, read(&section, pattern)?));
            }
        }
        Ok(Self { default: read(config, key)?, patterns })
    }

    fn of(&self, module: &str) -> T {
        let matched = self.patterns.iter().find(|(pattern, _)| pattern.is_match(module));
        matched.map_or(self.default, |(_, value)| *value)
    }
}

fn rank(config: &Config, key: &str) -> Result<usize> {
    Ok(config.count(key)? as usize)
}

/// Any option but the `known` ones must be switched off.
fn refuse_others(config: &Config, known: &[&str]) -> Result<()> {
    let is_on = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    };
    match config.fields().iter().find(|(key, value)| !known.contains(&key.as_str()) && is_on(value))
    {
        Some((key, _)) => Err(config.unsupported(key)),
        None => Ok(()),
    }
}
