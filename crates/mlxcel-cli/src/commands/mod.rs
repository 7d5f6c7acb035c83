//! One module for each command.

mod batch;
pub mod bench;
pub mod chat;
pub mod convert;
pub mod generate;
pub mod inspect;
pub mod launch;
pub mod models;
pub mod perplexity;
pub mod retrieval;
pub mod running;
pub mod serve;
pub mod tokenize;
pub mod transcribe;
pub mod worker;
