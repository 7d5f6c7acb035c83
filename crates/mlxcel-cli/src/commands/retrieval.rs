//! `mlxcel embed` and `mlxcel rerank`.

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::Result;
use mlxcel::{EmbedOptions, Loader};
use serde::Serialize;

use crate::args::{EngineArgs, TextArgs};
use crate::terminal::{self, progress};

/// How many of the texts that were cut a warning names.
const NAMED_CUTS: usize = 10;
/// How much of a document a line of the ranking shows.
const SHOWN_CHARACTERS: usize = 100;

#[derive(clap::Args)]
#[group(skip)]
pub struct EmbedArgs {
    /// The texts, after the model unless --model or MLXCEL_MODEL names it
    #[arg(value_name = "TEXT")]
    given: Vec<String>,

    /// Put the model's prompt of this name, such as `query` or `document`, before each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,

    /// Put this before each text
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name")]
    prompt: Option<String>,

    /// Keep only the first N values of each vector
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,

    /// Print one JSON object, rather than a line of numbers for each text
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    texts: TextArgs,

    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct RerankArgs {
    /// The documents, after the model unless --model or MLXCEL_MODEL names it
    #[arg(value_name = "DOCUMENT")]
    given: Vec<String>,

    /// What the documents are scored for
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    query: String,

    /// Print one JSON object with the scores in the order given, rather than a ranking
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    texts: TextArgs,

    #[command(flatten)]
    engine: EngineArgs,
}

/// The output of `--json`. A `serde_json::Value` would print each `f32` with the digits of an `f64`.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    results: Results<'a>,
    tokens: usize,
    truncated: &'a [usize],
    /// The time taken, without the loading of the model.
    seconds: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Results<'a> {
    Embeddings(&'a [Vec<f32>]),
    Scores(&'a [f32]),
}

pub fn embed(mut args: EmbedArgs) -> Result<()> {
    args.texts.take_model(&mut args.given, args.engine.model_mut())?;
    let loader = loader(&mut args.engine, "sentence-transformers/all-MiniLM-L6-v2 (90 MB)")?;
    let texts = args.texts.read(args.given)?;
    let mut options = EmbedOptions::default();
    options.prompt_name = args.prompt_name;
    options.prompt = args.prompt;
    options.dimensions = args.dimensions;
    let embedder = progress::during("loading the model", || loader.load_embedder())?;
    let started = Instant::now();
    let embeddings = progress::during("embedding", || embedder.embed(&texts, &options))?;
    let seconds = started.elapsed().as_secs_f64();
    let truncated = &embeddings.truncated;
    warn_of_cuts(truncated, "texts", texts.len(), embedder.max_tokens());
    if args.json {
        let results = Results::Embeddings(&embeddings.vectors);
        return terminal::print_json(&Report {
            results,
            tokens: embeddings.tokens,
            truncated,
            seconds,
        });
    }
    embeddings.vectors.iter().try_for_each(|vector| {
        terminal::print_line(Vec::from_iter(vector.iter().map(f32::to_string)).join(" "))
    })
}

pub fn rerank(mut args: RerankArgs) -> Result<()> {
    args.texts.take_model(&mut args.given, args.engine.model_mut())?;
    let loader = loader(&mut args.engine, "cross-encoder/ms-marco-MiniLM-L6-v2 (90 MB)")?;
    let documents = args.texts.read(args.given)?;
    let reranker = progress::during("loading the model", || loader.load_reranker())?;
    let started = Instant::now();
    let scored = progress::during("scoring", || reranker.score(&args.query, &documents))?;
    let seconds = started.elapsed().as_secs_f64();
    let truncated = &scored.truncated;
    warn_of_cuts(truncated, "pairs", documents.len(), reranker.max_tokens());
    if args.json {
        let results = Results::Scores(&scored.scores);
        return terminal::print_json(&Report {
            results,
            tokens: scored.tokens,
            truncated,
            seconds,
        });
    }
    scored.ranking().into_iter().try_for_each(|index| {
        let start = documents[index].chars().take(SHOWN_CHARACTERS);
        let start = String::from_iter(start.map(|c| if c.is_whitespace() { ' ' } else { c }));
        terminal::print_line(format_args!("{:.5}\t{index}\t{start}", scored.scores[index]))
    })
}

fn loader(engine: &mut EngineArgs, example: &str) -> Result<Loader> {
    engine.model_mut().source_or_suggest(example)?;
    let loader = engine.loader()?;
    Ok(match engine.prefill_step_size().and_then(NonZeroUsize::new) {
        Some(tokens) => loader.pass_tokens(tokens),
        None => loader,
    })
}

fn warn_of_cuts(truncated: &[usize], what: &str, total: usize, max_tokens: usize) {
    if truncated.is_empty() {
        return;
    }
    let named = Vec::from_iter(truncated.iter().take(NAMED_CUTS).map(usize::to_string));
    terminal::note(format_args!(
        "warning: cut {} of {total} {what} at {max_tokens} tokens; counting from 0: {}{}",
        truncated.len(),
        named.join(", "),
        if truncated.len() > NAMED_CUTS { ", …" } else { "" },
    ));
}
