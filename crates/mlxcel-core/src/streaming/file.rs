//! A checkpoint's file that is read while its model runs, and must stay as it was.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use mlx_rs::Dtype;

use crate::{Error, Result};

pub(crate) struct WeightFile {
    path: PathBuf,
    /// The file as it was when its header was read.
    original: Metadata,
    /// Opened only if something stays in the file, since a process may have few files open.
    handle: OnceLock<File>,
}

impl WeightFile {
    pub fn new(path: &Path, original: Metadata) -> Arc<Self> {
        Arc::new(Self { path: path.into(), original, handle: OnceLock::new() })
    }

    /// Opens the file for good. From then on it can be read even if it is deleted or replaced.
    pub(super) fn hold(&self) -> Result<&File> {
        if let Some(file) = self.handle.get() {
            return Ok(file);
        }
        let file = File::open(&self.path).map_err(|error| Error::reading(&self.path, error))?;
        self.check(&file)?;
        Ok(self.handle.get_or_init(|| file))
    }

    fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let file = self.hold()?;
        let outcome = file.read_exact_at(out, start);
        // A write marks the file before it changes any byte, so looking afterwards misses none.
        self.check(file)?;
        outcome.map_err(|error| self.unreadable(error))
    }

    fn check(&self, file: &File) -> Result<()> {
        let (then, now) =
            (&self.original, &file.metadata().map_err(|error| self.unreadable(error))?);
        let content = |file: &Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        let status = |file: &Metadata| (file.ctime(), file.ctime_nsec());
        // A writer can set the time of modification back, but not that of the status. That time
        // also moves when a name is added or removed, which changes no byte.
        if content(now) == content(then)
            && (status(now) == status(then) || now.nlink() != then.nlink())
        {
            return Ok(());
        }
        Err(Error::model(format!(
            "{} has changed since the model was loaded, and weights are still read from it; load \
             the model again",
            self.path.display()
        )))
    }

    fn unreadable(&self, error: io::Error) -> Error {
        Error::reading(&self.path, error)
    }
}

/// The bytes of one tensor.
#[derive(Clone)]
pub(crate) struct Extent {
    pub file: Arc<WeightFile>,
    pub start: u64,
    pub bytes: u64,
    pub dtype: Dtype,
}

impl Extent {
    /// Fills `out` from `offset` within the tensor.
    pub(super) fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        assert!((offset + out.len()) as u64 <= self.bytes, "a read stays within its tensor");
        self.file.read(self.start + offset as u64, out)
    }
}
