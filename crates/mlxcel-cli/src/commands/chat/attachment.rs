//! An image, a video or a recording that can still be saved once its file is gone.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mlxcel::{Error, Media, MediaKind};
use serde_json::{Value, json};

pub struct Attachment {
    pub media: Media,
    content: Content,
}

enum Content {
    Bytes(Vec<u8>),
    /// A video or a recording may be too large to hold. An open file outlives its name.
    File(File),
}

impl Attachment {
    pub fn open(kind: MediaKind, path: &Path) -> Result<Self> {
        let unreadable = |error| Error::reading(path, error);
        if kind != MediaKind::Image && path.is_file() {
            let content = Content::File(File::open(path).map_err(unreadable)?);
            return Ok(Self { media: Media::open(kind, path)?, content });
        }
        let bytes = fs::read(path).map_err(unreadable)?;
        Self::of_bytes(kind, bytes).with_context(|| format!("cannot add {}", path.display()))
    }

    /// Reads what [`Self::to_part`] wrote.
    pub fn of_part(part: &Value) -> Result<Self> {
        let found = MediaKind::ALL.into_iter().find_map(|kind| {
            let url = part[part_type(kind)]["url"].as_str()?;
            Some((kind, url.split_once(";base64,")?.1))
        });
        let (kind, data) = found.context("an attachment has no data URL")?;
        Self::of_bytes(kind, BASE64_STANDARD.decode(data).context("an attachment is not base64")?)
    }

    fn of_bytes(kind: MediaKind, bytes: Vec<u8>) -> Result<Self> {
        Ok(Self { media: Media::from_bytes(kind, bytes.clone())?, content: Content::Bytes(bytes) })
    }

    /// The part of a message that holds the file as a data URL.
    pub fn to_part(&self) -> io::Result<Value> {
        // Readers tell formats apart by their content.
        let mut url = String::from("data:application/octet-stream;base64,");
        match &self.content {
            Content::Bytes(bytes) => BASE64_STANDARD.encode_string(bytes, &mut url),
            Content::File(file) => {
                let mut bytes = vec![0; file.metadata()?.len() as usize];
                file.read_exact_at(&mut bytes, 0)?;
                BASE64_STANDARD.encode_string(bytes, &mut url);
            }
        }
        let name = part_type(self.media.kind());
        let mut part = json!({"type": name});
        part[name]["url"] = url.into();
        Ok(part)
    }
}

fn part_type(kind: MediaKind) -> String {
    format!("{}_url", kind.name())
}
