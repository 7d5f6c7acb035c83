//! Downloading from the Hub, against a mock of it.

mod hub;
mod hub_answers;
mod start;
