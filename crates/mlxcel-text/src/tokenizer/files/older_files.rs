//! Builds the equivalent of `tokenizer.json` for a folder that has only older tokenizer files.

use std::path::Path;

use mlxcel_base::{Config, Error, ErrorKind, Result, read_text};
use serde_json::{Map, Value, json};

use super::class::TokenizerClass;
use super::{sentencepiece, tiktoken};

/// How Qwen2's tokenizers cut text into words.
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) fn assemble(
    folder: &Path,
    class: TokenizerClass,
    tokenizer_config: &Config,
) -> Result<Value> {
    let has = |name: &str| folder.join(name).exists();
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": splits});
    let words = |pattern: &str| {
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        json!({"type": "Sequence", "pretokenizers": [split, bytes(false)]})
    };
    let byte_pairs = || -> Result<Value> {
        let merges = read_text(folder.join("merges.txt"))?;
        let merges =
            merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
        let vocab = Config::read(folder.join("vocab.json"))?;
        Ok(json!({"type": "BPE", "vocab": vocab.fields(), "merges": Vec::from_iter(merges)}))
    };
    let is_legacy = tokenizer_config.optional("legacy")?.unwrap_or(true);
    if has("tokenizer.model")
        && let Some(described) =
            sentencepiece::describe(&folder.join("tokenizer.model"), is_legacy)?
    {
        return Ok(described);
    }
    match class {
        TokenizerClass::Gpt2 if has("vocab.json") => Ok(
            json!({"model": byte_pairs()?, "pre_tokenizer": bytes(true), "decoder": bytes(true)}),
        ),
        TokenizerClass::Qwen2 if has("vocab.json") => Ok(json!({
            "model": byte_pairs()?, "normalizer": {"type": "NFC"}, "decoder": bytes(true),
            "pre_tokenizer": words(QWEN2_WORDS),
        })),
        TokenizerClass::Kimi if has("tiktoken.model") => Ok(json!({
            "model": tiktoken::model(&folder.join("tiktoken.model"), tokenizer_config)?,
            "pre_tokenizer": words(tiktoken::WORDS), "decoder": bytes(true),
        })),
        TokenizerClass::Bert if has("vocab.txt") => {
            let words = read_text(folder.join("vocab.txt"))?;
            let vocab: Map<_, _> = words
                .lines()
                .zip(0..)
                .map(|(word, id)| (word.trim_end().into(), json!(id)))
                .collect();
            Ok(json!({
                "model": {"type": "WordPiece", "vocab": vocab, "unk_token": "[UNK]",
                    "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
                "pre_tokenizer": {"type": "BertPreTokenizer"},
                "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
            }))
        }
        _ => {
            let remedy = if ["tokenizer.model", "vocab.json", "vocab.txt"].into_iter().any(has) {
                "; transformers' `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)` \
                 writes it from the files that are there"
            } else {
                ""
            };
            let remedy = mlxcel_base::shards::adapter_hint(folder).unwrap_or(remedy);
            let message = format!("{} is missing{remedy}", folder.join("tokenizer.json").display());
            Err(Error::new(ErrorKind::NotFound, message))
        }
    }
}
