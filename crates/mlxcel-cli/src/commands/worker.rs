//! `mlxcel worker`.

use std::path::PathBuf;

use anyhow::Result;

use crate::args::EngineArgs;

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("adapter_path", |refused| refused.hide(true)))]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,

    /// Every machine, as the first host lists them
    #[arg(long, value_name = "ADDRESS:PORT,...", value_delimiter = ',', required = true)]
    hosts: Vec<String>,

    /// This machine's place in --hosts, where the first host's is 0
    #[arg(long, value_name = "K")]
    rank: usize,

    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.engine.model_mut().set(args.named)?;
    if args.engine.prefill_step_size().is_some() {
        tracing::warn!("the first host cuts the prompts, so only its --prefill-step-size counts");
    }
    Ok(args.engine.loader()?.hosts(args.hosts).run_worker(args.rank)?)
}
