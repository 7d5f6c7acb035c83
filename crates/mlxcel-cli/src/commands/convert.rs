//! `mlxcel convert`.

use std::path::PathBuf;

use anyhow::Result;
use mlxcel::Loader;
use mlxcel::tools::{Conversion, convert, staging_folder};

use crate::args::{Dtype, ModelArgs};
use crate::terminal::signals::{self, SIGINT, SIGTERM};
use crate::terminal::{self, progress};

const MODES: [&str; 4] = ["affine", "mxfp4", "mxfp8", "nvfp4"];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL", required_unless_present_any = ["model", "hf_path"])]
    named: Option<PathBuf>,

    /// The model, under mlx-lm's name for the flag
    #[arg(long, value_name = "MODEL", conflicts_with = "named")]
    hf_path: Option<PathBuf>,

    /// The folder to create
    #[arg(long, value_name = "FOLDER", default_value = "mlx_model")]
    mlx_path: PathBuf,

    /// Quantise the weights
    #[arg(short, long)]
    quantize: bool,

    /// Bits a weight [default: 4; 8 for mxfp8]
    #[arg(long, value_name = "BITS", requires = "quantize")]
    q_bits: Option<i32>,

    /// The most weights that share a scale [default: 64; 32 for mxfp4 and mxfp8, 16 for nvfp4]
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

    /// Fuse this LoRA or DoRA adapter into the weights, which are then written in f32
    #[arg(long, value_name = "FOLDER")]
    adapter_path: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.model.set(args.named.or(args.hf_path))?;
    let conversion = Conversion {
        quantize: args.quantize,
        mode: args.q_mode.clone(),
        bits: args.q_bits,
        group_size: args.q_group_size,
        dequantize: args.dequantize,
        precision: args.dtype.map(Into::into).unwrap_or_default(),
    };
    let staging = staging_folder(&args.mlx_path);
    signals::on(&[SIGINT, SIGTERM], move |_| {
        // Removing the folder makes the conversion fail. Holding stderr keeps the main thread from
        // printing that error and exiting first.
        let _stderr = std::io::stderr().lock();
        _ = std::fs::remove_dir_all(&staging);
        signals::exit_interrupted();
    })?;
    let mut loader = args.model.loader()?;
    if let Some(folder) = &args.adapter_path {
        loader = loader.adapter(folder);
    }
    progress::during("converting", || convert(&loader, &conversion, &args.mlx_path))?;
    let bits = Loader::new(&args.mlx_path).inspect()?.bits_per_weight;
    let bits = bits.map(|bits| format!(", in {bits:.2} bits a weight")).unwrap_or_default();
    terminal::note(format_args!("wrote {}{bits}", args.mlx_path.display()));
    Ok(())
}
