//! The memory of the process: what the machine has, how models share it, and MLX's allocator.

mod allocator;
mod budget;
mod heap;
mod machine;

pub(crate) use allocator::Residency;
pub(crate) use budget::{Account, CacheClaim, Claim, Ledger, cache_pool};
pub(crate) use heap::trim_heap;
pub(crate) use machine::Memory;
