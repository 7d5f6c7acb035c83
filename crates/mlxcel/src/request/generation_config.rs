//! How a checkpoint's `generation_config.json` says to sample.

use std::path::Path;

use mlxcel_core::{Config, Layout, Result};
use serde::de::DeserializeOwned;

use super::sampling::SamplingOverrides;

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

    /// The settings that the file states. As in vLLM there are no others, whereas transformers would
    /// add a top-k of 50.
    pub fn sampling(&self) -> SamplingOverrides {
        let stated = self.number("temperature", "0 or more", |value| value >= 0.0);
        let temperature = match self.field("do_sample") {
            Some(false) => Some(0.0),
            Some(true) => stated.or(Some(1.0)),
            None => stated,
        };
        if self.is_diffusion {
            return SamplingOverrides { temperature, ..SamplingOverrides::default() };
        }
        let fraction = |key| self.number(key, "from 0 to 1", |value| (0.0..=1.0).contains(&value));
        // Files that are written for vLLM have -1 for no limit.
        let is_count = |value: f32| value >= -1.0 && value.fract() == 0.0;
        let count = |key| self.number(key, "a whole number from -1 up", is_count);
        SamplingOverrides {
            temperature,
            top_p: fraction("top_p"),
            min_p: fraction("min_p"),
            top_k: count("top_k").map(|count| count.max(0.0) as usize),
            repetition_penalty: self.number("repetition_penalty", "above 0", |value| value > 0.0),
            ..SamplingOverrides::default()
        }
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

    /// A value of the wrong type is only a warning, since the model can still run.
    fn field<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let value = self.config.optional(key);
        value.inspect_err(|error| tracing::warn!("{error}; it is not used")).ok()?
    }
}
