//! Models that embed texts or score pairs of them, as sentence-transformers lays them out.

mod bert;
mod decoders;
mod dense;
mod model;
mod modules;
mod pooling;
mod recipe;
mod text;

pub use model::RetrievalModel;
pub use modules::{MODULES_FILE, Module, list_modules};
pub use recipe::{Purpose, Recipe, is_encoder, may_retrieve, model_types};
pub use text::Text;
