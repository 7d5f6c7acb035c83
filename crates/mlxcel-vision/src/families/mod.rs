//! One file for each vision family, and the registry that picks one by `model_type`.

mod fast_vlm;
mod gemma3;
mod idefics3;
mod llama4;
mod llava;
mod llava_next;

use mlxcel_core::{Config, Result, Weights};
use serde_json::{Value, json};

use crate::Processor;
use crate::model::Encoder;

/// Spells a token id.
pub(crate) type Speller<'a> = &'a dyn Fn(u32) -> Option<String>;

pub(crate) struct Family {
    /// Fills in a config's defaults, so that it has a `text_config` and a `vision_config`.
    defaults: fn(&Config) -> Result<Config>,
    /// Takes the whole config and the image processor's settings.
    pub processor: fn(&Config, &Config, Speller) -> Result<Processor>,
    pub encoder: fn(&Config, &Weights) -> Result<Box<dyn Encoder>>,
}

macro_rules! family {
    ($module:ident) => {
        Family {
            defaults: $module::defaults,
            processor: $module::processor,
            encoder: $module::encoder,
        }
    };
}

const FAMILIES: [(&str, Family); 8] = [
    ("fast_vlm", family!(fast_vlm)),
    ("gemma3", family!(gemma3)),
    ("idefics3", family!(idefics3)),
    ("llama4", family!(llama4)),
    ("llava", family!(llava)),
    ("llava_next", family!(llava_next)),
    ("llava_qwen2", family!(fast_vlm)),
    ("smolvlm", family!(idefics3)),
];

pub(crate) fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|(name, _)| *name == model_type).map(|(_, family)| family)
}

#[doc(hidden)]
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|(name, _)| *name)
}

impl Family {
    pub fn complete(&self, config: &Config) -> Result<Config> {
        (self.defaults)(&config.clone().with_alias("image_token_id", "image_token_index"))
    }
}

/// `config` with defaults for its own fields and for those of its two sections.
fn with_defaults(config: &Config, own: Value, text: Value, vision: Value) -> Result<Config> {
    let section = |key: &str, defaults: Value| -> Result<Value> {
        let Value::Object(mut fields) = defaults else { unreachable!("defaults are objects") };
        fields.extend(config.optional::<serde_json::Map<_, _>>(key)?.unwrap_or_default());
        Ok(fields.into())
    };
    let (config, mut text) = (config.with_defaults(own), section("text_config", text)?);
    if config.flag("tie_word_embeddings")? {
        text["tie_word_embeddings"] = true.into();
    }
    Ok(config.with_fields(
        json!({"text_config": text, "vision_config": section("vision_config", vision)?}),
    ))
}

fn text_width(config: &Config) -> Result<i32> {
    config.section("text_config")?.size("hidden_size")
}

/// The token that `config[key]` names.
fn token(config: &Config, key: &str, spell: Speller) -> Result<String> {
    let id = config.get(key)?;
    spell(id)
        .ok_or_else(|| config.invalid(key, format!("is {id}, which the tokenizer does not have")))
}

/// Refuses a processor whose `key`, if it has one, is not the tower's square.
fn check_square(settings: &Config, key: &str, side: i32) -> Result<()> {
    let fits = |size: &Value| {
        *size == side
            || size
                .as_object()
                .is_some_and(|edges| edges.values().all(|edge| edge.is_null() || *edge == side))
    };
    match settings.raw(key) {
        Some(size) if !fits(size) => {
            Err(settings
                .invalid(key, format!("is {size}, but the tower takes {side} × {side} pixels")))
        }
        _ => Ok(()),
    }
}
