//! What each family computes, and how it loads.

mod bf16;
mod boost;
mod caches;
mod checkpoints;
mod configs;
mod diffusion;
mod granite;
#[cfg(target_arch = "x86_64")]
mod invariance;
mod loading;
mod properties;
mod retrieval;
