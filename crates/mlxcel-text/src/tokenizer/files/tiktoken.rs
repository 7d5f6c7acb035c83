//! Kimi's `tiktoken.model`: a line for each token, with its bytes in base64 and its rank.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use base64::prelude::*;
use mlxcel_base::{Config, Error, Result, read_text};
use serde_json::{Map, Value, json};

/// How Kimi's tokenizers cut text into words. The checkpoints state this only in their Python code.
pub(super) const WORDS: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The ids after the ranks that are set aside for special tokens.
const RESERVED: usize = 256;
/// Finding a token's merges takes time in the square of its length. Real ones have a quarter of this.
const MAX_TOKEN_BYTES: usize = 1024;

type Ranks = HashMap<Vec<u8>, usize>;

/// The `model` of a `tokenizer.json` that merges as tiktoken does.
pub(super) fn model(path: &Path, tokenizer_config: &Config) -> Result<Value> {
    let ranks = parse(&read_text(path)?)
        .map_err(|reason| Error::model(format!("{} is damaged: {reason}", path.display())))?;
    let alphabet = alphabet();
    let spell =
        |bytes: &[u8]| String::from_iter(bytes.iter().map(|&byte| alphabet[usize::from(byte)]));
    let merges = merges(&ranks).into_iter().map(|(left, right)| [spell(left), spell(right)]);
    let mut vocab = Map::from_iter(ranks.iter().map(|(token, &rank)| (spell(token), rank.into())));

    // An added token keeps its id only if the vocabulary has it, since the named ones leave gaps.
    let named: BTreeMap<usize, Value> =
        tokenizer_config.optional("added_tokens_decoder")?.unwrap_or_default();
    for id in ranks.len()..ranks.len() + RESERVED {
        let name = named.get(&id).and_then(|token| token["content"].as_str());
        vocab.insert(
            name.map_or_else(|| format!("<|reserved_token_{id}|>"), String::from),
            id.into(),
        );
    }
    Ok(
        json!({"type": "BPE", "vocab": vocab, "merges": Vec::from_iter(merges), "ignore_merges": true}),
    )
}

fn parse(text: &str) -> Result<Ranks, String> {
    let mut ranks = Ranks::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let rank = ranks.len();
        let token = (line.trim().split_once(' '))
            .filter(|(_, stated)| stated.parse() == Ok(rank))
            .and_then(|(token, _)| BASE64_STANDARD.decode(token).ok())
            .filter(|token| (1..=MAX_TOKEN_BYTES).contains(&token.len()));
        if token.is_none_or(|token| ranks.insert(token, rank).is_some()) {
            return Err(format!("line {number} is not a new token in base64 and the rank {rank}"));
        }
    }
    match (0..=u8::MAX).find(|&byte| !ranks.contains_key(&[byte][..])) {
        Some(byte) => Err(format!("it has no token for the byte {byte}")),
        None => Ok(ranks),
    }
}

/// Every pair of tokens that makes another, in the order of the ranks of what they make.
fn merges(ranks: &Ranks) -> Vec<(&[u8], &[u8])> {
    let mut merges = Vec::new();
    for (token, &rank) in ranks {
        for (left, right) in (1..token.len()).map(|middle| token.split_at(middle)) {
            if let Some((&first, &second)) = ranks.get(left).zip(ranks.get(right)) {
                merges.push(([rank, first, second], (left, right)));
            }
        }
    }
    merges.sort_unstable();
    merges.into_iter().map(|(_, pair)| pair).collect()
}

/// The character that stands for each byte in a byte-level vocabulary. A byte that would not show as
/// itself takes the next character from U+0100 on.
fn alphabet() -> Vec<char> {
    let mut spare = '\u{100}'..;
    let shows = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let character = |byte: u8| if shows(&byte) { Some(char::from(byte)) } else { spare.next() };
    (0..=u8::MAX).filter_map(character).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn lines_of_bytes() -> Vec<String> {
        (0..=u8::MAX).map(|byte| format!("{} {byte}", BASE64_STANDARD.encode([byte]))).collect()
    }

    #[test]
    fn line_endings_and_blank_lines_change_nothing() {
        let lines = lines_of_bytes();
        assert_eq!(parse(&lines.join(" \r\n\r\n")).unwrap(), parse(&lines.join("\n")).unwrap());
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused() {
        let error = parse(&lines_of_bytes()[..200].join("\n")).unwrap_err();
        assert_eq!(error, "it has no token for the byte 200");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_line_is_named(index in 0..256_usize, text in "[A-Za-z=]{1,5} [3-9][0-9]{2}|\\PC*[a-z]") {
            let mut lines = lines_of_bytes();
            lines[index] = text;
            let error = parse(&lines.join("\n")).unwrap_err();
            let start = format!("line {} ", index + 1);
            prop_assert!(error.starts_with(&start), "{error}");
        }
    }
}
