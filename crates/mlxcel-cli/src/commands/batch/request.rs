//! One request of a batch. It is parsed as the server parses a body, and what it leaves out comes from the flags.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mlxcel::{BatchRequest, Chat, GenerateOptions, MediaKind, Tokenizer};
use mlxcel_server::request::{ChatRequest, Fields, GenerationParams, take_messages};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::args::{MediaFile, PromptSource, PromptStyle, open_media};
use crate::files::{schema_warnings, take_conversation};

/// Fields that say whose request it is, or how an API would deliver it.
const LABELS: [&str; 7] = ["id", "custom_id", "method", "url", "model", "stream", "stream_options"];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of messages or a list of token ids")]
enum Given {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Paths {
    One(PathBuf),
    Many(Vec<PathBuf>),
}

pub struct Line {
    pub request: BatchRequest,
    /// The names of the line's fields that are not parameters.
    pub extra_fields: Vec<String>,
    pub warnings: Vec<String>,
}

/// The fields of `line`, with those of the `body` in which OpenAI's batch files wrap a request.
pub fn fields_of(line: &RawValue) -> Result<Fields> {
    let fields = Fields::lenient(line.get()).ok();
    let mut fields =
        fields.context("expected an object with a `prompt`, `messages` or `prompt_ids`")?;
    if fields.peek("body").is_some_and(|body| body.starts_with('{')) {
        fields.flatten("body")?;
    }
    Ok(fields)
}

pub fn read(
    line: &RawValue,
    tokenizer: &Tokenizer,
    style: &PromptStyle,
    defaults: &GenerateOptions,
) -> Result<Line> {
    let mut fields = fields_of(line)?;
    fields.ignore(&LABELS);
    let mut style = style.clone();
    // A text in a `body` is for OpenAI's route of plain completions.
    let is_text = fields.peek("prompt").is_some_and(|prompt| prompt.starts_with('"'));
    let is_completion = is_text && !Fields::lenient(line.get())?.has("prompt");
    let mut options = defaults.clone();
    if is_completion {
        style = style.without_template();
    }
    let mut source = take_source(&mut fields)?;
    if !matches!(source, Some(PromptSource::Conversation(_))) {
        options.no_start_token = is_completion && fields.take("add_special_tokens")? == Some(false);
        refuse_fields_of_chats(&mut fields)?;
    }
    let files = take_media_files(&mut fields)?;
    let mut chat = style.blank_chat();
    let GenerationParams { options, samples, .. } =
        ChatRequest::take(&mut fields, &mut chat, options)?.generation;
    // A record always has the token ids.
    fields.ignore(&["return_token_ids"]);
    let extra_fields = fields.finish()?;
    let line_schema =
        options.json_schema.as_ref().filter(|_| options.json_schema != defaults.json_schema);
    let warnings = line_schema.map(schema_warnings).unwrap_or_default();

    let style = style.with_variables(std::mem::take(&mut chat.variables));
    if let Some(PromptSource::Conversation(conversation)) = &mut source {
        conversation.tools = chat.tools;
        conversation.continue_final_message = chat.continue_final_message;
    }
    let source = source.context("a request needs a `prompt`, `messages` or `prompt_ids`")?;
    let mut request =
        BatchRequest::new(style.prompt(source, open_media(&files)?, tokenizer)?, options);
    request.samples = samples;
    Ok(Line { request, extra_fields, warnings })
}

/// The files that the request names in `images`, `videos` and `audios`.
pub fn take_media_files(fields: &mut Fields) -> Result<Vec<MediaFile>> {
    let mut files = Vec::new();
    for (kind, field) in MediaKind::ALL.into_iter().zip(["images", "videos", "audios"]) {
        let paths = match fields.take(field)? {
            Some(Paths::One(path)) => vec![path],
            Some(Paths::Many(paths)) => paths,
            None => Vec::new(),
        };
        files.extend(paths.into_iter().map(|path| (kind, path)));
    }
    Ok(files)
}

fn take_source(fields: &mut Fields) -> Result<Option<PromptSource>> {
    let as_source = |messages| PromptSource::Conversation(Chat::new(messages));
    let items = fields.peek("prompt").and_then(|prompt| prompt.strip_prefix('['));
    let prompt = if items.is_some_and(|items| items.trim_start().starts_with('{')) {
        take_messages(fields, "prompt")?.map(as_source)
    } else {
        fields.take("prompt")?.map(|given| match given {
            Given::Text(text) => PromptSource::Text(text),
            Given::Tokens(ids) => PromptSource::Tokens(ids),
        })
    };
    let conversation = take_conversation(fields)?.map(as_source);
    let ids = fields.take_any(&["prompt_ids", "prompt_token_ids"])?.map(PromptSource::Tokens);
    let mut sources = [prompt, conversation, ids].into_iter().flatten();
    let source = sources.next();
    ensure!(
        sources.next().is_none(),
        "a request needs exactly one of `prompt`, `messages` and `prompt_ids`"
    );
    Ok(source)
}

fn refuse_fields_of_chats(fields: &mut Fields) -> Result<()> {
    ensure!(!fields.has("tools"), "`tools` go with `messages`");
    for (name, default) in [("continue_final_message", false), ("add_generation_prompt", true)] {
        let is_default = fields.take::<bool>(name)?.is_none_or(|given| given == default);
        ensure!(is_default, "`{name}` goes with `messages`");
    }
    Ok(())
}
