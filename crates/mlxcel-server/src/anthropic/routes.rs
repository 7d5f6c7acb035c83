//! `POST /v1/messages` and `/v1/messages/count_tokens`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use mlxcel::{Answer, Chat, GenerateOptions};
use mlxcel_text::ExactJson;
use serde::Deserialize;
use serde_json::{Value, json};

use super::events::MessageEvents;
use super::messages::Turns;
use super::tools::{add_tool, offer_tools};
use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::reply;
use crate::request::{
    Fields, GenerationParams, Received, Tools, conversation, set_format, set_thinking,
    take_variables,
};
use crate::state::Server;

pub(crate) const ROUTE: &str = "/v1/messages";
/// Parameters that tell Anthropic how to route, bill, report on or trim a request. They are ignored.
const HINTS: [&str; 10] = [
    "billing_policy",
    "container",
    "context_management",
    "diagnostics",
    "fallback_credit_token",
    "fallbacks",
    "inference_geo",
    "resumption",
    "server_timeout_minutes",
    "speed",
];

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
    if fields.has("thread") {
        let complaint =
            "cannot be used, as nothing is stored; send the whole conversation in `messages`";
        return Err(ApiError::invalid("thread", complaint));
    }
    if fields.has("compaction") {
        let complaint = "is not supported; ask for a summary in a message of the user's";
        return Err(ApiError::invalid("compaction", complaint));
    }
    let lease = server.models.acquire(fields.model()).await?;
    let mut options = lease.defaults();
    let Conversation { chat, tools, shows_reasoning } =
        take_conversation(&lease, &mut fields, &mut options)?;
    let max_tokens = fields.require("max_tokens")?;
    options.max_tokens = Some(max_tokens);
    let request = GenerationParams::take(&mut fields, options, 1)?;
    let receipt = fields.finish()?;
    let events = MessageEvents::new(lease.name(), tools, max_tokens, shows_reasoning);
    reply::respond(server, lease, vec![chat.into()], request, receipt, |_: &[Answer]| events).await
}

pub(crate) async fn count_tokens(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Json<Value>> {
    let lease = server.models.acquire_despite_pause(fields.model()).await?;
    let Conversation { chat, .. } = take_conversation(&lease, &mut fields, &mut lease.defaults())?;
    fields.ignore(&[
        "compaction",
        "max_tokens",
        "stop_sequences",
        "stream",
        "temperature",
        "top_k",
        "top_p",
    ]);
    let count = reply::count_tokens(&server, lease, chat.into(), fields.finish()?).await?;
    Ok(Json(json!({"input_tokens": count})))
}

fn take_conversation(
    lease: &Lease,
    fields: &mut Fields,
    options: &mut GenerateOptions,
) -> Result<Conversation> {
    fields.ignore(&HINTS);
    let turns: Vec<ExactJson> = fields.require("messages")?;
    let turns = Turns::read(turns.into_iter().map(|ExactJson(turn)| turn))?;
    let listed: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let mut tools = Tools::default();
    listed.iter().try_for_each(|tool| add_tool(&mut tools, tool))?;
    if fields.take::<Vec<Value>>("mcp_servers")?.is_some_and(|servers| !servers.is_empty()) {
        tools.leave_out("mcp_toolset");
    }
    turns.add_tools(&mut tools)?;
    tools.settle_names();

    let is_prefilled = turns.ends_with_prefill();
    let later_effort = turns.effort();
    let are_tools_marked = listed.iter().any(|tool| !tool["cache_control"].is_null());
    let (messages, removed) =
        turns.into_messages(fields.take("system")?, &tools, are_tools_marked)?;
    let mut chat = conversation(lease, fields, messages)?;
    chat.continue_final_message = is_prefilled;
    offer_tools(&mut tools, fields, &mut chat, options)?;
    removed.forbid(&tools, options);

    let mut shows_reasoning = true;
    if let Some(Thinking { mode, budget_tokens, display }) = fields.take("thinking")? {
        set_thinking(&mut chat, mode != ThinkingMode::Disabled);
        options.max_reasoning_tokens = budget_tokens;
        shows_reasoning = display.as_deref() != Some("omitted");
    }
    let OutputConfig { effort, format } = fields.take("output_config")?.unwrap_or_default();
    chat.variables
        .extend(later_effort.or(effort).map(|effort| ("reasoning_effort".into(), effort.into())));
    let older_format = fields.take("output_format")?;
    set_format(options, "output_config.format", format.or(older_format))?;
    take_variables(&mut chat, fields)?;
    Ok(Conversation { chat, tools, shows_reasoning })
}
