//! `mlxcel generate`.

use anyhow::Result;
use indicatif::DecimalBytes;
use mlxcel::{Completion, FinishReason};
use serde::Serialize;

use crate::args::{EngineArgs, GenerationArgs, PromptArgs};
use crate::terminal;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Print one JSON object instead of streaming the text
    #[arg(long)]
    json: bool,
    /// Add each generated token's log-probability to the JSON
    #[arg(long, requires = "json")]
    logprobs: bool,
    /// Add each prompt token's log-probability to the JSON
    #[arg(long, requires = "json")]
    prompt_logprobs: bool,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    prompt: PromptArgs,
    #[command(flatten)]
    generation: GenerationArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = args.generation.options(&args.engine)?;
    options.logprobs = args.logprobs;
    options.prompt_logprobs = args.prompt_logprobs;
    let input = args.prompt.read()?;
    let model = args.engine.load()?;
    let answer = model.generate(input.for_model(model.tokenizer()), &options)?;
    if args.json {
        return terminal::print_json(&Record::of(&answer.finish()?));
    }
    let completion = terminal::stream(answer)?;
    if completion.finish_reason == FinishReason::Length
        && options.max_tokens != Some(completion.token_ids.len())
    {
        terminal::note("warning: the answer stopped because the context is full");
    }
    terminal::note(format_args!(
        "prompt: {} tokens, {:.1}/s; answer: {} tokens, {:.1}/s; peak memory: {}",
        completion.prompt_token_ids.len(),
        completion.prefill_tps,
        completion.token_ids.len(),
        completion.decode_tps,
        DecimalBytes(completion.peak_memory_bytes),
    ));
    Ok(())
}

#[derive(Serialize)]
struct Record<'a> {
    text: &'a str,
    prompt_token_ids: &'a [u32],
    token_ids: &'a [u32],
    finish_reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [f32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<&'a [Option<f32>]>,
    prefill_tps: f64,
    decode_tps: f64,
    peak_memory_bytes: u64,
}

impl<'a> Record<'a> {
    fn of(completion: &'a Completion) -> Self {
        Self {
            text: &completion.text,
            prompt_token_ids: &completion.prompt_token_ids,
            token_ids: &completion.token_ids,
            finish_reason: if completion.finish_reason == FinishReason::Length {
                "length"
            } else {
                "stop"
            },
            logprobs: completion.logprobs.as_deref(),
            prompt_logprobs: completion.prompt_logprobs.as_deref(),
            prefill_tps: completion.prefill_tps,
            decode_tps: completion.decode_tps,
            peak_memory_bytes: completion.peak_memory_bytes,
        }
    }
}
