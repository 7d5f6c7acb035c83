//! The generate loop on real families: batching, prefix caching, speculation and several hosts.

mod adapters;
mod batching;
mod disk;
mod failures;
mod generation;
mod inputs;
mod launches;
mod memory;
mod pipeline;
mod predictions;
mod reuse;
mod shortlist;
mod snapshots;
mod speculation;
mod text_drafts;
mod traffic;
