//! How much memory the machine has.

use mlxcel_core::backend::device;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

#[derive(Clone, Copy)]
pub(crate) struct Memory {
    /// The machine's memory, or its container's limit.
    pub total_bytes: u64,
    /// What models should stay within: Metal's recommended working set, or on a CPU `total_bytes`.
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
