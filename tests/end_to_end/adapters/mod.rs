//! LoRA adapters, through the command line and the library.

mod library;
mod prefixes;
mod references;
mod refusals;
mod support;
mod templates;
mod variants;
