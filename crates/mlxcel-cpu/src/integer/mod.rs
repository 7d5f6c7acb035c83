//! Products of 4-bit weights with activations that are rounded to 8 bits a block at a time.
//!
//! A word of weights holds eight codes. Masking its low nibbles gives codes 0, 2, 4 and 6 as bytes,
//! and its high ones the rest, so activations are stored in that order and no code is ever moved.

#![allow(unsafe_code)]

mod many_rows;
mod one_row;
mod rounding;

pub(crate) use many_rows::Rounded;
pub(crate) use one_row::RoundedRow;
