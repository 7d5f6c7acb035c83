//! Helpers for reading a vision model's `config.json` and its `preprocessor_config.json`.

use mlxcel_core::{Config, Result};
use serde_json::{Value, json};

/// Gives the text of a token id.
pub(crate) type TokenNames<'a> = &'a dyn Fn(u32) -> Option<String>;

/// `config` with defaults for its top-level fields, its `text_config` and its `vision_config`.
pub(super) fn with_defaults(
    config: &Config,
    top_level: Value,
    text: Value,
    vision: Value,
) -> Result<Config> {
    let section = |key: &str, defaults: Value| -> Result<Value> {
        let Value::Object(mut fields) = defaults else { unreachable!("defaults are objects") };
        fields.extend(config.optional::<serde_json::Map<_, _>>(key)?.unwrap_or_default());
        Ok(fields.into())
    };
    let config = config.with_defaults(top_level);
    let mut text = section("text_config", text)?;
    if config.flag("tie_word_embeddings")? {
        text["tie_word_embeddings"] = true.into();
    }
    Ok(config.with_fields(
        json!({"text_config": text, "vision_config": section("vision_config", vision)?}),
    ))
}

/// `config` for a family in which the top level alone says whether the head is tied. It is by default.
pub(super) fn with_outer_tying(config: &Config) -> Result<Config> {
    let is_tied = config.optional("tie_word_embeddings")?.unwrap_or(true);
    let tying = json!({"tie_word_embeddings": is_tied, "tie_embedding": null});
    let text = config.section("text_config")?.with_fields(tying);
    Ok(config.with_fields(json!({"text_config": text.fields()})))
}

pub(super) fn text_width(config: &Config) -> Result<i32> {
    config.section("text_config")?.size("hidden_size")
}

/// The text of the token whose id is `config[key]`.
pub(super) fn token(config: &Config, key: &str, token_name: TokenNames) -> Result<String> {
    let id = config.get(key)?;
    token_name(id)
        .ok_or_else(|| config.invalid(key, format!("is {id}, which the tokenizer does not have")))
}

/// Refuses a preprocessor whose size `key`, if it has one, is not the square of `side` pixels that
/// the tower takes.
pub(super) fn check_square(preprocessor: &Config, key: &str, side: i32) -> Result<()> {
    let fits = |size: &Value| {
        *size == side
            || size
                .as_object()
                .is_some_and(|edges| edges.values().all(|edge| edge.is_null() || *edge == side))
    };
    match preprocessor.raw(key) {
        Some(size) if !fits(size) => Err(preprocessor
            .invalid(key, format!("is {size}, but the tower takes {side} × {side} pixels"))),
        _ => Ok(()),
    }
}

/// The side in pixels of the square that one token covers, which is `merge` patches. The
/// preprocessor's `patch_size`, if it has one, must agree with the tower's.
pub(super) fn token_side(vision: &Config, merge: i32, preprocessor: &Config) -> Result<u32> {
    /// The largest side: far above any real model's, and low enough that a picture's size cannot
    /// overflow.
    const MOST: i32 = 256;
    let patch = vision.count("patch_size")?;
    check_square(preprocessor, "patch_size", patch)?;
    match patch * merge {
        side @ ..=MOST => Ok(side as u32),
        side => Err(vision.invalid("patch_size", format!("makes tokens of {side} pixels a side"))),
    }
}

/// A video processor's `fps`, if it has one, in the precision that transformers computes with.
pub(super) fn frame_rate(settings: &Config) -> Result<Option<f64>> {
    settings.maybe("fps", Config::positive)?;
    settings.optional("fps")
}

/// A number of frames in a video processor's settings, if it is there.
pub(super) fn frame_count(settings: &Config, key: &str) -> Result<Option<usize>> {
    Ok(settings.maybe(key, Config::count)?.map(|count| count as usize))
}

/// A time as `MM:SS`, rounded down.
pub(super) fn minutes_and_seconds(seconds: f64) -> String {
    format!("{:02}:{:02}", seconds as u64 / 60, seconds as u64 % 60)
}
