//! The cache's folder: listing, reading, writing and evicting its files.
//!
//! Processes share the folder with no lock. A file appears whole, its name says what it holds, and
//! a process that finds a file missing does without it.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use super::file;
use super::listing::{ENTRY, Group, Listing, Names, Stamp};
use super::space::Space;
use crate::backend::ffi;
use crate::{Error, Result};

pub(super) const STATE: &str = ".mlxcel-state";
const PARTIAL: &str = ".mlxcel-partial";
/// A name starts with this many hexadecimal digits.
const DIGITS: usize = 2 * blake3::OUT_LEN;
const BUFFER_BYTES: usize = 1 << 20;

/// Limits on the folder, since a process lists it at startup and keeps its model's entries in
/// memory.
const MAX_FILES: usize = 1 << 14;
const MAX_ENTRIES: usize = 1 << 10;
pub(super) const MAX_ENTRY_BYTES: u64 = 64 << 20;
/// A partial file that is this old was left by a process that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub(super) struct Folder {
    pub path: PathBuf,
    /// The most bytes that the cache's files may take together.
    pub limit: u64,
    /// Measures the disk. Tests replace it to simulate a small one.
    pub measure: fn(&Path) -> Space,
    listing: Mutex<Listing>,
}

impl Folder {
    /// Refuses only a path that can never be a folder, as a disk may be full or read-only for a
    /// while.
    pub fn open(path: &Path, limit: u64) -> Result<Self> {
        use ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let refusal = |error: io::Error| {
            let reason = match error.kind() {
                ErrorKind::AlreadyExists => "it is not a folder".into(),
                _ => error.to_string(),
            };
            Error::input(format!("cannot keep the prefix cache in `{}`: {reason}", path.display()))
        };
        let path = std::path::absolute(path).map_err(refusal)?;
        let folder = Self { path, limit, measure: Space::of, listing: Mutex::default() };
        match folder.create().map_err(|error| (error.kind(), error)) {
            // A folder that is not empty may have other uses, so it keeps its permissions.
            Ok(()) => _ = folder.make_private_if_empty(),
            Err((PermissionDenied | QuotaExceeded | ReadOnlyFilesystem | StorageFull, _)) => {}
            Err((_, error)) => return Err(refusal(error)),
        }
        Ok(folder)
    }

    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    fn make_private_if_empty(&self) -> io::Result<()> {
        if fs::read_dir(&self.path)?.next().is_some() {
            return Ok(());
        }
        let mode = fs::metadata(&self.path)?.permissions().mode();
        fs::set_permissions(&self.path, Permissions::from_mode(mode & 0o700))
    }

