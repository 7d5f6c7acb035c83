//! The frame around the payload of every file: a signature, a version and a checksum.

use std::io::{self, Read, Take, Write};

use blake3::Hasher;
use serde::Serialize;

/// The format's version. Raise it with any change that an earlier release would misread.
pub(super) const VERSION: u32 = 1;
const SIGNATURE: &[u8; 8] = b"MLXCELPC";
/// The bytes of a file besides its payload.
pub(super) const OVERHEAD: u64 = (SIGNATURE.len() + size_of::<u32>() + blake3::OUT_LEN) as u64;

/// Writes a framed `payload`. The checksum covers `name` too, so that no file can pass for another.
pub(super) fn write(out: &mut impl Write, name: &str, payload: &[&[u8]]) -> io::Result<()> {
    let mut hasher = hasher_for(name);
    out.write_all(SIGNATURE)?;
    out.write_all(&VERSION.to_le_bytes())?;
    for piece in payload {
        hasher.update(piece);
        out.write_all(piece)?;
    }
    out.write_all(hasher.finalize().as_bytes())
}

/// Streams the payload of a file of `bytes` bytes to `parse`, since a file can be as large as a
/// sequence's state. Returns the result of `parse` only if the whole file is intact.
pub(super) fn read<T>(
    mut file: impl Read,
    bytes: u64,
    name: &str,
    parse: impl FnOnce(&mut dyn Read) -> io::Result<T>,
) -> io::Result<T> {
    let length = bytes.checked_sub(OVERHEAD).ok_or_else(|| damaged("it is cut short"))?;
    if next(&mut file)? != *SIGNATURE {
        return Err(damaged("it lacks the signature"));
    }
    if u32::from_le_bytes(next(&mut file)?) != VERSION {
        return Err(damaged("it has another version of the format"));
    }
    let mut payload = Payload { rest: file.take(length), hasher: hasher_for(name) };
    let parsed = parse(&mut payload)?;
    io::copy(&mut payload, &mut io::sink())?;
    if payload.hasher.finalize() != blake3::Hash::from_bytes(next(payload.rest.get_mut())?) {
        return Err(damaged("its checksum is wrong"));
    }
    Ok(parsed)
}

pub(super) fn damaged(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

/// Hashes the payload as it is read.
struct Payload<R> {
    rest: Take<R>,
    hasher: Hasher,
}

impl<R: Read> Read for Payload<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.rest.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

fn next<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}

fn hasher_for(name: &str) -> Hasher {
    let mut hasher = Hasher::new();
    hasher.update(name.as_bytes());
    hasher
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("an entry holds no map, and so is always JSON")
}
