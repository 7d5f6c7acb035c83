//! Shortening a prompt, for callers who would rather lose its start than be refused.

use mlxcel_core::{Error, Result};

use crate::input::Bounds;
use crate::{EncodedPrompt, GenerateOptions, Prompt, Tokenizer};

/// The longest prompt that is tokenized, where the context does not bound it.
pub(super) const MAX_COUNTED_TOKENS: usize = 1 << 24;

/// The tokens of `prompt`, or of as much of its end as `options` keep.
pub(super) fn encode(
    tokenizer: &Tokenizer,
    prompt: &Prompt,
    options: &GenerateOptions,
    bounds: Bounds,
) -> Result<EncodedPrompt> {
    let Some(most) = options.truncate_prompt_tokens else {
        return encode_whole(tokenizer, prompt, options, bounds);
    };
    let kept = most.min(bounds.context.saturating_sub(options.max_tokens.unwrap_or(0).max(1)));
    if kept == 0 {
        return Err(Error::input("truncate_prompt_tokens and max_tokens leave no prompt"));
    }
    // Images are never cut, and their tiles take memory.
    let context = if prompt.has_images() { bounds.context } else { MAX_COUNTED_TOKENS };
    let mut encoded = encode_whole(tokenizer, prompt, options, Bounds { context, ..bounds })?;
    let dropped = encoded.token_ids.len().saturating_sub(kept);
    if dropped > 0 {
        if prompt.has_images() {
            return Err(Error::input("truncate_prompt_tokens cannot cut a prompt with images"));
        }
        encoded.token_ids = encoded.token_ids.split_off(dropped);
        encoded.text = tokenizer.decode(&encoded.token_ids)?;
        encoded.generation_prompt_len = encoded.generation_prompt_len.min(kept);
    }
    Ok(encoded)
}

fn encode_whole(
    tokenizer: &Tokenizer,
    prompt: &Prompt,
    options: &GenerateOptions,
    bounds: Bounds,
) -> Result<EncodedPrompt> {
    match prompt {
        Prompt::Text(text) | Prompt::Illustrated(text, _)
            if options.no_start_token && !prompt.has_images() =>
        {
            let ids = tokenizer.plain_ids_within(text, bounds.context)?;
            let encoded = tokenizer.encode_within(&Prompt::Tokens(ids), bounds)?;
            Ok(EncodedPrompt { text: text.clone(), ..encoded })
        }
        _ => tokenizer.encode_within(prompt, bounds),
    }
}
