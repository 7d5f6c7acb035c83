//! `mlxcel bench`.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::DecimalBytes;
use mlxcel::tools::{BenchOptions, bench};

use crate::args::EngineArgs;
use crate::terminal::{self, print_line, progress};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,
    /// The length of the random prompt
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().prompt_tokens)]
    prompt_tokens: usize,
    /// Tokens to generate after it
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().generation_tokens)]
    generation_tokens: usize,
    /// Sequences that decode together; rates are their total
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().batch_size)]
    batch_size: usize,

    /// Measured runs, after one to warm up
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().trials)]
    num_trials: usize,
    /// Also measure a prefill that computes the logits of every row
    #[arg(long, conflicts_with = "prefill_step_size")]
    compare_full_logits: bool,
    /// Decode speculatively, as requests do by default; the gain on random tokens says little about real ones
    #[arg(long)]
    speculation: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.engine.model_mut().set(args.named)?;
    let loader = args.engine.loader()?;
    let options = BenchOptions {
        prompt_tokens: args.prompt_tokens,
        generation_tokens: args.generation_tokens,
        batch_size: args.batch_size,
        trials: args.num_trials,
        prefill_step_size: args.engine.prefill_step_size(),
        compare_full_logits: args.compare_full_logits,
        speculation: args.speculation,
    };
    let report = progress::during("measuring", || bench(&loader, &options))?;
    if args.json {
        return terminal::print_json(&report);
    }
    let median = report.median;
    let machine = report.machine;
    print_line(format_args!(
        "machine      {}, {} kernels, {}, {}",
        machine.cpu, machine.kernels, report.dtype, machine.mlx
    ))?;
    print_line(format_args!("prefill      {:.1} tokens/s", median.prefill_tps))?;
    print_line(format_args!("decode       {:.1} tokens/s", median.decode_tps))?;
    if args.speculation {
        print_line(format_args!("drafts       {} tokens accepted", median.accepted_tokens))?;
    }
    print_line(format_args!(
        "peak memory  {} in MLX, {} resident",
        DecimalBytes(median.peak_memory_bytes),
        DecimalBytes(report.peak_rss_bytes)
    ))?;
    if let Some(full) = median.full_logits {
        let gain = 100.0 * (median.prefill_tps / full.prefill_tps - 1.0);
        print_line(format_args!(
            "full logits  {:.1} tokens/s, {} in MLX; last-row prefill is {gain:+.1}%",
            full.prefill_tps,
            DecimalBytes(full.peak_memory_bytes)
        ))?;
    }
    Ok(())
}
