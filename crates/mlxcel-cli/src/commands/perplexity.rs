//! `mlxcel perplexity`.

use std::path::PathBuf;

use anyhow::Result;
use mlxcel::tools::perplexity;

use crate::args::{EngineArgs, load};
use crate::files::read_input;
use crate::terminal::{self, progress};

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("text").args(["words", "prompt_file"]).required(true).multiple(true))]
pub struct Args {
    /// The text to score, perhaps after the model; `-` reads stdin
    #[arg(value_name = "FILE", num_args = 1..=2)]
    words: Vec<PathBuf>,

    /// The text to score, as a flag
    #[arg(long, visible_alias = "file", value_name = "FILE")]
    prompt_file: Option<PathBuf>,

    /// The tokens in each window that is scored [default: 2048, or the context if that is shorter]
    #[arg(long, value_name = "TOKENS")]
    sequence_length: Option<usize>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    let file = args.prompt_file.or_else(|| args.words.pop()).expect("one of the two is required");
    for word in args.words {
        args.engine.model_mut().set(Some(word))?;
    }
    let text = read_input(&file)?;
    let model = load(&args.engine.loader()?.prefix_cache_bytes(0).no_speculation())?;
    let score = || perplexity(&model, &text, args.sequence_length, args.engine.prefill_step_size());
    let score = progress::during("scoring the text", score)?;
    if args.json {
        return terminal::print_json(&score);
    }
    terminal::print_line(format_args!(
        "perplexity {:.4} over {} tokens",
        score.perplexity, score.tokens
    ))
}
