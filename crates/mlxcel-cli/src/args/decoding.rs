//! The model that answers, and how it decodes: the flags that `generate`, `chat` and `serve` share.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgGroup, Args};
use mlxcel::{Error, ErrorKind, GenerateOptions, Loader};

use super::{EngineArgs, ImageArgs, loader_for, parse_size};

#[derive(Args)]
#[command(group = ArgGroup::new("drafter"))]
pub struct DecodingArgs {
    #[command(flatten)]
    pub engine: EngineArgs,

    /// Split the model over these machines, this one first; `mlxcel worker` runs on each other one
    #[arg(long, value_name = "ADDRESS:PORT,...", value_delimiter = ',', help_heading = "Model")]
    hosts: Option<Vec<String>>,

    #[command(flatten)]
    disk_cache: DiskCacheArgs,

    #[command(flatten)]
    images: ImageArgs,

    /// Decode one token a pass; by default likely tokens are drafted and verified together, which gives the same answer sooner
    #[arg(
        long,
        group = "drafter",
        conflicts_with = "num_draft_tokens",
        help_heading = "Speculative decoding"
    )]
    no_speculation: bool,

    /// Also draft from a smaller model with the same vocabulary, or from the model's Gemma 4 assistant, qwen3_5_mtp layer or DFlash drafter
    #[arg(long, value_name = "MODEL", group = "drafter", help_heading = "Speculative decoding")]
    draft_model: Option<PathBuf>,

    /// Insist on the model's own multi-token prediction layers, which by default draft if they are there and fit
    #[arg(long, group = "drafter", help_heading = "Speculative decoding")]
    mtp: bool,

    /// Draft only from text that is known already, such as the prompt, and never from a network
    #[arg(long, group = "drafter", help_heading = "Speculative decoding")]
    prompt_lookup: bool,

    /// Draft up to this many tokens a pass, as far as they are likely [default: as many as pay on this machine]
    #[arg(long, value_name = "N", help_heading = "Speculative decoding")]
    num_draft_tokens: Option<usize>,

    /// Added to the logit of </think> when the token budget is spent, and less of it before
    #[arg(
        long,
        value_name = "X",
        default_value_t = 0.0,
        allow_negative_numbers = true,
        help_heading = "Thinking"
    )]
    end_think_boost: f64,

    /// The boost grows with this power of the share of the budget that is spent [default: 2]
    #[arg(long, value_name = "X", allow_negative_numbers = true, help_heading = "Thinking")]
    end_think_power: Option<f64>,

    /// Positions that are filled together [default: 32]
    #[arg(long, value_name = "N", help_heading = "Diffusion")]
    block_length: Option<usize>,

    /// Forward passes for a block [default: one for each position]
    #[arg(long, value_name = "N", help_heading = "Diffusion")]
    steps_per_block: Option<usize>,

    /// The weight of classifier-free guidance, which doubles the work
    #[arg(
        long,
        value_name = "W",
        default_value_t = 0.0,
        allow_negative_numbers = true,
        help_heading = "Diffusion"
    )]
    guidance: f32,

    /// Commit every position with this much confidence at once, such as 0.9; inexact
    #[arg(long, value_name = "P", allow_negative_numbers = true, help_heading = "Diffusion")]
    threshold: Option<f32>,

    /// Reuse the KV cache of the tokens before a block for all its steps; inexact
    #[arg(long, help_heading = "Diffusion")]
    diffusion_prefix_cache: bool,
}

/// Whether one of `--hosts` has failed, after which no request can succeed.
pub fn is_host_failure(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|error| error.kind() == ErrorKind::Host)
}

impl DecodingArgs {
    pub fn loader(&self) -> Result<Loader> {
        Ok(self.apply(loader_for(self.engine.source()?)))
    }

    pub fn has_draft_model(&self) -> bool {
        self.draft_model.is_some()
    }

    pub fn has_hosts(&self) -> bool {
        self.hosts.is_some()
    }

    pub fn apply(&self, loader: Loader) -> Loader {
        let mut loader = self.images.apply(self.engine.apply(loader));
        loader = self.disk_cache.apply(loader);
        if let Some(source) = &self.draft_model {
            loader = loader.draft_model(source);
        }
        if self.prompt_lookup {
            loader = loader.no_mtp();
        }
        if let Some(hosts) = &self.hosts {
            loader = loader.hosts(hosts);
        }
        if self.no_speculation {
            loader = loader.no_speculation();
        }
        if self.mtp { loader.mtp() } else { loader }
    }

    pub fn options(&self) -> GenerateOptions {
        let mut options = GenerateOptions::default();
        options.prefill_step_size = self.engine.prefill_step_size();
        options.prompt_lookup = self.prompt_lookup;
        options.num_draft_tokens = self.num_draft_tokens;
        options.end_think_boost = self.end_think_boost;
        options.end_think_power = self.end_think_power;
        let diffusion = &mut options.diffusion;
        diffusion.block_length = self.block_length;
        diffusion.steps_per_block = self.steps_per_block;
        diffusion.guidance = self.guidance;
        diffusion.threshold = self.threshold;
        diffusion.prefix_cache = self.diffusion_prefix_cache;
        options
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
struct DiskCacheArgs {
    /// Keep the prefix cache in this folder, so that it outlives a restart
    #[arg(long, value_name = "FOLDER")]
    prefix_cache_dir: Option<PathBuf>,

    /// The most that the files in that folder may take [default: 10GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "prefix_cache_dir")]
    prefix_cache_dir_size: Option<u64>,
}

impl DiskCacheArgs {
    fn apply(&self, mut loader: Loader) -> Loader {
        if let Some(folder) = &self.prefix_cache_dir {
            loader = loader.prefix_cache_dir(folder);
        }
        if let Some(bytes) = self.prefix_cache_dir_size {
            loader = loader.prefix_cache_dir_bytes(bytes);
        }
        loader
    }
}
