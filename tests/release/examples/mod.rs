//! The last release's examples, which must compile as they are.

#![allow(dead_code, deprecated, clippy::all)]

mod batch;
mod chat;
mod custom_family;
mod image;
mod typed;
