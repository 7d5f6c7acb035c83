//! Language and vision-language model inference on Apple's MLX.
//!
//! ```no_run
//! use mlxcel::{Chat, GenerateOptions, Message, Model};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let chat = Chat::new([Message::user("What is the capital of France?")]);
//! for piece in model.generate(chat, &GenerateOptions::default())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), mlxcel::Error>(())
//! ```

mod answer;
mod batch;
mod bench;
mod convert;
mod detokenizer;
mod downloads;
mod engine;
mod hub;
mod inspect;
mod loader;
mod machine;
mod message;
mod model;
mod options;
mod perplexity;
mod prompt;
mod reply;
mod schema;
mod stop;
mod template;
mod tokenizer;

pub use answer::{Answer, AnswerStream, Canceller, Completion, Event};
pub use batch::BatchRequest;
pub use hub::Download;
pub use inspect::Inspection;
pub use loader::Loader;
pub use message::Message;
pub use mlxcel_core::generate::{DiffusionOptions, FinishReason, Token};
pub use mlxcel_core::{Error, ErrorKind, KernelChoice, Precision, Result, Sampling};
pub use mlxcel_vision::Image;
pub use model::Model;
pub use options::GenerateOptions;
pub use prompt::{Chat, Prompt};
pub use reply::{ReplyParser, ReplyPart};
pub use tokenizer::{EncodedPrompt, Tokenizer};

/// What a model family of your own needs; see [`Loader::family`]. Only here do MLX's types appear.
pub mod family {
    pub use mlx_rs;
    pub use mlxcel_core::{Cache, Config, LanguageModel, Layout, SequenceId, Step, Weights};
    pub use mlxcel_models::Llama3Model;
}

/// The command line's tools. They may change in any release.
#[doc(hidden)]
pub mod tools {
    pub use mlxcel_core::{Conversion, decode_text, read_text};

    pub use crate::bench::BenchOptions;
    pub use crate::convert::staging_folder;
    pub use crate::downloads::{list_downloads, remove_download};
    pub use crate::engine::Status;
}
