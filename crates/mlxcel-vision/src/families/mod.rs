//! One file for each vision family, and the registry that picks one by `model_type`.

mod config;
mod fast_vlm;
mod gemma3;
mod gemma4;
mod idefics3;
mod llama4;
mod llava;
mod llava_next;
mod mistral3;
mod qwen3_vl;
mod registry;

pub(crate) use registry::{has_lost_tower, of};
pub use registry::{image_processor, model_types};
