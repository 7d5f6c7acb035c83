//! Where each weight of a tile lies.
//!
//! A tile is [`COLUMNS`] outputs. What belongs to one input, or to one group of inputs, lies side
//! by side for all those outputs: a group's scales, then its biases, then its weights. So a tile is read
//! front to back, and takes the memory that the checkpoint's rows did.

use std::ops::Range;

use crate::lanes::{Lanes, Scalar};
use crate::panel::COLUMNS;

/// The bytes of one word for each output.
pub(super) const LINE: usize = 4 * COLUMNS;
/// How many AVX2 vectors span a tile.
pub(super) const MOST_VECTORS: usize = 4;

/// How many vectors of outputs the registers hold beside those of `rows` rows.
#[inline(always)]
pub(super) const fn vectors<L: Lanes>(rows: usize) -> usize {
    if rows == 1 { COLUMNS / L::COUNT } else { 2 }
}

/// MLX's ways to quantise.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Mode {
    /// `scale · code + bias`.
    Affine,
    /// E2M1 weights, and a power of two for each 32.
    Mxfp4,
    /// E4M3 weights, and a power of two for each 32.
    Mxfp8,
    /// E2M1 weights, and an E4M3 scale for each 16.
    Nvfp4,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// `None` for plain floats, which count as groups of one.
    pub mode: Option<Mode>,
    /// The type of the scales and biases, or of plain floats.
    pub scalar: Scalar,
    pub bits: usize,
    pub group: usize,
    pub inputs: usize,
}

impl Layout {
    /// How many factors a group has for each output: a scale, and perhaps a bias.
    #[inline(always)]
    pub fn factors(&self) -> usize {
        match self.mode {
            None => 0,
            Some(Mode::Affine) => 2,
            Some(_) => 1,
        }
    }

    /// The bytes of a group's scales and biases.
    #[inline(always)]
    pub fn header_bytes(&self) -> usize {
        self.factors() * COLUMNS * self.scalar.bytes()
    }

    #[inline(always)]
    pub fn group_bytes(&self) -> usize {
        self.header_bytes() + COLUMNS * self.group * self.bits / 8
    }

    pub fn tile_bytes(&self) -> usize {
        self.inputs / self.group * self.group_bytes()
    }
}

/// Neighbouring tiles.
#[derive(Clone, Copy)]
pub(super) struct Tiles<'a> {
    pub layout: &'a Layout,
    /// From the first tile to the end of the matrix.
    pub bytes: &'a [u8],
    pub count: usize,
}

impl<'a> Tiles<'a> {
    /// The ranges of at most `depth` inputs that a tile divides into.
    pub fn parts(&self, depth: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let inputs = self.layout.inputs;
        (0..inputs).step_by(depth).map(move |start| start..inputs.min(start + depth))
    }

    /// The part of `tile` for `inputs`, which starts and ends on group boundaries.
    #[inline]
    pub fn piece(&self, tile: usize, inputs: &Range<usize>) -> Piece<'a> {
        let (layout, log2) = (self.layout, self.layout.group.ilog2());
        let first = tile * (layout.inputs >> log2) + (inputs.start >> log2);
        let groups = inputs.len() >> log2;
        let bytes = &self.bytes[first * layout.group_bytes()..][..groups * layout.group_bytes()];
        Piece { layout, bytes, groups }
    }

    /// The start of the next piece, when each range of inputs is taken from all tiles in turn.
    pub fn next_across(&self, tile: usize, inputs: &Range<usize>) -> *const u8 {
        let (tile, start) = if tile + 1 < self.count {
            (tile + 1, inputs.start)
        } else if inputs.end < self.layout.inputs {
            (0, inputs.end)
        } else {
            (self.count, 0)
        };
        self.piece(tile, &(start..start)).bytes.as_ptr()
    }
}

/// Whole groups of one tile.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub layout: &'a Layout,
    pub bytes: &'a [u8],
    pub groups: usize,
}

impl Piece<'_> {
    #[inline(always)]
    pub fn inputs(&self) -> usize {
        self.groups * self.layout.group
    }

    /// The start of the next piece, when tiles are taken one by one.
    pub fn next(&self) -> *const u8 {
        self.bytes.as_ptr_range().end
    }
}
