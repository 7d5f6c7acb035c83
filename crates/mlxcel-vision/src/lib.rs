//! Models that see or hear: an image encoder, an audio encoder or both, in front of any text model.
//!
//! - [`VisionLanguageModel`] wraps a text model, and forwards every call to it. Media reach the
//!   text model as embeddings.
//! - [`processor`] reads how a checkpoint cuts images into tiles, chooses a video's frames and prepares
//!   sound. That needs no MLX, and its types are in `mlxcel-image` and `mlxcel-media`.
//!
//! Each family is one file in `families`, with its config's defaults, its tiling and its encoder. Its
//! video and its audio have files of their own beside it. The networks are in `towers`.

mod encoder;
mod families;
mod model;
mod towers;

pub use families::{model_types, processor};
pub use model::VisionLanguageModel;
