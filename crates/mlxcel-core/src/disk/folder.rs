//! The folder: which of its files are ours, and how they come and go.
//!
//! Processes share it with no lock. A file appears whole, its name says what it holds, and whoever
//! finds one missing does without it.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::file;
use crate::{Error, Result};

pub(super) const ENTRY: &str = ".mlxcel-entry";
pub(super) const STATE: &str = ".mlxcel-state";
const PARTIAL: &str = ".mlxcel-partial";
/// A name starts with this many hexadecimal digits.
const DIGITS: usize = 2 * blake3::OUT_LEN;

/// Every lookup lists the folder, and the first reads every entry.
const MAX_FILES: usize = 1 << 14;
const MAX_ENTRIES: usize = 1 << 10;
/// A partial file that is this old was left by a process that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub(super) type Names = HashSet<String>;

pub(super) struct Folder {
    pub path: PathBuf,
    /// The most bytes that our files may have together.
    pub limit: u64,
}

impl Folder {
    /// Refuses only a path that can never be a folder. A disk may be full or read-only for a while.
    pub fn open(path: &Path, limit: u64) -> Result<Self> {
        use ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let refusal = |error: io::Error| {
            let reason = match error.kind() {
                ErrorKind::AlreadyExists => "it is not a folder".into(),
                _ => error.to_string(),
            };
            Error::input(format!("cannot keep the prefix cache in `{}`: {reason}", path.display()))
        };
        let folder = Self { path: std::path::absolute(path).map_err(refusal)?, limit };
        match folder.create().map_err(|error| (error.kind(), error)) {
            // A folder that holds anything may have other uses, and keeps its permissions.
            Ok(()) => _ = folder.close_if_empty(),
            Err((PermissionDenied | QuotaExceeded | ReadOnlyFilesystem | StorageFull, _)) => {}
            Err((_, error)) => return Err(refusal(error)),
        }
        Ok(folder)
    }

    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    fn close_if_empty(&self) -> io::Result<()> {
        if fs::read_dir(&self.path)?.next().is_some() {
            return Ok(());
        }
        let mode = fs::metadata(&self.path)?.permissions().mode();
        fs::set_permissions(&self.path, Permissions::from_mode(mode & 0o700))
    }

    /// The names of our files. A folder that cannot be read has none.
    pub fn list(&self) -> Names {
        let mode = |metadata: fs::Metadata| metadata.permissions().mode();
        let others_can_write = fs::metadata(&self.path).is_ok_and(|own| mode(own) & 0o022 != 0);
        let mut names = Names::new();
        for file in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            // A file of another user's is either open to others, or cannot be read.
            let is_private = || file.metadata().is_ok_and(|own| mode(own) & 0o077 == 0);
            if let Ok(name) = file.file_name().into_string()
                && is_our_name(&name)
                && file.file_type().is_ok_and(|kind| kind.is_file())
                && (!others_can_write || is_private())
            {
                names.insert(name);
            }
        }
        names
    }

    pub fn size(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.path.join(name))?.len())
    }

    /// The payload of a file, of which at most `most` bytes are read into `buffer`.
    pub fn read<'a>(&self, name: &str, most: u64, buffer: &'a mut Vec<u8>) -> io::Result<&'a [u8]> {
        buffer.clear();
        File::open(self.path.join(name))?.take(most).read_to_end(buffer)?;
        file::payload(buffer, name)
    }

    /// There is no sync: what a power cut leaves half written fails its checksum.
    pub fn write(&self, name: &str, payload: &[&[u8]]) -> io::Result<()> {
        let mut partial = tempfile::Builder::new()
            .prefix(&name[..DIGITS])
            .suffix(PARTIAL)
            .permissions(Permissions::from_mode(0o600))
            .tempfile_in(&self.path)?;
        let mut out = BufWriter::with_capacity(1 << 20, partial.as_file_mut());
        file::write(&mut out, name, payload)?;
        out.flush()?;
        drop(out);
        partial.persist(self.path.join(name))?;
        Ok(())
    }

    pub fn remove(&self, name: &str) {
        _ = fs::remove_file(self.path.join(name));
    }

    /// Removes our files whose names start with `start`, and reports the first that stays.
    pub fn remove_all(&self, start: &str) -> Result<()> {
        let mut outcome = Ok(());
        for name in self.list().iter().filter(|name| name.starts_with(start)) {
            let path = self.path.join(name);
            // A partial file is another writer's, or one of a later request.
            if !name.ends_with(PARTIAL)
                && let Err(error) = fs::remove_file(&path)
                && error.kind() != ErrorKind::NotFound
            {
                let message = format!("cannot remove {}: {error}", path.display());
                outcome = outcome.and(Err(Error::new(crate::ErrorKind::Io, message)));
            }
        }
        outcome
    }

    /// Removes a file that could not be read, if it is damaged, so that it is written again.
    pub fn discard(&self, name: &str, error: &io::Error) {
        if error.kind() == ErrorKind::InvalidData {
            tracing::warn!("not using {}: {error}", self.path.join(name).display());
            self.remove(name);
        }
    }

    /// Marks files as used. The later a file comes in `names`, the sooner it is evicted.
    pub fn touch<'a>(&self, names: impl IntoIterator<Item = &'a str>) {
        let now = SystemTime::now();
        for (place, name) in (0..).zip(names) {
            let time = now - Duration::from_nanos(100 * place);
            _ = File::open(self.path.join(name)).and_then(|file| file.set_modified(time));
        }
    }

    /// Removes the least recently used files, other than `kept`, until `bytes` more would fit.
    pub fn make_room(&self, bytes: u64, kept: &Names) {
        let mut files = Vec::new();
        for name in self.list() {
            let Ok(metadata) = fs::metadata(self.path.join(&name)) else { continue };
            let used = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            if name.ends_with(PARTIAL) && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
                self.remove(&name);
            } else {
                files.push((used, metadata.len(), name));
            }
        }
        files.sort_unstable();
        let mut total = files.iter().map(|(_, size, _)| *size).fold(bytes, u64::saturating_add);
        let mut count = files.len();
        let mut entries = files.iter().filter(|(.., name)| name.ends_with(ENTRY)).count();
        for (_, size, name) in files.iter().filter(|(.., name)| !kept.contains(name)) {
            let is_entry = name.ends_with(ENTRY);
            if total > self.limit || count > MAX_FILES || (is_entry && entries > MAX_ENTRIES) {
                self.remove(name);
                total = total.saturating_sub(*size);
                count -= 1;
                entries -= usize::from(is_entry);
            }
        }
    }
}

fn is_our_name(name: &str) -> bool {
    name.split_at_checked(DIGITS).is_some_and(|(digits, rest)| {
        digits.bytes().all(|digit| digit.is_ascii_hexdigit())
            && (rest == ENTRY || rest == STATE || rest.ends_with(PARTIAL))
    })
}
