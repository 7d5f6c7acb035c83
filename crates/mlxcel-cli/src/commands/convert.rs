//! `mlxcel convert`.

use std::path::PathBuf;

use anyhow::Result;
use mlxcel::tools::{Conversion, staging_folder};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{Dtype, loader_for};
use crate::terminal;

const MODES: [&str; 4] = ["affine", "mxfp4", "mxfp8", "nvfp4"];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A folder, or a Hub id
    #[arg(short, long, visible_alias = "hf-path", env = "MLXCEL_MODEL")]
    model: PathBuf,

    /// The folder to create
    #[arg(long, value_name = "FOLDER", default_value = "mlx_model")]
    mlx_path: PathBuf,

    /// Quantise the weights
    #[arg(short, long)]
    quantize: bool,

    /// Bits a weight [default: 4; 8 for mxfp8]
    #[arg(long, value_name = "BITS", requires = "quantize")]
    q_bits: Option<i32>,

    /// Weights that share a scale [default: 64; 32 for mxfp4 and mxfp8, 16 for nvfp4]
    #[arg(long, value_name = "N", requires = "quantize")]
    q_group_size: Option<i32>,

    /// The kind of quantisation [default: affine]
    #[arg(long, value_name = "MODE", requires = "quantize", value_parser = MODES)]
    q_mode: Option<String>,

    /// Turn quantised weights back into floats
    #[arg(short, long, conflicts_with = "quantize")]
    dequantize: bool,

    /// The type of everything that is not quantised: f32, bf16 or f16 [default: as stored]
    #[arg(long, value_enum, hide_possible_values = true)]
    dtype: Option<Dtype>,
}

pub fn run(args: &Args) -> Result<()> {
    let conversion = Conversion {
        quantize: args.quantize,
        mode: args.q_mode.clone(),
        bits: args.q_bits,
        group_size: args.q_group_size,
        dequantize: args.dequantize,
        precision: args.dtype.map(Into::into).unwrap_or_default(),
    };
    let _watcher = remove_on_signal(staging_folder(&args.mlx_path))?;
    loader_for(&args.model).convert(&conversion, &args.mlx_path)?;
    terminal::note(format_args!("wrote {}", args.mlx_path.display()));
    Ok(())
}

/// Until the result is dropped, Ctrl-C and SIGTERM delete `folder` and end the program.
fn remove_on_signal(folder: PathBuf) -> Result<tokio::runtime::Runtime> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_io().build()?;
    let _context = runtime.enter();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    runtime.spawn(async move {
        tokio::select!(_ = terminate.recv() => {}, _ = interrupt.recv() => {});
        _ = std::fs::remove_dir_all(folder);
        std::process::exit(terminal::INTERRUPTED);
    });
    Ok(runtime)
}
