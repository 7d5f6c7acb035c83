//! Text from tokens as they arrive.
//!
//! A token's text depends on its neighbours: a character can span tokens, and SentencePiece drops
//! the space that starts a text. So each token is decoded after some that were already shown.

use mlxcel_base::Result;

/// Turns a stream of token ids into a stream of text. `D` decodes a run of ids.
pub struct Detokenizer<D> {
    decode: D,
    /// The tokens whose text was last returned, as context, and then those whose text is still held
    /// back.
    window: Vec<u32>,
    /// How many tokens of `window` are context.
    context: usize,
    /// The text of the context.
    shown: String,
}

impl<D: Fn(&[u32]) -> Result<String>> Detokenizer<D> {
    /// A detokenizer for text that follows the tokens `context`.
    pub fn after(context: Vec<u32>, decode: D) -> Self {
        let shown = decode(&context).unwrap_or_default();
        Self { decode, context: context.len(), window: context, shown }
    }

    /// The text that `id` completes. Half a character waits for its other half.
    pub fn push(&mut self, id: u32) -> Result<String> {
        /// The most tokens to hold back. A character has four bytes at most, but each of a run of
        /// tokens can end inside one.
        const MOST_HELD: usize = 32;
        self.window.push(id);
        let text = self.unshown()?;
        let may_continue = text.ends_with(char::REPLACEMENT_CHARACTER)
            && self.window.len() - self.context < MOST_HELD;
        if text.is_empty() || may_continue {
            return Ok(String::new());
        }
        self.window.drain(..self.context);
        self.context = self.window.len();
        self.shown = (self.decode)(&self.window)?;
        Ok(text)
    }

    /// The text that is still held back, with a replacement character for an incomplete one.
    pub fn unshown(&self) -> Result<String> {
        match (self.decode)(&self.window)?.strip_prefix(&self.shown) {
            Some(text) => Ok(text.into()),
            // One bad byte makes a byte-fallback decoder replace the good bytes before it too, so
            // the new tokens are decoded alone.
            None => (self.decode)(&self.window[self.context..]),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    const PIECES: [&str; 8] = ["▁", "▁a", "▁b", "c", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>"];

    /// The decoder of Llama 2 and Mistral.
    fn sentencepiece() -> tokenizers::Tokenizer {
        let vocab: serde_json::Map<_, _> =
            PIECES.iter().zip(0..).map(|(piece, id)| (piece.to_string(), json!(id))).collect();
        let decoders = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let file = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []},
            "decoder": {"type": "Sequence", "decoders": decoders}});
        file.to_string().parse().unwrap()
    }

    fn stream(decode: impl Fn(&[u32]) -> String, ids: &[u32]) -> Vec<String> {
        let mut detokenizer = Detokenizer::after(Vec::new(), |ids: &[u32]| Ok(decode(ids)));
        let mut pieces: Vec<String> = ids.iter().map(|&id| detokenizer.push(id).unwrap()).collect();
        pieces.push(detokenizer.unshown().unwrap());
        pieces
    }

    /// One token a byte, as a byte-level decoder treats them.
    fn bytes(ids: &[u32]) -> String {
        String::from_utf8_lossy(&ids.iter().map(|&id| id as u8).collect::<Vec<_>>()).into()
    }

    #[test]
    fn an_emoji_split_over_tokens_arrives_whole() {
        assert_eq!(stream(bytes, &[0xF0, 0x9F, 0x98, 0x80]), ["", "", "", "😀", ""]);
    }

    #[test]
    fn a_broken_character_becomes_one_replacement() {
        assert_eq!(stream(bytes, &[0xF0, 0x9F, 0x20, 0x61]).concat(), "\u{fffd} a");
        assert_eq!(stream(bytes, &[0x61, 0xF0, 0x9F]).concat(), "a\u{fffd}");
    }

    #[test]
    fn sentencepiece_pieces_join_to_the_whole_decode() {
        let tokenizer = sentencepiece();
        let decode = |ids: &[u32]| tokenizer.decode(ids, false).unwrap();
        assert_eq!(stream(decode, &[0, 1, 2]).concat(), " a b");
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let units: [&[u32]; 5] = [&[0], &[1], &[2], &[3], &[4, 5, 6, 7]];
            let ids: Vec<u32> =
                (0..rng.usize(1..8)).flat_map(|_| units[rng.usize(..5)]).copied().collect();
            assert_eq!(stream(decode, &ids).concat(), decode(&ids), "{ids:?}");
        }
    }

    #[test]
    fn a_continuation_keeps_its_first_space() {
        let tokenizer = sentencepiece();
        let decode = |ids: &[u32]| Ok(tokenizer.decode(ids, false).unwrap());
        let mut detokenizer = Detokenizer::after(vec![1], decode);
        assert_eq!([2, 3].map(|id| detokenizer.push(id).unwrap()), [" b", "c"]);
    }

    #[test]
    fn a_bad_byte_does_not_take_back_what_was_shown() {
        let tokenizer = sentencepiece();
        let decode = |ids: &[u32]| tokenizer.decode(ids, false).unwrap();
        assert_eq!(stream(decode, &[4, 5, 6, 7, 4, 1]).concat(), "😀\u{fffd} a");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 1000,
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_stream_to_their_whole_decode(
            ids in prop::collection::vec(prop::sample::select(vec![0x20, 0x61, 0xC3, 0xA9, 0xE2,
                0x82, 0xF0, 0x9F, 0x98, 0x80, 0xFF]), 0..24),
        ) {
            prop_assert_eq!(stream(bytes, &ids).concat(), bytes(&ids));
        }
    }
}
