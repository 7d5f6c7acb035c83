//! The options that `/set` changes and `/save` keeps.

use anyhow::{Context, Result, bail};
use mlxcel::GenerateOptions;
use mlxcel::serving::SamplingOverrides;
use mlxcel_server::request::Fields;
use serde::Serialize;

const NO_LIMIT: i64 = -1;

/// What the user has stated, under the names of the server's parameters. `None` leaves an option to
/// the flags, and then to whichever model answers.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Settings {
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_p: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_k: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    min_p: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repetition_penalty: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    presence_penalty: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    frequency_penalty: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_tokens: Option<i64>,
}

impl Settings {
    pub fn of_flags(sampling: &SamplingOverrides, max_tokens: Option<usize>) -> Self {
        Self {
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            top_k: sampling.top_k,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty.filter(|penalty| *penalty != 0.0),
            frequency_penalty: sampling.frequency_penalty.filter(|penalty| *penalty != 0.0),
            seed: sampling.seed.flatten(),
            max_tokens: max_tokens.map(|tokens| tokens.try_into().unwrap_or(NO_LIMIT)),
        }
    }

    /// These settings after `/set name value`.
    pub fn with(mut self, name: &str, value: &str) -> Result<Self> {
        let wrong = || format!("{name} cannot be `{value}`");
        let number = || value.parse().map(Some).with_context(wrong);
        match name.replace('-', "_").as_str() {
            "temp" | "temperature" => self.temperature = number()?,
            "top_p" => self.top_p = number()?,
            "top_k" => self.top_k = Some(value.parse().with_context(wrong)?),
            "min_p" => self.min_p = number()?,
            "repeat_penalty" | "repetition_penalty" => self.repetition_penalty = number()?,
            "presence_penalty" => self.presence_penalty = number()?,
            "frequency_penalty" => self.frequency_penalty = number()?,
            "seed" => self.seed = Some(value.parse().with_context(wrong)?),
            "max_tokens" | "num_predict" => {
                self.max_tokens = Some(value.parse().with_context(wrong)?)
            }
            _ => bail!("{name} cannot be set; /help lists what can"),
        }
        self.checked()
    }

    /// These settings, outranked by those in a file's `fields`.
    pub fn with_fields(self, fields: &mut Fields) -> Result<Self> {
        let settings = Self {
            temperature: fields.take("temperature")?.or(self.temperature),
            top_p: fields.take("top_p")?.or(self.top_p),
            top_k: fields.take("top_k")?.or(self.top_k),
            min_p: fields.take("min_p")?.or(self.min_p),
            repetition_penalty: fields.take("repetition_penalty")?.or(self.repetition_penalty),
            presence_penalty: fields.take("presence_penalty")?.or(self.presence_penalty),
            frequency_penalty: fields.take("frequency_penalty")?.or(self.frequency_penalty),
            seed: fields.take("seed")?.or(self.seed),
            max_tokens: fields.take("max_tokens")?.or(self.max_tokens),
        };
        settings.checked()
    }

    /// Refuses a value that is out of range.
    pub fn apply_to(self, mut options: GenerateOptions) -> Result<GenerateOptions> {
        let stated = SamplingOverrides {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed.map(Some),
            ..SamplingOverrides::default()
        };
        options.sampling = stated.resolve(options.sampling)?;
        options.max_tokens = match self.max_tokens {
            None | Some(NO_LIMIT) => None,
            Some(tokens @ ..0) => bail!("max_tokens cannot be `{tokens}`; -1 is no limit"),
            Some(tokens) => Some(tokens.try_into()?),
        };
        Ok(options)
    }

    fn checked(self) -> Result<Self> {
        self.apply_to(GenerateOptions::default()).map(|_| self)
    }
}
