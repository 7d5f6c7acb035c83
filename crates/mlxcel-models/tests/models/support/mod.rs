//! What the tests share.

pub mod cluster;
mod models;
pub mod run;

pub use models::*;
