//! `mlxcel perplexity`.

use std::path::PathBuf;

use anyhow::Result;
use mlxcel::tools::{Distance, Perplexity, perplexity};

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

    /// Also compare the model's predictions with those of this one, such as its unquantised original
    #[arg(long, value_name = "MODEL")]
    reference: Option<PathBuf>,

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
    let reference = args.reference.map(|source| {
        load(&args.engine.for_reference(&source).prefix_cache_bytes(0).no_speculation())
    });
    let (reference, chunk) = (reference.transpose()?, args.engine.prefill_step_size());
    let score = || perplexity(&model, reference.as_ref(), &text, args.sequence_length, chunk);
    let score = progress::during("scoring the text", score)?;
    if args.json {
        return terminal::print_json(&score);
    }
    let Perplexity { perplexity, tokens, distance } = score;
    terminal::print_line(format_args!("perplexity {perplexity:.4} over {tokens} tokens"))?;
    if let Some(Distance { reference_perplexity, kl_divergence, top_token_agreement }) = distance {
        terminal::print_line(format_args!("the reference's perplexity {reference_perplexity:.4}"))?;
        terminal::print_line(describe_distance(kl_divergence, top_token_agreement))?;
    }
    Ok(())
}

pub fn describe_distance(kl_divergence: f64, top_token_agreement: f64) -> String {
    format!(
        "KL divergence {kl_divergence:.4}, top token agreement {:.1}%",
        100.0 * top_token_agreement
    )
}
