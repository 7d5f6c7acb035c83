//! [`VisionLanguageModel`], which gives any text model eyes, and the images that it looks at.

mod families;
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
