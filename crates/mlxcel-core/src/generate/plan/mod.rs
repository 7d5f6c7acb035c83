//! The scheduler's policy: a pure function from what is known to what a step should do.

mod input;
mod memory;
mod prompts;
mod step;
#[cfg(test)]
mod tests;

pub use input::Limits;
pub(super) use input::{Decoding, Extras, PlanInput, Prompt, Stage, Start, Status};
pub(super) use memory::samples_within;
pub(super) use prompts::Chunk;
pub(super) use step::{Decode, Pass, Plan, plan};
