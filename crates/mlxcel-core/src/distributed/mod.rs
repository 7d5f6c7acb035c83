//! One model over several hosts, each with a stage of its layers.

mod split;

pub use split::Splitter;
