//! Every family against the properties that the engine relies on.

mod adapters;
mod batching;
mod bf16;
mod boost;
mod caches;
mod checkpoints;
mod cluster;
mod configs;
mod diffusion;
mod disk;
mod failures;
mod families;
mod generation;
mod granite;
mod inputs;
#[cfg(target_arch = "x86_64")]
mod invariance;
mod launches;
mod llama3_tests;
mod loading;
mod memory;
mod own_family;
mod pipeline;
mod predictions;
mod retrieval;
mod reuse;
mod run;
mod snapshots;
mod speculation;
mod support;
mod traffic;
