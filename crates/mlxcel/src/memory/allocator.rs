//! The limits of MLX's allocator. They hold for the whole process, so they follow from all the
//! networks that are loaded.

use mlx_rs::memory;
use mlxcel_core::Result;
use mlxcel_core::backend::{Optimization, device, heap};
use parking_lot::{Mutex, RwLock};

use super::machine::Memory;

/// How much freed memory MLX may keep for reuse. Its default on Metal is nearly all of the machine's.
const SPARE_ON_METAL: u64 = 2 << 30;
const SPARE_ON_CPU: u64 = 96 << 20;
/// Where a memory limit does not count spare buffers, there must be few.
const SPARE_UNDER_A_LIMIT: u64 = 32 << 20;
/// A model that streams fills its limit, so a layer's temporary arrays are always above it. At its ceiling,
/// MLX would wait for the device after each operation.
const STREAMING_SCRATCH: u64 = 64 << 20;
/// Metal rounds each tensor up to whole pages, and wires none that would pass the limit.
const WIRING_SLACK: u64 = 64 << 20;

static ALLOCATOR: Mutex<Allocator> = Mutex::new(Allocator {
    demand: Demand { wired_bytes: 0, wired_networks: 0, memory_limits: Vec::new() },
    applied: Limits { wired_bytes: 0, spare_bytes: 0, ceiling_bytes: None },
    default_ceiling: None,
});

/// Each transfer between hosts holds this for reading.
static TRANSFERS: RwLock<()> = RwLock::new(());

struct Allocator {
    demand: Demand,
    applied: Limits,
    /// MLX's default ceiling, saved when it is first replaced so that it can be restored.
    default_ceiling: Option<usize>,
}

/// What the loaded networks ask for together.
struct Demand {
    wired_bytes: u64,
    /// How many networks those bytes belong to.
    wired_networks: usize,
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
    /// `working_set` is Metal's recommended working set, or `None` on a CPU. `active_bytes` is all
    /// that MLX has in use.
    fn limits(&self, working_set: Option<u64>, active_bytes: u64) -> Limits {
        let largest_limit = self.memory_limits.iter().flatten().copied().max();
        let ceiling_bytes = largest_limit.filter(|_| !self.memory_limits.contains(&None));
        let spare_bytes = match working_set {
            // Metal's allocator frees spare buffers where they would take it past the ceiling.
            Some(_) if ceiling_bytes.is_some() && Optimization::SpareBuffers.is_on() => {
                SPARE_ON_METAL
            }
            _ if largest_limit.is_some() => SPARE_UNDER_A_LIMIT,
            Some(_) => SPARE_ON_METAL,
            None => SPARE_ON_CPU,
        };
        let wired_bytes = working_set.map_or(0, |most| self.wired_limit(most, active_bytes));
        Limits { wired_bytes, spare_bytes, ceiling_bytes }
    }

    /// The limit never follows a growing cache: users of other engines report kernel panics when
    /// most of the memory is wired.
    ///
    /// MLX fills or frees the room in no order, so another model's caches could take that of some
    /// weights. The limit therefore also covers the caches that exist now, if that leaves a quarter of
    /// the working set, and no network has asked to stay unwired.
    fn wired_limit(&self, working_set: u64, active_bytes: u64) -> u64 {
        let covers_caches =
            self.wired_networks == self.memory_limits.len() && active_bytes <= working_set / 4 * 3;
        match self.wired_bytes {
            0 => 0,
            weights if covers_caches => working_set.min(weights.max(active_bytes) + WIRING_SLACK),
            weights => working_set.min(weights + WIRING_SLACK),
        }
    }
}

