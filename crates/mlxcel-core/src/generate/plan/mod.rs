//! The scheduler's policy: a pure function from what is known to what a step should do.

mod memory;
mod prompts;
mod snapshot;
mod step;
#[cfg(test)]
mod tests;

pub(super) use memory::samples_within;
pub(super) use prompts::Chunk;
pub use snapshot::Limits;
pub(super) use snapshot::{Decoding, Extras, Prompt, Snapshot, Stage, Start, Status};
pub(super) use step::{Decode, Pass, Plan, plan};
