//! A video as people have it, and the errors that name it.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use mlxcel_audio::{Source, seekable};
use mlxcel_base::{Error, Result, describe_bytes};

/// ffmpeg copies a video to a temporary file, so that it can seek in it.
const MAX_BYTES: u64 = 4_000_000_000;

/// A video for a model to watch. It is decoded when it is used, by the `ffmpeg` on the `PATH`.
/// Clones share its bytes.
#[derive(Clone)]
pub struct Video {
    name: Arc<str>,
    source: Source,
    pub(super) digest: [u8; 32],
}

impl Video {
    /// Opens an MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg or GIF file, whatever its name. The file
    /// stays on the disk.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let source = File::open(path).and_then(seekable).and_then(Source::of_file);
        let source = source.map_err(|error| Error::reading(path, error))?;
        Self::new(source, &path.display().to_string())
    }

    /// Takes the content of a file that [`Self::open`] would take.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>) -> Result<Self> {
        Self::new(Source::Bytes(bytes.into()), "the video")
    }

    fn new(source: Source, name: &str) -> Result<Self> {
        let video = Self { name: name.into(), source, digest: [0; 32] };
        match video.source.length() {
            0 => return Err(video.refuse("is empty")),
            1..=MAX_BYTES => {}
            length => {
                let [length, limit] = [length, MAX_BYTES].map(describe_bytes);
                return Err(video.refuse(format!("has {length}; the limit is {limit}")));
            }
        }
        let mut hasher = blake3::Hasher::new();
        hasher
            .update_reader(video.reader())
            .map_err(|error| Error::reading(name.as_ref(), error))?;
        Ok(Self { digest: hasher.finalize().into(), ..video })
    }

    pub(super) fn reader(&self) -> impl Read + Send + use<> {
        self.source.reader()
    }

    /// An error about this video. `complaint` follows its name.
    pub(super) fn refuse(&self, complaint: impl Display) -> Error {
        Error::input(format!("{} {complaint}", self.name))
    }
}

impl PartialEq for Video {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl fmt::Debug for Video {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Video({:?})", self.name)
    }
}
