//! From an image to the tiles that a tower sees, and the text that stands for them in a prompt.

use std::ops::Range;
use std::sync::Arc;

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::{Config, Digest, Result};

use crate::Image;
use crate::grid::Grid;
use crate::pixels::{Levels, Resampler, levels};

/// How one family cuts up an image.
pub(crate) trait Tiling: Send + Sync {
    fn expand(&self, image: &Image, expansion: &mut Expansion) -> Result<()>;
}

/// A vision model's side of the tokenizer. It holds no MLX array, so any thread can use it.
#[doc(hidden)]
pub struct Processor {
    /// What a chat template writes for an image.
    pub marker: String,
    /// The token whose embeddings an image's features replace.
    pub placeholder: String,
    pub(crate) tiling: Box<dyn Tiling>,
    pub(crate) resampler: Resampler,
    pub(crate) levels: Arc<Levels>,
}

/// What takes the place of one image's marker.
#[doc(hidden)]
pub struct Expansion<'a> {
    pub text: String,
    /// One for each run of placeholders in `text`.
    pub pieces: Vec<Piece>,
    processor: &'a Processor,
}

/// Tiles that are encoded together.
#[derive(Clone)]
pub struct Piece {
    /// The placeholders that it fills.
    pub tokens: usize,
    pub(crate) digest: Digest,
    pub(crate) mosaic: Option<Mosaic>,
    /// How its tokens lie, if the text model gives them positions on three axes.
    pub(crate) grid: Option<Grid>,
    /// Which row of the tiles' features it is, if text stands between the rows.
    pub(crate) row: Option<usize>,
    tiles: Arc<[RgbImage]>,
    levels: Arc<Levels>,
}

/// How the tiles after the first are put together again.
#[derive(Clone)]
pub(crate) struct Mosaic {
    /// Tiles across.
    pub columns: i32,
    /// The rows and the columns of patches that are not padding.
    pub kept: [Range<i32>; 2],
}

#[doc(hidden)]
impl Processor {
    pub(crate) fn new(
        settings: &Config,
        marker: &str,
        placeholder: &str,
        tiling: impl Tiling + 'static,
    ) -> Result<Self> {
        Ok(Self {
            marker: marker.into(),
            placeholder: placeholder.into(),
            tiling: Box::new(tiling),
            resampler: Resampler::read(settings)?,
            levels: levels(settings, false)?.into(),
        })
    }

    pub fn expand(&self, image: &Image) -> Result<Expansion<'_>> {
        let mut expansion = Expansion { text: String::new(), pieces: Vec::new(), processor: self };
        self.tiling.expand(image, &mut expansion)?;
        Ok(expansion)
    }
}

impl Expansion<'_> {
    pub(crate) fn resampler(&self) -> Resampler {
        self.processor.resampler
    }

    pub(crate) fn add_tile(&mut self, tile: RgbImage, tokens: usize) {
        self.add_piece(vec![tile], None, tokens);
    }

    pub(crate) fn add_piece(
        &mut self,
        tiles: Vec<RgbImage>,
        mosaic: Option<Mosaic>,
        tokens: usize,
    ) {
        self.add(self.piece(tiles, mosaic, tokens));
    }

    /// A picture whose tokens keep their rows and columns in the text model.
    pub(crate) fn add_grid(&mut self, picture: RgbImage, grid: Grid) {
        self.add(Piece { grid: Some(grid), ..self.piece(vec![picture], None, grid.tokens()) });
    }

    /// A picture with `separator` between its rows of tokens.
    pub(crate) fn add_rows(&mut self, picture: RgbImage, grid: Grid, separator: &str) {
        let piece = self.piece(vec![picture], None, grid.columns);
        for row in 0..grid.rows {
            self.text += if row > 0 { separator } else { "" };
            self.add(Piece { row: Some(row), ..piece.clone() });
        }
    }

    fn piece(&self, tiles: Vec<RgbImage>, mosaic: Option<Mosaic>, tokens: usize) -> Piece {
        Piece {
            tokens,
            digest: digest(&tiles, mosaic.as_ref()),
            mosaic,
            grid: None,
            row: None,
            tiles: tiles.into(),
            levels: self.processor.levels.clone(),
        }
    }

    fn add(&mut self, piece: Piece) {
        self.text += &self.processor.placeholder.repeat(piece.tokens);
        self.pieces.push(piece);
    }
}

/// Tiles are of one size, so their count, their width and their bytes fix their shape.
fn digest(tiles: &[RgbImage], mosaic: Option<&Mosaic>) -> Digest {
    let layout = mosaic.map_or([0; 5], |Mosaic { columns, kept: [down, across] }| {
        [*columns, down.start, down.end, across.start, across.end]
    });
    let mut hasher = blake3::Hasher::new();
    for number in layout.into_iter().chain([tiles.len() as i32, tiles[0].width() as i32]) {
        hasher.update(&number.to_le_bytes());
    }
    for tile in tiles {
        hasher.update(tile.as_raw());
    }
    hasher.finalize().into()
}

impl Piece {
    /// The memory of its tiles. Of rows that share theirs, the first counts them.
    pub fn bytes(&self) -> usize {
        if self.row > Some(0) {
            return 0;
        }
        self.tiles.iter().map(|tile| tile.len()).sum()
    }

    /// `[tiles, height, width, 3]`, normalised.
    pub(crate) fn pixels(&self) -> Array {
        let level = |(value, levels): (&u8, &[f32; 256])| levels[usize::from(*value)];
        let values = self
            .tiles
            .iter()
            .flat_map(|tile| tile.iter().zip(self.levels.iter().cycle()).map(level));
        let (width, height) = self.tiles[0].dimensions();
        Array::from_iter(values, &[self.tiles.len() as i32, height as i32, width as i32, 3])
    }
}
