//! `mlxcel tokenize`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::args::{ImageArgs, ModelArgs, PromptArgs};
use crate::terminal::{self, progress};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Use the chat template of this adapter, if its folder holds one
    #[arg(long, value_name = "FOLDER")]
    adapter_path: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    prompt: PromptArgs,

    #[command(flatten)]
    images: ImageArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.prompt.assign_words(&mut args.model, false)?;
    let mut style = args.prompt.style()?;
    let source = args.prompt.source(&mut style)?;
    let mut loader = args.images.apply(args.model.loader()?);
    if let Some(folder) = &args.adapter_path {
        loader = loader.adapter(folder);
    }
    let tokenizer = progress::during("loading the tokenizer", || loader.load_tokenizer())?;
    let encoded = tokenizer.encode(&style.prompt(source, Vec::new(), &tokenizer)?)?;
    if args.json {
        return terminal::print_json(
            &json!({"prompt": encoded.text, "prompt_token_ids": encoded.token_ids}),
        );
    }
    let ids: Vec<String> = encoded.token_ids.iter().map(u32::to_string).collect();
    terminal::print_line(format_args!("{}\n{}", encoded.text, ids.join(",")))?;
    terminal::note(format_args!("{} tokens", ids.len()));
    Ok(())
}
