//! A recording's bytes, which any number of decoders can read at once.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use symphonia::core::io::MediaSource;

/// The content of a file with sound or video. Clones share it.
#[derive(Clone, PartialEq)]
pub enum Source {
    /// In memory.
    Bytes(Arc<[u8]>),
    /// On the disk.
    File(FileCursor),
}

impl Source {
    /// Takes a file that can seek.
    pub fn of_file(file: File) -> io::Result<Self> {
        Ok(Self::File(FileCursor { length: file.metadata()?.len(), file: file.into(), at: 0 }))
    }

    /// The number of bytes.
    pub fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(file) => file.length,
        }
    }

    /// A reader from the start, with a position of its own.
    pub fn reader(&self) -> Box<dyn MediaSource> {
        match self {
            Self::Bytes(bytes) => Box::new(Cursor::new(bytes.clone())),
            Self::File(file) => Box::new(file.clone()),
        }
    }
}

/// Reads at a position of its own, since the clones of a file share theirs.
#[derive(Clone)]
pub struct FileCursor {
    file: Arc<File>,
    length: u64,
    at: u64,
}

impl PartialEq for FileCursor {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
    }
}

impl Read for FileCursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.at >= self.length {
            return Ok(0);
        }
        let count = self.file.read_at(buffer, self.at)?;
        self.at += count as u64;
        Ok(count)
    }
}

impl Seek for FileCursor {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let at = match target {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.at.checked_add_signed(offset),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}

impl MediaSource for FileCursor {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.length)
    }
}
