//! How well a model predicts a text.

use mlxcel_core::{Error, Result};
use serde::Serialize;

use crate::{BatchRequest, GenerateOptions, Model, Prompt};

const DEFAULT_WINDOW: usize = 2048;

/// The result of [`perplexity`].
#[derive(Serialize)]
pub struct Perplexity {
    /// The exponential of the mean negative log-probability.
    pub perplexity: f64,
    /// How many tokens were scored.
    pub tokens: usize,
}

/// Scores every token of `text` that has one before it, in independent windows. Each window opens
/// with the tokenizer's start token, or else with the last token of the previous window.
pub fn perplexity(
    model: &Model,
    text: &str,
    window: Option<usize>,
    prefill_step_size: Option<usize>,
) -> Result<Perplexity> {
    let window = window.unwrap_or(DEFAULT_WINDOW.min(model.context_length()));
    if window < 2 {
        return Err(Error::input(format!(
            "the sequence length is {window}, but must be at least 2"
        )));
    }
    let ids = |text: &str| {
        model.tokenizer().encode(&Prompt::Text(text.into())).map(|encoded| encoded.token_ids)
    };
    let tokens = ids(text)?;
    let start = ids("")?.first().copied();
    if tokens.len() < 2 {
        return Err(Error::input("the text has no token to score"));
    }
    let options = GenerateOptions {
        max_tokens: Some(0),
        prompt_logprobs: true,
        prefill_step_size,
        ..GenerateOptions::default()
    };
    let windows = (1..tokens.len()).step_by(window - 1).map(|first| {
        let opening = start.filter(|&start| start == tokens[0]).unwrap_or(tokens[first - 1]);
        let scored = tokens[first..].iter().take(window - 1).copied();
        BatchRequest::new(
            Prompt::Tokens([opening].into_iter().chain(scored).collect()),
            options.clone(),
        )
    });
    let mut total = 0.0;
    for completions in model.generate_batch(windows) {
        let scores = completions?.into_iter().filter_map(|completion| completion.prompt_logprobs);
        total += scores.flatten().flatten().map(f64::from).sum::<f64>();
    }
    Ok(Perplexity {
        perplexity: (-total / (tokens.len() - 1) as f64).exp(),
        tokens: tokens.len() - 1,
    })
}
