//! Text from a file, or from stdin for `-`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result};
use mlxcel_base::{decode_text, read_text};

pub fn read_input(path: &Path) -> Result<String> {
    if path != "-" {
        return Ok(read_text(path)?);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).context("cannot read stdin")?;
    decode_text(&bytes).context("stdin is not UTF-8 or UTF-16 text")
}

/// Whether stdin is a pipe, or a file with something in it. This reads nothing.
pub fn has_piped_input() -> bool {
    let stdin = io::stdin().as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
    stdin.is_ok_and(|stdin| stdin.file_type().is_fifo() || stdin.is_file() && stdin.len() > 0)
}
