//! vLLM's `POST /inference/v1/generate`: token ids in, and token ids out.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::serving::shared_tokenizer;
use mlxcel::{Answer, Event, Prompt, Tokenizer};
use serde::Serialize;

use super::choice::{Choice, Logprobs, finish_reason};
use super::choices::Choices;
use super::rollout::{PromptFields, Rollout, RolloutParams};
use crate::error::Result;
use crate::reply::{self, RawJson, describe_token, to_raw_json};
use crate::request::{GenerationParams, Received, take_logprobs};
use crate::state::Server;

/// Parameters about output that this route never has.
const HINTS: [&str; 3] = ["detokenize", "output_kind", "routed_experts_prompt_start"];

pub(crate) async fn generate_tokens(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let lease = server.models.acquire(fields.model()).await?;
    let prompt = Prompt::Tokens(fields.require("token_ids")?);
    fields.flatten("sampling_params")?;
    fields.ignore(&HINTS);
    let mut options = lease.defaults();
    take_logprobs(&mut fields, &mut options)?;
    let has_logprobs = options.logprobs;
    let samples = fields.take("n")?.unwrap_or(1);
    let mut request = GenerationParams::take(&mut fields, options, samples)?;
    let rollout_params =
        RolloutParams { token_ids: true, ..RolloutParams::take(&mut fields, &mut request)? };
    let receipt = fields.finish()?;

    let tokenizer = shared_tokenizer(lease.model());
    let is_streamed = request.stream;
    let choice = |(index, answer): (usize, &Answer)| TokensChoice {
        index,
        is_streamed,
        rollout: Rollout::new(&tokenizer, rollout_params, answer),
        tokenizer: tokenizer.clone(),
        logprobs: has_logprobs.then(Vec::new),
    };
    let choices = Choices::begin(&lease, &request).with_request_id();
    let protocol = |answers: &[Answer]| choices.of(answers.iter().enumerate().map(choice));
    reply::respond(server, lease, vec![prompt], request, receipt, protocol).await
}

struct TokensChoice {
    index: usize,
    is_streamed: bool,
    tokenizer: Arc<Tokenizer>,
    rollout: Rollout,
    /// The log-probabilities that are not sent yet.
    logprobs: Option<Vec<RawJson>>,
}

#[derive(Serialize)]
struct Entry {
    index: usize,
    token_ids: Option<Vec<u32>>,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

impl TokensChoice {
    fn entry(&mut self, finish_reason: Option<&'static str>) -> RawJson {
        let logprobs = self.logprobs.as_mut().map(|all| Logprobs { content: std::mem::take(all) });
        to_raw_json(&Entry {
            index: self.index,
            token_ids: self.rollout.take_token_ids(),
            logprobs,
            finish_reason,
        })
    }
}

impl Choice for TokensChoice {
    const ID_PREFIX: &str = "generate";
    const OBJECTS: [&str; 2] = ["generate"; 2];

    fn take(&mut self, event: Event) -> Vec<RawJson> {
        self.rollout.note(&event);
        let finish_reason = match event {
            Event::Token(token) => {
                if let Some(all) = &mut self.logprobs {
                    all.push(describe_token(&self.tokenizer, &token, true));
                }
                None
            }
            Event::Done(completion) => Some(finish_reason(&completion)),
            _ => return Vec::new(),
        };
        Vec::from_iter(self.is_streamed.then(|| self.entry(finish_reason)))
    }

    fn take_shared(&mut self) -> PromptFields {
        self.rollout.take_prompt()
    }

    fn whole(mut self, finish_reason: &'static str) -> RawJson {
        self.entry(Some(finish_reason))
    }
}
