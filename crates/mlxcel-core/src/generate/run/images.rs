//! Puts the features of images in place of their placeholders.

use std::ops::Range;

use mlx_rs::{Array, ops};

use crate::backend::ops::{cast, narrow, overwrite};
use crate::generate::PlacedImage;
use crate::{Error, Result};

/// The images that lie at least partly within `chunk`.
pub(super) fn within<'a>(
    images: &'a [PlacedImage],
    chunk: &Range<usize>,
) -> impl Iterator<Item = &'a PlacedImage> {
    images.iter().filter(|image| {
        image.span.positions.start < chunk.end && chunk.start < image.span.positions.end
    })
}

/// Takes the embeddings of a chunk's tokens, `[1, L, D]`. Returns them with the images' own, and
/// the further features that those bring, `[K, L, D]`.
pub(super) fn embed(
    images: &[PlacedImage],
    chunk: &Range<usize>,
    mut embeddings: Array,
) -> Result<(Array, Option<Array>)> {
    let (length, width, dtype) = (embeddings.dim(1), embeddings.dim(2), embeddings.dtype());
    let mut extra_inputs = None;
    for PlacedImage { span, features } in within(images, chunk) {
        let positions = &span.positions;
        let features = features()?;
        let expected = [1, positions.len() as i32, width];
        if features.ndim() != 3 || features.shape()[1..] != expected[1..] {
            return Err(Error::model(format!(
                "the image encoder returned shape {:?}, but the prompt has room for {expected:?}",
                features.shape()
            )));
        }
        let shared = positions.start.max(chunk.start)..positions.end.min(chunk.end);
        let own = (shared.start - positions.start) as i32..(shared.end - positions.start) as i32;
        let rows = cast(&narrow(&features, 1, own)?, dtype)?;
        let first_row = (shared.start - chunk.start) as i32;
        embeddings = overwrite(&embeddings, 1, first_row, &narrow(&rows, 0, 0..1)?)?;
        if let sets @ 2.. = rows.dim(0) {
            let so_far = extra_inputs
                .map_or_else(|| ops::zeros_dtype(&[sets - 1, length, width], dtype), Ok)?;
            extra_inputs = Some(overwrite(&so_far, 1, first_row, &narrow(&rows, 0, 1..sets)?)?);
        }
    }
    Ok((embeddings, extra_inputs))
}
