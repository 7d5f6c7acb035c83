//! How a checkpoint's `generation_config.json` says to sample.

use std::path::Path;

use mlxcel_core::{Config, Layout, Result, Sampling};
use serde::de::DeserializeOwned;

pub(crate) struct GenerationConfig {
    config: Config,
    /// A diffusion model refuses filters and penalties.
    pub is_diffusion: bool,
}

impl GenerationConfig {
    pub fn read(folder: &Path, layout: &Layout) -> Result<Self> {
        let config = Config::read_if_present(&folder.join("generation_config.json"))?;
        Ok(Self { config, is_diffusion: layout.diffusion().is_some() })
    }

    /// Only what the file states counts, as in vLLM: transformers would add a top-k of 50.
    pub fn apply(&self, mut sampling: Sampling) -> Sampling {
        let temperature = self.number("temperature", "0 or more", |value| value >= 0.0);
        sampling.temperature = match self.field("do_sample") {
            Some(false) => 0.0,
            Some(true) => temperature.unwrap_or(1.0),
            None => temperature.unwrap_or(sampling.temperature),
        };
        if self.is_diffusion {
            return sampling;
        }
        let share = |key| self.number(key, "from 0 to 1", |value| (0.0..=1.0).contains(&value));
        sampling.top_p = share("top_p").unwrap_or(sampling.top_p);
        sampling.min_p = share("min_p").unwrap_or(sampling.min_p);
        // Files that are written for vLLM have -1 for no limit.
        let is_count = |value: f32| value >= -1.0 && value.fract() == 0.0;
        if let Some(count) = self.number("top_k", "a whole number from -1 up", is_count) {
            sampling.top_k = count.max(0.0) as usize;
        }
        if let Some(penalty) = self.number("repetition_penalty", "above 0", |value| value > 0.0) {
            sampling.repetition_penalty = penalty;
        }
        sampling
    }

    fn number(&self, key: &str, range: &str, is_valid: impl Fn(f32) -> bool) -> Option<f32> {
        let value: f32 = self.field(key)?;
        if value.is_finite() && is_valid(value) {
            return Some(value);
        }
        let error = self.config.invalid(key, format!("is {value}, but must be {range}"));
        tracing::warn!("{error}; it is not used");
        None
    }

    /// A model with an odd value here is still worth running.
    fn field<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let value = self.config.optional(key);
        value.inspect_err(|error| tracing::warn!("{error}; it is not used")).ok()?
    }
}
