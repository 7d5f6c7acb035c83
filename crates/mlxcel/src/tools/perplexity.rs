//! How well a model predicts a text, and how far it is from another model.

use mlxcel_core::{Comparison, Error, Result};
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
    /// How far the model is from its reference, if it has one.
    #[serde(flatten)]
    pub distance: Option<Distance>,
}

/// A model against its reference, on the same tokens.
#[derive(Serialize)]
pub struct Distance {
    /// The reference's perplexity.
    pub reference_perplexity: f64,
    /// The mean over the tokens of `KL(reference ‖ model)`, in nats.
    pub kl_divergence: f64,
    /// The share of the tokens for which both find the same one the likeliest.
    pub top_token_agreement: f64,
}

/// Scores every token of `text` that has one before it, in independent windows. Each window opens
/// with the tokenizer's start token, or else with the last token of the previous window.
pub fn perplexity(
    model: &Model,
    reference: Option<&Model>,
    text: &str,
    window: Option<usize>,
    prefill_step_size: Option<usize>,
) -> Result<Perplexity> {
    let context = reference.map_or(usize::MAX, Model::context_length).min(model.context_length());
    let window = window.unwrap_or(DEFAULT_WINDOW.min(context));
    if window < 2 {
        return Err(Error::input(format!(
            "the sequence length is {window}, but must be at least 2"
        )));
    }
    let (tokens, start) = (token_ids(model, text)?, token_ids(model, "")?.first().copied());
    if tokens.len() < 2 {
        return Err(Error::input("the text has no token to score"));
    }
    let windows = (1..tokens.len()).step_by(window - 1).map(|first| {
        let opening = start.filter(|&start| start == tokens[0]).unwrap_or(tokens[first - 1]);
        let scored = tokens[first..].iter().take(window - 1).copied();
        [opening].into_iter().chain(scored).collect()
    });
    let count = tokens.len() - 1;
    let perplexity = |total: f64| (-total / count as f64).exp();
    let Some(reference) = reference else {
        let total = log_probability(model, windows, prefill_step_size)?;
        return Ok(Perplexity { perplexity: perplexity(total), tokens: count, distance: None });
    };
    check_comparable([model, reference], text, &tokens, window.min(tokens.len()))?;
    let (comparison, totals) = compare([model, reference], windows, prefill_step_size)?;
    let distance = Distance {
        reference_perplexity: perplexity(totals[1]),
        kl_divergence: comparison.kl_divergence(),
        top_token_agreement: comparison.top_token_agreement(),
    };
    Ok(Perplexity { perplexity: perplexity(totals[0]), tokens: count, distance: Some(distance) })
}

fn token_ids(model: &Model, text: &str) -> Result<Vec<u32>> {
    Ok(model.tokenizer().encode(&Prompt::Text(text.into()))?.token_ids)
}

fn log_probability(
    model: &Model,
    windows: impl Iterator<Item = Vec<u32>>,
    prefill_step_size: Option<usize>,
) -> Result<f64> {
    let options = GenerateOptions {
        max_tokens: Some(0),
        prompt_logprobs: true,
        prefill_step_size,
        ..GenerateOptions::default()
    };
    let requests = windows.map(|window| BatchRequest::new(Prompt::Tokens(window), options.clone()));
    let mut total = 0.0;
    for completions in model.generate_batch(requests) {
        let scores = completions?.into_iter().filter_map(|completion| completion.prompt_logprobs);
        total += scores.flatten().flatten().map(f64::from).sum::<f64>();
    }
    Ok(total)
}

fn check_comparable(
    models @ [model, reference]: [&Model; 2],
    text: &str,
    tokens: &[u32],
    window: usize,
) -> Result<()> {
    let context = model.context_length().min(reference.context_length());
    let complaint = if models.iter().any(|model| model.generation_config.is_diffusion) {
        "a diffusion model does not predict the next token, so it has no perplexity".into()
    } else if model.vocab_size != reference.vocab_size {
        let sizes = models.map(|model| model.vocab_size);
        format!(
            "the model has {} tokens, and the reference {}; they must have the same",
            sizes[0], sizes[1]
        )
    } else if token_ids(reference, text)? != tokens {
        "the model and the reference tokenize the text differently".into()
    } else if window > context {
        format!("a window of {window} tokens is longer than the context of {context}")
    } else {
        return Ok(());
    };
    Err(Error::input(complaint))
}

/// Also returns each model's log-probability of all windows. Only a few rows of logits exist at a time.
fn compare(
    [model, reference]: [&Model; 2],
    windows: impl Iterator<Item = Vec<u32>>,
    prefill_step_size: Option<usize>,
) -> Result<(Comparison, [f64; 2])> {
    let (mut comparison, mut totals) = (Comparison::default(), [0.0; 2]);
    for window in windows {
        let logits =
            |model: &Model| model.logits(window[..window.len() - 1].to_vec(), prefill_step_size);
        let mut next_tokens = window[1..].iter();
        for (own, other) in logits(model)?.zip(logits(reference)?) {
            let both = [own?, other?];
            let log_totals = comparison.add(&both[0], &both[1], model.vocab_size);
            for ((row, log_totals), &token) in log_totals.iter().enumerate().zip(&mut next_tokens) {
                for side in 0..2 {
                    let logit = both[side][row * model.vocab_size + token as usize];
                    totals[side] += f64::from(logit) - log_totals[side];
                }
            }
        }
    }
    Ok((comparison, totals))
}
