//! The scheduler, the prefix cache and the memory limit, in a running process.

mod agent_cache;
mod disk_cache;
mod optimizations;
#[cfg(target_os = "linux")]
mod real_sizes;
mod resident_memory;
mod scheduler;
mod stored_state;
