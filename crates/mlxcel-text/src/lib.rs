//! Text in and text out: all that happens to a request before and after the model.
//!
//! On the way in:
//!
//! - A [`Prompt`] is a text, token ids, or a [`Chat`] of [`Message`]s.
//! - The [`Tokenizer`] fits a chat to the model's template, renders it, expands its media and
//!   returns an [`EncodedPrompt`].
//! - [`reply::expect_reply`] works out how the reply will be marked up, and compiles a
//!   [`Grammar`](grammar::Grammar) if the request asks for JSON, a pattern or a tool call.
//!
//! On the way out:
//!
//! - A [`Detokenizer`](tokenizer::Detokenizer) turns token ids into text as they arrive.
//! - A [`Transcript`](reply::Transcript) looks for stop strings, and runs the [`ReplyParser`], which
//!   splits the text into [`ReplyPart`]s: reasoning, text and tool calls.
//!
//! Each family's markers are rows of the tables in [`formats`]. The parser and the grammar both
//! follow those tables, and nothing else knows a family's format.
//!
//! [`speech`] is the text side of transcription.
//!
//! The crate needs no MLX.

mod chat;
pub mod footprint;
pub mod formats;
pub mod grammar;
pub mod json_schema;
pub mod reply;
pub mod speech;
pub mod template;
pub mod tokenizer;

pub use chat::{Chat, ExactJson, Message};
pub use reply::{ReplyParser, ReplyPart};
pub use tokenizer::{EncodedPrompt, Infill, Prompt, Tokenizer};
