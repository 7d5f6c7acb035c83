//! `POST /api/chat` and `/api/generate`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use mlxcel::serving::shared_tokenizer;
use mlxcel::{Answer, GenerateOptions, Infill, Message, Prompt};
use mlxcel_text::ExactJson;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, from_str};

use super::context::Context;
use super::keep_alive::KeepAlive;
use super::lines::{Clock, Lines, Shape};
use super::models::served_name;
use super::options::{take_generation, take_think};
use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::reply;
use crate::request::{Fields, Received, Tools, conversation, message};
use crate::state::Server;

/// The parameters that mean nothing to a request with no input.
const OF_ANSWERS: [&str; 13] = [
    "context",
    "format",
    "logprobs",
    "options",
    "raw",
    "shift",
    "stream",
    "system",
    "template",
    "think",
    "tools",
    "top_logprobs",
    "truncate",
];

pub(super) async fn chat(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let clock = Clock::start();
    let name = served_name(&server, fields.model());
    if take_if_empty(&mut fields, "messages")? {
        return load_or_unload(&server, name, fields, Shape::Chat, clock).await;
    }
    let lease = server.models.acquire(name.as_deref()).await?;
    let lines = Lines::new(lease.name(), Shape::Chat, clock.loaded());
    let given: Vec<ExactJson<Map<String, Value>>> = fields.require("messages")?;
    let has_calls =
        given.last().and_then(|ExactJson(last)| last.get("tool_calls")?.get(0)).is_some();
    let messages = given.into_iter().enumerate().map(read_message).collect::<Result<_>>()?;
    let mut chat = conversation(&lease, &mut fields, messages)?;
    chat.continue_final_message =
        !has_calls && chat.messages.last().is_some_and(|last| last.role() == "assistant");
    take_think(&mut fields, &mut chat)?;

    let mut options = lease.defaults();
    let mut tools = Tools::default();
    for mut tool in fields.take::<Vec<Map<_, _>>>("tools")?.unwrap_or_default() {
        tool.entry("type").or_insert("function".into());
        tools.add_wrapped(tool.into())?;
    }
    tools.settle_names();
    // Ollama has no `tool_choice`, but some clients send it.
    tools.offer(fields.take("tool_choice")?, &mut chat, &mut options)?;
    answer(server, lease, fields, chat.into(), options, lines).await
}

pub(super) async fn generate(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let clock = Clock::start();
    let name = served_name(&server, fields.model());
    let text: String = fields.take("prompt")?.unwrap_or_default();
    let suffix: String = fields.take("suffix")?.unwrap_or_default();
    if text.is_empty() && suffix.is_empty() && take_if_empty(&mut fields, "images")? {
        return load_or_unload(&server, name, fields, Shape::Generate(None), clock).await;
    }
    let lease = server.models.acquire(name.as_deref()).await?;
    let clock = clock.loaded();
    let (prompt, context) = take_prompt(&lease, &mut fields, text, suffix)?;
    let lines = Lines::new(lease.name(), Shape::Generate(context), clock);
    let options = lease.defaults();
    answer(server, lease, fields, prompt, options, lines).await
}

/// Takes the list `name` only if it is empty or missing, and says whether it is. A list with items
/// stays text while its request waits for the model, since parsed JSON takes many times its size.
fn take_if_empty(fields: &mut Fields, name: &'static str) -> Result<bool> {
    let is_empty = fields.peek(name).is_none_or(|json| from_str::<[IgnoredAny; 0]>(json).is_ok());
    if is_empty {
        fields.take::<IgnoredAny>(name)?;
    }
    Ok(is_empty)
}

