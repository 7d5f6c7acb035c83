//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::serving::shared_tokenizer;
use mlxcel::{Answer, Chat};

use super::chat_choice::{ChatChoice, ChatStyle};
use super::choices::Choices;
use super::rollout::RolloutParams;
use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::reply;
use crate::request::{ChatRequest, Fields, Received, conversation, take_messages};
use crate::state::Server;

pub(crate) async fn complete_chat(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let lease = server.models.acquire(fields.model()).await?;
    let mut chat = take_conversation(&lease, &mut fields)?;
    let ChatRequest { generation: mut request, tools, shows_reasoning } =
        ChatRequest::take(&mut fields, &mut chat, lease.defaults())?;
    fields.accept_only("echo", &[false.into()])?;
    let rollout_params = RolloutParams::take(&mut fields, &mut request)?;
    let receipt = fields.finish()?;

    let style = Arc::new(ChatStyle {
        tokenizer: shared_tokenizer(lease.model()),
        tools,
        shows_reasoning,
        has_logprobs: request.options.logprobs,
        is_streamed: request.stream,
        rollout_params,
    });
    let choices = Choices::begin(&lease, &request);
    let choice = |(index, answer): (usize, &Answer)| ChatChoice::new(index, style.clone(), answer);
    let protocol = |answers: &[Answer]| choices.of(answers.iter().enumerate().map(choice));
    reply::respond(server, lease, vec![chat.into()], request, receipt, protocol).await
}

pub(super) fn take_conversation(lease: &Lease, fields: &mut Fields) -> Result<Chat> {
    let messages = take_messages(fields, "messages")?;
    let messages = messages.ok_or_else(|| ApiError::invalid("messages", "is missing"))?;
    conversation(lease, fields, messages)
}
