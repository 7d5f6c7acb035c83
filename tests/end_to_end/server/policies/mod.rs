//! A new policy while serving.

mod adapters;
mod folders;
mod pauses;
mod trainer;
mod weights;
