//! What every file of the cache has around its payload: a signature, a version and a checksum.

use std::io::{self, Write};

/// Raise it with any change to the files, or to what a layer's state means.
pub(super) const VERSION: u32 = 1;
const SIGNATURE: &[u8; 8] = b"MLXCELPC";
/// What a file holds besides its payload.
pub(super) const OVERHEAD: u64 = (SIGNATURE.len() + size_of::<u32>() + blake3::OUT_LEN) as u64;

/// The checksum covers the file's `name` too, so that no file can stand in for another.
pub(super) fn write(out: &mut impl Write, name: &str, payload: &[&[u8]]) -> io::Result<()> {
    out.write_all(SIGNATURE)?;
    out.write_all(&VERSION.to_le_bytes())?;
    payload.iter().try_for_each(|piece| out.write_all(piece))?;
    out.write_all(checksum(name, payload).as_bytes())
}

pub(super) fn payload<'a>(file: &'a [u8], name: &str) -> io::Result<&'a [u8]> {
    let rest = file.strip_prefix(SIGNATURE).ok_or_else(|| damaged("it lacks the signature"))?;
    let (version, rest) = rest.split_first_chunk().ok_or_else(|| damaged("it is cut short"))?;
    if u32::from_le_bytes(*version) != VERSION {
        return Err(damaged("it has another version of the format"));
    }
    let (payload, stated) = rest.split_last_chunk().ok_or_else(|| damaged("it is cut short"))?;
    if checksum(name, &[payload]) != blake3::Hash::from_bytes(*stated) {
        return Err(damaged("its checksum is wrong"));
    }
    Ok(payload)
}

pub(super) fn damaged(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

fn checksum(name: &str, payload: &[&[u8]]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    hasher.update(name.as_bytes());
    for piece in payload {
        hasher.update(piece);
    }
    hasher.finalize()
}
