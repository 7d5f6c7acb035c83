//! `mlxcel generate`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::ArgGroup;
use indicatif::DecimalBytes;
use mlxcel::Completion;
use mlxcel::tools::load_with_digest;

use super::batch::{Batch, FlagDigests};
use crate::args::{BatchingArgs, DecodingArgs, GenerationArgs, LogprobsMode, PromptArgs, load};
use crate::cut_off::{CutOff, ExpectedEnd};
use crate::record::Record;
use crate::terminal::{self, progress};

#[derive(clap::Args)]
#[group(skip)]
#[command(
    group = ArgGroup::new("records").args(["json", "batch"]).multiple(true),
    mut_arg("batch_size", |flag| flag.conflicts_with_all(SINGLE_PROMPT_FLAGS)),
    mut_arg("prefix_cache_size", |flag| flag.conflicts_with_all(SINGLE_PROMPT_FLAGS)),
)]
pub struct Args {
    /// Print one JSON object instead of streaming the text
    #[arg(long)]
    json: bool,

    /// Add each generated token's log-probability to the JSON
    #[arg(long, requires = "records")]
    logprobs: bool,

    /// Add this many of the likeliest tokens at each generated position
    #[arg(long, value_name = "K", default_value_t = 0, requires = "logprobs")]
    top_logprobs: usize,

    /// What a generated token's log-probability is taken from
    #[arg(long, value_name = "MODE", value_enum, default_value_t, requires = "records")]
    logprobs_mode: LogprobsMode,

    /// Add each prompt token's log-probability to the JSON
    #[arg(long, requires = "records")]
    prompt_logprobs: bool,

    #[command(flatten)]
    prompt: PromptArgs,

    /// Answer each line of a JSON Lines file, or of stdin for `-`, in JSON Lines
    #[arg(long, value_name = "FILE", groups = ["input", "whole_input"])]
    batch: Option<PathBuf>,

    /// Write the batch's records to this file, which must be new or empty without --resume
    #[arg(long, value_name = "FILE", requires = "batch", conflicts_with_all = SINGLE_PROMPT_FLAGS)]
    output: Option<PathBuf>,

    /// Go on with the --output of a run that was stopped
    #[arg(long, requires = "output", conflicts_with_all = SINGLE_PROMPT_FLAGS)]
    resume: bool,

    #[command(flatten)]
    generation: GenerationArgs,

    #[command(flatten)]
    decoding: DecodingArgs,

    #[command(flatten)]
    batching: BatchingArgs,
}

const SINGLE_PROMPT_FLAGS: [&str; 4] = ["prompt", "prompt_file", "messages", "prompt_ids"];

pub fn run(mut args: Args) -> Result<()> {
    args.prompt.assign_words(args.decoding.engine.model_mut(), args.batch.is_some())?;
    let mut options = args.generation.options(&args.decoding)?;
    options.repeatable_drafts = true;
    args.generation.warn_if_unused(&options.sampling);
    options.logprobs = args.logprobs;
    options.sampling.logprobs_mode = args.logprobs_mode.into();
    options.top_logprobs = args.top_logprobs;
    options.prompt_logprobs = args.prompt_logprobs;
    let mut style = args.prompt.style()?;
    if let Some(path) = &args.batch {
        let end_tokens = args.generation.end_tokens();
        let flags = FlagDigests::new(
            &options,
            end_tokens,
            args.prompt.describe(&style),
            &args.prompt.media_files(),
        );
        let batch = Batch::open(path, args.output.as_deref(), args.resume, flags)?;
        let loader = args.batching.apply(args.decoding.loader()?);
        let (model, digest) = progress::during("loading the model", || load_with_digest(&loader))?;
        options.stop_tokens = args.generation.stop_tokens(model.tokenizer())?;
        return batch.run(&model, &digest, &style, &options);
    }
    ensure!(!args.batching.is_used(), "--batch-size and --prefix-cache-size need --batch");
    let source = args.prompt.source(&mut style)?;
    let model = load(&args.decoding.loader()?.prefix_cache_bytes(0))?;
    options.stop_tokens = args.generation.stop_tokens(model.tokenizer())?;
    let prompt = style.prompt(source, Vec::new(), model.tokenizer())?;
    let answer = progress::during("preparing the prompt", || model.generate(prompt, &options))?;
    let completion = if args.json {
        let prefill_bar = progress::of_prompt(&answer);
        let completion = answer.finish()?;
        drop(prefill_bar);
        terminal::print_json(&Record::of(&completion))?;
        completion
    } else {
        terminal::stream(answer)?
    };
    match CutOff::of(&completion, ExpectedEnd::of(&options), &model) {
        Some(cut) if cut.is_failure() => bail!("{cut}"),
        Some(cut) if cut.is_as_asked => terminal::note(cut),
        Some(cut) => terminal::note(format_args!("warning: {cut}")),
        None => {}
    }
    if !args.json {
        note_speeds(&completion);
    }
    Ok(())
}

fn note_speeds(completion: &Completion) {
    let drafts = match completion.draft_tokens {
        0 => String::new(),
        made => format!("; draft tokens: {} of {made} accepted", completion.accepted_draft_tokens),
    };
    terminal::note(format_args!(
        "prompt: {} tokens, {:.1}/s; answer: {} tokens, {:.1}/s{drafts}; peak memory: {}",
        completion.prompt_token_ids.len(),
        completion.prefill_tps,
        completion.token_ids.len(),
        completion.decode_tps,
        DecimalBytes(completion.peak_memory_bytes),
    ));
}
