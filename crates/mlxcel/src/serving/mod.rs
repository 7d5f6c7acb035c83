//! What a server needs beyond [`Model`](crate::Model): several models within one memory budget, new weights for a
//! running model, and requests that give up when their client has left.
//!
//! This module exists for mlxcel's own server and command line, and may change in any release.
//!
//! A [`SharedLoader`] fetches a model of any kind as a [`LocalModel`], which knows its size and holds
//! no weights. Loading that gives a [`LoadedModel`], until [`LoadedModel::unload`].

mod loaded_model;
mod local_model;
mod requests;
mod summary;
mod update;

pub use loaded_model::LoadedModel;
pub use local_model::{LocalModel, SharedLoader};
pub use mlxcel_audio::MAX_RECORDING_BYTES;
pub use mlxcel_core::ExpertCounts;
pub use requests::{checkpoint_sampling, forget_prefixes_of, prepare, shared_tokenizer, tokenize};
pub use summary::{Abilities, Summary};

pub use crate::engine::Status;
pub use crate::load::ModelKind;
pub use crate::model::{
    PairLimits, PreparedRequest, embed_texts, embed_token_ids, score_pairs, start_transcription,
};
pub use crate::request::SamplingOverrides;
pub use crate::request::truncation::drop_oldest_turns;
