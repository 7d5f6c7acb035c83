//! The sampling settings that one source states, and how the sources are merged.

use mlxcel_core::{Result, Sampling};

/// The fields of [`Sampling`] that one source states: a request's body, a chat's `/set`, the command
/// line's flags or a checkpoint's `generation_config.json`. `None` leaves a field to the next source.
///
/// ```
/// use mlxcel::Sampling;
/// use mlxcel::serving::SamplingOverrides;
///
/// let flags = SamplingOverrides { temperature: Some(0.2), ..Default::default() };
/// let checkpoint =
///     SamplingOverrides { temperature: Some(0.7), top_k: Some(20), ..Default::default() };
/// let sampling = flags.or(checkpoint).resolve(Sampling::default())?;
/// assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (0.2, 20, 1.0));
/// # Ok::<(), mlxcel::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct SamplingOverrides {
    /// See [`Sampling::temperature`].
    pub temperature: Option<f32>,
    /// See [`Sampling::top_p`].
    pub top_p: Option<f32>,
    /// See [`Sampling::top_k`].
    pub top_k: Option<usize>,
    /// See [`Sampling::min_p`].
    pub min_p: Option<f32>,
    /// See [`Sampling::repetition_penalty`].
    pub repetition_penalty: Option<f32>,
    /// See [`Sampling::repetition_context_size`].
    pub repetition_context_size: Option<Option<usize>>,
    /// See [`Sampling::presence_penalty`].
    pub presence_penalty: Option<f32>,
    /// See [`Sampling::frequency_penalty`].
    pub frequency_penalty: Option<f32>,
    /// See [`Sampling::logit_bias`].
    pub logit_bias: Option<Vec<(u32, f32)>>,
    /// `Some(None)` asks for no seed, even if the next source has one.
    pub seed: Option<Option<u64>>,
}

impl SamplingOverrides {
    /// Takes each field that is `None` here from `next`.
    #[must_use]
    pub fn or(self, next: Self) -> Self {
        Self {
            temperature: self.temperature.or(next.temperature),
            top_p: self.top_p.or(next.top_p),
            top_k: self.top_k.or(next.top_k),
            min_p: self.min_p.or(next.min_p),
            repetition_penalty: self.repetition_penalty.or(next.repetition_penalty),
            repetition_context_size: self.repetition_context_size.or(next.repetition_context_size),
            presence_penalty: self.presence_penalty.or(next.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(next.frequency_penalty),
            logit_bias: self.logit_bias.or(next.logit_bias),
            seed: self.seed.or(next.seed),
        }
    }

    /// Takes each field that is `None` from `defaults`, and refuses a value that is out of range.
    pub fn resolve(self, defaults: Sampling) -> Result<Sampling> {
        let sampling = self.apply_to(defaults);
        sampling.validate()?;
        Ok(sampling)
    }

    /// Like [`Self::resolve`], but checks nothing.
    pub fn apply_to(self, mut sampling: Sampling) -> Sampling {
        set(&mut sampling.temperature, self.temperature);
        set(&mut sampling.top_p, self.top_p);
        set(&mut sampling.top_k, self.top_k);
        set(&mut sampling.min_p, self.min_p);
        set(&mut sampling.repetition_penalty, self.repetition_penalty);
        set(&mut sampling.repetition_context_size, self.repetition_context_size);
        set(&mut sampling.presence_penalty, self.presence_penalty);
        set(&mut sampling.frequency_penalty, self.frequency_penalty);
        set(&mut sampling.logit_bias, self.logit_bias);
        set(&mut sampling.seed, self.seed);
        sampling
    }
}

fn set<T>(field: &mut T, stated: Option<T>) {
    if let Some(value) = stated {
        *field = value;
    }
}
