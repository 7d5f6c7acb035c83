//! The folders that a request may name: those below one root, with every link resolved.
//!
//! A refusal is the same whether or not something exists outside the root.

use std::collections::{BTreeMap, HashSet};
use std::path::{self, Component, Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use axum::http::StatusCode;

use crate::error::{ApiError, Result};

/// The folder of `--allow-updates-from`.
#[derive(Clone)]
pub struct UpdateRoot(PathBuf);

/// A folder below the root, as it was when it was checked.
pub(crate) struct CheckedFolder {
    root: UpdateRoot,
    path: PathBuf,
    stamps: Stamps,
}

/// The size and the time of each file that a loader would read.
type Stamps = BTreeMap<PathBuf, (u64, Option<SystemTime>)>;

impl UpdateRoot {
    /// Fails unless `folder` can be read.
    pub fn new(folder: &Path) -> io::Result<Self> {
        folder.read_dir()?;
        folder.canonicalize().map(Self)
    }

    /// Checks the folder that a request `named`. A relative path starts at the working folder. This blocks.
    pub(crate) fn open(&self, named: &Path) -> Result<CheckedFolder> {
        let named = without_parents(&path::absolute(named).map_err(|_| outside("the path"))?);
        // A broken link counts as existing, so it is refused like a link that leads outside the root.
        let existing = named.ancestors().find(|path| path.symlink_metadata().is_ok());
        let path = existing.and_then(|path| self.resolve(path));
        let path = path.ok_or_else(|| outside("the path"))?;
        if existing != Some(&named) {
            let message = format!("{} is missing", named.display());
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        }
        if !path.is_dir() {
            return Err(bad(format!("{} is a file; name its folder", named.display())));
        }
        Ok(CheckedFolder { stamps: self.scan(&path)?, root: self.clone(), path })
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok().filter(|path| path.starts_with(&self.0))
    }

    /// Checks everything in `top` and below, since an index may name a shard at any depth.
    fn scan(&self, top: &Path) -> Result<Stamps> {
        let mut stamps = Stamps::new();
        let mut seen = HashSet::from([top.to_owned()]);
        let mut folders = vec![top.to_owned()];
        while let Some(folder) = folders.pop() {
            let unreadable = |error| bad(format!("cannot read {}: {error}", folder.display()));
            for entry in fs::read_dir(&folder).map_err(unreadable)? {
                let path = entry.map_err(unreadable)?.path();
                let target = self.resolve(&path).ok_or_else(|| outside(path.display()))?;
                let file = fs::metadata(&target).map_err(unreadable)?;
                if file.is_dir() {
                    folders.extend(seen.insert(target.clone()).then_some(target));
                } else if !file.is_file() {
                    // Reading a pipe might never end.
                    return Err(bad(format!("{} is not a plain file", path.display())));
                } else if path
                    .extension()
                    .is_some_and(|end| end == "safetensors" || end == "json" || end == "jinja")
                {
                    stamps.insert(path, (file.len(), file.modified().ok()));
                }
            }
        }
        Ok(stamps)
    }
}

impl CheckedFolder {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if a file has changed since the folder was checked. Call this after loading, and before
    /// using the result or reporting its error. This blocks.
    pub fn check_unchanged(&self) -> Result<()> {
        if self.root.open(&self.path)?.stamps == self.stamps {
            return Ok(());
        }
        let message = format!("{} changed while it was read; try again", self.path.display());
        Err(ApiError::new(StatusCode::CONFLICT, message))
    }
}

/// Removes each `..` without touching the disk. The system would resolve `/somewhere/../..` only if
/// `/somewhere` exists, which would reveal that to the client.
fn without_parents(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            _ => plain.push(part),
        }
    }
    plain
}

fn outside(what: impl std::fmt::Display) -> ApiError {
    let message =
        format!("{what} does not lead to a place below the folder of --allow-updates-from");
    ApiError::new(StatusCode::FORBIDDEN, message)
}

fn bad(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, message)
}
