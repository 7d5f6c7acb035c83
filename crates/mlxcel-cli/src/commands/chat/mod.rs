//! `mlxcel chat`.

mod attachment;
mod command;
mod conversation;
mod editor;
mod interrupts;
mod paths;
mod reply;
mod run;
mod saved;
mod session;
mod settings;
mod speaker;
mod thinking;

pub use run::{Args, run};
