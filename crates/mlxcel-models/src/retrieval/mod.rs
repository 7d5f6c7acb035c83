//! Models that embed texts or score pairs of them, as sentence-transformers lays them out.

mod dense;
mod embeddings;
mod families;
mod model;
mod output;
mod pooling;
mod recipe;
mod stages;

pub use mlxcel_base::retrieval::Text;
pub use model::RetrievalModel;
pub use recipe::{Purpose, Recipe};
