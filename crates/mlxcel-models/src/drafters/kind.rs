//! Tells a drafter's kind from its config, and attaches it to its model.

use mlxcel_core::layers::Decoder;
use mlxcel_core::{Config, Error, LanguageModel, Layout, Result, Weights};
use serde_json::{Value, json};

use super::dflash;
use crate::families::qwen::qwen3_5;

/// The sizes in which a `qwen3_5_mtp` checkpoint's config, a copy of its model's, tells models apart.
const QWEN_SIZES: [(&str, &str); 5] = [
    ("hidden size", "hidden_size"),
    ("vocabulary", "vocab_size"),
    ("layer count", "num_hidden_layers"),
    ("head count", "num_attention_heads"),
    ("expert count", "num_experts"),
];

/// A kind of drafter whose layers join those of its model, and share its cache.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DrafterKind {
    /// The prediction layer of Qwen3.5 or Qwen3-Next, as mlx-vlm splits it off.
    QwenMtp,
    /// DFlash, which drafts a block of tokens in one pass.
    DFlash,
    /// DFlash with convolutions and a selector.
    DFlash2,
}

impl DrafterKind {
    /// The kind of drafter that `config` describes, if it describes one.
    pub fn of(config: &Config) -> Option<Self> {
        // DFlash's `model_type` is that of its layers, `qwen3`.
        let architecture = config.raw("architectures").and_then(|names| names[0].as_str());
        match (architecture, config.raw("dflash_config")) {
            _ if config.raw("model_type") == Some(&json!("qwen3_5_mtp")) => Some(Self::QwenMtp),
            (Some("DFlash2DraftModel"), _) => Some(Self::DFlash2),
            (_, Some(section)) if section.get("selector_rank").is_some() => Some(Self::DFlash2),
            (Some("DFlashDraftModel"), _) | (_, Some(_)) => Some(Self::DFlash),
            _ => None,
        }
    }

    /// The name of this kind, in place of a `model_type`.
    pub fn name(self) -> &'static str {
        match self {
            Self::QwenMtp => "qwen3_5_mtp",
            Self::DFlash => "dflash",
            Self::DFlash2 => "dflash2",
        }
    }

    /// This kind in a sentence, such as "a DFlash drafter".
    pub fn describe(self) -> &'static str {
        match self {
            Self::QwenMtp => "a Qwen3.5 prediction layer",
            Self::DFlash => "a DFlash drafter",
            Self::DFlash2 => "a DFlash 2 drafter",
        }
    }

    /// Builds the drafter without its model, and returns what it adds to that model's cache.
    pub fn measure(self, config: &Config, weights: &Weights) -> Result<Layout> {
        let config = &self.complete(config)?;
        let states = match self {
            Self::QwenMtp => qwen3_5::load_prediction_layer(config, weights)?.states().collect(),
            _ => dflash::load(config, weights, self == Self::DFlash2)?.states().collect(),
        };
        let context_length = config.length("max_position_embeddings")? as usize;
        Ok(Layout::new(config.size("vocab_size")? as usize, context_length).with_states(states))
    }

    /// Adds the drafter of `config` and `weights` to `model`, whose config is `target`.
    pub(crate) fn attach(
        self,
        config: &Config,
        weights: &Weights,
        model: Decoder,
        target: &Config,
    ) -> Result<Decoder> {
        let config = &self.complete(config)?;
        if self == Self::QwenMtp {
            let family = target.model_type()?;
            if !qwen3_5::MODEL_TYPES.contains(&family.as_str()) {
                return Err(self.mismatch(format!("that is a `{family}`")));
            }
            let target = qwen3_5::with_defaults(target)?;
            for (what, key) in QWEN_SIZES {
                self.require_equal(what, config.get(key)?, target.get(key)?)?;
            }
            let layer = qwen3_5::load_prediction_layer(config, weights)?;
            return Ok(model.with_prediction_layer(layer));
        }
        self.require_equal("hidden size", config.get("hidden_size")?, model.width() as usize)?;
        self.require_equal("vocabulary", config.get("vocab_size")?, model.layout().vocab_size())?;
        if let Some(layers) = config.optional("num_target_layers")? {
            self.require_equal("layer count", layers, model.layer_count())?;
        }
        model.with_dflash(dflash::load(config, weights, self == Self::DFlash2)?)
    }

    /// The settings of the drafter's layers, from wherever its config keeps them.
    fn complete(self, config: &Config) -> Result<Config> {
        if self != Self::QwenMtp {
            return dflash::complete(config);
        }
        let text = config.section("text_config")?;
        let has_experts = text.optional::<u32>("num_experts")?.is_some_and(|count| count > 0);
        let family = if has_experts { "qwen3_5_moe_text" } else { "qwen3_5_text" };
        qwen3_5::with_defaults(&text.with_defaults(json!({"model_type": family})))
    }

    fn require_equal(self, what: &str, expected: usize, found: usize) -> Result<()> {
        if expected == found {
            return Ok(());
        }
        Err(self.mismatch(format!("its {what} is {expected}, and the model's is {found}")))
    }

    fn mismatch(self, reason: String) -> Error {
        Error::model(format!("this `{}` drafter was made for another model: {reason}", self.name()))
    }
}

/// Whether checkpoints of this family can hold a prediction layer that mlxcel runs. Only the files say
/// whether one does, since conversions drop the layer and keep its settings.
pub fn may_have_prediction_layer(config: &Config) -> bool {
    let family = config.raw("model_type").and_then(Value::as_str).unwrap_or_default();
    // A vision family has the name of its text model, without the suffix.
    qwen3_5::MODEL_TYPES
        .iter()
        .any(|text| [*text, text.trim_end_matches("_text")].contains(&family))
}
