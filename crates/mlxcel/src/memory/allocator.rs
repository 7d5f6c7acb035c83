//! The limits of MLX's allocator. They hold for the whole process, so they follow from all the
//! networks that are loaded.

use mlx_rs::memory;
use mlxcel_core::Result;
use mlxcel_core::backend::device;
use parking_lot::Mutex;

use super::heap::keep_buffers_off_the_heap;
use super::machine::Memory;

/// How much freed memory MLX may keep for reuse. Its default on Metal is nearly all of the machine's.
const SPARE_ON_METAL: u64 = 2 << 30;
const SPARE_ON_CPU: u64 = 96 << 20;
/// A memory limit does not count spare buffers, so there must be few.
const SPARE_UNDER_A_LIMIT: u64 = 32 << 20;
/// Metal rounds each tensor up to whole pages, and wires none that would pass the limit.
const WIRING_SLACK: u64 = 64 << 20;

static ALLOCATOR: Mutex<Allocator> = Mutex::new(Allocator {
    demand: Demand { wired_bytes: 0, memory_limits: Vec::new() },
    applied: Limits { wired_bytes: 0, spare_bytes: 0, ceiling_bytes: None },
    default_ceiling: None,
});

struct Allocator {
    demand: Demand,
    applied: Limits,
    /// MLX's default ceiling, saved when it is first replaced so that it can be restored.
    default_ceiling: Option<usize>,
}

/// What the loaded networks ask for together.
struct Demand {
    wired_bytes: u64,
    /// The memory limit of each network.
    memory_limits: Vec<Option<u64>>,
}

struct Limits {
    wired_bytes: u64,
    spare_bytes: u64,
    /// MLX allocates the results of operations as it queues them, far ahead of the device, and so
    /// holds the old and the new state of many layers at once. Above this ceiling it waits for the device.
    ceiling_bytes: Option<u64>,
}

impl Demand {
    /// `working_set` is Metal's recommended working set, or `None` on a CPU.
    fn limits(&self, working_set: Option<u64>) -> Limits {
        // Weights only: users of other engines report kernel panics when a growing cache is wired.
        let wired_bytes = match working_set {
            Some(most) if self.wired_bytes > 0 => most.min(self.wired_bytes + WIRING_SLACK),
            _ => 0,
        };
        let largest_limit = self.memory_limits.iter().flatten().copied().max();
        let spare_bytes = match working_set {
            _ if largest_limit.is_some() => SPARE_UNDER_A_LIMIT,
            Some(_) => SPARE_ON_METAL,
            None => SPARE_ON_CPU,
        };
        let ceiling_bytes = largest_limit.filter(|_| !self.memory_limits.contains(&None));
        Limits { wired_bytes, spare_bytes, ceiling_bytes }
    }
}

/// Changes the demand, and passes the limits that changed on to MLX.
fn update(change: impl FnOnce(&mut Demand)) -> Result<()> {
    let allocator = &mut *ALLOCATOR.lock();
    change(&mut allocator.demand);
    let working_set = device::working_set_bytes();
    let mut limits = allocator.demand.limits(working_set);
    if working_set.is_none() {
        // Four fifths, like MLX's default, which however ignores a container's limit.
        limits.ceiling_bytes.get_or_insert_with(|| Memory::of_machine().usable_bytes / 5 * 4);
    }
    if limits.spare_bytes != allocator.applied.spare_bytes {
        memory::set_cache_limit(limits.spare_bytes as usize)?;
    }
    if limits.wired_bytes != allocator.applied.wired_bytes {
        memory::set_wired_limit(limits.wired_bytes as usize)?;
    }
    if let Some(bytes) =
        limits.ceiling_bytes.map(|bytes| bytes as usize).or(allocator.default_ceiling)
    {
        allocator.default_ceiling.get_or_insert(memory::set_memory_limit(bytes)?);
    }
    allocator.applied = limits;
    Ok(())
}

/// One network's part of the demand. Drop it after the network.
pub(crate) struct Residency {
    pub wired_bytes: u64,
    memory_limit: Option<u64>,
}

impl Residency {
    pub fn new(memory_limit: Option<u64>) -> Result<Self> {
        if memory_limit.is_some() {
            keep_buffers_off_the_heap();
        }
        let residency = Self { wired_bytes: 0, memory_limit };
        update(|demand| demand.memory_limits.push(memory_limit))?;
        Ok(residency)
    }

    /// Keeps macOS from paging out `bytes` more. MLX fills the room with whatever buffers exist,
    /// so call this once the weights are loaded and the spare buffers are freed.
    pub fn wire(&mut self, bytes: u64) -> Result<()> {
        self.wired_bytes += bytes;
        update(|demand| demand.wired_bytes += bytes)
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        // Free this network's buffers first, or the lower limit could unwire another network's.
        _ = device::synchronize();
        _ = memory::clear_cache();
        _ = update(|demand| {
            demand.wired_bytes -= self.wired_bytes;
            let limits = &mut demand.memory_limits;
            if let Some(index) = limits.iter().position(|limit| *limit == self.memory_limit) {
                limits.remove(index);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    #[test]
    fn metal_wires_the_weights_within_its_working_set() {
        let wired = |wired_bytes, working_set| {
            Demand { wired_bytes, memory_limits: vec![None] }.limits(working_set).wired_bytes
        };
        assert!((4 * GB..4 * GB + GB / 10).contains(&wired(4 * GB, Some(11 * GB))));
        // MLX refuses any more.
        assert_eq!(wired(11 * GB - 1, Some(11 * GB)), 11 * GB);
        assert_eq!(wired(13 * GB, Some(11 * GB)), 11 * GB);
        assert_eq!(wired(0, Some(11 * GB)), 0);
        assert_eq!(wired(4 * GB, None), 0);
    }

    #[test]
    fn a_memory_limit_leaves_metal_few_spare_buffers() {
        let spare = |limit| {
            Demand { wired_bytes: 0, memory_limits: vec![limit] }.limits(Some(11 * GB)).spare_bytes
        };
        assert!(spare(None) > GB && spare(Some(GB)) < GB / 20);
    }

    #[test]
    fn one_models_limit_does_not_hold_back_a_model_that_has_none() {
        let ceiling = |memory_limits| {
            Demand { wired_bytes: 0, memory_limits }.limits(Some(11 * GB)).ceiling_bytes
        };
        assert_eq!(ceiling(vec![Some(GB), Some(2 * GB)]), Some(2 * GB));
        assert_eq!(ceiling(vec![Some(GB), None]), None);
    }
}
