//! Text files as people save them.

use std::fs;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::{Error, Result};

/// Decodes UTF-8 or UTF-16 and drops a byte-order mark. `None` if `bytes` is neither.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let (encoding, mark_length) =
        Encoding::for_bom(bytes).unwrap_or_else(|| (guess_encoding(bytes), 0));
    let text =
        encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_length..])?;
    Some(text.into_owned())
}

/// Without a mark, UTF-16 gives itself away by the zero byte in each space and Latin letter.
fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    let zeros =
        |parity: usize| bytes.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
    match (zeros(0), zeros(1)) {
        (even, odd) if bytes.len() % 2 == 1 || even.max(odd) * 16 <= bytes.len() => UTF_8,
        (even, odd) if even > odd => UTF_16BE,
        _ => UTF_16LE,
    }
}

/// Reads a file with [`decode_text`].
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let bytes = fs::read(path).map_err(|error| Error::reading(path, error))?;
    decode_text(&bytes).ok_or_else(|| {
        Error::input(format!("{} is not UTF-8 or UTF-16 text; save it as UTF-8", path.display()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unicode_encoding_gives_the_same_text() {
        let text = "héllo 🌍\n";
        for mark in ["", "\u{feff}"] {
            let marked = format!("{mark}{text}");
            let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [marked.as_bytes(), &little, &big] {
                assert_eq!(decode_text(bytes).as_deref(), Some(text), "{bytes:?}");
            }
        }
    }

    #[test]
    fn latin_1_is_refused_rather_than_mangled() {
        assert_eq!(decode_text(b"caf\xe9"), None);
    }
}
