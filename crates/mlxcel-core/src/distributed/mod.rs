//! Pipeline parallelism: one model over several hosts, each with a stage of its layers.
//!
//! Messages go round a ring. Each carries what the first host's scheduler has done to its cache,
//! and a pass with the rows that the next stage takes.

mod group;
mod link;
mod message;
mod pass;
mod pipeline;
mod replay;
mod split;
mod worker;

pub use group::Group;
pub use link::Link;
pub use pipeline::Pipeline;
pub use split::Splitter;
pub use worker::run_stage;
