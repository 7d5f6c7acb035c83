//! Calibration text from a user's file.

use mlxcel_core::{Error, Result};

use crate::{Model, Prompt};

/// The text is cut into passages of about so many bytes, so that only those in use are tokenized.
const PASSAGE_BYTES: usize = 1536;
const FEWEST_TOKENS: usize = 1024;

/// Passages from all over `text`, in a random order, until they have so many `tokens` or run out.
pub(super) fn sample(model: &Model, text: &str, tokens: usize, seed: u64) -> Result<Vec<Vec<u32>>> {
    // Line ends would otherwise make the same text give another model.
    let text = text.replace("\r\n", "\n");
    let mut passages = passages(text.trim());
    fastrand::Rng::with_seed(seed).shuffle(&mut passages);
    let (mut sequences, mut count) = (Vec::new(), 0);
    for passage in passages {
        if count >= tokens.max(FEWEST_TOKENS) {
            break;
        }
        let ids = model.tokenizer().encode(&Prompt::Text(passage.into()))?.token_ids;
        count += ids.len();
        sequences.extend(ids.chunks(model.context_length()).map(<[u32]>::to_vec));
    }
    if count < FEWEST_TOKENS || sequences.len() < 2 {
        return Err(Error::input(format!(
            "the calibration text has {count} tokens, but needs at least {FEWEST_TOKENS} and \
             {PASSAGE_BYTES} bytes\nwithout --calibration-file, the model writes its own"
        )));
    }
    Ok(sequences)
}

/// Cuts `text` before a space or a line end where it can.
fn passages(mut text: &str) -> Vec<&str> {
    let mut passages = Vec::new();
    while text.len() > PASSAGE_BYTES {
        let most = text.floor_char_boundary(PASSAGE_BYTES);
        let end = text[..most].rfind(char::is_whitespace).filter(|&end| end > most / 2);
        let passage;
        (passage, text) = text.split_at(end.unwrap_or(most));
        passages.push(passage);
    }
    passages.push(text);
    passages
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn passages_are_short_and_make_up_the_text(text in "[aé語😀]{0,900}[aé語😀 \n]{0,3000}") {
            let passages = passages(&text);
            prop_assert_eq!(passages.concat(), text.as_str());
            let (last, others) = passages.split_last().unwrap();
            prop_assert!(last.len() <= PASSAGE_BYTES);
            prop_assert!(others.iter().all(|one| (PASSAGE_BYTES / 3..=PASSAGE_BYTES).contains(&one.len())));
        }
    }
}
