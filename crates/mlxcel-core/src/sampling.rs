//! From logits to a token, without leaving the device.

use mlx_rs::{Array, Dtype, ops, random};

use crate::kernels::Kernels;
use crate::ops::{cast, count_to};
use crate::{Error, KernelChoice, Result};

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
    /// Subtracted from the logit of each token in the output so far.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that it is in the output so far.
    pub frequency_penalty: f32,
    /// Added to the logits of these token ids, before anything else.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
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

    fn penalises(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }
}

/// One sequence's sampler. It has its own random stream, so other sequences cannot disturb it.
#[derive(Clone)]
pub(crate) struct Sampler {
    settings: Sampling,
    keys: fastrand::Rng,
    bias: Option<Array>,
    seen: Option<Seen>,
    kernels: &'static dyn Kernels,
}

/// The tokens so far, as `[V]` arrays, so that counting one needs no wait for it.
#[derive(Clone)]
struct Seen {
    ids: Array,
    in_prompt: Array,
    output_counts: Array,
}

impl Sampler {
    /// `prompt` and the logit bias hold ids below `vocab_size`.
    pub fn new(
        settings: &Sampling,
        prompt: &[u32],
        vocab_size: usize,
        kernels: KernelChoice,
    ) -> Result<Self> {
        settings.validate()?;
        let seen = settings.penalises().then(|| {
            let (mut in_prompt, shape) = (vec![false; vocab_size], [vocab_size as i32]);
            prompt.iter().for_each(|&id| in_prompt[id as usize] = true);
            Seen {
                ids: count_to(shape[0]),
                in_prompt: Array::from_slice(&in_prompt, &shape),
                output_counts: Array::from_f32(0.0),
            }
        });
        let bias = (!settings.logit_bias.is_empty()).then(|| {
            let mut bias = vec![0.0; vocab_size];
            settings.logit_bias.iter().for_each(|&(id, amount)| bias[id as usize] += amount);
            Array::from_slice(&bias, &[vocab_size as i32])
        });
        let keys = settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Ok(Self { settings: settings.clone(), keys, bias, seen, kernels: kernels.kernels() })
    }

    /// `[1, V]` logits to a `[1, 1]` token.
    pub fn sample(&mut self, logits: &Array) -> Result<Array> {
        let logits = match &self.bias {
            Some(bias) => self.penalise(&logits.add(bias)?)?,
            None => self.penalise(logits)?,
        };
        let token = if self.settings.temperature < f32::MIN_POSITIVE {
            self.kernels.argmax(&logits)?
        } else {
            // With the best at zero, no temperature is small enough to overflow.
            let kept = self.filter(&cast(&logits, Dtype::Float32)?)?;
            let tempered = kept
                .subtract(kept.max_axis(-1, true)?)?
                .divide(Array::from_f32(self.settings.temperature))?;
            random::categorical(tempered, -1, None, &random::key(self.keys.u64(..))?)?
                .reshape(&[1, 1])?
        };
        if let Some(seen) = &mut self.seen {
            seen.output_counts = seen.output_counts.add(seen.ids.eq(&token)?)?;
        }
        Ok(token)
    }

    fn penalise(&self, logits: &Array) -> Result<Array> {
        let Some(Seen { in_prompt, output_counts, .. }) = &self.seen else {
            return Ok(logits.clone());
        };
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        let [zero, repetition, presence, frequency] =
            [0.0, repetition_penalty, presence_penalty, frequency_penalty].map(Array::from_f32);
        let (logits, in_output) = (cast(logits, Dtype::Float32)?, output_counts.gt(&zero)?);
        let discouraged = ops::select(
            logits.lt(&zero)?,
            logits.multiply(&repetition)?,
            logits.divide(&repetition)?,
        )?;
        let logits = ops::select(in_output.logical_or(in_prompt)?, discouraged, logits)?;
        Ok(logits
            .subtract(in_output.multiply(presence)?.add(output_counts.multiply(frequency)?)?)?)
    }

