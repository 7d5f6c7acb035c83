//! What a server asks of a language model beyond its public methods.

use std::sync::Arc;

use mlxcel_text::tokenizer::Bounds;

use crate::model::PreparedRequest;
use crate::request::SamplingOverrides;
use crate::request::truncation::MAX_COUNTED_TOKENS;
use crate::{Adapter, GenerateOptions, Model, Prompt, Result, Tokenizer};

/// The slow half of [`Model::sample`]. Gives up on decoding media if the request `is_abandoned`.
pub fn prepare(
    model: &Model,
    prompt: &Prompt,
    samples: usize,
    options: &GenerateOptions,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<PreparedRequest> {
    model.prepare(prompt, samples, options, is_abandoned)
}

/// The tokens of `prompt`, even if it is longer than the context. A text gets the tokenizer's start
/// token only with `add_special_tokens`. Gives up on decoding media if the request `is_abandoned`.
pub fn tokenize(
    model: &Model,
    prompt: &Prompt,
    add_special_tokens: bool,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Vec<u32>> {
    let context = match prompt {
        Prompt::Text(text) if !add_special_tokens => {
            return model.tokenizer.vocabulary().plain_ids_within(text, MAX_COUNTED_TOKENS);
        }
        // Media take memory, so such a prompt has a lower limit.
        Prompt::Chat(_) if prompt.has_media() => model.context_length().saturating_mul(2),
        _ => MAX_COUNTED_TOKENS,
    };
    Ok(model.tokenizer.encode_within(prompt, Bounds { context, is_abandoned })?.token_ids)
}

/// The sampling settings that the checkpoint's `generation_config.json` states.
pub fn checkpoint_sampling(model: &Model) -> SamplingOverrides {
    model.generation_config.sampling()
}

/// The model's tokenizer, for a holder that must not keep the weights in memory.
pub fn shared_tokenizer(model: &Model) -> Arc<Tokenizer> {
    model.tokenizer.clone()
}

/// Like [`Model::reset_prefix_cache`], for the prefixes of one adapter.
pub fn forget_prefixes_of(model: &Model, adapter: &Adapter) -> Result<()> {
    model.forget_prefixes(Some(adapter.digest()))
}
