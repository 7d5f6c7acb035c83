//! What trainers ask for beside the text, in vLLM's names: token ids, and the scores of the prompt.

use std::sync::Arc;

use indexmap::IndexMap;
use mlxcel::{Answer, Event, Token, Tokenizer};
use serde::Serialize;

use crate::error::{ApiError, Result};
use crate::reply::{RawJson, finite, to_raw_json};
use crate::request::{Fields, GenerationParams};

#[derive(Clone, Copy)]
pub(super) struct RolloutParams {
    pub token_ids: bool,
    /// Whether log-probabilities name a token `token_id:N`.
    pub tokens_as_ids: bool,
    /// How many alternatives each token of the prompt comes with.
    pub prompt_logprobs: Option<usize>,
}

/// The token ids and prompt scores of one answer that are not sent yet.
pub(super) struct Rollout {
    tokenizer: Arc<Tokenizer>,
    rollout_params: RolloutParams,
    prompt: PromptFields,
    token_ids: Vec<u32>,
}

#[derive(Default, Serialize)]
pub(super) struct PromptFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Vec<Option<RawJson>>>,
}

#[derive(Serialize)]
struct Ranked {
    /// An `f64` like every other score in a reply, so that equal scores are printed alike.
    logprob: f64,
    rank: Option<usize>,
    decoded_token: String,
}

impl RolloutParams {
    /// Call this after the parameters for log-probabilities are taken. If `request` scores its prompt,
    /// this also has the prompt's tokens ranked.
    pub fn take(fields: &mut Fields, request: &mut GenerationParams) -> Result<Self> {
        let options = &mut request.options;
        if options.prompt_logprobs {
            if request.stream {
                return Err(ApiError::invalid("prompt_logprobs", "cannot be streamed"));
            }
            options.prompt_top_logprobs.get_or_insert(0);
        }
        Ok(Self {
            token_ids: fields.flag("return_token_ids")?,
            tokens_as_ids: fields.flag("return_tokens_as_token_ids")?,
            prompt_logprobs: options.prompt_top_logprobs,
        })
    }
}

impl Rollout {
    pub fn new(tokenizer: &Arc<Tokenizer>, rollout_params: RolloutParams, answer: &Answer) -> Self {
        let prompt = PromptFields {
            prompt_token_ids: rollout_params.token_ids.then(|| answer.prompt().token_ids.clone()),
            prompt_logprobs: None,
        };
        Self { tokenizer: tokenizer.clone(), rollout_params, prompt, token_ids: Vec::new() }
    }

    pub fn note(&mut self, event: &Event) {
        match (event, self.rollout_params.prompt_logprobs) {
            (Event::Token(token), _) if self.rollout_params.token_ids => {
                self.token_ids.push(token.id)
            }
            (Event::PromptScores(tokens), Some(count)) => {
                // Nothing predicts the first token.
                let scores = tokens.iter().map(|token| Some(self.ranked(token, count)));
                self.prompt.prompt_logprobs = Some([None].into_iter().chain(scores).collect());
            }
            _ => {}
        }
    }

    pub fn take_prompt(&mut self) -> PromptFields {
        std::mem::take(&mut self.prompt)
    }

    pub fn take_token_ids(&mut self) -> Option<Vec<u32>> {
        self.rollout_params.token_ids.then(|| std::mem::take(&mut self.token_ids))
    }

    /// The token itself and the `count` likeliest, by id.
    fn ranked(&self, token: &Token, count: usize) -> RawJson {
        let entry = |id: u32, logprob: f32, rank| {
            let decoded_token = String::from_utf8_lossy(self.tokenizer.token_bytes(id)).into();
            (id, Ranked { logprob: finite(logprob).into(), rank, decoded_token })
        };
        let actual = entry(token.id, token.logprob.unwrap_or(f32::NEG_INFINITY), token.rank);
        let likeliest = (1..=count).zip(&token.top_logprobs);
        let others = likeliest.map(|(rank, &(id, logprob))| entry(id, logprob, Some(rank)));
        to_raw_json(&IndexMap::<_, _>::from_iter([actual].into_iter().chain(others)))
    }
}
