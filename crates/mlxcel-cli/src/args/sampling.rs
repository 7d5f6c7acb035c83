//! The flags for sampling, which outrank a checkpoint's own settings, and for log-probabilities.

use clap::{Args, ValueEnum};
use mlxcel::serving::{SamplingOverrides, checkpoint_sampling};
use mlxcel::{Model, Sampling};

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Generation")]
pub struct SamplingArgs {
    /// Temperature; 0 takes the most likely token
    #[arg(long, allow_negative_numbers = true, visible_alias = "temperature")]
    temp: Option<f32>,
    /// Keep the fewest tokens that hold this much of the probability; 1 keeps all
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep this many tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep tokens at least this fraction as likely as the best; 0 keeps all
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
}

impl SamplingArgs {
    pub fn overrides(&self) -> SamplingOverrides {
        let Self { temp: temperature, top_p, top_k, min_p } = *self;
        SamplingOverrides { temperature, top_p, top_k, min_p, ..SamplingOverrides::default() }
    }

    /// Warns of a filter among these flags, if `sampling` is greedy.
    pub fn warn_if_unused(&self, sampling: &Sampling) {
        let flags = self.overrides().apply_to(Sampling::default());
        let has_filter = flags.top_p < 1.0 || flags.top_k > 0 || flags.min_p > 0.0;
        if sampling.temperature == 0.0 && has_filter {
            crate::terminal::note(
                "warning: --top-p, --top-k and --min-p change nothing unless --temp is above 0",
            );
        }
    }
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Generation")]
pub struct GenerationConfigArgs {
    /// Do not take the defaults for sampling from the model's generation_config.json
    #[arg(long)]
    ignore_generation_config: bool,
}

impl GenerationConfigArgs {
    /// What the checkpoint states, unless it is to be ignored.
    pub fn overrides(&self, model: &Model) -> SamplingOverrides {
        if self.ignore_generation_config {
            return SamplingOverrides::default();
        }
        checkpoint_sampling(model)
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum LogprobsMode {
    /// The model's own distribution
    #[default]
    Raw,
    /// The one that is drawn from, after penalties, filters and temperature
    Processed,
}

impl From<LogprobsMode> for mlxcel::LogprobsMode {
    fn from(mode: LogprobsMode) -> Self {
        match mode {
            LogprobsMode::Raw => Self::Raw,
            LogprobsMode::Processed => Self::Processed,
        }
    }
}
