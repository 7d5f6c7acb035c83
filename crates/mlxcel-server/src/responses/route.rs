//! `POST /v1/responses` and `/v1/responses/input_tokens`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use mlxcel::serving::shared_tokenizer;
use mlxcel::{Answer, Chat, GenerateOptions, Prompt, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use super::events::ResponseEvents;
use super::input::Input;
use super::tools::add_tool;
use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::reply::{self, JsonObject};
use crate::request::{
    Fields, GenerationParams, Received, Tools, conversation, set_effort, set_format, take_limit,
    take_variables,
};
use crate::stamps::{now, random_id};
use crate::state::Server;

const STORED: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
/// Parameters about a provider's own programs, storage and models, or about how it would compact a
/// conversation. They are ignored.
const HINTS: [&str; 6] = [
    "access_programs",
    "background_options",
    "context_management",
    "image",
    "personality",
    "storage_routing",
];
/// Hints that a response repeats.
const ECHOED: [&str; 4] = ["max_tool_calls", "prompt_cache_key", "safety_identifier", "user"];

#[derive(Default, Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

#[derive(Default, Deserialize)]
struct Text {
    format: Option<Value>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    Auto,
    #[default]
    Disabled,
}

/// What both routes take.
struct Conversation {
    chat: Chat,
    tools: Tools,
    truncation: Truncation,
    /// The members of the response that repeat those parameters.
    echo: JsonObject,
}

pub(crate) async fn create(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    refuse_stored(&fields)?;
    fields.accept_only("background", &[json!(false)])?;
    let lease = server.models.acquire(fields.model()).await?;
    let mut options = lease.defaults();
    let Conversation { chat, tools, truncation, echo } =
        take_conversation(&lease, &mut fields, &mut options)?;
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    options.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
    options.logprobs = options.top_logprobs > 0
        || included.iter().any(|name| name == "message.output_text.logprobs");
    let mut request = GenerationParams::take(&mut fields, options, 1)?;
    take_limit(&mut fields, &["max_output_tokens"], &mut request.options)?;
    if fields.take_hint("prompt_cache_options")?["prewarm"] == true {
        request.options.max_tokens = Some(0);
    }
    let response = begin_response(echo, &lease, &request.options, &mut fields)?;
    let receipt = fields.finish()?;

    let options = &request.options;
    let prompt = fit(&server, &lease, chat, truncation, options.max_tokens).await?;
    let tokenizer = options.logprobs.then(|| shared_tokenizer(lease.model()));
    let events = ResponseEvents::new(response, tools, request.stream, tokenizer);
    reply::respond(server, lease, vec![prompt], request, receipt, |_: &[Answer]| events).await
}

pub(crate) async fn count_tokens(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Json<Value>> {
    refuse_stored(&fields)?;
    let lease = server.models.acquire_despite_pause(fields.model()).await?;
    let mut options = lease.defaults();
    let Conversation { chat, truncation, .. } =
        take_conversation(&lease, &mut fields, &mut options)?;
    let receipt = fields.finish()?;
    let prompt = fit(&server, &lease, chat, truncation, options.max_tokens).await?;
    let count = reply::count_tokens(&server, lease, prompt, receipt).await?;
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": count})))
}

fn refuse_stored(fields: &Fields) -> Result<()> {
    let complaint = "cannot be used, as nothing is stored; send the whole conversation in `input`";
    let stored = STORED.into_iter().find(|name| fields.has(name));
    stored.map_or(Ok(()), |name| Err(ApiError::invalid(name, complaint)))
}

fn take_conversation(
    lease: &Lease,
    fields: &mut Fields,
    options: &mut GenerateOptions,
) -> Result<Conversation> {
    fields.ignore(&HINTS);
    let truncation = fields.take("truncation")?.unwrap_or_default();
    let input = fields.require("input")?;
    let mut tools = Tools::default();
    let mut offered = Vec::new();
    for tool in fields.take::<Vec<Value>>("tools")?.unwrap_or_default() {
        if add_tool(&mut tools, &tool, None)? {
            offered.push(with_defaults(tool));
        }
    }
    let instructions: Option<String> = fields.take("instructions")?;
    let input = Input::read(instructions.clone(), input, &mut tools)?;
    let mut chat = conversation(lease, fields, input.messages)?;
    let mut choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    if choice["type"] == "allowed_tools" && choice["mode"].is_null() {
        choice["mode"] = "auto".into();
    }
    tools.offer(Some(choice.clone()), &mut chat, options)?;
    input.removed.forbid(&tools, options);
    options.parallel_tool_calls = fields.take("parallel_tool_calls")?;

    let Reasoning { effort } = fields.take("reasoning")?.unwrap_or_default();
    let effort = input.effort.or(effort);
    set_effort(&mut chat, effort.clone());
    take_variables(&mut chat, fields)?;
    let Text { format } = fields.take("text")?.unwrap_or_default();
    let format = input.format.or(format);
    set_format(options, "text.format", format.clone())?;
    let echo = JsonObject::of(json!({
        "instructions": instructions, "tools": offered, "tool_choice": choice,
        "truncation": if truncation == Truncation::Auto { "auto" } else { "disabled" },
        "reasoning": {"effort": effort, "summary": null},
        "text": {"format": with_defaults(format.unwrap_or(json!({"type": "text"})))},
    }));
    Ok(Conversation { chat, tools, truncation, echo })
}

/// A tool or a format, with the members that a request may leave out and a response may not.
fn with_defaults(mut described: Value) -> Value {
    let defaults = match described["type"].as_str() {
        Some("function") => json!({"description": null, "parameters": null, "strict": false}),
        Some("json_schema") => {
            json!({"name": "", "description": null, "schema": {}, "strict": false})
        }
        _ => return described,
    };
    for (name, default) in defaults.as_object().into_iter().flatten() {
        if described[name].is_null() {
            described[name] = default.clone();
        }
    }
    described
}

/// The response as it is while in progress, with every member that Open Responses requires.
fn begin_response(
    mut response: JsonObject,
    lease: &Lease,
    options: &GenerateOptions,
    fields: &mut Fields,
) -> Result<JsonObject> {
    for name in ECHOED {
        response = response.with(name, fields.take_hint(name)?);
    }
    let metadata = Some(fields.take_hint("metadata")?).filter(|metadata| !metadata.is_null());
    let sampling = &options.sampling;
    let is_parallel =
        options.parallel_tool_calls.unwrap_or(options.tool_choice == ToolChoice::Auto);
    let state = JsonObject::of(json!({
        "id": format!("resp_{}", random_id(24)), "object": "response", "model": lease.name(),
        "created_at": now(), "completed_at": null, "status": "in_progress", "output": [],
        "usage": null, "error": null, "incomplete_details": null, "previous_response_id": null,
        "store": false, "background": false, "service_tier": "default",
        "metadata": metadata.unwrap_or(json!({})), "parallel_tool_calls": is_parallel,
        "max_output_tokens": options.max_tokens, "top_logprobs": options.top_logprobs,
    }));
    // Not through `json!`, which would write 0.7 as 0.699999988079071.
    Ok(state
        .with("temperature", sampling.temperature)
        .with("top_p", sampling.top_p)
        .with("presence_penalty", sampling.presence_penalty)
        .with("frequency_penalty", sampling.frequency_penalty)
        .and(response))
}

/// `chat`, without its oldest turns if it is too long and may be truncated.
async fn fit(
    server: &Server,
    lease: &Lease,
    chat: Chat,
    truncation: Truncation,
    max_tokens: Option<usize>,
) -> Result<Prompt> {
    match truncation {
        Truncation::Disabled => Ok(chat.into()),
        Truncation::Auto => reply::fit(server, lease, chat.into(), max_tokens).await,
    }
}
