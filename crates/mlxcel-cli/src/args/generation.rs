//! How tokens are chosen, and when to stop.

use std::num::ParseIntError;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::Args;
use mlxcel::serving::SamplingOverrides;
use mlxcel::{GenerateOptions, Sampling, Tokenizer};

use super::{DecodingArgs, SamplingArgs};
use crate::files::read_schema;

/// A number of tokens, or -1 for no limit.
#[derive(Clone, Copy)]
pub struct TokenLimit(pub Option<usize>);

impl FromStr for TokenLimit {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        (text != "-1").then(|| text.parse()).transpose().map(Self)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationArgs {
    /// The most tokens to generate [default: until the end token or a full context]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<TokenLimit>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Divide the logits of tokens in the prompt and the output by this; 1 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logits of tokens in the output
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// Subtract this from a token's logit for each time that it is in the output
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// More tokens that end the answer, such as '<|end|>'
    #[arg(long, value_name = "TOKEN", num_args = 1..)]
    extra_eos_token: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,

    /// Make the answer JSON that fits this schema: a file, or the JSON itself
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<PathBuf>,
}

impl GenerationArgs {
    pub fn options(&self, decoding: &DecodingArgs) -> Result<GenerateOptions> {
        let mut options = decoding.options();
        options.max_tokens = self.max_tokens.and_then(|limit| limit.0);
        options.stop = self.stop.clone();
        options.ignore_eos = self.ignore_eos;
        options.json_schema = self.json_schema.as_deref().map(read_schema).transpose()?;
        options.sampling = self.overrides().resolve(options.sampling)?;
        Ok(options)
    }

    pub fn overrides(&self) -> SamplingOverrides {
        SamplingOverrides {
            repetition_penalty: self.repetition_penalty,
            presence_penalty: Some(self.presence_penalty),
            frequency_penalty: Some(self.frequency_penalty),
            seed: self.seed.map(Some),
            ..self.sampling.overrides()
        }
    }

    pub fn warn_if_unused(&self, sampling: &Sampling) {
        self.sampling.warn_if_unused(sampling);
    }

    /// The tokens of `--extra-eos-token`, as they were typed.
    pub fn end_tokens(&self) -> &[String] {
        &self.extra_eos_token
    }

    pub fn stop_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let id = |token: &String| {
            (tokenizer.vocabulary().token_id(token).or(token.parse().ok())).with_context(|| {
                format!("`{token}` is not a token of this model; --stop takes any text")
            })
        };
        self.extra_eos_token.iter().map(id).collect()
    }
}
