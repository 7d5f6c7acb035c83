//! `mlxcel convert`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use mlxcel::Loader;
use mlxcel::tools::{Calibrated, Calibration, Conversion, convert, staging_folder};

use super::perplexity::describe_distance;
use crate::args::{Dtype, ModelArgs};
use crate::files::read_input;
use crate::terminal::signals::{self, SIGINT, SIGTERM};
use crate::terminal::{self, progress};

const MODES: [&str; 4] = ["affine", "mxfp4", "mxfp8", "nvfp4"];
const RECIPES: [&str; 4] = ["mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6"];

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("calibrating").args(["calibrate", "calibration_file", "target_bpw"]).multiple(true))]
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

    /// One of mlx-lm's mixed recipes, which give sensitive modules more bits
    #[arg(long, value_name = "RECIPE", requires = "quantize", conflicts_with = "q_bits", value_parser = RECIPES)]
    quant_predicate: Option<String>,

    /// Round so that the model stays close to the original on a text, which it writes itself
    #[arg(long, requires = "quantize")]
    calibrate: bool,

    /// Calibrate on this text instead; `-` reads stdin
    #[arg(long, value_name = "FILE", requires = "quantize")]
    calibration_file: Option<PathBuf>,

    /// Calibrate, and give each layer the bits that it needs, up to this average for the model
    #[arg(long, value_name = "BITS", requires = "quantize", conflicts_with_all = ["q_bits", "quant_predicate"])]
    target_bpw: Option<f64>,

    /// How many tokens to calibrate on [default: 16384, or 32768 for a mixture of experts]
    #[arg(long, value_name = "TOKENS", requires = "calibrating")]
    calibration_tokens: Option<usize>,

    /// Decides the calibration's text; the same seed gives the same file [default: 0]
    #[arg(long, value_name = "N", requires = "calibrating")]
    seed: Option<u64>,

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
        recipe: args.quant_predicate,
        dequantize: args.dequantize,
        precision: args.dtype.map(Into::into).unwrap_or_default(),
        ..Conversion::default()
    };
    let text = args.calibration_file.as_deref().map(read_input).transpose()?;
    let calibration =
        (args.calibrate || text.is_some() || args.target_bpw.is_some()).then(|| Calibration {
            text: text.map(Into::into),
            tokens: args.calibration_tokens,
            seed: args.seed.unwrap_or_default(),
            bits_per_weight: args.target_bpw,
            on_progress: Some(Arc::new(progress::of_calibration())),
        });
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
    let convert = || convert(&loader, &conversion, calibration.as_ref(), &args.mlx_path);
    let calibrated = progress::during("converting", convert)?;
    let bits = Loader::new(&args.mlx_path).inspect()?.bits_per_weight;
    let bits = bits.map(|bits| format!(", in {bits:.2} bits a weight")).unwrap_or_default();
    terminal::note(format_args!("wrote {}{bits}", args.mlx_path.display()));
    calibrated.map_or(Ok(()), report)
}

fn report(Calibrated { tokens, coverage, comparison }: Calibrated) -> Result<()> {
    let rare = match coverage.plain {
        0 => String::new(),
        plain => format!("; {plain} more saw too few of them, and were rounded plainly"),
    };
    terminal::note(format_args!(
        "calibrated {} matrices on {tokens} tokens{rare}",
        coverage.calibrated
    ));
    let distance = describe_distance(comparison.kl_divergence(), comparison.top_token_agreement());
    terminal::print_line(format_args!(
        "{distance}, against the original on {} other tokens",
        comparison.tokens()
    ))
}
