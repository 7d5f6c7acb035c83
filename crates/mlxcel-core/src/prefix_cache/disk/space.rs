//! The free space on the folder's disk.

use std::path::Path;

/// A tenth of the disk is left free for other programs, but no more than this.
const MAX_RESERVE: u64 = 1_000_000_000;
const RESERVE_DIVISOR: u64 = 10;

#[derive(Clone, Copy)]
pub(super) struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// The file system's block size. A file takes a whole number of blocks.
    pub block_bytes: u64,
}

impl Space {
    /// Measures the disk. A file system that reports no size, like some remote ones, counts as
    /// endless.
    pub fn of(path: &Path) -> Self {
        match rustix::fs::statvfs(path) {
            Ok(disk) if disk.f_blocks > 0 && disk.f_frsize > 0 => Self {
                total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
                free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
                block_bytes: disk.f_frsize,
            },
            _ => Self { total_bytes: u64::MAX, free_bytes: u64::MAX, block_bytes: 1 },
        }
    }

    /// The space that files of these sizes take.
    pub fn taken_by(&self, sizes: impl IntoIterator<Item = u64>) -> u64 {
        let taken = |bytes: u64| bytes.div_ceil(self.block_bytes).saturating_mul(self.block_bytes);
        sizes.into_iter().map(taken).fold(0, u64::saturating_add)
    }

    /// The bytes that must be freed before files of these sizes are written.
    pub fn shortfall(&self, sizes: impl IntoIterator<Item = u64>) -> u64 {
        let reserve = MAX_RESERVE.min(self.total_bytes / RESERVE_DIVISOR);
        self.taken_by(sizes).saturating_add(reserve).saturating_sub(self.free_bytes)
    }
}
