//! The flags for the temperature and the filters, which outrank a checkpoint's own settings.

use clap::Args;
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
    pub fn apply(&self, mut sampling: Sampling) -> Sampling {
        sampling.temperature = self.temp.unwrap_or(sampling.temperature);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling
    }

    pub fn warn_if_unused(&self, sampling: &Sampling) {
        let own = self.apply(Sampling::default());
        if sampling.temperature == 0.0 && (own.top_p < 1.0 || own.top_k > 0 || own.min_p > 0.0) {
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
    pub fn apply(&self, model: &Model, fallback: Sampling) -> Sampling {
        if self.ignore_generation_config { fallback } else { model.recommended_sampling(fallback) }
    }
}
