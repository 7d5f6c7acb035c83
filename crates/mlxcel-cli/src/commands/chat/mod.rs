//! `mlxcel chat`.

mod command;
mod editor;
mod session;

pub use session::{Args, run};
