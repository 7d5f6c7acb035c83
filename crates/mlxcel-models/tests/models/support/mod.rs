//! What the tests share.

pub mod cluster;
mod models;
mod one_core;
pub mod run;

pub use models::*;