/// Changes the demand, and passes the limits that changed on to MLX.
fn update(change: impl FnOnce(&mut Demand)) -> Result<()> {
    let allocator = &mut *ALLOCATOR.lock();
    change(&mut allocator.demand);
    let working_set = device::working_set_bytes();
    let mut limits = allocator.demand.limits(working_set, memory::active_memory()? as u64);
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

/// Runs a transfer between hosts, which stays in its stream for ever if the other host stalls.
pub(crate) fn during_transfer<T>(transfer: impl FnOnce() -> T) -> T {
    let _under_way = TRANSFERS.read();
    transfer()
}

/// Frees MLX's spare buffers, unless a transfer is under way: the CPU build would first wait for every stream.
pub(crate) fn free_spare_buffers() -> Result<()> {
    Ok(TRANSFERS.try_write().map_or(Ok(()), |_no_transfers| memory::clear_cache())?)
}

/// One network's part of the demand. Drop it after the network.
pub(crate) struct Residency {
    pub wired_bytes: u64,
    memory_limit: Option<u64>,
}

impl Residency {
    pub fn new(memory_limit: Option<u64>, streams: bool) -> Result<Self> {
        // A limit counts on freed buffers leaving. A model that streams trims the heap for that itself.
        let others_have_limits = ALLOCATOR.lock().demand.memory_limits.iter().any(Option::is_some);
        if memory_limit.is_some() && !streams {
            heap::keep_buffers_off_the_heap();
        } else if !others_have_limits {
            heap::keep_buffers_on_the_heap();
        }
        let scratch_bytes = if streams { STREAMING_SCRATCH } else { 0 };
        let memory_limit = memory_limit.map(|limit| limit.saturating_add(scratch_bytes));
        let residency = Self { wired_bytes: 0, memory_limit };
        update(|demand| demand.memory_limits.push(memory_limit))?;
        Ok(residency)
    }

    /// Keeps macOS from paging out the network's `bytes`. MLX fills the room with whatever buffers exist,
    /// so call this once the weights are loaded and the spare buffers are freed.
    pub fn wire(&mut self, bytes: u64) -> Result<()> {
        self.wired_bytes = bytes;
        update(|demand| {
            demand.wired_bytes += bytes;
            demand.wired_networks += usize::from(bytes > 0);
        })
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        // Free this network's buffers first, or the lower limit could unwire another network's.
        _ = device::synchronize();
        _ = free_spare_buffers();
        _ = update(|demand| {
            demand.wired_bytes -= self.wired_bytes;
            demand.wired_networks -= usize::from(self.wired_bytes > 0);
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
            let demand = Demand { wired_bytes, wired_networks: 1, memory_limits: vec![None] };
            demand.limits(working_set, wired_bytes).wired_bytes
        };
        assert!((4 * GB..4 * GB + GB / 10).contains(&wired(4 * GB, Some(11 * GB))));
        // MLX refuses any more.
        assert_eq!(wired(11 * GB - 1, Some(11 * GB)), 11 * GB);
        assert_eq!(wired(13 * GB, Some(11 * GB)), 11 * GB);
        assert_eq!(wired(0, Some(11 * GB)), 0);
        assert_eq!(wired(4 * GB, None), 0);
    }

    #[test]
    fn a_second_models_wiring_leaves_room_for_the_first_ones_caches() {
        let wired = |wired_networks, active_bytes| {
            let demand =
                Demand { wired_bytes: 6 * GB, wired_networks, memory_limits: vec![None; 2] };
            demand.limits(Some(12 * GB), active_bytes).wired_bytes - WIRING_SLACK
        };
        assert_eq!(wired(2, 8 * GB), 8 * GB);
        assert_eq!([wired(2, 10 * GB), wired(1, 8 * GB)], [6 * GB; 2]);
    }

    #[test]
    fn spare_buffers_are_few_where_a_memory_limit_does_not_count_them() {
        let spare = |memory_limits, working_set| {
            let demand = Demand { wired_bytes: 0, wired_networks: 0, memory_limits };
            demand.limits(working_set, 0).spare_bytes
        };
        let metal = Some(11 * GB);
        assert!(spare(vec![None], metal) > GB && spare(vec![Some(GB)], metal) > GB);
        assert!(spare(vec![Some(GB), None], metal) < GB / 20);
        assert!(spare(vec![Some(GB)], None) < GB / 20);
    }

    #[test]
    fn one_models_limit_does_not_hold_back_a_model_that_has_none() {
        let ceiling = |memory_limits| {
            let demand = Demand { wired_bytes: 0, wired_networks: 0, memory_limits };
            demand.limits(Some(11 * GB), 0).ceiling_bytes
        };
        assert_eq!(ceiling(vec![Some(GB), Some(2 * GB)]), Some(2 * GB));
        assert_eq!(ceiling(vec![Some(GB), None]), None);
    }
}
