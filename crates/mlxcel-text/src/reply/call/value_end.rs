//! Where a value between tags ends, if the value itself has tags in it.
//!
//! These formats have no escapes. So a tag in a value is either quoted, or belongs to the call
//! because the model left out the value's closing tag. Only the rest of the reply tells which. If
//! that leaves a doubt, the call counts as broken.

use std::collections::HashSet;
use std::ops::Range;

use super::bare_value::Label;
use crate::formats::{CallFormat, Head, Tags};
use crate::reply::scanner::{Halt, Scan, Scanner};

/// How far from a tag its neighbours are looked for.
const NEAR_BYTES: usize = 96;
/// The most quoted keys in a value whose tags do not balance. For each, the rest of the call is
/// scanned.
const MAX_PASSED_KEYS: usize = 100;

/// A value with tags in it, in a reply that has ended.
pub(super) struct TaggedValue<'a> {
    pub scanner: &'a Scanner,
    pub format: &'static CallFormat,
    pub tags: &'static Tags,
    pub start: usize,
    /// The keys that the tool's schema names.
    pub declared: HashSet<&'a str>,
    /// The keys that the call has had so far, including this value's.
    pub given: &'a HashSet<String>,
}

enum Tag<'a> {
    Key(&'a str),
    Close,
    /// A tag that only begins like the closing tag.
    Misspelt,
    End,
    /// The beginning of another call.
    Head,
}

/// Whether a tag may start at `place`, which leaves the end of a value in doubt.
pub(super) fn is_tag_at(scanner: &Scanner, place: usize, tags: &Tags) -> Scan<bool> {
    Ok(scanner.which_at(place, [tags.before_key, tags.end, stem(tags)])?.is_some())
}

/// Whether another argument or the end of the call comes next after `place`.
pub(super) fn can_follow_value(
    scanner: &Scanner,
    place: usize,
    format: &CallFormat,
    tags: &Tags,
) -> Scan<bool> {
    let markers = [tags.before_key, tags.end].into_iter().chain(format.close.first().copied());
    Ok(scanner.which_at(scanner.past_space(place), markers)?.is_some())
}

/// Whether `text` contains `tag`, allowing for two wrong characters.
pub(super) fn has_likeness_of(text: &str, tag: &str) -> bool {
    let (text, tag) = (Vec::from_iter(text.chars()), Vec::from_iter(tag.trim().chars()));
    let mut pieces = (tag.len() - 2..=tag.len() + 2).flat_map(|length| text.windows(length));
    pieces.any(|piece| strsim::generic_levenshtein(&piece.to_vec(), &tag) <= 2)
}

/// The closing tag without its last bracket.
fn stem(tags: &Tags) -> &'static str {
    tags.after_value.trim().trim_end_matches('>')
}

impl<'a> TaggedValue<'a> {
    /// The span between the value's end and the next tag of the call.
    pub fn end(&self) -> Scan<Range<usize>> {
        match self.end_if_balanced()? {
            Some(end) => Ok(end),
            // The closing tag may have been yet to come.
            None if self.scanner.is_cut_off => Err(Halt::Mismatch),
            None => self.end_if_unbalanced(),
        }
    }

    /// Finds the closing tag that pairs with none in the value.
    fn end_if_balanced(&self) -> Scan<Option<Range<usize>>> {
        let mut depth = 0;
        for (tag, span) in self.tags_from(self.start) {
            match tag {
                Tag::Key(_) => depth += 1,
                Tag::Close if depth > 0 => depth -= 1,
                Tag::Close if self.is_followed(&span) => return Ok(Some(self.closed_by(span))),
                Tag::Close if self.has_broken_key_after(span.end) => return Err(Halt::Mismatch),
                _ => {}
            }
        }
        Ok(None)
    }

    fn end_if_unbalanced(&self) -> Scan<Range<usize>> {
        let mut quoted_keys = 0;
        let mut passed_keys = 0;
        for (tag, span) in self.tags_from(self.start) {
            match tag {
                Tag::Close if self.is_followed(&span) => return Ok(self.closed_by(span)),
                Tag::Misspelt if self.is_followed(&span) => return Ok(self.closed_by(span)),
                Tag::Close if quoted_keys > 0 => quoted_keys -= 1,
                Tag::Key(key) if self.is_next_key(key, &span) => {
                    return self.unclosed_at(span.start);
                }
                Tag::Key(_) if passed_keys == MAX_PASSED_KEYS => break,
                Tag::Key(_) => (quoted_keys, passed_keys) = (quoted_keys + 1, passed_keys + 1),
                Tag::End if self.ends_call(&span) => return self.unclosed_at(span.start),
                Tag::Close | Tag::Head => break,
                Tag::End | Tag::Misspelt => {}
            }
        }
        Err(Halt::Mismatch)
    }

    fn tags_from(&self, start: usize) -> impl Iterator<Item = (Tag<'a>, Range<usize>)> {
        let brackets = self.scanner.text[start..].match_indices('<');
        brackets.filter_map(move |(offset, _)| {
            let (tag, end) = self.tag_at(start + offset)?;
            Some((tag, start + offset..end))
        })
    }

