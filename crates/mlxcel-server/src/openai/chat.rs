//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::{Answer, Chat, GenerateOptions};
use serde_json::{Map, Value, json};

use super::chat_choice::{ChatChoice, Style};
use super::choices::Choices;
use super::rollout::Wanted;
use crate::error::Result;
use crate::reply;
use crate::request::{
    Fields, Generation, Tools, conversation, message, set_effort, set_format, take_limit,
    take_variables,
};
use crate::state::Server;

pub(crate) async fn complete_chat(
    State(server): State<Arc<Server>>,
    mut fields: Fields,
) -> Result<Response> {
    let lease = server.models.acquire(fields.model()).await?;
    let mut chat = take_chat(&server, &mut fields)?;
    let mut options = lease.defaults();

    let (tools, has_functions) = take_tools(&mut fields, &mut chat, &mut options)?;
    options.logprobs = fields.flag("logprobs")?;
    options.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
    set_format(&mut options, "response_format", fields.take("response_format")?)?;
    fields.only("modalities", &[json!(["text"])])?;
    let samples = fields.take("n")?.unwrap_or(1);
    let mut request = Generation::take(&mut fields, options, samples)?;
    take_limit(&mut fields, "max_completion_tokens", &mut request.options)?;
    let wanted = Wanted::take(&mut fields, &mut request)?;
    let receipt = fields.finish()?;

    let style = Arc::new(Style {
        model: lease.model().clone(),
        tools,
        has_functions,
        has_logprobs: request.options.logprobs,
        is_streamed: request.stream,
        wanted,
    });
    let choices = Choices::begin(&lease, &request);
    let choice = |(index, answer): (usize, &Answer)| ChatChoice::new(index, style.clone(), answer);
    let protocol = |answers: &[Answer]| choices.of(answers.iter().enumerate().map(choice));
    reply::respond(server, lease, vec![chat.into()], request, receipt, protocol).await
}

pub(super) fn take_chat(server: &Server, fields: &mut Fields) -> Result<Chat> {
    let messages: Vec<Map<String, Value>> = fields.require("messages")?;
    let read = |(index, fields)| message(fields, &format!("messages[{index}]"));
    let mut chat =
        conversation(server, messages.into_iter().enumerate().map(read).collect::<Result<_>>()?);
    chat.continue_final_message = fields.flag("continue_final_message")?;
    if let Some(is_added) = fields.take::<bool>("add_generation_prompt")? {
        chat.variables.insert("add_generation_prompt".into(), is_added.into());
    }
    set_effort(&mut chat, fields.take("reasoning_effort")?);
    take_variables(&mut chat, fields)?;
    Ok(chat)
}

/// Also says whether they came as the older `functions`.
pub(super) fn take_tools(
    fields: &mut Fields,
    chat: &mut Chat,
    options: &mut GenerateOptions,
) -> Result<(Tools, bool)> {
    let mut tools = Tools::default();
    let functions: Option<Vec<Value>> = fields.take("functions")?;
    let described: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let has_functions = functions.is_some() && described.is_empty();
    let wrap = |function| json!({"type": "function", "function": function});
    for tool in described.into_iter().chain(functions.into_iter().flatten().map(wrap)) {
        tools.add_wrapped(tool)?;
    }
    tools.settle_names();
    // A trainer that reads the tokens itself sends `none` only to keep a server from parsing them.
    tools.stay_when_unused = fields.is("return_token_ids", "true");
    let function_call = fields.take("function_call")?;
    tools.offer(fields.take("tool_choice")?.or(function_call), chat, options)?;
    options.parallel_tool_calls = fields.take("parallel_tool_calls")?;
    if has_functions {
        options.parallel_tool_calls = Some(false);
    }
    Ok((tools, has_functions))
}
