//! How tokens are chosen, and when to stop.

use std::num::ParseIntError;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::Args;
use mlxcel::{GenerateOptions, Tokenizer};

use super::DecodingArgs;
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
    /// Temperature; 0 takes the most likely token
    #[arg(
        long,
        default_value_t = 0.0,
        allow_negative_numbers = true,
        visible_alias = "temperature"
    )]
    temp: f32,
    /// Keep the fewest tokens that hold this much of the probability
    #[arg(long, value_name = "P", default_value_t = 1.0, allow_negative_numbers = true)]
    top_p: f32,
    /// Keep this many tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Keep tokens at least this fraction as likely as the best
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    min_p: f32,
    /// Divide the logits of tokens in the prompt and the output by this
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_negative_numbers = true)]
    repetition_penalty: f32,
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
        let sampling = &mut options.sampling;
        sampling.temperature = self.temp;
        sampling.top_p = self.top_p;
        sampling.top_k = self.top_k;
        sampling.min_p = self.min_p;
        sampling.repetition_penalty = self.repetition_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.seed = self.seed;
        sampling.validate()?;
        if self.temp == 0.0 && (self.top_p < 1.0 || self.top_k > 0 || self.min_p > 0.0) {
            crate::terminal::note(
                "warning: --top-p, --top-k and --min-p change nothing unless --temp is above 0",
            );
        }
        Ok(options)
    }

    pub fn stop_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let id = |token: &String| {
            (tokenizer.token_id(token).or(token.parse().ok())).with_context(|| {
                format!("`{token}` is not a token of this model; --stop takes any text")
            })
        };
        self.extra_eos_token.iter().map(id).collect()
    }
}
