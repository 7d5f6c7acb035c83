//! One repository's folder in the cache, laid out and locked as `huggingface_hub` does it.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use mlxcel_base::{Error, Result};
use walkdir::WalkDir;

use crate::environment;
use crate::name::is_commit;

pub(crate) const MODEL_PREFIX: &str = "models--";
/// Tells backup tools to leave a folder out.
const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

#[derive(Clone)]
pub(crate) struct Repository {
    cache: PathBuf,
    folder_name: String,
}

impl Repository {
    pub fn new(id: &str) -> Self {
        let folder_name = format!("{MODEL_PREFIX}{}", id.replace('/', "--"));
        Self { cache: environment::cache_folder(), folder_name }
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.join(&self.folder_name)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder().join("blobs").join(etag)
    }

    pub fn partial(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    /// The commit that the cache has recorded for `revision`.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.folder().join("refs").join(revision)).ok()?;
        is_commit(commit.trim()).then(|| commit.trim().into())
    }

    /// The cached commits that no branch or tag points to, the most recently changed first.
    pub fn unnamed_commits(&self) -> Vec<String> {
        let references = WalkDir::new(self.folder().join("refs")).into_iter().flatten();
        let named: Vec<String> =
            references.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
        let mut commits = self.commits();
        commits.retain(|commit| !named.contains(commit));
        commits
    }

    /// Every commit that has a snapshot, the most recently changed first.
    pub fn commits(&self) -> Vec<String> {
        let snapshots =
            fs::read_dir(self.folder().join("snapshots")).into_iter().flatten().flatten();
        let mut commits: Vec<String> =
            snapshots.filter_map(|folder| folder.file_name().into_string().ok()).collect();
        commits.retain(|commit| is_commit(commit));
        commits.sort_by_key(|commit| {
            Reverse(self.snapshot(commit).metadata().and_then(|folder| folder.modified()).ok())
        });
        commits
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        let reference = self.folder().join("refs").join(revision);
        // The file is staged outside `refs`, where Python would take a leftover for a revision.
        let staged = self.folder().join(format!(".ref-{:x}", fastrand::u64(..)));
        create_parent(&reference)?;
        fs::write(&staged, commit)?;
        fs::rename(staged, reference)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    /// Whether whatever downloaded `commit` noted the files that it asked for in vain.
    pub fn records_absences(&self, commit: &str) -> bool {
        self.absence_marker(commit, "").is_dir()
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        let marker = self.absence_marker(commit, file);
        create_parent(&marker)?;
        fs::write(marker, "")
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder().join(".no_exist").join(commit).join(file)
    }

    pub fn create(&self) -> Result<()> {
        let locks = self.cache.join(".locks").join(&self.folder_name);
        for folder in [self.folder().join("snapshots"), self.folder().join("blobs"), locks] {
            fs::create_dir_all(&folder).map_err(|error| Error::writing(&folder, error))?;
        }
        let tag = self.cache.join("CACHEDIR.TAG");
        if !tag.exists() {
            _ = fs::write(tag, CACHE_TAG);
        }
        Ok(())
    }

    /// The bytes that have yet to arrive of a blob of `size`.
    pub fn missing_bytes(&self, etag: &str, size: u64) -> u64 {
        let held = self.blob(etag).metadata().or_else(|_| self.partial(etag).metadata());
        size.saturating_sub(held.map_or(0, |file| file.len()))
    }

    /// The room on the cache's disk. `None` if its file system does not say.
    pub fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::statvfs(self.folder().join("blobs")).ok()?;
        (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Locks a blob for writing, until the returned file is dropped. `None` while another process
    /// holds the lock.
    pub fn try_lock(&self, etag: &str) -> Result<Option<File>> {
        let path = self.cache.join(".locks").join(&self.folder_name).join(format!("{etag}.lock"));
        try_lock(&path).map_err(|error| Error::writing(&path, error))
    }

    /// Links `file` in a commit's snapshot to its blob.
    pub fn publish(&self, etag: &str, commit: &str, file: &str) -> Result<()> {
        let pointer = self.snapshot(commit).join(file);
        let link = || {
            create_parent(&pointer)?;
            if pointer.is_symlink() {
                fs::remove_file(&pointer)?;
            }
            let up = "../".repeat(1 + Path::new(file).components().count());
            symlink(format!("{up}blobs/{etag}"), &pointer)
        };
        link().map_err(|error| Error::writing(&pointer, error))
    }
}

pub(crate) fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().append(true).create(true).open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        // Some network drives have no locks. Hashes still keep bad files out.
        Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => {}
        Err(TryLockError::Error(error)) => return Err(error),
    }
    // Python may delete a lock file as it unlocks it, and a lock on a deleted file keeps nobody
    // out.
    let is_deleted = file.metadata()?.nlink() == 0;
    Ok((!is_deleted).then_some(file))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