    fn tag_at(&self, place: usize) -> Option<(Tag<'a>, usize)> {
        let scanner = self.scanner;
        let after = |marker| scanner.marker_at(place, marker).ok();
        if let Some(start) = after(self.tags.before_key) {
            let (key, _, end) = key_at(scanner, start, self.tags).ok()?;
            return Some((Tag::Key(key), end));
        }
        let head = match self.format.head.first() {
            Some(Head::Marker(marker)) => marker,
            _ => self.format.opener(),
        };
        let misspelt = |stem_end| {
            let rest = scanner.word_at(stem_end, |c| !c.is_whitespace() && c != '<');
            (Tag::Misspelt, rest.ok().filter(|end| end - stem_end < 16).unwrap_or(stem_end))
        };
        (after(self.tags.after_value).map(|end| (Tag::Close, end)))
            .or_else(|| after(self.tags.end).map(|end| (Tag::End, end)))
            .or_else(|| after(head).map(|end| (Tag::Head, end)))
            .or_else(|| after(stem(self.tags)).map(misspelt))
    }

    fn is_followed(&self, tag: &Range<usize>) -> bool {
        can_follow_value(self.scanner, tag.end, self.format, self.tags) == Ok(true)
    }

    fn may_come(&self, key: &str) -> bool {
        !self.given.contains(key) && (self.declared.is_empty() || self.declared.contains(key))
    }

    /// Whether the key at `tag` starts the call's next argument. A key that the call gives again
    /// further on is only quoted here.
    fn is_next_key(&self, key: &str, tag: &Range<usize>) -> bool {
        let later = self.tags_from(tag.end).map(|(tag, _)| tag);
        let mut in_call = later.take_while(|tag| !matches!(tag, Tag::End));
        let is_in_line = |place: usize| !self.scanner.text[..place].ends_with('\n');
        let is_on_separate_lines =
            self.tags.after_value.starts_with('\n') && !is_in_line(self.start);
        self.may_come(key)
            && !(is_on_separate_lines && is_in_line(tag.start))
            && !in_call.any(|tag| matches!(tag, Tag::Key(again) if again == key))
    }

    /// Whether the end tag at `tag` really ends the call: the markers after a call follow it, or no
    /// later tag could close the value.
    fn ends_call(&self, tag: &Range<usize>) -> bool {
        let next = self.scanner.past_space(tag.end);
        matches!(self.scanner.which_at(next, self.format.followers()), Ok(Some(_)))
            || self.tags_from(tag.end).all(|(tag, _)| matches!(tag, Tag::Misspelt))
    }

    /// Whether an argument whose opening tag is damaged comes soon after `place`.
    fn has_broken_key_after(&self, place: usize) -> bool {
        let text = &self.scanner.text;
        let near = &text[place..text.floor_char_boundary(place + NEAR_BYTES)];
        let mut key_ends = self.tags.key_ends().flat_map(|key_end| near.match_indices(key_end));
        key_ends.any(|(end, _)| self.ends_with_key(&near[..end]))
    }

    fn ends_with_key(&self, before: &str) -> bool {
        let rest = before.trim_end_matches(|c: char| c.is_alphanumeric() || "_-".contains(c));
        let word = &before[rest.len()..];
        if rest.ends_with(['<', '/']) && self.tags.before_value.starts_with('>') {
            // An element of XML, unless it is the tag and the key run together.
            let tag = self.tags.before_key.trim_matches(['<', '=']);
            return self.declared.iter().any(|key| word.strip_suffix(key) == Some(tag));
        }
        word.char_indices().any(|(start, _)| self.may_come(&word[start..]))
    }

    fn closed_by(&self, tag: Range<usize>) -> Range<usize> {
        self.before_line_break(tag.start, self.tags.after_value.starts_with('\n'))..tag.end
    }

    /// Ends the value at `place`, with no closing tag. Fails if the value ends in the remains of a
    /// damaged closing tag.
    fn unclosed_at(&self, place: usize) -> Scan<Range<usize>> {
        let closer = self.tags.after_value.trim();
        let value = self.scanner.text[self.start..place].trim_end();
        let tail =
            &value[value.floor_char_boundary(value.len().saturating_sub(closer.len() + 4))..];
        let mut beginnings = closer.char_indices().skip(1).map(|(end, _)| &closer[..end]);
        let is_begun = beginnings.any(|beginning| tail.trim_end_matches('>').ends_with(beginning));
        if is_begun || has_likeness_of(tail, closer) {
            return Err(Halt::Mismatch);
        }
        Ok(self.before_line_break(place, self.tags.after_value.contains('\n'))..place)
    }

    fn before_line_break(&self, place: usize, belongs_to_tag: bool) -> usize {
        place - usize::from(belongs_to_tag && self.scanner.text[self.start..place].ends_with('\n'))
    }
}

/// The key that starts at `place`, its label, and the end of what closes it.
pub(super) fn key_at<'a>(
    scanner: &'a Scanner,
    place: usize,
    tags: &Tags,
) -> Scan<(&'a str, Label, usize)> {
    let (key_end, value_start) = tags.key_end_and_value_start();
    let end = scanner.word_at(place, |c| !"<>\n".contains(c) && !key_end.starts_with(c))?;
    let key = scanner.text[place..end].trim();
    let label = |key_end| match tags.before_json {
        Some(before_json) if before_json == key_end => Label::Json,
        Some(_) => Label::String,
        None => Label::Absent,
    };
    match scanner.which_at(end, tags.key_ends())? {
        Some(key_end) => Ok((key, label(key_end), scanner.marker_at(end, key_end)?)),
        // Models drop the bracket before the line break.
        None if value_start == "\n" && scanner.char_at(end)? == '\n' => {
            Ok((key, Label::Absent, end))
        }
        None => Err(Halt::Mismatch),
    }
}