/// The prompt of `/api/generate`, and its context if it goes through the chat template.
fn take_prompt(
    lease: &Lease,
    fields: &mut Fields,
    text: String,
    suffix: String,
) -> Result<(Prompt, Option<Context>)> {
    let images: Vec<Value> = fields.take("images")?.unwrap_or_default();
    let mut context = Context::take(fields)?;
    let system = fields.take("system")?.filter(|system: &String| !system.is_empty());
    context.system = system.or(context.system);
    let skips_template = take_raw(fields)? || !suffix.is_empty();
    let needs_template = context != Context::default() || !images.is_empty();
    if skips_template && needs_template {
        let complaint = "and `suffix` leave the chat template out, so they cannot be used with \
                         `system`, `context` or `images`";
        return Err(ApiError::invalid("raw", complaint));
    }
    let has_template =
        lease.chat().template.is_some() || lease.model().tokenizer().has_chat_template();
    if skips_template || !has_template && !needs_template {
        fields.accept_only("think", &[false.into()])?;
        let has_gap = !suffix.is_empty();
        let prompt =
            if has_gap { Prompt::Infill(Infill::new(text, suffix)) } else { Prompt::Text(text) };
        return Ok((prompt, None));
    }
    let question = Map::from_iter([
        ("role".into(), "user".into()),
        ("content".into(), text.as_str().into()),
        ("images".into(), images.into()),
    ]);
    let mut messages = context.messages();
    messages.push(message(question, "images")?);
    context.turns.push(text);
    let mut chat = conversation(lease, fields, messages)?;
    take_think(fields, &mut chat)?;
    Ok((chat.into(), Some(context)))
}

/// Editors ask for a raw prompt either by `raw`, or by a template that is only the prompt.
fn take_raw(fields: &mut Fields) -> Result<bool> {
    let template: String = fields.take("template")?.unwrap_or_default();
    let is_bare = String::from_iter(template.split_whitespace()) == "{{.Prompt}}";
    if !is_bare && !template.is_empty() {
        let complaint = "cannot be a Go template; send the whole prompt with `raw`, or start the \
                         server with --chat-template";
        return Err(ApiError::invalid("template", complaint));
    }
    Ok(fields.flag("raw")? || is_bare)
}

fn read_message(
    (index, ExactJson(mut given)): (usize, ExactJson<Map<String, Value>>),
) -> Result<Message> {
    // Some templates print a call's whole `function`, which must then be as the model wrote it.
    let calls = given.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for function in calls.filter_map(|call| call.get_mut("function")?.as_object_mut()) {
        function.shift_remove("index");
    }
    given.entry("content").or_insert("".into());
    message(given, &format!("messages[{index}]"))
}

async fn load_or_unload(
    server: &Server,
    name: Option<String>,
    mut fields: Received,
    shape: Shape,
    clock: Clock,
) -> Result<Response> {
    let keep_alive = KeepAlive::take(&mut fields)?;
    fields.ignore(&OF_ANSWERS);
    fields.finish()?;
    let (name, done_reason) = keep_alive.load_or_unload(server, name.as_deref()).await?;
    Ok(Json(Lines::new(&name, shape, clock.loaded()).only_done(done_reason)).into_response())
}

async fn answer(
    server: Arc<Server>,
    lease: Lease,
    mut fields: Received,
    mut prompt: Prompt,
    options: GenerateOptions,
    mut lines: Lines,
) -> Result<Response> {
    let keep_alive = KeepAlive::take(&mut fields)?;
    let may_truncate = fields.take("truncate")?.unwrap_or(true);
    let request = take_generation(&mut fields, options)?;
    let receipt = fields.finish()?;
    keep_alive.apply(&lease);

    // Ollama's apps send a conversation however long it has grown.
    if may_truncate && matches!(&prompt, Prompt::Chat(chat) if chat.messages.len() > 2) {
        prompt = reply::fit(&server, &lease, prompt, request.options.max_tokens).await?;
    }
    lines.is_streamed = request.stream;
    lines.tokenizer = request.options.logprobs.then(|| shared_tokenizer(lease.model()));
    reply::respond(server, lease, vec![prompt], request, receipt, |_: &[Answer]| lines).await
}
