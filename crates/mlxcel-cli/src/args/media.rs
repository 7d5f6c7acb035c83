//! The flags that add images, videos and recordings to a prompt.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mlxcel::{Media, MediaKind};

/// A file, and what it is meant to be.
pub type MediaFile = (MediaKind, PathBuf);

#[derive(Args)]
#[group(id = "media")]
pub struct MediaArgs {
    /// A picture, which goes before the text; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// A video, whose frames go after any pictures; needs ffmpeg; may be repeated
    #[arg(long, value_name = "FILE")]
    video: Vec<PathBuf>,
    /// A recording, or a video's sound, which goes after any pictures and videos; may be repeated
    #[arg(long, value_name = "FILE")]
    audio: Vec<PathBuf>,
}

impl MediaArgs {
    /// The files, in the order of the prompt.
    pub fn files(&self) -> Vec<MediaFile> {
        let by_kind = MediaKind::ALL.into_iter().zip([&self.image, &self.video, &self.audio]);
        by_kind
            .flat_map(|(kind, paths)| paths.iter().map(move |path| (kind, path.clone())))
            .collect()
    }
}

pub fn open_media(files: &[MediaFile]) -> Result<Vec<Media>> {
    files.iter().map(|(kind, path)| Ok(Media::open(*kind, path)?)).collect()
}
