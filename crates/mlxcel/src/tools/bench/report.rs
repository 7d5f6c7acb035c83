//! What a benchmark reports.

use serde::Serialize;

use crate::engine::machine::Machine;

/// One trial, or the medians of all.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct BenchRun {
    /// Prompt tokens a second, up to the first generated token.
    pub prefill_tps: f64,
    /// Generated tokens after the first, a second.
    pub decode_tps: f64,
    /// The most memory that MLX held, weights included.
    pub peak_memory_bytes: u64,
    /// The baseline, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub full_logits: Option<FullLogitsRun>,
}

/// A prefill that sends every row through the head.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FullLogitsRun {
    /// Prompt tokens a second, up to the first generated token.
    pub prefill_tps: f64,
    /// The most memory that MLX held, weights included.
    pub peak_memory_bytes: u64,
}

/// The results of a benchmark.
#[derive(Clone, Debug, Serialize)]
pub struct BenchReport {
    /// The median of each figure.
    #[serde(flatten)]
    pub median: BenchRun,
    /// The most memory that the process has had resident.
    pub peak_rss_bytes: u64,
    /// `None` for a diffusion model.
    pub decode_step: Option<DecodeStep>,
    /// The type of activations.
    pub dtype: String,
    /// Each trial.
    pub runs: Vec<BenchRun>,
    /// Where it ran.
    pub machine: Machine,
}

/// What one decode step costs the host, which can be counted without the device that runs it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct DecodeStep {
    /// The nodes of one sequence's graph, up to the logits.
    pub primitives: usize,
    /// The nodes of a step of the whole batch through the scheduler, sampling included.
    pub batch_primitives: usize,
    /// The median time to build the graph of one sequence.
    pub build_seconds: f64,
}

pub(super) fn median<T>(runs: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    let mut figures: Vec<f64> = runs.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}
