//! The memory of the process: what the machine has, how models share it, and MLX's allocator.

mod allocator;
mod budget;
mod machine;

pub(crate) use allocator::{Residency, during_transfer, free_spare_buffers};
pub(crate) use budget::{Account, CacheClaim, Claim, Ledger, cache_pool};
pub(crate) use machine::Memory;
pub(crate) use mlxcel_core::backend::heap::trim_heap;
