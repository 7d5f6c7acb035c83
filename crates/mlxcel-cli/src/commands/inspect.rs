//! `mlxcel inspect`.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::{DecimalBytes, HumanCount};

use crate::args::MemoryArgs;
use crate::terminal::{self, progress};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    memory: MemoryArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.memory.model.set(args.named)?;
    let loader = args.memory.loader()?;
    let model = progress::during("reading the config", || loader.inspect())?;
    if args.json {
        return terminal::print_json(&model);
    }
    let per_token = DecimalBytes(model.cache_bytes_per_token);
    let full = DecimalBytes(model.cache_bytes_at_full_context);
    let use_or_cache = match model.dimensions {
        Some(dimensions) => ("embeddings", format!("{dimensions} dimensions")),
        None if model.purpose == "reranking" => ("scores", "a query with a document".into()),
        None if model.purpose == "transcription" => {
            ("cache", format!("{full} for each recording that is being transcribed"))
        }
        None => {
            ("cache", format!("{per_token} a token in {}, {full} at full context", model.dtype))
        }
    };
    let machines = match model.machines {
        Some(1) => "1".into(),
        Some(count) => format!("{count} like this one, with --hosts"),
        None => "no number like this one: it cannot be split into parts that small".into(),
    };
    let bits = model.bits_per_weight.map(|bits| format!(", stored in {bits:.2} bits a weight"));
    let family = match model.purpose.as_str() {
        "drafting" => format!("{}: a drafter, for another model's --draft-model", model.model_type),
        _ => model.model_type,
    };
    let streamed = if model.least_memory_bytes < model.weight_bytes {
        ", reading weights from the disk"
    } else {
        ""
    };
    let least = format!("{}{streamed}", DecimalBytes(model.least_memory_bytes));
    let rows = [
        ("family", family),
        ("parameters", HumanCount(model.parameters).to_string()),
        ("quantisation", model.quantization.unwrap_or_else(|| "none".into())),
        ("weights", format!("{}{}", DecimalBytes(model.weight_bytes), bits.unwrap_or_default())),
        use_or_cache,
        ("context", format!("{} tokens", HumanCount(model.context_length as u64))),
        (
            "fits",
            format!(
                "{}: this machine has {} for models",
                if model.fits { "yes" } else { "no" },
                DecimalBytes(model.memory_bytes)
            ),
        ),
        ("least memory", least),
        ("machines", machines),
    ];
    let refusal = model.load_error.map(|error| ("loads", format!("no: {error}")));
    rows.into_iter()
        .chain(refusal)
        .try_for_each(|(name, value)| terminal::print_line(format_args!("{name:<14}{value}")))
}
