//! Rotary position embedding, and the rules that stretch it over longer contexts.

use std::f32::consts::TAU;

use mlx_rs::{Array, ops};
use serde_json::{Value, json};

use crate::cache::Side;
use crate::kernels::{Kernels, Rotation};
use crate::ops::cast;
use crate::{Config, Result, Step, Weights};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// A config's RoPE settings, in whichever spelling it has them.
pub struct RopeSpec {
    /// The rule's own fields, with the top-level ones as defaults.
    pub parameters: Config,
    pub interleaved: bool,
    /// The share of a head that is rotated.
    pub fraction: f32,
    model: Config,
}

/// Frequencies in radians a position, and what else a rule changes.
struct Table {
    frequencies: Vec<f32>,
    amplitude: f32,
    /// The frequencies of sequences longer than a limit.
    long: Option<(usize, Vec<f32>)>,
}

impl RopeSpec {
    /// The settings of a family that rotates whole heads.
    pub fn read(config: &Config) -> Result<Self> {
        let spec = Self::read_partial(config)?;
        spec.parameters.only("partial_rotary_factor", 1.0)?;
        Ok(spec)
    }

    /// The settings of a family that honours `partial_rotary_factor`.
    pub fn read_partial(config: &Config) -> Result<Self> {
        let section = match ["rope_scaling", "rope_parameters"]
            .into_iter()
            .find(|key| config.raw(key).is_some())
        {
            Some(key) => config.section(key)?,
            None => config.clone(),
        };
        if let Some(layer_type) = section.keys().find(|key| {
            key.ends_with("_attention") && section.raw(key).is_some_and(Value::is_object)
        }) {
            return Err(section.unsupported(layer_type));
        }
        Self::new(&section, config, "rope_theta")
    }

    /// The settings in `section`, whose base defaults to `config[theta_key]`.
    pub fn new(section: &Config, config: &Config, theta_key: &str) -> Result<Self> {
        let parameters = section.clone().with_alias("rope_type", "type").with_defaults(json!({
            "rope_theta": config.maybe(theta_key, Config::positive)?.unwrap_or(10_000.0),
            "partial_rotary_factor": config.raw("partial_rotary_factor"),
        }));
        let fraction = parameters.maybe("partial_rotary_factor", Config::positive)?.unwrap_or(1.0);
        Ok(Self { parameters, interleaved: false, fraction, model: config.clone() })
    }

    pub fn rule(&self) -> Result<String> {
        let rule: String =
            self.parameters.optional("rope_type")?.unwrap_or_else(|| "default".into());
        // Early Phi-3 configs gave LongRoPE other names.
        let renamed =
            matches!(rule.as_str(), "su" | "yarn") && self.parameters.raw("long_factor").is_some();
        Ok(if renamed { "longrope".into() } else { rule })
    }

    /// The model's context. YaRN is often switched on without raising `max_position_embeddings`.
    pub fn context_length(&self) -> Result<i32> {
        let stated = self.model.length("max_position_embeddings")?;
        if self.rule()? != "yarn" || self.parameters.raw(ORIGINAL_LENGTH).is_none() {
            return Ok(stated);
        }
        Ok(stated.max((self.factor()? * self.original_length()? as f32) as i32).min(1 << 30))
    }

    /// YaRN's `0.1 · strength · ln(factor) + 1`.
    pub fn mscale(&self, strength: f32) -> Result<f32> {
        Ok(0.1 * strength * self.factor()?.max(1.0).ln() + 1.0)
    }

    fn original_length(&self) -> Result<i32> {
        match [&self.model, &self.parameters]
            .into_iter()
            .find(|config| config.raw(ORIGINAL_LENGTH).is_some())
        {
            Some(config) => config.length(ORIGINAL_LENGTH),
            None => self.model.length("max_position_embeddings"),
        }
    }

    fn factor(&self) -> Result<f32> {
        match self.parameters.maybe("factor", Config::positive)? {
            Some(factor) => Ok(factor),
            None => Ok(self.model.length("max_position_embeddings")? as f32
                / self.original_length()? as f32),
        }
    }

    fn table(&self, width: i32) -> Result<Table> {
        let theta = self.parameters.positive("rope_theta")?;
        let plain: Vec<f32> =
            (0..width / 2).map(|pair| 1.0 / theta.powf(2.0 * pair as f32 / width as f32)).collect();
        let unscaled = |frequencies| Table { frequencies, amplitude: 1.0, long: None };
        match self.rule()?.as_str() {
            "default" => Ok(unscaled(plain)),
            "linear" => {
                Ok(unscaled(slow_down(plain, self.parameters.positive("factor")?, |_, _| 1.0)))
            }
            "llama3" => self.llama3(plain).map(unscaled),
            "yarn" => self.yarn(plain, theta),
            "longrope" => self.longrope(&plain),
            _ => Err(self.parameters.unsupported("rope_type")),
        }
    }

    /// Slows the pairs that turn few times within the original context.
    fn llama3(&self, plain: Vec<f32>) -> Result<Vec<f32>> {
        let (few, many) = (
            self.parameters.positive("low_freq_factor")?,
            self.parameters.positive("high_freq_factor")?,
        );
        let original = self.original_length()? as f32;
        let slowness = |_, frequency: f32| {
            (many - original * frequency / TAU) / (many - few).max(f32::EPSILON)
        };
        Ok(slow_down(plain, self.parameters.positive("factor")?, slowness))
    }

