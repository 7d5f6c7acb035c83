//! NumPy's `.npz`, in which mlx-whisper saves weights: a zip archive with an `.npy` file for each tensor.
//!
//! The archive is not compressed, so each tensor lies whole within it. MLX is shown the archive behind a
//! safetensors header that says where, and so loads these tensors as lazily as any others.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use mlx_rs::Array;
use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, ZipArchive};
use serde::Deserialize;
use serde_json::{Map, json};

use super::reader::{self, Masked};

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// NumPy's name of each type, that of safetensors, and its size. MLX writes `bf16` as two raw bytes.
const TYPES: [(&str, &str, u64); 6] = [
    ("<f4", "F32", 4),
    ("<f2", "F16", 2),
    ("<V2", "BF16", 2),
    ("<u4", "U32", 4),
    ("<i4", "I32", 4),
    ("<i8", "I64", 8),
];

#[derive(Debug, Deserialize, PartialEq)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<u32>,
}

/// The lazy tensors of the archive `file`, which has `size` bytes. An error says how it is damaged.
pub(super) fn open(
    path: &Path,
    file: File,
    size: u64,
) -> Result<HashMap<String, Array>, Box<dyn std::error::Error>> {
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(file.try_clone()?, &mut buffer)?;
    let (mut places, mut transposed) = (Map::new(), Vec::new());
    let mut entries = archive.entries(&mut buffer);
    while let Some(entry) = entries.next_entry()? {
        let name =
            String::from_utf8_lossy(entry.file_path().as_ref()).trim_end_matches(".npy").to_owned();
        if entry.compression_method() != CompressionMethod::STORE {
            return Err(
                format!("tensor {name} is compressed, which MLX's `savez` does not do").into()
            );
        }
        let invalid = || format!("tensor {name} has no valid header, or a type that is not read");
        let entry = archive.get_entry(entry.wayfinder())?;
        let (mut header, header_bytes) = read_header(&mut entry.reader()).ok_or_else(invalid)?;
        let (_, dtype, item_bytes) =
            TYPES.into_iter().find(|(descr, ..)| *descr == header.descr).ok_or_else(invalid)?;
        let (first, end) = entry.compressed_data_range();
        let start = first + header_bytes;
        let bytes = (header.shape.iter())
            .try_fold(item_bytes, |bytes, &length| bytes.checked_mul(length.into()))
            .filter(|&bytes| start.checked_add(bytes) == Some(end) && end <= size)
            .ok_or_else(|| format!("tensor {name} has not the size that its header states"))?;
        if header.fortran_order {
            header.shape.reverse();
            transposed.push(name.clone());
        }
        let offsets = [start, start + bytes];
        places
            .insert(name, json!({"dtype": dtype, "shape": header.shape, "data_offsets": offsets}));
    }
    let names = places.keys().cloned().collect();
    let masked = Masked::behind(json!(places).to_string().as_bytes(), file, size);
    let mut tensors = reader::open(path, Some(masked), names)?;
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| transposed.contains(name)) {
        *tensor = tensor.t().contiguous()?;
    }
    Ok(tensors)
}

/// The header of an `.npy` file, and the bytes before its values.
fn read_header(file: &mut impl Read) -> Option<(Header, u64)> {
    let mut start = [0; MAGIC.len() + 2];
    file.read_exact(&mut start).ok()?;
    let length = u16::from_le_bytes(start.strip_prefix(MAGIC)?.try_into().ok()?);
    let mut literal = String::new();
    file.take(length.into()).read_to_string(&mut literal).ok()?;
    // It is a Python dict, whose few values differ from JSON only in spelling.
    let spellings = [(" ", ""), ("'", "\""), (",)", ")"), (",}", "}"), ("(", "["), (")", "]")];
    let json = (spellings.into_iter().chain([("True", "true"), ("False", "false")]))
        .fold(literal, |text, (python, json)| text.replace(python, json));
    Some((serde_json::from_str(&json).ok()?, start.len() as u64 + u64::from(length)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn npy(literal: &str) -> Vec<u8> {
        [MAGIC, &(literal.len() as u16).to_le_bytes(), literal.as_bytes()].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_header_is_read_as_numpy_and_mlx_write_it_and_never_in_part(
            shape in prop::collection::vec(0..100_000_u32, 0..4),
            fortran_order: bool,
            as_mlx: bool,
            cut in 0.0..1.0,
        ) {
            let sizes = Vec::from_iter(shape.iter().map(u32::to_string)).join(", ");
            let comma = if shape.len() == 1 || as_mlx && !shape.is_empty() { ", " } else { "" };
            let order = if fortran_order { "True" } else { "False" };
            let end = if as_mlx { "}" } else { ", }" };
            let literal =
                format!("{{'descr': '<f2', 'fortran_order': {order}, 'shape': ({sizes}{comma}){end}");
            let file = npy(&format!("{literal}   \n"));
            let header = Header { descr: "<f2".into(), fortran_order, shape };
            prop_assert_eq!(read_header(&mut &file[..]), Some((header, file.len() as u64)));
            let kept = (cut * (10 + literal.len()) as f64) as usize;
            prop_assert_eq!(read_header(&mut &file[..kept]), None);
        }
    }
}
