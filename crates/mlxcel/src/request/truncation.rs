//! Shortening a prompt, for callers who would rather lose its start than be refused.

use std::ops::Range;

use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_text::tokenizer::Bounds;

use crate::{Chat, EncodedPrompt, GenerateOptions, Infill, Message, Prompt, Tokenizer};

/// The longest prompt that is tokenized, where the context does not bound it.
pub(crate) const MAX_COUNTED_TOKENS: usize = 1 << 24;
/// Turns are dropped until a quarter of the context is free, or `max_tokens` if that is less.
const ANSWER_DIVISOR: usize = 4;
/// Turns are dropped in steps of an eighth of the context. The next few prompts then start at the
/// same message, and find it in the prefix cache.
const STEP_DIVISOR: usize = 8;

/// The tokens of `prompt`, or of as much of its end as `options` keep.
pub(crate) fn encode(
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
    if let Prompt::Infill(infill) = prompt {
        return encode_gap(tokenizer, infill.clone(), Bounds { context: kept, ..bounds });
    }
    // Media are never cut, and they take memory.
    let context = if prompt.has_media() { bounds.context } else { MAX_COUNTED_TOKENS };
    let mut encoded = encode_whole(tokenizer, prompt, options, Bounds { context, ..bounds })?;
    let dropped = encoded.token_ids.len().saturating_sub(kept);
    if dropped > 0 {
        if prompt.has_media() {
            return Err(Error::input(
                "truncate_prompt_tokens cannot cut a prompt with images, video or audio",
            ));
        }
        encoded.token_ids = encoded.token_ids.split_off(dropped);
        encoded.text = tokenizer.decode(&encoded.token_ids)?;
        encoded.generation_prompt_len = encoded.generation_prompt_len.min(kept);
        // No other prompt is likely to be cut in the same place.
        encoded.snapshot_points.clear();
        encoded.is_truncated = true;
    }
    Ok(encoded)
}

/// A gap keeps its markers, and loses the text that is farthest from it.
fn encode_gap(tokenizer: &Tokenizer, mut infill: Infill, bounds: Bounds) -> Result<EncodedPrompt> {
    let mut is_truncated = false;
    loop {
        let encoded = tokenizer.encode_within(&Prompt::Infill(infill.clone()), bounds);
        let is_too_long = match &encoded {
            Ok(encoded) => encoded.token_ids.len() > bounds.context,
            Err(error) => error.kind() == ErrorKind::ContextExceeded,
        };
        if !is_too_long || !infill.shorten() {
            let mut encoded = encoded?;
            encoded.is_truncated = is_truncated;
            return Ok(encoded);
        }
        is_truncated = true;
    }
}

fn encode_whole(
    tokenizer: &Tokenizer,
    prompt: &Prompt,
    options: &GenerateOptions,
    bounds: Bounds,
) -> Result<EncodedPrompt> {
    match prompt {
        Prompt::Text(text) | Prompt::Illustrated(text, _) | Prompt::WithMedia(text, _)
            if options.no_start_token && !prompt.has_media() =>
        {
            let ids = tokenizer.vocabulary().plain_ids_within(text, bounds.context)?;
            let mut encoded = tokenizer.encode_within(&Prompt::Tokens(ids), bounds)?;
            encoded.text = text.clone();
            Ok(encoded)
        }
        _ => tokenizer.encode_within(prompt, bounds),
    }
}

/// Drops the oldest messages of `chat` until an answer has room in `context`, and returns their number.
///
/// The system messages at its start stay, and so does the user's last message, which says what a long
/// run of calls is for. A call goes together with its result.
pub fn drop_oldest_turns(
    tokenizer: &Tokenizer,
    context: usize,
    chat: &mut Chat,
    max_tokens: Option<usize>,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<usize> {
    // The length of a chat in tokens, or `None` if it has more than `most`.
    let length = |chat: Chat, most: usize| match tokenizer
        .encode_within(&chat.into(), Bounds { context: most, is_abandoned })
    {
        Err(error) if error.kind() == ErrorKind::ContextExceeded => Ok(None),
        encoded => encoded.map(|encoded| Some(encoded.token_ids.len())),
    };
    let room = context - max_tokens.unwrap_or(context).min(context / ANSWER_DIVISOR);
    let has_media = chat.messages.iter().any(Message::has_media);
    let step = context.div_ceil(STEP_DIVISOR);
    let wanted =
        match length(chat.clone(), if has_media { 2 * context } else { MAX_COUNTED_TOKENS })? {
            Some(whole) if whole <= room => return Ok(0),
            Some(whole) => whole.saturating_sub((whole - room).next_multiple_of(step)),
            None => room,
        };
    let cuts = cuts_of(&chat.messages);
    let without = |ranges: &[Range<usize>; 2]| {
        let mut shorter = chat.clone();
        ranges.iter().rev().for_each(|range| drop(shorter.messages.drain(range.clone())));
        shorter
    };
    let mut failure = None;
    let too_small = cuts.partition_point(|cut| match length(without(cut), context) {
        Ok(length) => length.is_none_or(|length| length > wanted),
        Err(error) => failure.replace(error).is_some(),
    });
    failure.map_or(Ok(()), Err)?;
    let Some(cut) = cuts.get(too_small).or(cuts.last()) else {
        return Ok(0);
    };
    *chat = without(cut);
    Ok(cut[0].len() + cut[1].len())
}

/// Each way to shorten a conversation, the smallest first: the messages to drop before the user's
/// last message, and those to drop after it.
fn cuts_of(messages: &[Message]) -> Vec<[Range<usize>; 2]> {
    let first = messages.iter().take_while(|message| message.is_system()).count();
    let indices_of =
        |role, start| (start..messages.len()).filter(move |&at| messages[at].role() == role);
    let question = indices_of("user", first).next_back().unwrap_or(first);
    let turns = indices_of("user", first + 1).map(|at| [first..at, at..at]);
    let rounds =
        indices_of("assistant", question + 2).map(|at| [first..question, question + 1..at]);
    turns.chain(rounds).collect()
}
