//! What agents need: reasoning, tool calls, and the APIs that they speak.

mod apis;
mod choices;
mod claude_code;
mod clients;
mod codex;
mod granite;
mod histories;
mod joining;
mod launched;
mod opencode;
mod parameters;
mod replies;
mod responses;
pub mod rigged;
mod round_trips;
mod schemas;
mod shared;
