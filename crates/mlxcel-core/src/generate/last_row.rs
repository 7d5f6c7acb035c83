//! The one row of logits that a caller wants.

use mlx_rs::Array;

use crate::backend::ops::narrow;
use crate::{Error, Result};

/// Row `position` of `[B, L, W]`, as `[B, 1, W]`.
pub fn logits_at_position(logits: &Array, position: usize) -> Result<Array> {
    match *logits.shape() {
        [_, length, _] if position < length as usize => {
            narrow(logits, 1, position as i32..position as i32 + 1)
        }
        [_, length, _] => {
            Err(Error::input(format!("position {position} is out of range for {length} rows")))
        }
        _ => Err(Error::input(format!(
            "logits must be [batch, length, width], not {:?}",
            logits.shape()
        ))),
    }
}
