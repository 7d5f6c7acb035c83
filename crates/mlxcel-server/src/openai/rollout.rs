//! What trainers ask for beside the text, in vLLM's names: token ids, and the scores of the prompt.

use std::sync::Arc;

use indexmap::IndexMap;
use mlxcel::{Answer, Event, Token, Tokenizer};
use serde::Serialize;

use crate::error::{ApiError, Result};
use crate::reply::{Written, finite, write};
use crate::request::{Fields, Generation};

#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub token_ids: bool,
    /// Log-probabilities then name a token `token_id:N`.
    pub tokens_as_ids: bool,
    /// How many alternatives each token of the prompt comes with.
    pub prompt_logprobs: Option<usize>,
}

/// What is not sent yet of one answer.
pub(super) struct Rollout {
    tokenizer: Arc<Tokenizer>,
    wanted: Wanted,
    prompt: PromptFields,
    token_ids: Vec<u32>,
}

#[derive(Default, Serialize)]
pub(super) struct PromptFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Vec<Option<Written>>>,
}

#[derive(Serialize)]
struct Ranked {
    /// Widened as every other score is, so that equal ones are written alike.
    logprob: f64,
    rank: Option<usize>,
    decoded_token: String,
}

impl Wanted {
    /// `request` has its scores already. Those of its prompt are then reported, with their ranks.
    pub fn take(fields: &mut Fields, request: &mut Generation) -> Result<Self> {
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
    pub fn new(tokenizer: &Arc<Tokenizer>, wanted: Wanted, answer: &Answer) -> Self {
        let prompt = PromptFields {
            prompt_token_ids: wanted.token_ids.then(|| answer.prompt().token_ids.clone()),
            prompt_logprobs: None,
        };
        Self { tokenizer: tokenizer.clone(), wanted, prompt, token_ids: Vec::new() }
    }

    pub fn note(&mut self, event: &Event) {
        match (event, self.wanted.prompt_logprobs) {
            (Event::Token(token), _) if self.wanted.token_ids => self.token_ids.push(token.id),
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
        self.wanted.token_ids.then(|| std::mem::take(&mut self.token_ids))
    }

    /// The token itself and the `count` likeliest, by id.
    fn ranked(&self, token: &Token, count: usize) -> Written {
        let entry = |id: u32, logprob: f32, rank| {
            let decoded_token = String::from_utf8_lossy(self.tokenizer.token_bytes(id)).into();
            (id, Ranked { logprob: finite(logprob).into(), rank, decoded_token })
        };
        let own = entry(token.id, token.logprob.unwrap_or(f32::NEG_INFINITY), token.rank);
        let likeliest = (1..=count).zip(&token.top_logprobs);
        let others = likeliest.map(|(rank, &(id, logprob))| entry(id, logprob, Some(rank)));
        write(&IndexMap::<_, _>::from_iter([own].into_iter().chain(others)))
    }
}
