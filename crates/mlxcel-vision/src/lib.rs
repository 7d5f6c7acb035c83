//! [`VisionLanguageModel`], which adds an image encoder to any text model, and the images that it reads.

mod encoder;
mod families;
mod grid;
mod image;
mod model;
mod pixels;
mod processor;
mod towers;

pub use self::image::Image;
pub use model::VisionLanguageModel;
#[doc(hidden)]
pub use {
    families::model_types,
    processor::{Expansion, Piece, Processor},
};
