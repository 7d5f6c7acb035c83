//! Vision-language models: an image encoder in front of any text model.
//!
//! - [`VisionLanguageModel`] wraps a text model, and forwards every call to it. Images reach the
//!   text model as embeddings.
//! - [`image_processor`] reads how a checkpoint cuts images into tiles. Tiling needs no MLX, and
//!   its types are in `mlxcel-image`.
//!
//! Each family is one file in `families`, with its config's defaults, its tiling and its encoder.
//! The vision transformers that families share are in `towers`.

mod encoder;
mod families;
mod model;
mod towers;

pub use families::{image_processor, model_types};
pub use model::VisionLanguageModel;
