//! The computer: its memory, and its description beside a benchmark.

use mlx_rs::Dtype;
use mlxcel_core::KernelChoice;
use mlxcel_core::backend::{Device, device};
use serde::Serialize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// The hardware and the software under a benchmark.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Machine {
    /// The processor's name.
    pub cpu: String,
    /// Its memory, or its container's limit.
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
    pub(crate) fn describe(kernels: KernelChoice) -> Self {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let threads = kernels.threads();
        Self {
            cpu: system
                .ok()
                .and_then(|system| Some(system.cpus().first()?.brand().trim().into()))
                .unwrap_or_default(),
            memory_bytes: memory_bytes(),
            os: System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into()),
            device: Device::CURRENT.name().into(),
            kernels: kernels.name().into(),
            threads,
            mlx: option_env!("MLXCEL_MLX_BUILD").unwrap_or("built from source").into(),
            mlxcel: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Memory {
    /// The machine's, or its container's limit.
    pub total_bytes: u64,
    /// What models should stay within: on Metal its working set, and otherwise all.
    pub usable_bytes: u64,
}

impl Memory {
    pub fn of_machine() -> Self {
        let total_bytes = memory_bytes();
        Self { total_bytes, usable_bytes: device::working_set_bytes().unwrap_or(total_bytes) }
    }
}

fn memory_bytes() -> u64 {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    );
    system.map_or(u64::MAX, |system| {
        system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
    })
}

pub(crate) fn dtype_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Bfloat16 => "bf16",
        Dtype::Float16 => "f16",
        _ => "f32",
    }
}

pub(crate) fn describe_bytes(bytes: u64) -> String {
    match bytes {
        1_000_000_000.. => format!("{:.1} GB", bytes as f64 / 1e9),
        1_000_000.. => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{bytes} bytes"),
    }
}
