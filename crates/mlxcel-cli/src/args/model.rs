//! Which model, and how to run it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{ArgAction, Args, ValueEnum};
use mlxcel::{Loader, Model, Precision};

use crate::terminal::progress;

const MODEL_VARIABLE: &str = "MLXCEL_MODEL";

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A folder, or a Hub id, which may end in @REVISION
    // Only `serve` lets the flag be repeated.
    #[arg(short, long, env = MODEL_VARIABLE, action = ArgAction::Set)]
    model: Vec<PathBuf>,
}

impl ModelArgs {
    /// Takes a model that was named without `--model`. It outranks `MLXCEL_MODEL`.
    pub fn set(&mut self, name: Option<PathBuf>) -> Result<()> {
        let Some(name) = name else {
            return Ok(());
        };
        let variable = std::env::var_os(MODEL_VARIABLE).map(PathBuf::from);
        ensure!(
            self.model.is_empty() || self.model == variable.as_slice(),
            "`{}` follows no flag, and --model names the model already; put a text in quotes",
            name.display()
        );
        self.model = vec![name];
        Ok(())
    }

    pub fn sources(&self) -> &[PathBuf] {
        &self.model
    }

    pub fn source(&self) -> Result<&Path> {
        self.source_or_suggest(
            "HuggingFaceTB/SmolLM2-135M-Instruct (270 MB) or mlx-community/Llama-3.2-1B-Instruct-4bit",
        )
    }

    pub fn source_or_suggest(&self, example: &str) -> Result<&Path> {
        self.model.first().map(PathBuf::as_path).with_context(|| {
            format!(
                "no model was named: pass --model, or set MLXCEL_MODEL, to a folder or a Hub id\n\
                 try {example}"
            )
        })
    }

    pub fn loader(&self) -> Result<Loader> {
        Ok(loader_for(self.source()?))
    }
}

pub fn loader_for(source: &Path) -> Loader {
    Loader::new(source).on_download(progress::of_downloads())
}

pub fn load(loader: &Loader) -> Result<Model> {
    Ok(progress::during("loading the model", || loader.load())?)
}

/// A number of bytes, such as `800MB` or `1.5GiB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let (unit, base) = match unit.strip_suffix("IB") {
        Some(unit) => (unit, 1024.0_f64),
        None => (unit.strip_suffix('B').unwrap_or(&unit), 1000.0),
    };
    match (
        number.trim().parse::<f64>(),
        ["", "K", "M", "G", "T"].iter().position(|known| *known == unit),
    ) {
        (Ok(number @ 0.0..), Some(power)) => Ok((number * base.powi(power as i32)) as u64),
        _ => Err("expected a size such as 800MB or 16GB".into()),
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    /// The checkpoint's on Metal, and the fastest on the CPU
    Auto,
    /// Exact
    #[value(alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16")]
    F16,
}

impl From<Dtype> for Precision {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::Auto => Self::Auto,
            Dtype::F32 => Self::F32,
            Dtype::Bf16 => Self::Bf16,
            Dtype::F16 => Self::F16,
        }
    }
}

/// The flags that decide how much memory a model takes.
#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct MemoryArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The type of activations
    #[arg(long, value_enum, default_value = "auto")]
    dtype: Dtype,
    /// The most tokens in a sequence [default: the model's]
    #[arg(long, value_name = "TOKENS")]
    context_length: Option<NonZeroUsize>,

    /// Quantise the KV cache to 8 or 4 bits; inexact
    #[arg(long, value_name = "BITS")]
    kv_bits: Option<u8>,

    /// The memory for weights and the KV cache, such as 24GB [default: from the machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<u64>,
}

impl MemoryArgs {
    pub fn loader(&self) -> Result<Loader> {
        Ok(self.apply(self.model.loader()?))
    }

    fn apply(&self, loader: Loader) -> Loader {
        let mut loader = loader.precision(self.dtype.into());
        if let Some(bits) = self.kv_bits {
            loader = loader.kv_bits(bits);
        }
        if let Some(bytes) = self.memory_limit {
            loader = loader.memory_limit(bytes);
        }
        if let Some(tokens) = self.context_length {
            loader = loader.context_length(tokens);
        }
        loader
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct EngineArgs {
    #[command(flatten)]
    memory: MemoryArgs,
    /// A LoRA or DoRA adapter, as PEFT or mlx-lm saved it
    #[arg(long, value_name = "FOLDER")]
    adapter_path: Option<PathBuf>,
    /// Threads of the CPU kernels [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Option<usize>,
    /// The chunk size of chunked prefill: the most prompt tokens in one forward pass [default: 2048 on Metal, 256 on the CPU]
    #[arg(long, value_name = "TOKENS")]
    prefill_step_size: Option<NonZeroUsize>,
    /// Let macOS page the weights out, which leaves other programs more memory
    #[arg(long)]
    no_wire: bool,
}

impl EngineArgs {
    pub fn model_mut(&mut self) -> &mut ModelArgs {
        &mut self.memory.model
    }

    pub fn sources(&self) -> &[PathBuf] {
        self.memory.model.sources()
    }

    pub fn source(&self) -> Result<&Path> {
        self.memory.model.source()
    }

    pub fn loader(&self) -> Result<Loader> {
        Ok(self.apply(self.memory.model.loader()?))
    }

    pub fn apply(&self, loader: Loader) -> Loader {
        let mut loader = self.memory.apply(loader);
        if let Some(folder) = &self.adapter_path {
            loader = loader.adapter(folder);
        }
        if let Some(threads) = self.threads.and_then(NonZeroUsize::new) {
            loader = loader.threads(threads);
        }
        if self.no_wire {
            loader = loader.no_wire();
        }
        loader
    }

    /// The loader of a model to compare with. It gets no adapter and no quantised cache, so that their
    /// effects can be measured.
    pub fn for_reference(&self, source: &Path) -> Loader {
        let memory =
            MemoryArgs { model: ModelArgs { model: Vec::new() }, kv_bits: None, ..self.memory };
        Self { memory, adapter_path: None, ..*self }.apply(loader_for(source))
    }

    pub fn prefill_step_size(&self) -> Option<usize> {
        self.prefill_step_size.map(NonZeroUsize::get)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Prompt")]
pub struct ImageArgs {
    /// The most tiles that an image is cut into, its overview included; fewer are faster
    #[arg(long, value_name = "N")]
    max_image_tiles: Option<NonZeroUsize>,
}

impl ImageArgs {
    pub fn apply(&self, loader: Loader) -> Loader {
        match self.max_image_tiles {
            Some(tiles) => loader.max_image_tiles(tiles),
            None => loader,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Batching")]
pub struct BatchingArgs {
    /// The most sequences that continuous batching runs at once [default: 32]
    #[arg(long, value_name = "N")]
    batch_size: Option<NonZeroUsize>,

    /// The memory for prefix caching, which lets a prompt start from an earlier one; 0 keeps none
    /// [default: a quarter of that for the KV cache]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    prefix_cache_size: Option<u64>,
}

impl BatchingArgs {
    pub fn is_used(&self) -> bool {
        self.batch_size.is_some() || self.prefix_cache_size.is_some()
    }

    pub fn apply(&self, mut loader: Loader) -> Loader {
        if let Some(sequences) = self.batch_size {
            loader = loader.batch_size(sequences);
        }
        if let Some(bytes) = self.prefix_cache_size {
            loader = loader.prefix_cache_bytes(bytes);
        }
        loader
    }
}
