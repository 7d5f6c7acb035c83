//! SentencePiece's `tokenizer.model`, for the byte-pair kind that Llama 2, Mistral and Gemma have.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use mlxcel_base::{Error, Result};
use prost::Message;
use serde_json::{Map, Value, json};

const BYTE_PAIRS: i32 = 2;
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The fields of the file that bear on tokenizing.
#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    kind: i32,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(string, optional, tag = "45", default = "<unk>")]
    unknown: Option<String>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    drops_extra_spaces: Option<bool>,
}

/// The equivalent `tokenizer.json`, or `None` if the file is not a plain byte-pair model. With
/// `is_legacy`, a space is added after each special token as well as at the start.
pub(super) fn describe(path: &Path, is_legacy: bool) -> Result<Option<Value>> {
    let bytes = fs::read(path).map_err(|error| Error::reading(path, error))?;
    let Ok(File { pieces, trainer, normalizer }) = File::decode(&bytes[..]) else {
        return Ok(None);
    };
    if trainer.kind != BYTE_PAIRS
        || !normalizer.character_map.is_empty()
        || normalizer.drops_extra_spaces()
    {
        return Ok(None);
    }
    let numbered = || pieces.iter().enumerate();
    let vocab: Map<_, _> = numbered().map(|(id, piece)| (piece.text.clone(), id.into())).collect();
    let added = numbered().filter(|(_, piece)| [CONTROL, USER_DEFINED].contains(&piece.kind()));
    let added = added.map(|(id, piece)| {
        json!({"id": id, "content": piece.text, "special": piece.kind() == CONTROL,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let adds_space = normalizer.adds_space();
    let (spaces, decoder) = space_handling(adds_space, is_legacy);
    // SentencePiece adds its space even before a leading space. `Metaspace` does not, so a
    // normaliser doubles that space.
    let doubled = json!({"type": "Replace", "pattern": {"Regex": r"\A[ ▁]"}, "content": "  "});
    Ok(Some(json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": merges(&pieces), "fuse_unk": true,
            "unk_token": trainer.unknown(), "byte_fallback": trainer.byte_fallback},
        "added_tokens": Vec::from_iter(added),
        "normalizer": (adds_space && is_legacy).then_some(doubled),
        "pre_tokenizer": spaces, "decoder": decoder,
    })))
}

/// The pre-tokenizer and the decoder that write a space as `▁`.
pub(super) fn space_handling(adds_space: bool, is_legacy: bool) -> (Value, Value) {
    let scheme = match (adds_space, is_legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": u8::from(adds_space), "stop": 0},
    ]);
    (
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}),
        json!({"type": "Sequence", "decoders": decoders}),
    )
}

/// Every way to make a piece of two others, the piece with the best score first.
fn merges(pieces: &[Piece]) -> Vec<(&str, &str)> {
    let mut normal: Vec<&Piece> = pieces.iter().filter(|piece| piece.kind() == NORMAL).collect();
    normal.sort_by(|a, b| b.score.total_cmp(&a.score));
    let known: HashSet<&str> = normal.iter().map(|piece| piece.text.as_str()).collect();
    let halves = normal.iter().flat_map(|piece| {
        piece.text.char_indices().skip(1).map(|(middle, _)| piece.text.split_at(middle))
    });
    halves.filter(|(left, right)| known.contains(left) && known.contains(right)).collect()
}
