//! Models that embed texts or score pairs of them, as sentence-transformers lays them out.

mod bert;
mod decoders;
mod dense;
mod model;
mod pooling;
mod recipe;

pub use mlxcel_base::retrieval::Text;
pub use model::RetrievalModel;
pub use recipe::{Purpose, Recipe};
