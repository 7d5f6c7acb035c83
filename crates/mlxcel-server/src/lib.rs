//! A chat page, and OpenAI's, Anthropic's and Ollama's APIs, over one [`Model`](mlxcel::Model) or several.
//!
//! This crate exists for the `mlxcel` binary, and may change in any release. [`serve`] runs the server
//! on a set of [`Models`], and a batch's lines go through the same [`request`] reader.
//!
//! A request passes through these modules:
//!
//! | Module | Job |
//! |---|---|
//! | `connections`, `guard`, `routes` | Accept the connection, check the key and the origin, and pick a handler |
//! | `models` | Find the model by its name, load it if need be, and lease it to the request |
//! | `request`, and one of `openai`, `responses`, `anthropic`, `ollama` and `infill` | Turn the body into a prompt and its options |
//! | `reply` | Queue the request, submit it, and send its events in the API's shape |

mod anthropic;
mod audio;
mod connections;
mod error;
mod guard;
mod infill;
mod log;
mod metrics;
mod model_list;
mod models;
mod ollama;
mod openai;
mod page;
mod policy;
mod reply;
pub mod request;
mod responses;
mod retrieval;
mod routes;
mod stamps;
mod state;
mod status;

pub use error::ApiError;
pub use models::{
    AdapterSource, Defaults, ModelSettings, ModelSource, Models, PoolSettings, UpdateRoot,
    load_given_adapters,
};
pub use routes::serve;
pub use state::ServerConfig;
