//! The text model families of mlxcel, and the registry that picks one by `model_type`.

mod drafters;
mod families;
mod named;
mod registry;
pub mod retrieval;
pub mod speech;

pub use drafters::{DrafterKind, may_have_prediction_layer};
pub use families::gemma::gemma4_assistant::{is_assistant, load_assistant};
pub use named::{Cohere2Model, Llama3Model, Qwen3Model};
pub use registry::{load, model_types};
