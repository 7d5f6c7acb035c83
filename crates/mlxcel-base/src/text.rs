//! Text files in UTF-8 or UTF-16, which is what Windows' editors and PowerShell may save.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result};

/// Decodes UTF-8 or UTF-16 and drops a byte-order mark. `None` if `bytes` is neither.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let (encoding, mark_length) =
        Encoding::for_bom(bytes).unwrap_or_else(|| (guess_encoding(bytes), 0));
    let text =
        encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_length..])?;
    Some(text.into_owned())
}

/// Decodes a stream of UTF-16 and drops a byte-order mark. Any other bytes pass unchecked.
pub fn decode_stream(mut source: impl BufRead) -> io::Result<impl BufRead> {
    let start = source.fill_buf()?;
    let guess = guess_encoding(&start[..start.len() & !1]);
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding((guess != UTF_8).then_some(guess)).bom_override(true).utf8_passthru(true);
    Ok(BufReader::new(decoder.strip_bom(true).build(source)))
}

/// Without a byte-order mark, UTF-16 gives itself away by the zero byte in each space and Latin letter.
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
