//! The settings that choose a token.

use crate::{Error, Result};

/// How the next token is chosen. The default is the most likely one.
///
/// Penalties apply first. The filters then look at the probabilities that result, and the
/// temperature shapes the draw among the tokens that every filter keeps.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 takes the most likely token; 1 draws from the model's own distribution.
    pub temperature: f32,
    /// Keeps the fewest tokens that hold this much of the probability. 1 keeps all.
    pub top_p: f32,
    /// Keeps this many tokens, and any that tie with the last. 0 keeps all.
    pub top_k: usize,
    /// Keeps tokens at least this fraction as likely as the best. 0 keeps all.
    pub min_p: f32,
    /// Divides the positive, and multiplies the negative, logits of the tokens in the prompt and
    /// the output so far. 1 is off.
    pub repetition_penalty: f32,
    /// Limits the repetition penalty to this many of the latest tokens. `None` is all of them.
    pub repetition_context_size: Option<usize>,
    /// Subtracted from the logit of each token in the output so far.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that it is in the output so far.
    pub frequency_penalty: f32,
    /// Added to the logits of these token ids, before anything else.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
    /// What the log-probabilities of generated tokens are of. A prompt's are always raw.
    pub logprobs_mode: LogprobsMode,
}

/// Which distribution a generated token's log-probability is taken from.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum LogprobsMode {
    /// The model's own.
    #[default]
    Raw,
    /// The one that it was drawn from: after biases, penalties, a grammar, filters and temperature.
    /// At a temperature of 0, the last two are left out.
    Processed,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            repetition_context_size: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
            logprobs_mode: LogprobsMode::Raw,
        }
    }
}

impl Sampling {
    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<()> {
        let rules = [
            ("temperature", self.temperature, self.temperature >= 0.0, "0 or more"),
            ("top-p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1"),
            ("min-p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1"),
            (
                "repetition-penalty",
                self.repetition_penalty,
                self.repetition_penalty > 0.0,
                "above 0",
            ),
            ("presence-penalty", self.presence_penalty, true, "finite"),
            ("frequency-penalty", self.frequency_penalty, true, "finite"),
        ];
        let biases =
            self.logit_bias.iter().map(|&(_, bias)| ("a logit bias", bias, true, "finite"));
        match rules
            .into_iter()
            .chain(biases)
            .find(|(_, value, in_range, _)| !(*in_range && value.is_finite()))
        {
            Some((name, value, _, range)) => Err(Error::input(format!(
                "{name} is {value}, but must be a number that is {range}"
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn penalises(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_out_of_range_are_named() {
        let cases = [
            (Sampling { temperature: f32::NAN, ..Sampling::default() }, "temperature"),
            (Sampling { temperature: -1.0, ..Sampling::default() }, "temperature"),
            (Sampling { top_p: 1.5, ..Sampling::default() }, "top-p"),
            (Sampling { min_p: -0.1, ..Sampling::default() }, "min-p"),
            (Sampling { repetition_penalty: 0.0, ..Sampling::default() }, "repetition-penalty"),
            (
                Sampling { presence_penalty: f32::INFINITY, ..Sampling::default() },
                "presence-penalty",
            ),
        ];
        for (settings, name) in cases {
            assert!(settings.validate().unwrap_err().to_string().starts_with(name));
        }
    }
}
