//! What must hold for any input, tried on seeded random ones.

mod files;
mod inputs;
mod requests;
mod templates;

pub use inputs::check;
