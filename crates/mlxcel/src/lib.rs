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
//!
//! Build with `--release`. A dependent also needs a `[patch]` for `mlx-sys` and a short build script,
//! which are in the repository's `docs/guides/rust-library.md`.
//!
//! | To | Use |
//! |---|---|
//! | Load with other settings | [`Loader`] |
//! | Learn what a model needs, before its download | [`Loader::inspect`] |
//! | Ask | [`Model::generate`], with a [`Chat`] or another [`Prompt`] |
//! | Show an image | [`Message::with_image`] |
//! | Show a video, or play a recording | [`Message::with_video`], [`Message::with_audio`] |
//! | Sample, stop, or hold an answer to a schema | [`GenerateOptions`], [`Sampling`] |
//! | Get token ids and log-probabilities | [`Answer::finish`], [`Completion`] |
//! | Stream in async code | [`Answer::into_stream`], [`Event`] |
//! | Run many requests, or many samples of one | [`Model::generate_batch`], [`Model::sample`] |
//! | Keep prompts' state across runs | [`Loader::prefix_cache_dir`] |
//! | Split a model over several machines | [`Loader::hosts`], [`Loader::run_worker`] |
//! | Tell failures apart | [`Error::kind`] |
//!
//! The modules [`serving`] and [`tools`] exist for mlxcel's own server and command line, and may change
//! in any release.
//!
//! # Tool calls
//!
//! Tools are described as in OpenAI's API, whatever format the model writes its calls in.
//! [`GenerateOptions::tool_choice`] can require a call.
//!
//! ```no_run
//! use mlxcel::{Chat, GenerateOptions, Message, Model, ReplyPart};
//! use serde_json::json;
//!
//! let model = Model::load("Qwen/Qwen3-0.6B")?;
//! let options = GenerateOptions::default();
//! let mut chat = Chat::new([Message::user("What is the weather in Paris?")]);
//! chat.tools = Some(vec![json!({"type": "function", "function": {
//!     "name": "weather",
//!     "description": "Tells the weather in a city.",
//!     "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
//! }})]);
//!
//! let reply = model.generate(chat.clone(), &options)?.finish()?;
//! chat.messages.push(reply.message());
//! for part in &reply.parts {
//!     if let ReplyPart::ToolCall { name, arguments, .. } = part {
//!         println!("{name}({arguments})");
//!         let result = json!({"role": "tool", "name": name, "content": "Sunny, 21 °C"});
//!         chat.messages.push(serde_json::from_value(result)?);
//!     }
//! }
//! println!("{}", model.generate(chat, &options)?.finish()?.text);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Adapters
//!
//! An [`Adapter`] is a LoRA or DoRA, as PEFT or mlx-lm saved it. Requests with different adapters, or
//! with none, run in one batch.
//!
//! ```no_run
//! use mlxcel::{GenerateOptions, Model, Prompt};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mut options = GenerateOptions::default();
//! options.max_tokens = Some(20);
//! options.adapter = Some(model.load_adapter("my-lora")?);
//! let answer = model.generate(Prompt::Text("Paris is".into()), &options)?;
//! println!("{}", answer.finish()?.text);
//! # Ok::<(), mlxcel::Error>(())
//! ```
//!
//! # Embeddings and reranking
//!
//! An [`Embedder`] turns texts into vectors, and a [`Reranker`] scores documents for a query.
//!
//! ```no_run
//! use mlxcel::{EmbedOptions, Loader};
//!
//! let embedder = Loader::new("sentence-transformers/all-MiniLM-L6-v2").load_embedder()?;
//! let embeddings = embedder.embed(&["A cat sleeps.", "A kitten naps."], &EmbedOptions::default())?;
//! println!("{:?}", embeddings.vectors[0]);
//!
//! let reranker = Loader::new("cross-encoder/ms-marco-MiniLM-L6-v2").load_reranker()?;
//! let documents = ["Cats purr.", "Paris is in France."];
//! let best = reranker.score("Where is Paris?", &documents)?.ranking()[0];
//! println!("{}", documents[best]);
//! # Ok::<(), mlxcel::Error>(())
//! ```
//!
//! # Speech
//!
//! A [`Transcriber`] writes down what is said in a [`Recording`].
//!
//! ```no_run
//! use mlxcel::{Loader, Recording, TranscribeOptions};
//!
//! let transcriber = Loader::new("openai/whisper-base").load_transcriber()?;
//! let transcript = transcriber.transcribe(&Recording::open("memo.m4a")?, &TranscribeOptions::default())?;
//! for segment in &transcript.segments {
//!     println!("{:.1} s:{}", segment.start, segment.text);
//! }
//! # Ok::<(), mlxcel::Error>(())
//! ```
//!
//! # One row of logits
//!
//! Every text and vision family is a [`family::LanguageModel`], and [`Loader::family`] registers one of
//! your own. The trait's three entry points send only row `last_pos` through the head, and return
//! `[B, 1, V]`. Each delegates to the next.
//!
//! | Entry point | Takes |
//! |---|---|
//! | [`forward_last_logits`] | `ids, cache, last_pos` |
//! | [`forward_last_logits_with_sequence_id`] | `ids, cache, sequence, last_pos` |
//! | [`forward_last_logits_with_embeddings_and_sequence_id`] | `ids, embeddings, cache, sequence, last_pos` |
//!
//! Where the logits of every row exist already, [`family::logits_at_position`] takes one from them.
//!
//! [`forward_last_logits`]: family::LanguageModel::forward_last_logits
//! [`forward_last_logits_with_sequence_id`]: family::LanguageModel::forward_last_logits_with_sequence_id
//! [`forward_last_logits_with_embeddings_and_sequence_id`]: family::LanguageModel::forward_last_logits_with_embeddings_and_sequence_id

// Each of these uses only those before it: threads, memory, hosts, load, request, engine, model,
// serving, tools.
mod engine;
mod hosts;
mod load;
mod memory;
mod model;
mod request;
pub mod serving;
mod threads;
pub mod tools;

pub use mlxcel_audio::Recording;
pub use mlxcel_core::generate::{DiffusionOptions, FinishReason, Token};
pub use mlxcel_core::{Error, ErrorKind, KernelChoice, LogprobsMode, Precision, Result, Sampling};
pub use mlxcel_hub::Download;
pub use mlxcel_image::Image;
pub use mlxcel_media::{Media, MediaKind, Video};
pub use mlxcel_text::grammar::InputGrammar;
pub use mlxcel_text::reply::ToolChoice;
pub use mlxcel_text::speech::{Segment, SubtitleFormat, Subtitles, Transcript, Word};
pub use mlxcel_text::{
    Chat, EncodedPrompt, Infill, Message, Prompt, ReplyParser, ReplyPart, Tokenizer,
};
pub use model::{Answer, AnswerStream, BatchRequest, Inspection, Loader, Model};
pub use model::{EmbedOptions, Embedder, Embeddings, Reranker, Scores};
pub use model::{TranscribeOptions, Transcriber, Transcription};
pub use request::{Adapter, Canceller, Completion, Event, GenerateOptions};

/// What a model family of your own needs; see [`Loader::family`]. Only here do MLX's types appear.
pub mod family {
    pub use mlx_rs;
    pub use mlxcel_core::generate::logits_at_position;
    pub use mlxcel_core::{Cache, Config, LanguageModel, Layout, SequenceId, Step, Weights};
    pub use mlxcel_models::Llama3Model;
}
