//! From an image to the tiles that a vision tower encodes, and the text that stands for them in a
//! prompt.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use image::RgbImage;
use mlxcel_base::{Config, Result};

use crate::grid::Grid;
use crate::pixels::{Levels, Resampler, Size, levels};
use crate::{Backdrop, Image};

/// How one family cuts up an image.
pub trait Tiling: Send + Sync {
    /// Adds the tiles of `image`, and the text around them, to `expansion`.
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()>;
}

/// Turns images into tiles and placeholder tokens, as one checkpoint wants them. Any thread can use
/// it.
pub struct ImageProcessor {
    /// What a chat template writes for an image.
    pub marker: String,
    /// The token whose embeddings an image's features replace.
    pub placeholder: String,
    tiling: Box<dyn Tiling>,
    resampler: Resampler,
    backdrop: Backdrop,
    levels: Arc<Levels>,
}

/// What takes the place of one image's marker.
pub struct Expansion<'a> {
    /// The placeholder tokens, with the family's tags around them.
    pub text: String,
    /// One group for each run of placeholders in `text`.
    pub tile_groups: Vec<TileGroup>,
    processor: &'a ImageProcessor,
    max_tiles: usize,
}

/// Tiles that the vision tower encodes together, and whose features fill one run of placeholders.
#[derive(Clone)]
pub struct TileGroup {
    /// How many placeholder tokens its features fill.
    pub tokens: usize,
    /// A hash of its pixels and their layout, by which features and prefixes are cached.
    pub digest: [u8; 32],
    /// How the tiles' features are joined into one picture, for a family that joins them.
    pub mosaic: Option<Mosaic>,
    /// The rows and columns of its tokens, if the text model gives them positions on three axes.
    pub grid: Option<Grid>,
    /// For frames that go on from the previous group's grid, as in Qwen2-VL: how far their position in
    /// time is from that of the video's first frames.
    pub time: Option<usize>,
    /// Which row of the tiles' features this group stands for, if text separates the rows. The
    /// groups of one image then share their tiles.
    pub row: Option<usize>,
    tiles: Arc<[RgbImage]>,
    levels: Arc<Levels>,
}

/// Makes the [`TileGroup`]s of a video's frames, whose normalisation has settings of its own.
pub struct FrameNormalizer(Arc<Levels>);

/// How the tiles after the first, which is an overview, are put together again.
#[derive(Clone)]
pub struct Mosaic {
    /// How many tiles make a row.
    pub columns: i32,
    /// The rows and the columns of patches that are not padding.
    pub kept: [Range<i32>; 2],
}

impl ImageProcessor {
    /// `preprocessor` is the content of `preprocessor_config.json`, with the family's defaults.
    pub fn new(
        preprocessor: &Config,
        marker: &str,
        placeholder: &str,
        tiling: impl Tiling + 'static,
    ) -> Result<Self> {
        Ok(Self {
            marker: marker.into(),
            placeholder: placeholder.into(),
            tiling: Box::new(tiling),
            resampler: Resampler::read(preprocessor)?,
            backdrop: Backdrop::White,
            levels: levels(preprocessor, false)?.into(),
        })
    }

    /// Normalises pixels in bfloat16, for a family whose reference implementation does.
    pub fn normalizing_in_bf16(self, preprocessor: &Config) -> Result<Self> {
        Ok(Self { levels: levels(preprocessor, true)?.into(), ..self })
    }

    /// Lays transparent images on `backdrop` rather than on white.
    pub fn with_backdrop(self, backdrop: Backdrop) -> Self {
        Self { backdrop, ..self }
    }

    /// Cuts `image` into at most `max_tiles` tiles, its overview included. A family that cuts no
    /// tiles gets 280 tokens for each.
    pub fn expand(&self, image: &Image, max_tiles: NonZeroUsize) -> Result<Expansion<'_>> {
        let mut expansion = Expansion {
            text: String::new(),
            tile_groups: Vec::new(),
            processor: self,
            max_tiles: max_tiles.get(),
        };
        self.tiling.expand(&image.on(self.backdrop), &mut expansion)?;
        Ok(expansion)
    }
}

