//! The terminal: printing, the log, progress bars and signals.

mod escape;
pub mod log;
mod print;
pub mod progress;
pub mod signals;

pub use escape::escape_controls;
pub use print::{note, print, print_json, print_line, stream};