    pub fn listing(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lists the folder again if that is due, to see what other processes have done.
    pub fn catch_up(&self) {
        if self.listing().is_due(self.limit) {
            self.list();
        }
    }

    /// Lists the cache's files, and returns their names. A folder that cannot be read has none.
    pub fn list(&self) -> Names {
        let mut listing = self.listing();
        let started = Instant::now();
        let is_open = self.is_open_to_others();
        let mut names = Names::new();
        for file in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let Some(name) = file.file_name().into_string().ok().filter(|name| is_our_name(name))
            else {
                continue;
            };
            let is_partial = name.ends_with(PARTIAL);
            if is_partial || is_open || listing.get(&name).is_none() {
                let Some(stamp) =
                    file.metadata().ok().and_then(|metadata| stamp(&metadata, is_open))
                else {
                    continue;
                };
                if is_partial && stamp.used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
                    _ = fs::remove_file(file.path());
                    continue;
                }
                listing.set(&name, Some(stamp));
            }
            names.insert(name);
        }
        let gone = Vec::from_iter(listing.names().filter(|name| !names.contains(*name)).cloned());
        gone.iter().for_each(|name| listing.set(name, None));
        listing.note_listing(started.elapsed());
        names
    }

    /// Refreshes one file's stamp from the disk. `None` if the file is gone or cannot be trusted.
    pub fn stat(&self, name: &str) -> Option<Stamp> {
        let metadata = fs::symlink_metadata(self.path.join(name)).ok();
        let stamp = metadata.and_then(|metadata| {
            stamp(&metadata, !is_private(&metadata) && self.is_open_to_others())
        });
        self.listing().set(name, stamp);
        stamp
    }

    /// Opens a file that should have `bytes` bytes, and streams it to `parse` with [`file::read`].
    pub fn read<T>(
        &self,
        name: &str,
        bytes: u64,
        parse: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> io::Result<T> {
        let file = File::open(self.path.join(name))?;
        let metadata = file.metadata()?;
        if !is_private(&metadata) && self.is_open_to_others() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        if metadata.len() != bytes {
            return Err(file::damaged("it has the wrong size"));
        }
        let buffer_bytes = BUFFER_BYTES.min(bytes as usize);
        file::read(BufReader::with_capacity(buffer_bytes, file), bytes, name, parse)
    }

    /// Writes a file under a temporary name, and renames it. No `fsync` is needed: a file that a
    /// power cut leaves incomplete fails its checksum.
    pub fn write(&self, name: &str, payload: &[&[u8]]) -> io::Result<()> {
        let mut partial = tempfile::Builder::new()
            .prefix(&name[..DIGITS])
            .suffix(PARTIAL)
            .permissions(Permissions::from_mode(0o600))
            .tempfile_in(&self.path)?;
        let bytes = payload.iter().map(|piece| piece.len() as u64).sum::<u64>() + file::OVERHEAD;
        let buffer_bytes = BUFFER_BYTES.min(bytes as usize);
        let mut out = BufWriter::with_capacity(buffer_bytes, partial.as_file_mut());
        file::write(&mut out, name, payload)?;
        out.flush()?;
        drop(out);
        let partial_name = partial.path().file_name().unwrap_or_default().to_owned();
        partial.persist(self.path.join(name))?;
        let mut listing = self.listing();
        listing.set(&partial_name.to_string_lossy(), None);
        listing.set(name, Some(Stamp { used: SystemTime::now(), bytes }));
        listing.note_write(bytes);
        Ok(())
    }

    pub fn remove(&self, name: &str) {
        _ = fs::remove_file(self.path.join(name));
        self.listing().set(name, None);
    }

    /// Removes the cache's files whose names begin with `start`. Fails with the first that cannot
    /// be removed.
    pub fn remove_all(&self, start: &str) -> Result<()> {
        let mut outcome = Ok(());
        for name in self.list().iter().filter(|name| name.starts_with(start)) {
            let path = self.path.join(name);
            // A partial file belongs to another process, or to a later request.
            if !name.ends_with(PARTIAL)
                && let Err(error) = fs::remove_file(&path)
                && error.kind() != ErrorKind::NotFound
            {
                let message = format!("cannot remove {}: {error}", path.display());
                outcome = outcome.and(Err(Error::new(crate::ErrorKind::Io, message)));
            }
        }
        self.list();
        outcome
    }

    /// Handles a file that could not be read. A damaged one is removed, so that it is written
    /// again.
    pub fn discard(&self, name: &str, error: &io::Error) {
        if error.kind() == ErrorKind::InvalidData {
            tracing::warn!("not using {}: {error}", self.path.join(name).display());
            _ = fs::remove_file(self.path.join(name));
        }
        self.stat(name);
    }

    /// Marks files as used. The later a file comes in `names`, the sooner it is evicted.
    pub fn touch<'a>(&self, names: impl IntoIterator<Item = &'a str>) {
        let now = SystemTime::now();
        for (place, name) in (0..).zip(names) {
            let used = now - Duration::from_nanos(100 * place);
            _ = File::open(self.path.join(name)).and_then(|file| file.set_modified(used));
            let mut listing = self.listing();
            let stamp = listing.get(name).map(|stamp| Stamp { used, ..stamp });
            listing.set(name, stamp);
        }
    }

    pub fn space(&self) -> Space {
        (self.measure)(&self.path)
    }

    /// Evicts the least recently used files, except `kept`, until `bytes` more would fit within the
    /// limit and `shortfall` bytes of the disk have been freed.
    pub fn make_room(&self, bytes: u64, mut shortfall: u64, kept: &Names) {
        let space = self.space();
        while let Some((used, name)) = self.next_to_evict(bytes, shortfall > 0, kept) {
            // Another process may have used the file since it was listed.
            if let Some(stamp) = self.stat(&name).filter(|stamp| stamp.used <= used) {
                self.remove(&name);
                shortfall = shortfall.saturating_sub(space.taken_by([stamp.bytes]));
            }
        }
    }

    /// Evicts files until the folder is within its limits, counting what other processes have
    /// written.
    pub fn enforce_limits(&self) {
        self.list();
        self.make_room(0, self.space().shortfall([]), &Names::new());
    }

    fn next_to_evict(
        &self,
        bytes: u64,
        is_short: bool,
        kept: &Names,
    ) -> Option<(SystemTime, String)> {
        let listing = self.listing();
        let Listing { entries, others, .. } = &*listing;
        let oldest =
            |group: &Group| group.by_age.iter().find(|(_, name)| !kept.contains(name)).cloned();
        if is_short
            || listing.bytes().saturating_add(bytes) > self.limit
            || listing.len() > MAX_FILES
        {
            return oldest(entries).into_iter().chain(oldest(others)).min();
        }
        let has_too_many = entries.by_age.len() > MAX_ENTRIES || entries.bytes > MAX_ENTRY_BYTES;
        has_too_many.then(|| oldest(entries)).flatten()
    }

    fn is_open_to_others(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|folder| folder.mode() & 0o022 != 0)
    }
}

/// `None` if `file` is not a plain file, or if another user could have written it in a folder that
/// `is_open` to others.
fn stamp(file: &Metadata, is_open: bool) -> Option<Stamp> {
    let used = file.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    (file.is_file() && (!is_open || is_private(file))).then_some(Stamp { used, bytes: file.len() })
}

fn is_private(file: &Metadata) -> bool {
    file.mode() & 0o077 == 0 && file.uid() == ffi::user_id()
}

fn is_our_name(name: &str) -> bool {
    name.split_at_checked(DIGITS).is_some_and(|(digits, rest)| {
        digits.bytes().all(|digit| digit.is_ascii_hexdigit())
            && (rest == ENTRY || rest == STATE || rest.ends_with(PARTIAL))
    })
}
