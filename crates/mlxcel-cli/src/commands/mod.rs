//! One module for each command.

pub mod bench;
pub mod chat;
pub mod generate;
pub mod inspect;
pub mod tokenize;
