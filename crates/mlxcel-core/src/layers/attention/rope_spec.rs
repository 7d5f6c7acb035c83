//! A config's RoPE settings, and the scaling rules that stretch them over longer contexts.

use std::f32::consts::TAU;

use serde_json::{Value, json};

use crate::{Config, Result};

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// A config's RoPE settings, in whichever spelling it has them.
pub struct RopeSpec {
    /// The scaling rule's fields, with the config's top-level fields as defaults.
    pub parameters: Config,
    /// Whether a pair is two neighbouring features, and not one from each half of the head.
    pub interleaved: bool,
    /// The fraction of a head that is rotated.
    pub fraction: f32,
    pub(super) axes: Option<Axes>,
    pub(super) model: Config,
}

/// For multimodal RoPE: how many pairs follow time, an image's rows and its columns, and which.
#[derive(Clone, Copy)]
pub(super) enum Axes {
    /// The pairs go to each axis in turn, and time also takes those that are left over.
    InTurn([usize; 3]),
    InSections([usize; 3]),
}

impl Axes {
    pub fn of(self, pair: usize) -> usize {
        match self {
            Self::InTurn(counts) if pair / 3 < counts[pair % 3] => pair % 3,
            Self::InTurn(_) => 0,
            Self::InSections([time, rows, _]) => {
                usize::from(pair >= time) + usize::from(pair >= time + rows)
            }
        }
    }
}

/// What a scaling rule yields. Frequencies are in radians a position.
pub(super) struct Table {
    pub frequencies: Vec<f32>,
    /// A factor on the rotated features.
    pub amplitude: f32,
    /// LongRoPE's limit, and its frequencies for sequences longer than that.
    pub long: Option<(usize, Vec<f32>)>,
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

    /// The settings of one type of layer, where `rope_parameters` has a table for each.
    pub fn of_layer_type(config: &Config, layer_type: &str) -> Result<Self> {
        Self::new(&config.section("rope_parameters")?.section(layer_type)?, config, "rope_theta")
    }

    /// The settings in `section`, whose base defaults to `config[theta_key]`.
    pub fn new(section: &Config, config: &Config, theta_key: &str) -> Result<Self> {
        let parameters = section.clone().with_alias("rope_type", "type").with_defaults(json!({
            "rope_theta": config.maybe(theta_key, Config::positive)?.unwrap_or(10_000.0),
            "partial_rotary_factor": config.raw("partial_rotary_factor"),
        }));
        let fraction = parameters.maybe("partial_rotary_factor", Config::positive)?.unwrap_or(1.0);
        Ok(Self { parameters, interleaved: false, fraction, axes: None, model: config.clone() })
    }

    /// Qwen's multimodal RoPE (M-RoPE), whose pairs follow time, rows and columns in turn.
    pub fn with_three_axes(self, default_sections: [usize; 3]) -> Result<Self> {
        self.parameters.only("mrope_interleaved", true)?;
        self.with_axes(Axes::InTurn, default_sections)
    }

    /// The earlier M-RoPE, whose first pairs follow time, the next rows, and the last columns.
    pub fn with_three_sections(self, default_sections: [usize; 3]) -> Result<Self> {
        self.parameters.only("mrope_interleaved", false)?;
        self.with_axes(Axes::InSections, default_sections)
    }

    fn with_axes(self, axes: fn([usize; 3]) -> Axes, default_sections: [usize; 3]) -> Result<Self> {
        if self.rule()? == "longrope" {
            return Err(self.parameters.unsupported("rope_type"));
        }
        let sections = self.parameters.optional("mrope_section")?.unwrap_or(default_sections);
        Ok(Self { axes: Some(axes(sections)), ..self })
    }

    /// The name of the scaling rule: the config's `rope_type`.
    pub fn rule(&self) -> Result<String> {
        let rule: String =
            self.parameters.optional("rope_type")?.unwrap_or_else(|| "default".into());
        // Early Phi-3 configs gave LongRoPE other names.
        let renamed =
            matches!(rule.as_str(), "su" | "yarn") && self.parameters.raw("long_factor").is_some();
        Ok(match rule.as_str() {
            _ if renamed => "longrope".into(),
            "mrope" if self.axes.is_some() => "default".into(),
            _ => rule,
        })
    }

    /// The model's context length. Configs often switch YaRN on without raising
    /// `max_position_embeddings`.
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

    /// The features of a head that the table spans.
    pub(super) fn width(&self, head_dim: i32) -> Result<i32> {
        let spans_all = self.rule()? == "proportional";
        Ok(if spans_all { head_dim } else { (head_dim as f32 * self.fraction) as i32 })
    }

    pub(super) fn table(&self, width: i32) -> Result<Table> {
        let theta = self.parameters.positive("rope_theta")?;
        let plain: Vec<f32> =
            (0..width / 2).map(|pair| 1.0 / theta.powf(2.0 * pair as f32 / width as f32)).collect();
        let unscaled = |frequencies| Table { frequencies, amplitude: 1.0, long: None };
        match self.rule()?.as_str() {
            "default" => Ok(unscaled(plain)),
            "linear" => {
                Ok(unscaled(slow_down(plain, self.parameters.positive("factor")?, |_, _| 1.0)))
            }
            "proportional" => self.proportional(plain).map(unscaled),
            "llama3" => self.llama3(plain).map(unscaled),
            "yarn" => self.yarn(plain, theta),
            "longrope" => self.longrope(&plain),
            _ => Err(self.parameters.unsupported("rope_type")),
        }
    }

    /// The table spans the whole head, but only the first `fraction` of its pairs rotate.
    fn proportional(&self, mut plain: Vec<f32>) -> Result<Vec<f32>> {
        let turning = (plain.len() as f32 * self.fraction) as usize;
        let Some(still) = plain.get_mut(turning..) else {
            return Err(self.parameters.invalid("partial_rotary_factor", "is more than 1"));
        };
        still.fill(0.0);
        let factor = self.parameters.maybe("factor", Config::positive)?.unwrap_or(1.0);
        Ok(slow_down(plain, factor, |_, _| 1.0))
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
        let pairs = plain.len() as f32;
        let original = self.original_length()? as f32;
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