impl Expansion<'_> {
    /// The checkpoint's filter for resizing.
    pub fn resampler(&self) -> Resampler {
        self.processor.resampler
    }

    /// The most tiles that the image may be cut into, its overview included.
    pub fn max_tiles(&self) -> usize {
        self.max_tiles
    }

    /// `image` at `size`, and the grid of tokens of `side` pixels that covers it. It is made smaller
    /// if that grid would be over the limit on tiles.
    pub fn covered(&self, image: &RgbImage, size: Size, side: u32) -> Result<(RgbImage, Grid)> {
        let room = Grid::covering(size, side).within_tiles(self.max_tiles).size(side);
        let ratio = |room: u32, edge: u32| f64::from(room) / f64::from(edge);
        let scale = ratio(room.0, size.0).min(ratio(room.1, size.1)).min(1.0);
        let scaled = |edge: u32| ((f64::from(edge) * scale) as u32).max(1);
        let size = (scaled(size.0), scaled(size.1));
        let is_kept = size == image.dimensions();
        let picture = if is_kept { image.clone() } else { self.resampler().resize(image, size)? };
        Ok((picture, Grid::covering(size, side)))
    }

    /// Adds one tile, and its placeholders.
    pub fn add_tile(&mut self, tile: RgbImage, tokens: usize) {
        self.add_group(vec![tile], None, tokens);
    }

    /// Adds tiles that are encoded together, and their placeholders.
    pub fn add_group(&mut self, tiles: Vec<RgbImage>, mosaic: Option<Mosaic>, tokens: usize) {
        self.add(self.group(tiles, mosaic, tokens));
    }

    /// Adds a picture whose tokens keep their rows and columns in the text model.
    pub fn add_grid(&mut self, picture: RgbImage, grid: Grid) {
        self.add(TileGroup { grid: Some(grid), ..self.group(vec![picture], None, grid.tokens()) });
    }

    /// Adds a picture with `separator` between its rows of tokens.
    pub fn add_rows(&mut self, picture: RgbImage, grid: Grid, separator: &str) {
        let group = self.group(vec![picture], None, grid.columns);
        for row in 0..grid.rows {
            self.text += if row > 0 { separator } else { "" };
            self.add(TileGroup { row: Some(row), ..group.clone() });
        }
    }

    fn group(&self, tiles: Vec<RgbImage>, mosaic: Option<Mosaic>, tokens: usize) -> TileGroup {
        TileGroup::new(tiles, mosaic, tokens, &self.processor.levels)
    }

    fn add(&mut self, group: TileGroup) {
        self.text += &self.processor.placeholder.repeat(group.tokens);
        self.tile_groups.push(group);
    }
}

impl FrameNormalizer {
    /// `settings` are those of a video processor, with the family's defaults.
    pub fn read(settings: &Config) -> Result<Self> {
        Ok(Self(levels(settings, false)?.into()))
    }

    /// A group of `frames`, which are all of one size, for so many `tokens`.
    pub fn group(&self, frames: Vec<RgbImage>, tokens: usize) -> TileGroup {
        let group = TileGroup::new(frames, None, tokens, &self.0);
        // An image with the same pixels may be normalised differently.
        let mut hasher = blake3::Hasher::new_keyed(&group.digest);
        for level in self.0.as_flattened() {
            hasher.update(&level.to_le_bytes());
        }
        TileGroup { digest: hasher.finalize().into(), ..group }
    }
}

/// Hashes the tiles and their layout. Tiles are all of one size, so their count, their width and
/// their bytes fix their shape.
fn digest(tiles: &[RgbImage], mosaic: Option<&Mosaic>) -> [u8; 32] {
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

impl TileGroup {
    fn new(
        tiles: Vec<RgbImage>,
        mosaic: Option<Mosaic>,
        tokens: usize,
        levels: &Arc<Levels>,
    ) -> Self {
        Self {
            tokens,
            digest: digest(&tiles, mosaic.as_ref()),
            mosaic,
            grid: None,
            time: None,
            row: None,
            tiles: tiles.into(),
            levels: levels.clone(),
        }
    }

    /// The memory of its tiles. Where rows share their tiles, only the first row counts them.
    pub fn bytes(&self) -> usize {
        if self.row > Some(0) {
            return 0;
        }
        self.tiles.iter().map(|tile| tile.len()).sum()
    }

    /// The shape of [`Self::pixels`]: `[tiles, height, width, 3]`.
    pub fn shape(&self) -> [i32; 4] {
        let (width, height) = self.tiles[0].dimensions();
        [self.tiles.len() as i32, height as i32, width as i32, 3]
    }

    /// What each channel's `value` is normalised to. It may lie outside 0 to 255.
    pub fn normalized(&self, value: f32) -> [f32; 3] {
        self.levels.each_ref().map(|levels| levels[0] + (levels[255] - levels[0]) * value / 255.0)
    }

    /// The normalised pixels of every tile.
    pub fn pixels(&self) -> impl Iterator<Item = f32> {
        let level = |(value, levels): (&u8, &[f32; 256])| levels[usize::from(*value)];
        self.tiles
            .iter()
            .flat_map(move |tile| tile.iter().zip(self.levels.iter().cycle()).map(level))
    }
}
