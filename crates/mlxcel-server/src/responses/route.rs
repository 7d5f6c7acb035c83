//! `POST /v1/responses`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::{Answer, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use super::events::ResponseEvents;
use super::input::{items_of, read_messages};
use crate::error::{ApiError, Result};
use crate::reply;
use crate::request::{
    Generation, Received, Tools, conversation, set_effort, set_format, take_limit, take_variables,
};
use crate::stamps::{now, random_id};
use crate::state::Server;

const STORED: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
/// These concern a provider's own tools and storage.
const HINTS: [&str; 2] = ["max_tool_calls", "storage_routing"];

#[derive(Default, Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

#[derive(Default, Deserialize)]
struct Text {
    format: Option<Value>,
}

pub(crate) async fn create(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    for name in STORED {
        if fields.has(name) {
            let complaint =
                "cannot be used, as nothing is stored; send the whole conversation in `input`";
            return Err(ApiError::invalid(name, complaint));
        }
    }
    fields.pass_over(&HINTS);
    fields.only("background", &[json!(false)])?;
    // Nothing is ever cut: a prompt that is too long is an error that says so.
    fields.only("truncation", &[json!("disabled"), json!("auto")])?;
    let lease = server.models.acquire(fields.model()).await?;
    let mut options = lease.defaults();

    let items = items_of(fields.require("input")?)?;
    let described: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let mut tools = Tools::default();
    let added = items.iter().filter(|item| item["type"] == "additional_tools");
    for tool in described.iter().chain(added.filter_map(|item| item["tools"].as_array()).flatten())
    {
        add_tool(&mut tools, tool, None)?;
    }
    tools.settle_names();
    let instructions: Option<String> = fields.take("instructions")?;
    let messages = read_messages(instructions.clone(), items, &tools)?;
    let mut chat = conversation(&server, &mut fields, messages)?;
    let choice: Option<Value> = fields.take("tool_choice")?;
    tools.offer(choice.clone(), &mut chat, &mut options)?;
    options.parallel_tool_calls = fields.take("parallel_tool_calls")?;

    let Reasoning { effort } = fields.take("reasoning")?.unwrap_or_default();
    set_effort(&mut chat, effort.clone());
    take_variables(&mut chat, &mut fields)?;
    let Text { format } = fields.take("text")?.unwrap_or_default();
    set_format(&mut options, "text.format", format.clone())?;
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    options.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
    options.logprobs = options.top_logprobs > 0
        || included.iter().any(|name| name == "message.output_text.logprobs");
    let mut request = Generation::take(&mut fields, options, 1)?;
    take_limit(&mut fields, &["max_output_tokens"], &mut request.options)?;
    let receipt = fields.finish()?;

    let options = &request.options;
    let response = json!({
        "id": format!("resp_{}", random_id(24)), "object": "response", "created_at": now(),
        "model": lease.name(), "status": "in_progress", "output": [], "usage": null,
        "error": null, "incomplete_details": null, "store": false, "previous_response_id": null,
        "instructions": instructions, "max_output_tokens": options.max_tokens,
        "temperature": shortest(options.sampling.temperature), "top_p": shortest(options.sampling.top_p),
        "reasoning": {"effort": effort, "summary": null},
        "text": {"format": format.unwrap_or(json!({"type": "text"}))},
        "tools": described, "tool_choice": choice.unwrap_or("auto".into()),
        "parallel_tool_calls": options.parallel_tool_calls.unwrap_or(options.tool_choice == ToolChoice::Auto),
    });
    let events =
        ResponseEvents::new(response, tools, options.logprobs.then(|| lease.model().clone()));
    reply::respond(server, lease, vec![chat.into()], request, receipt, |_: &[Answer]| events).await
}

fn add_tool(tools: &mut Tools, tool: &Value, namespace: Option<&str>) -> Result<()> {
    match tool["type"].as_str() {
        Some("function") => tools.add_function(tool, &tool["parameters"], namespace),
        Some("custom") => tools.add_custom(tool, namespace),
        Some("namespace") => {
            let mut inner = tool["tools"].as_array().into_iter().flatten();
            inner.try_for_each(|inner| add_tool(tools, inner, tool["name"].as_str()))
        }
        Some(kind) => {
            tools.leave_out(kind);
            Ok(())
        }
        None => Err(ApiError::invalid("tools", "must each have a `type`")),
    }
}

/// 0.7, and not 0.699999988079071.
fn shortest(number: f32) -> Option<f64> {
    number.to_string().parse().ok()
}
