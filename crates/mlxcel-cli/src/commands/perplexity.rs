//! `mlxcel perplexity`.

use std::path::PathBuf;

use anyhow::Result;

use crate::args::{EngineArgs, load};
use crate::files::read_input;
use crate::{progress, terminal};

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("text").args(["file", "prompt_file"]).required(true))]
pub struct Args {
    /// The text to score; `-` reads stdin
    file: Option<PathBuf>,

    /// The same, as a flag
    #[arg(long, visible_alias = "file", value_name = "FILE")]
    prompt_file: Option<PathBuf>,

    /// Tokens that are read together [default: 2048, or the context if that is shorter]
    #[arg(long, value_name = "TOKENS")]
    sequence_length: Option<usize>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let text = read_input(
        args.file.as_ref().or(args.prompt_file.as_ref()).expect("one of the two is required"),
    )?;
    let model = load(&args.engine.loader()?.prefix_cache_bytes(0))?;
    let score = || model.perplexity(&text, args.sequence_length, args.engine.prefill_step_size());
    let score = progress::during("scoring the text", score)?;
    if args.json {
        return terminal::print_json(&score);
    }
    terminal::print_line(format_args!(
        "perplexity {:.4} over {} tokens",
        score.perplexity, score.tokens
    ))
}
