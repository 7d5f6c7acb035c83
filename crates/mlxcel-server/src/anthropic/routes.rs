//! `POST /v1/messages` and `/v1/messages/count_tokens`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::Response;
use mlxcel::{Answer, Chat, GenerateOptions, Model, Prompt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::events::MessageEvents;
use super::messages::{ends_with_prefill, read_messages};
use crate::error::{ApiError, Result};
use crate::reply;
use crate::request::{
    Fields, Generation, Received, Tools, conversation, set_format, set_thinking, take_variables,
};
use crate::state::Server;

pub(crate) const ROUTE: &str = "/v1/messages";
/// These tell Anthropic how to route, report on or trim a request that may well fit as it is.
const HINTS: [&str; 4] = ["context_management", "diagnostics", "inference_geo", "speed"];

#[derive(Deserialize)]
struct Thinking {
    #[serde(rename = "type")]
    mode: ThinkingMode,
    budget_tokens: Option<usize>,
    display: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Adaptive,
    BetweenTools,
    Disabled,
    Enabled,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Value>,
}

/// What both routes take.
struct Conversation {
    chat: Chat,
    tools: Tools,
    shows_reasoning: bool,
}

pub(crate) async fn create(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let lease = server.models.acquire(fields.model()).await?;
    let mut options = lease.defaults();
    let Conversation { chat, tools, shows_reasoning } =
        take_conversation(&server, &mut fields, &mut options)?;
    let max_tokens = fields.require("max_tokens")?;
    options.max_tokens = Some(max_tokens);
    let request = Generation::take(&mut fields, options, 1)?;
    let receipt = fields.finish()?;
    let events = MessageEvents::new(lease.name(), tools, max_tokens, shows_reasoning);
    reply::respond(server, lease, vec![chat.into()], request, receipt, |_: &[Answer]| events).await
}

pub(crate) async fn count_tokens(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Json<Value>> {
    let lease = server.models.acquire_despite_pause(fields.model()).await?;
    let Conversation { chat, .. } = take_conversation(&server, &mut fields, &mut lease.defaults())?;
    fields.pass_over(&["max_tokens", "stop_sequences", "stream", "temperature", "top_k", "top_p"]);
    let count = |model: &Model, prompt: &Prompt, is_abandoned: &dyn Fn() -> bool| {
        Ok(model.tokenize(prompt, true, is_abandoned)?.len())
    };
    let count = reply::prepare(&server, lease, chat.into(), fields.finish()?, count).await?;
    Ok(Json(json!({"input_tokens": count})))
}

/// Gives Anthropic's shape to any error on its routes or for its clients, whoever raised that.
pub(crate) async fn reshape_errors(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_openais = path.ends_with("/completions") || path.ends_with("/responses");
    let applies = path.starts_with(ROUTE)
        || request.headers().contains_key("anthropic-version") && !is_openais;
    let mut response = next.run(request).await;
    if applies && let Some(error) = response.extensions().get::<ApiError>() {
        *response.body_mut() = Body::from(error.anthropic_body().to_string());
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

fn take_conversation(
    server: &Server,
    fields: &mut Fields,
    options: &mut GenerateOptions,
) -> Result<Conversation> {
    fields.pass_over(&HINTS);
    let turns: Vec<Value> = fields.require("messages")?;
    let is_prefilled = ends_with_prefill(&turns);
    let messages = read_messages(fields.take("system")?, turns)?;
    let mut chat = conversation(server, fields, messages)?;
    chat.continue_final_message = is_prefilled;

    let mut shows_reasoning = true;
    if let Some(Thinking { mode, budget_tokens, display }) = fields.take("thinking")? {
        set_thinking(&mut chat, mode != ThinkingMode::Disabled);
        options.max_reasoning_tokens = budget_tokens;
        shows_reasoning = display.as_deref() != Some("omitted");
    }
    let OutputConfig { effort, format } = fields.take("output_config")?.unwrap_or_default();
    chat.variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    let older_format = fields.take("output_format")?;
    set_format(options, "output_config.format", format.or(older_format))?;
    take_variables(&mut chat, fields)?;
    let tools = take_tools(fields, &mut chat, options)?;
    Ok(Conversation { chat, tools, shows_reasoning })
}

fn take_tools(
    fields: &mut Fields,
    chat: &mut Chat,
    options: &mut GenerateOptions,
) -> Result<Tools> {
    let mut tools = Tools::default();
    for tool in fields.take::<Vec<Value>>("tools")?.unwrap_or_default() {
        match tool["type"].as_str() {
            None | Some("custom") => tools.add_function(&tool, &tool["input_schema"], None)?,
            Some(kind) => tools.leave_out(kind),
        }
    }
    tools.settle_names();
    let choice = fields.take("tool_choice")?.unwrap_or(json!({"type": "auto"}));
    options.parallel_tool_calls =
        choice["disable_parallel_tool_use"].as_bool().map(|is_off| !is_off);
    let as_openais = match choice["type"].as_str() {
        Some(mode @ ("auto" | "none")) => mode.into(),
        Some("any") => "required".into(),
        Some("tool") => choice,
        _ => {
            return Err(ApiError::invalid(
                "tool_choice",
                "must be of type auto, any, tool or none",
            ));
        }
    };
    tools.offer(Some(as_openais), chat, options)?;
    Ok(tools)
}
