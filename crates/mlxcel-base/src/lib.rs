//! What every other crate of mlxcel stands on.
//!
//! - [`Error`] is the one error type: an [`ErrorKind`], and a message that names the cause.
//! - [`Config`] is a model's `config.json`, or another JSON file of a model. Its getters check each
//!   field, and their errors name the file and the field.
//! - [`read_text`] reads a text file in UTF-8 or UTF-16, with or without a byte-order mark.
//! - [`shards`], [`retrieval`] and [`speech`] say which files a checkpoint is made of. The Hub client downloads
//!   by them, and the loaders load by them.
//!
//! The crate needs no MLX. Its `mlx` feature lets `?` turn MLX's errors into an [`Error`].

mod bytes;
mod config;
mod error;
mod home;
mod python_json;
pub mod retrieval;
pub mod shards;
pub mod speech;
mod text;

pub use bytes::describe_bytes;
pub use config::Config;
pub use error::{Error, ErrorKind, Result};
pub use home::in_home;
pub use python_json::{json_string_length, plain_numbers, replace_non_finite};
pub use text::{decode_stream, decode_text, read_text};
