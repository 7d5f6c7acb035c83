//! Guesses from the text itself.

/// The lengths of the ending that a lookup tries to find again, the longest first.
const ENDINGS: [usize; 3] = [4, 3, 2];

/// Up to `count` tokens that followed the latest earlier occurrence of the end of `tokens`.
pub(super) fn look_up(tokens: &[u32], count: usize) -> &[u32] {
    let after = |length: usize| {
        let ending = tokens.get(tokens.len().checked_sub(length)?..)?;
        let start =
            tokens[..tokens.len() - 1].windows(length).rposition(|window| window == ending)?;
        // A short match is weak evidence, and a wrong guess costs time.
        let trusted = if length == ENDINGS[0] { count } else { count.min(length - 1) };
        Some(&tokens[start + length..tokens.len().min(start + length + trusted)])
    };
    ENDINGS.into_iter().find_map(after).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::look_up;

    #[test]
    fn a_lookup_prefers_the_longest_ending_and_then_the_latest() {
        assert_eq!(look_up(&[1, 2, 3, 4, 5, 6, 7, 3, 4, 9, 1, 2, 3, 4], 3), [5, 6, 7]);
        assert_eq!(look_up(&[3, 4, 5, 6, 3, 4, 9, 8, 3, 4], 3), [9]);
        assert!(look_up(&[1, 2, 3, 1], 3).is_empty() && look_up(&[1], 3).is_empty());
    }
}
