//! LoRA adapters, loaded or fused.

mod references;
mod refusals;
mod templates;
mod variants;
