//! Breaks a line where Python's `textwrap` does.

use super::strings::is_space;

/// Wraps one line to `width` characters, which must be above zero.
pub(super) fn wrap(
    line: &str,
    width: usize,
    splits_words: bool,
    splits_at_hyphens: bool,
) -> Vec<String> {
    let characters = Vec::from_iter(line.chars());
    let is_blank = |chunk: &&[char]| chunk.iter().copied().all(is_space);
    // The chunks are reversed, so that `pop` gives the next one.
    let mut chunks = chunks_of(&characters, splits_at_hyphens);
    chunks.reverse();
    let mut lines = Vec::new();
    while !chunks.is_empty() {
        chunks.pop_if(|chunk| !lines.is_empty() && is_blank(chunk));
        let mut taken = Vec::new();
        let mut room = width;
        while let Some(chunk) = chunks.pop_if(|chunk| chunk.len() <= room) {
            room -= chunk.len();
            taken.push(chunk);
        }
        match chunks.last_mut().filter(|chunk| chunk.len() > width) {
            Some(long) if splits_words => {
                let hyphen = long[..room].iter().rposition(|&character| character == '-');
                let hyphen =
                    hyphen.filter(|&at| splits_at_hyphens && long[..at].iter().any(|&c| c != '-'));
                let start;
                (start, *long) = long.split_at(hyphen.map_or(room, |at| at + 1));
                taken.push(start);
            }
            Some(_) if taken.is_empty() => taken.extend(chunks.pop()),
            _ => {}
        }
        taken.pop_if(|chunk| is_blank(chunk));
        if !taken.is_empty() {
            lines.push(taken.concat().into_iter().collect());
        }
    }
    lines
}

/// Cuts `line` into runs of white space, and words or their hyphenated pieces.
fn chunks_of(line: &[char], splits_at_hyphens: bool) -> Vec<&[char]> {
    let is_blank = |at: usize| matches!(line[at], ' ' | '\t');
    let is = |at: Option<usize>, test: fn(char) -> bool| {
        at.and_then(|at| line.get(at)).is_some_and(|&c| test(c))
    };
    let letter: fn(char) -> bool = |character| character.is_alphabetic() || character == '_';
    let hyphen: fn(char) -> bool = |character| character == '-';
    // A hyphen splits a word only with two letters on each side.
    let follows_hyphen = |at: usize| {
        let [before, after] =
            [|at: usize, by| at.checked_sub(by + 2), |at: usize, by| Some(at + by)];
        let has_letters = |side: fn(usize, usize) -> Option<usize>| {
            is(side(at, 0), letter)
                && (is(side(at, 1), letter) || is(side(at, 1), hyphen) && is(side(at, 2), letter))
        };
        line[at - 1] == '-' && has_letters(before) && has_letters(after)
    };
    let is_cut = |&at: &usize| {
        at == line.len()
            || is_blank(at) != is_blank(at - 1)
            || splits_at_hyphens && follows_hyphen(at)
    };
    let mut start = 0;
    (1..=line.len())
        .filter(is_cut)
        .map(|end| &line[std::mem::replace(&mut start, end)..end])
        .collect()
}
