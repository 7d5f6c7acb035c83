//! `mlxcel chat`.

mod command;
mod editor;
mod reply;
mod session;

pub use session::{Args, run};
