//! One file for each family that sees or hears, and the registry that picks one by `model_type`.

mod config;
mod fast_vlm;
mod gemma3;
mod gemma4;
mod gemma4_audio;
mod gemma4_video;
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
mod qwen3_asr;
mod qwen3_vl;
mod qwen_video;
mod registry;
mod smolvlm_video;

pub(crate) use registry::{has_lost_tower, of};
pub use registry::{model_types, processor};
