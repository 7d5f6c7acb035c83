//! A `~` where no shell has expanded it.

use std::path::{Path, PathBuf};

/// The path that `text` means, if it starts from the home folder.
pub fn in_home(text: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(Path::new(text).strip_prefix("~").ok()?))
}
