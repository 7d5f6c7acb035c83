//! What a benchmark reports.

use mlxcel_core::KernelChoice;
use mlxcel_core::backend::Device;
use serde::Serialize;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::memory::Memory;

/// One trial, or the medians of all.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct BenchRun {
    /// Prompt tokens a second, up to the first generated token.
    pub prefill_tps: f64,
    /// Generated tokens after the first, a second.
    pub decode_tps: f64,
    /// The most memory that MLX held, weights included.
    pub peak_memory_bytes: u64,
    /// The draft tokens that were accepted, which is 0 without speculation.
    pub accepted_tokens: usize,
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
    /// The nodes of a step of the whole batch through the scheduler, up to its greedy tokens.
    pub batch_primitives: usize,
    /// The median time to build the graph of one sequence.
    pub build_seconds: f64,
}

/// The hardware and the software under a benchmark.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Machine {
    /// The processor's name.
    pub cpu: String,
    /// The machine's memory, or its container's limit.
    pub memory_bytes: u64,
    /// The operating system and its version.
    pub os: String,
    /// `metal` or `cpu`.
    pub device: String,
    /// `mlx`, `avx2` or `avx512`.
    pub kernels: String,
    /// The threads of the CPU kernels.
    pub threads: Option<usize>,
    /// Which published build of MLX is linked.
    pub mlx: String,
    /// This crate's version.
    pub mlxcel: String,
}

impl Machine {
    pub(super) fn describe(kernels: KernelChoice) -> Self {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let threads = kernels.threads();
        Self {
            cpu: system
                .ok()
                .and_then(|system| Some(system.cpus().first()?.brand().trim().into()))
                .unwrap_or_default(),
            memory_bytes: Memory::of_machine().total_bytes,
            os: System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into()),
            device: Device::CURRENT.name().into(),
            kernels: kernels.name().into(),
            threads,
            mlx: option_env!("MLXCEL_MLX_BUILD").unwrap_or("built from source").into(),
            mlxcel: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

pub(super) fn median<T>(runs: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    let mut figures: Vec<f64> = runs.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}
