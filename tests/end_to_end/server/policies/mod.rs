//! A new policy while serving.

mod adapters;
mod folders;
mod pauses;
pub mod trainer;
mod weights;
