//! Fits a conversation to a chat template, for every front end.

mod abilities;
mod asides;
mod cache_points;
mod continuation;
mod effort;
mod escape;
mod fit;
mod format;
mod normalize;
mod numbers;
mod offer;
mod probe;
mod reasoning;
mod roles;
mod rounds;
mod samples;
mod schemas;
mod tool_use;
mod turns;
mod variables;

pub(super) use cache_points::CachePoints;
pub(super) use continuation::Continuation;
pub(super) use effort::fit_effort;
pub(super) use escape::{ControlTokens, EscapeMark, Privilege};
pub(super) use fit::{Fitted, render_fitted};
pub(super) use format::{ChatFormat, ChatFormats};
pub(super) use normalize::normalize;
pub(super) use numbers::Numbers;
pub(super) use probe::Profile;
pub(super) use roles::check_roles;
pub(super) use variables::Renderer;
