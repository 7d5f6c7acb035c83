//! Which model, and how to run it.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use mlxcel::{Loader, Model, Precision};

use crate::terminal;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A folder, or a Hub id
    #[arg(short, long, env = "MLXCEL_MODEL")]
    model: Option<PathBuf>,
}

impl ModelArgs {
    pub fn loader(&self) -> Result<Loader> {
        let source = self.model.as_ref().context(
            "no model was named: pass --model, or set MLXCEL_MODEL, to a folder or a Hub id\n\
             try HuggingFaceTB/SmolLM2-135M-Instruct (270 MB) or mlx-community/Llama-3.2-1B-Instruct-4bit",
        )?;
        Ok(Loader::new(source).on_download(terminal::download_bar()))
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    /// The checkpoint's on Metal, and the fastest on the CPU
    Auto,
    /// Exact
    F32,
    Bf16,
    F16,
}

/// The flags that decide how much memory a model takes.
#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct MemoryArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The type of activations
    #[arg(long, value_enum, default_value = "auto")]
    dtype: Dtype,
    /// The most tokens in a sequence [default: the model's]
    #[arg(long, value_name = "TOKENS")]
    context_length: Option<NonZeroUsize>,
}

impl MemoryArgs {
    pub fn loader(&self) -> Result<Loader> {
        let loader = self.model.loader()?.precision(match self.dtype {
            Dtype::Auto => Precision::Auto,
            Dtype::F32 => Precision::F32,
            Dtype::Bf16 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
        });
        Ok(self.context_length.into_iter().fold(loader, Loader::context_length))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct EngineArgs {
    #[command(flatten)]
    memory: MemoryArgs,
    /// Threads of the CPU kernels [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Option<usize>,
    /// The most prompt tokens in one forward pass [default: 2048 on Metal, 512 on the CPU]
    #[arg(long, value_name = "TOKENS")]
    prefill_step_size: Option<NonZeroUsize>,
}

impl EngineArgs {
    pub fn load(&self) -> Result<Model> {
        let threads = self.threads.and_then(NonZeroUsize::new);
        Ok(threads.into_iter().fold(self.memory.loader()?, Loader::threads).load()?)
    }

    pub fn prefill_step_size(&self) -> Option<usize> {
        self.prefill_step_size.map(NonZeroUsize::get)
    }
}
