//! Stop strings in text that arrives in pieces.

/// Passes text on once it cannot be part of a stop string.
pub(crate) struct StopStrings {
    strings: Vec<String>,
    held: String,
    /// The index of the string that ended the text.
    found: Option<usize>,
}

impl StopStrings {
    /// None of `strings` is empty.
    pub fn new(strings: &[String]) -> Self {
        Self { strings: strings.to_vec(), held: String::new(), found: None }
    }

    pub fn is_empty(&self) -> bool {
        self.strings.is_empty()
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.strings[index].as_str())
    }

    /// Takes the next piece, and returns the text that is now safe to show.
    pub fn push(&mut self, piece: &str) -> String {
        if self.found.is_some() {
            return String::new();
        }
        self.held += piece;
        // The match that ends first wins, so the result does not depend on where the pieces break.
        let matches = self.strings.iter().enumerate().filter_map(|(index, stop)| {
            self.held.find(stop).map(|start| (start + stop.len(), start, index))
        });
        if let Some((_, start, index)) = matches.min() {
            self.found = Some(index);
            self.held.truncate(start);
            return self.flush();
        }
        let could_start =
            |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe =
            self.held.char_indices().map(|(at, _)| at).find(could_start).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    /// Returns the text that was held back, for when no more will come.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn the_cut_is_the_same_wherever_the_pieces_break() {
        let cases: [(&[&str], &str, &str); 5] = [
            (&["ta gam"], "alpha beta gamma", "alpha be"),
            (&["aab"], "aaaab", "aa"),
            (&["abcd", "bc"], "abcd", "a"),
            (&["é!"], "ééé!x", "éé"),
            (&["gamma ray"], "beta gamma", "beta gamma"),
        ];
        for (stops, text, expected) in cases {
            let characters: Vec<char> = text.chars().collect();
            for size in 1..=characters.len() {
                let mut matcher = StopStrings::new(
                    &stops.iter().map(|stop| stop.to_string()).collect::<Vec<_>>(),
                );
                let shown: String = characters
                    .chunks(size)
                    .map(|piece| matcher.push(&String::from_iter(piece)))
                    .collect();
                assert_eq!(matcher.found().is_some(), text != expected);
                assert_eq!(shown + &matcher.flush(), expected, "pieces of {size}");
            }
        }
    }

    #[test]
    fn only_a_possible_start_is_held_back() {
        let mut matcher = StopStrings::new(&["ta gam".into()]);
        assert_eq!(["alpha beta", " gum"].map(|piece| matcher.push(piece)), ["alpha be", "ta gum"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 1000,
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_text_ends_before_the_first_stop_to_be_completed(
            stops in prop::collection::vec("[abé]{1,3}", 1..4),
            pieces in prop::collection::vec("[abé]{0,4}", 0..6),
        ) {
            let text = pieces.concat();
            let stop_ending_at = |end: usize| {
                let so_far = text.get(..end)?;
                stops.iter().filter_map(|stop| so_far.strip_suffix(stop.as_str())).min()
            };
            let mut matcher = StopStrings::new(&stops);
            let shown: String = pieces.iter().map(|piece| matcher.push(piece)).collect();
            prop_assert_eq!(
                shown + &matcher.flush(),
                (0..=text.len()).find_map(stop_ending_at).unwrap_or(&text)
            );
        }
    }
}
