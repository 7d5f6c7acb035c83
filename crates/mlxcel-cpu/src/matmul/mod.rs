//! The matmul of a linear layer, in one design for every format and any number of rows.
//!
//! A matrix is laid out once in [tiles](layout) of 32 outputs, so that each lane of a vector works
//! for an output of its own. An output is then one chain of operations along the inputs, which
//! gives the same bits however many rows are multiplied beside it, and on every processor.

#![allow(unsafe_code)]
// Indices into arrays of registers, which unroll.
#![expect(clippy::needless_range_loop)]

mod arrange;
mod codes;
mod floats;
mod fusion;
mod integers;
mod layout;
mod linear;
mod low_rank;
mod rounding;
mod tiled;

pub use arrange::Tiler;
pub use fusion::{Before, Operands};
pub use layout::Mode;
pub use low_rank::LowRank;
pub use tiled::{Packing, Tiled, Weight};