    fn yarn(&self, plain: Vec<f32>, theta: f32) -> Result<Table> {
        let nonzero = |key| {
            Ok::<_, crate::Error>(
                self.parameters.optional::<f32>(key)?.filter(|value| *value != 0.0),
            )
        };
        let (pairs, original) = (plain.len() as f32, self.original_length()? as f32);
        let pair_turning = |times: f32| pairs * (original / (times * TAU)).ln() / theta.ln();
        let (mut fast, mut slow) = (
            pair_turning(nonzero("beta_fast")?.unwrap_or(32.0)),
            pair_turning(nonzero("beta_slow")?.unwrap_or(1.0)),
        );
        if self.parameters.optional("truncate")?.unwrap_or(true) {
            (fast, slow) = (fast.floor(), slow.ceil());
        }
        let (fast, slow) = (fast.max(0.0), slow.min(2.0 * pairs - 1.0));
        let span = if fast == slow { 0.001 } else { slow - fast };
        let amplitude = match (
            self.parameters.maybe("attention_factor", Config::positive)?,
            nonzero("mscale")?,
            nonzero("mscale_all_dim")?,
        ) {
            (Some(given), ..) => given,
            (None, Some(rotated), Some(all)) => self.mscale(rotated)? / self.mscale(all)?,
            _ => self.mscale(1.0)?,
        };
        let frequencies = slow_down(plain, self.factor()?, |pair, _| (pair as f32 - fast) / span);
        Ok(Table { frequencies, amplitude, long: None })
    }

    fn longrope(&self, plain: &[f32]) -> Result<Table> {
        let slowed = |key: &str| match self.parameters.get::<Vec<f32>>(key)? {
            factors
                if factors.len() == plain.len() && factors.iter().all(|&factor| factor > 0.0) =>
            {
                Ok(plain
                    .iter()
                    .zip(factors)
                    .map(|(frequency, factor)| frequency / factor)
                    .collect())
            }
            _ => Err(self
                .parameters
                .invalid(key, format!("must hold {} positive numbers", plain.len()))),
        };
        let original = self.original_length()?;
        let derived = (1.0 + self.factor()?.max(1.0).ln() / (original as f32).ln()).sqrt();
        let amplitude =
            self.parameters.maybe("attention_factor", Config::positive)?.unwrap_or(derived);
        Ok(Table {
            frequencies: slowed("short_factor")?,
            amplitude,
            long: Some((original as usize, slowed("long_factor")?)),
        })
    }
}

/// Blends each frequency with one `factor` times slower, by a `slowness` from 0 to 1.
fn slow_down(plain: Vec<f32>, factor: f32, slowness: impl Fn(usize, f32) -> f32) -> Vec<f32> {
    let blend = |(pair, frequency): (usize, f32)| {
        let slowness = slowness(pair, frequency).clamp(0.0, 1.0);
        frequency / factor * slowness + frequency * (1.0 - slowness)
    };
    plain.into_iter().enumerate().map(blend).collect()
}

/// Rotates queries and keys by their positions.
#[derive(Clone)]
pub struct Rope {
    rotation: Rotation,
    long: Option<(usize, Rotation)>,
    /// `[D]`: a rule's amplitude on the rotated features, and 1 on the rest.
    gain: Option<Array>,
    kernels: &'static dyn Kernels,
}

impl Rope {
    pub fn new(spec: &RopeSpec, head_dim: i32, weights: &Weights) -> Result<Self> {
        let width = (head_dim as f32 * spec.fraction) as i32;
        if width == 0 || width % 2 != 0 || width > head_dim {
            let key = if spec.fraction == 1.0 { "head_dim" } else { "partial_rotary_factor" };
            return Err(spec.model.invalid(
                key,
                format!(
                    "leaves {width} of {head_dim} features to rotate, but RoPE turns them in pairs"
                ),
            ));
        }
        let table = spec.table(width)?;
        let rotation = |frequencies: Vec<f32>| Rotation {
            periods: Array::from_iter(
                frequencies.iter().map(|frequency| frequency.recip()),
                &[width / 2],
            ),
            frequencies: frequencies.into(),
            interleaved: spec.interleaved,
        };
        let gain = Array::from_iter(
            (0..head_dim).map(|feature| if feature < width { table.amplitude } else { 1.0 }),
            &[head_dim],
        );
        Ok(Self {
            rotation: rotation(table.frequencies),
            long: table.long.map(|(limit, frequencies)| (limit, rotation(frequencies))),
            gain: (table.amplitude != 1.0).then(|| cast(&gain, weights.dtype())).transpose()?,
            kernels: weights.kernels(),
        })
    }

    pub(super) fn switch(&self) -> Option<usize> {
        self.long.as_ref().map(|(limit, _)| *limit)
    }

    /// Rotates `[B, H, L, D]`, which holds the rows of one `side` of the running layer.
    pub(super) fn forward(&self, x: &Array, step: &mut Step, side: Side) -> Result<Array> {
        let is_long = match self.switch() {
            Some(limit) => step.rows_longer_than(limit, side)?,
            None => Vec::new(),
        };
        let rotate = |rotation| self.kernels.rope(x, rotation, step.positions_of(side));
        let rotated = match &self.long {
            Some((_, long)) if !is_long.contains(&false) => rotate(long)?,
            Some((_, long)) if is_long.contains(&true) => {
                let is_long = Array::from_slice(&is_long, &[x.dim(2), 1]);
                ops::select(is_long, rotate(long)?, rotate(&self.rotation)?)?
            }
            _ => rotate(&self.rotation)?,
        };
        Ok(match &self.gain {
            Some(gain) => rotated.multiply(gain)?,
            None => rotated,
        })
    }
}
