//! One file for each vision family, and the registry that picks one by `model_type`.

mod config;
mod fast_vlm;
mod gemma3;
mod gemma4;
mod glm_ocr;
mod idefics3;
mod inkling2;
mod kimi_k25;
mod lfm2_vl;
mod lfm3_vl;
mod llama4;
mod llava;
mod llava_next;
mod mistral3;
mod muse_glimmer;
mod qwen2_vl;
mod qwen3_vl;
mod registry;

pub(crate) use registry::{has_lost_tower, of};
pub use registry::{image_processor, model_types};
