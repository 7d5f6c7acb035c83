//! The text model families of mlxcel, and the registry that picks one by `model_type`.

mod families;
mod registry;
#[doc(hidden)]
pub mod retrieval;

#[doc(hidden)]
pub use families::gemma::gemma4_assistant::{is_assistant, load_assistant};
pub use registry::*;
