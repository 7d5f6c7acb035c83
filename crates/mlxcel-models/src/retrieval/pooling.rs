//! Pooling: from a text's hidden states to one vector.
//!
//! This runs on the host and in `f32`. It is a thousandth of a layer's work, and on a device each
//! text would cost launches.

use mlxcel_core::{Config, Result};
use serde_json::Value;

use super::Text;

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Mode {
    Cls,
    Max,
    Mean,
    MeanSqrtLength,
    /// A mean weighted by position, counted from 1.
    WeightedMean,
    LastToken,
}

/// Each mode with its name and the flag that older configs use. Flagged modes are concatenated in
/// this order.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::Cls, "cls", "pooling_mode_cls_token"),
    (Mode::Max, "max", "pooling_mode_max_tokens"),
    (Mode::Mean, "mean", "pooling_mode_mean_tokens"),
    (Mode::MeanSqrtLength, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Mode::LastToken, "lasttoken", "pooling_mode_lasttoken"),
];

/// One or more pooling modes, whose vectors are concatenated.
#[derive(Clone)]
pub(super) struct Pooling {
    pub modes: Vec<Mode>,
    includes_prompt: bool,
}

impl Pooling {
    pub fn by(mode: Mode) -> Self {
        Self { modes: vec![mode], includes_prompt: true }
    }

    pub fn read(config: &Config) -> Result<Self> {
        let mut modes = Vec::new();
        if let Some(named) = config.raw("pooling_mode") {
            let names: &[Value] = named.as_array().map_or(std::slice::from_ref(named), |list| list);
            for name in names {
                let known = MODES.iter().find(|(_, known, _)| name == known);
                modes.push(known.ok_or_else(|| config.unsupported("pooling_mode"))?.0);
            }
        } else {
            for (mode, _, flag) in MODES {
                modes.extend(config.flag(flag)?.then_some(mode));
            }
        }
        if modes.is_empty() {
            modes.push(Mode::Mean);
        }
        Ok(Self { modes, includes_prompt: config.optional("include_prompt")?.unwrap_or(true) })
    }

    /// The position of the row that pooling needs, if it needs only one.
    pub fn only_row(&self, text: &Text) -> Option<i32> {
        match self.modes[..] {
            [Mode::Cls] => Some(self.first_row(text) as i32),
            [Mode::LastToken] => Some(text.ids.len() as i32 - 1),
            _ => None,
        }
    }

    /// Appends the vector of `text`, whose `rows` each have `width` values.
    pub fn pool(&self, text: &Text, rows: &[f32], width: usize, pooled: &mut Vec<f32>) {
        let first = self.first_row(text);
        let rows = &rows[first * width..];
        let count = rows.len() / width;
        let weighted_sum = |weight: &dyn Fn(usize) -> f32| {
            let mut sums = vec![0.0; width];
            for (position, row) in (first..).zip(rows.chunks_exact(width)) {
                let weight = weight(position);
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            }
            sums
        };
        for mode in &self.modes {
            pooled.extend(match mode {
                Mode::Cls => rows[..width].to_vec(),
                Mode::LastToken => rows[rows.len() - width..].to_vec(),
                Mode::Mean => weighted_sum(&|_| 1.0 / count as f32),
                Mode::MeanSqrtLength => weighted_sum(&|_| 1.0 / (count as f32).sqrt()),
                Mode::WeightedMean => {
                    let total: usize = (first + 1..=first + count).sum();
                    weighted_sum(&|position| (position + 1) as f32 / total as f32)
                }
                Mode::Max => largest(rows, width),
            });
        }
    }

    /// The first row that is pooled. A text that is all prompt keeps its last row.
    fn first_row(&self, text: &Text) -> usize {
        if self.includes_prompt { 0 } else { text.prompt_tokens.min(text.ids.len() - 1) }
    }
}

/// The maximum of each column. A NaN wins, so that an overflow shows.
fn largest(rows: &[f32], width: usize) -> Vec<f32> {
    let mut largest = rows[..width].to_vec();
    for row in rows.chunks_exact(width) {
        for (most, &value) in largest.iter_mut().zip(row) {
            if value > *most || value.is_nan() {
                *most = value;
            }
        }
    }
    largest
}
