//! Drafters that are published alone, and become a part of the model that they draft for.

mod dflash;
mod kind;

pub use kind::{DrafterKind, may_have_prediction_layer};
