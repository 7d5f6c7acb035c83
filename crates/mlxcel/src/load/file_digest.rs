//! The digest of a file's whole content.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::num::NonZeroUsize;
use std::path::Path;
use std::{panic, thread};

use blake3::Hasher;
use mlxcel_core::{Digest, Error, Result};

/// Pieces are hashed in parallel, since one core is slower than a disk.
const PIECE_BYTES: u64 = 32 << 20;

pub(crate) fn file_digest(path: &Path) -> Result<Digest> {
    digest(path).map_err(|error| Error::reading(path, error))
}

fn digest(path: &Path) -> io::Result<Digest> {
    let starts = Vec::from_iter((0..path.metadata()?.len()).step_by(PIECE_BYTES as usize));
    let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut whole = Hasher::new();
    thread::scope(|scope| {
        let spawn =
            |starts| thread::Builder::new().spawn_scoped(scope, move || pieces(path, starts));
        let shares = starts.chunks(starts.len().div_ceil(threads).max(1));
        for share in shares.map(spawn).collect::<io::Result<Vec<_>>>()? {
            whole.update(
                share.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?.as_flattened(),
            );
        }
        Ok(whole.finalize().into())
    })
}

fn pieces(path: &Path, starts: &[u64]) -> io::Result<Vec<Digest>> {
    let mut file = File::open(path)?;
    let piece = |&start: &u64| {
        file.seek(SeekFrom::Start(start))?;
        Ok(Hasher::new().update_reader((&file).take(PIECE_BYTES))?.finalize().into())
    };
    starts.iter().map(piece).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn every_byte_counts_in_every_piece() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut digests = HashSet::from([file_digest(file.path()).unwrap()]);
        file.as_file().set_len(2 * PIECE_BYTES + 1).unwrap();
        for place in [0, 5000, PIECE_BYTES - 1, PIECE_BYTES, 2 * PIECE_BYTES] {
            file.as_file().write_all_at(&[1], place).unwrap();
            assert!(digests.insert(file_digest(file.path()).unwrap()), "{place}");
        }
    }
}
