//! Language model inference on Apple's MLX.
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
mod bench;
mod detokenizer;
mod engine;
mod hub;
mod inspect;
mod loader;
mod machine;
mod model;
mod prompt;
mod stop;
mod template;
mod tokenizer;

pub use answer::{Answer, Canceller, Completion, GenerateOptions};
pub use bench::{BenchOptions, BenchReport, BenchRun, FullLogitsRun};
pub use hub::Download;
pub use inspect::Inspection;
pub use loader::Loader;
pub use machine::Machine;
pub use mlxcel_core::generate::FinishReason;
pub use mlxcel_core::{
    Error, ErrorKind, KernelChoice, Precision, Result, Sampling, decode_text, read_text,
};
pub use model::Model;
pub use prompt::{Chat, Message, Prompt};
pub use tokenizer::{EncodedPrompt, Tokenizer};
