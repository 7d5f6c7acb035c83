//! The networks that turn pixels and sound into features, and the parts that they share.

mod block;
mod clamped;
mod conformer;
mod fastvit;
mod gemma4;
pub(crate) mod glm;
pub(crate) mod inkling2;
pub(crate) mod kimi;
pub(crate) mod lfm3;
pub(crate) mod muse;
pub(crate) mod positions;
mod projector;
mod qwen;
pub(crate) mod qwen2;
mod qwen3_asr;
mod shape;
mod sound;
mod vit;
pub(crate) mod windows;

pub(crate) use block::{Block, BlockSpec};
pub(crate) use conformer::Conformer;
pub(crate) use fastvit::FastVit;
pub(crate) use gemma4::{Gemma4Tower, grid_positions};
pub(crate) use projector::Projector;
pub(crate) use qwen::QwenTower;
pub(crate) use qwen3_asr::AsrTower;
pub(crate) use shape::{TowerShape, patch_grid, rope_frequencies, squares, squares_by_channel};
pub(crate) use vit::Vit;
