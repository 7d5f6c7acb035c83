//! The scheduler's policy: a pure function from what is known to what a step should do.
//!
//! It needs no model and touches no array, so its tests need none either.

mod input;
mod memory;
mod prompts;
mod step;
#[cfg(test)]
mod tests;

pub use input::Limits;
pub(super) use input::{Chunking, Extras, PlanInput, Stage, Start, Status};
pub(super) use memory::samples_within;
pub(super) use prompts::Chunk;
pub(super) use step::{Decode, Pass, Plan, plan};
