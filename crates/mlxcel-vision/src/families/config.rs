//! What every family reads from its config and its processor's settings.

use mlxcel_core::{Config, Result};
use serde_json::{Value, json};

/// Spells a token id.
pub(crate) type Speller<'a> = &'a dyn Fn(u32) -> Option<String>;

/// `config` with defaults for its own fields and for those of its two sections.
pub(super) fn with_defaults(
    config: &Config,
    own: Value,
    text: Value,
    vision: Value,
) -> Result<Config> {
    let section = |key: &str, defaults: Value| -> Result<Value> {
        let Value::Object(mut fields) = defaults else { unreachable!("defaults are objects") };
        fields.extend(config.optional::<serde_json::Map<_, _>>(key)?.unwrap_or_default());
        Ok(fields.into())
    };
    let config = config.with_defaults(own);
    let mut text = section("text_config", text)?;
    if config.flag("tie_word_embeddings")? {
        text["tie_word_embeddings"] = true.into();
    }
    Ok(config.with_fields(
        json!({"text_config": text, "vision_config": section("vision_config", vision)?}),
    ))
}

pub(super) fn text_width(config: &Config) -> Result<i32> {
    config.section("text_config")?.size("hidden_size")
}

/// The token that `config[key]` names.
pub(super) fn token(config: &Config, key: &str, spell: Speller) -> Result<String> {
    let id = config.get(key)?;
    spell(id)
        .ok_or_else(|| config.invalid(key, format!("is {id}, which the tokenizer does not have")))
}

/// Refuses a processor whose `key`, if it has one, is not the tower's square.
pub(super) fn check_square(settings: &Config, key: &str, side: i32) -> Result<()> {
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

/// The pixels along one token: `merge` of the tower's patches. A processor's own
/// `patch_size`, if it has one, must agree.
pub(super) fn token_side(vision: &Config, merge: i32, settings: &Config) -> Result<u32> {
    /// Far above any real model's, and low enough that a picture cannot overflow.
    const MOST: i32 = 256;
    let patch = vision.count("patch_size")?;
    check_square(settings, "patch_size", patch)?;
    match patch * merge {
        side @ ..=MOST => Ok(side as u32),
        side => Err(vision.invalid("patch_size", format!("makes tokens of {side} pixels a side"))),
    }
}
