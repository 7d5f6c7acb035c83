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

// Each of these uses only those before it: hub, markup, input, output, engine, model, tools.
mod engine;
mod hub;
mod input;
mod markup;
mod model;
mod output;
#[doc(hidden)]
pub mod tools;

pub use engine::Canceller;
pub use hub::Download;
pub use input::{
    Adapter, Chat, EncodedPrompt, GenerateOptions, Message, Prompt, Tokenizer, ToolChoice,
};
pub use mlxcel_core::generate::{DiffusionOptions, FinishReason, Token};
pub use mlxcel_core::{Error, ErrorKind, KernelChoice, LogprobsMode, Precision, Result, Sampling};
pub use mlxcel_vision::Image;
pub use model::{Answer, AnswerStream, BatchRequest, Inspection, Loader, Model};
pub use model::{EmbedOptions, Embedder, Embeddings, Reranker, Scores};
pub use output::{Completion, Event, ReplyParser, ReplyPart};

/// What a model family of your own needs; see [`Loader::family`]. Only here do MLX's types appear.
pub mod family {
    pub use mlx_rs;
    pub use mlxcel_core::{Cache, Config, LanguageModel, Layout, SequenceId, Step, Weights};
    pub use mlxcel_models::Llama3Model;
}