    /// Each filter is a floor under the log-probabilities, so together they are the highest floor.
    fn filter(&self, logits: &Array) -> Result<Array> {
        let Sampling { top_p, top_k, min_p, .. } = self.settings;
        let (logprobs, mut floors) =
            (logits.subtract(self.kernels.log_sum_exp(logits)?)?, Vec::new());
        if top_p < 1.0 {
            floors.push(self.kernels.nucleus_floor(&logprobs, top_p.max(f32::MIN_POSITIVE))?);
        }
        if (1..logits.dim(-1) as usize).contains(&top_k) {
            floors.push(ops::indexing::topk_axis(&logprobs, top_k as i32, -1)?.min_axis(-1, true)?);
        }
        if min_p > 0.0 {
            floors.push(logprobs.max_axis(-1, true)?.add(Array::from_f32(min_p.ln()))?);
        }
        if floors.is_empty() {
            return Ok(logits.clone());
        }
        let floor = crate::ops::join(&floors, -1)?.max_axis(-1, true)?;
        Ok(ops::select(logprobs.ge(floor)?, &logprobs, Array::from_f32(f32::NEG_INFINITY))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draws(
        settings: &Sampling,
        logits: &[f32],
        prompt: &[u32],
        count: usize,
        kernels: KernelChoice,
    ) -> Vec<u32> {
        let mut sampler = Sampler::new(settings, prompt, logits.len(), kernels).unwrap();
        let logits = Array::from_slice(logits, &[1, logits.len() as i32]);
        (0..count).map(|_| sampler.sample(&logits).unwrap().try_item_exact().unwrap()).collect()
    }

    #[test]
    fn flat_logits_on_a_worker_thread_vary_and_follow_the_seed() {
        let on_worker = |seed| {
            let settings = Sampling { temperature: 1.0, seed, ..Sampling::default() };
            std::thread::spawn(move || draws(&settings, &[0.0; 100], &[], 20, KernelChoice::Auto))
                .join()
                .unwrap()
        };
        let first = on_worker(Some(1));
        assert!(first.iter().any(|&token| token != first[0]));
        assert_eq!(first, on_worker(Some(1)));
        assert_ne!(first, on_worker(Some(2)));
        assert_ne!(on_worker(None), on_worker(None));
    }

    #[test]
    fn draws_follow_the_filtered_and_tempered_distribution() {
        let logits = [0.15_f32, 0.5, 0.05, 0.3].map(f32::ln);
        let base = Sampling { temperature: 1.0, seed: Some(7), ..Sampling::default() };
        let cases = [
            (base.clone(), [0.15, 0.5, 0.05, 0.3]),
            (Sampling { temperature: 0.5, ..base.clone() }, [0.0225, 0.25, 0.0025, 0.09]),
            (Sampling { temperature: 1e-30, ..base.clone() }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { top_k: 3, ..base.clone() }, [0.15, 0.5, 0.0, 0.3]),
            (Sampling { top_p: 0.7, ..base.clone() }, [0.0, 0.5, 0.0, 0.3]),
            (Sampling { top_p: 0.0, ..base.clone() }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: 0.2, ..base.clone() }, [0.15, 0.5, 0.0, 0.3]),
            (Sampling { min_p: 0.2, top_k: 2, top_p: 0.99, ..base.clone() }, [0.0, 0.5, 0.0, 0.3]),
        ];
        for kernels in [KernelChoice::Auto, KernelChoice::Mlx] {
            for (settings, weights) in &cases {
                let tokens = draws(settings, &logits, &[], 2000, kernels);
                for (token, weight) in (0..).zip(weights) {
                    let share =
                        tokens.iter().filter(|&&drawn| drawn == token).count() as f32 / 2000.0;
                    let tolerance = if *weight == 0.0 { 0.0 } else { 0.04 };
                    assert!(
                        (share - weight / weights.iter().sum::<f32>()).abs() <= tolerance,
                        "{settings:?}: token {token} has {share}"
                    );
                }
            }
        }
    }

    #[test]
    fn penalties_count_the_tokens_that_they_should() {
        let greedy =
            |settings, logits: [f32; 3]| draws(&settings, &logits, &[0], 4, KernelChoice::Auto);
        let repetition = Sampling { repetition_penalty: 2.0, ..Sampling::default() };
        assert_eq!(greedy(repetition.clone(), [4.0, 3.0, 2.5]), [1, 2, 0, 0]);
        assert_eq!(greedy(repetition, [-2.0, -2.5, -3.0]), [1, 2, 0, 0]);
        assert_eq!(
            greedy(Sampling { presence_penalty: 1.2, ..Sampling::default() }, [4.0, 3.0, 2.5]),
            [0, 1, 0, 0]
        );
        assert_eq!(
            greedy(Sampling { frequency_penalty: 1.2, ..Sampling::default() }, [4.0, 3.0, 2.5]),
            [0, 1, 0, 2]
        );
    }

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
