//! Finds how much of an unfinished text is settled.

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

use super::dialect::EXTENSIONS;

/// A longer code block, list or table is cut inside, so that the work for an answer stays linear.
const LONG_BLOCK_BYTES: usize = 2048;
/// A cut in a paragraph shows as a break until the answer is whole, so it comes later.
const LONG_PARAGRAPH_BYTES: usize = 8192;
/// Enough of a line to tell which kind of block it starts.
const TELLING_BYTES: usize = 200;

pub(super) struct Cut<'a> {
    pub settled: &'a str,
    pub rest: String,
    pub continues: bool,
}

/// A block at the top level.
struct Block<'a> {
    tag: Tag<'a>,
    start: usize,
    /// Where its lines, items, rows or words start, as far as it may be cut there.
    parts: Vec<usize>,
}

pub(super) fn cut(text: &str) -> Cut<'_> {
    let plain = |at| Cut { settled: &text[..at], rest: text[at..].into(), continues: false };
    let blocks = blocks(text);
    let Some(last) = blocks.last() else { return plain(0) };
    let length = text.len() - last.start;
    match (&last.tag, last.parts.as_slice()) {
        (Tag::Paragraph, [.., at]) if length > LONG_PARAGRAPH_BYTES => plain(*at),
        (Tag::CodeBlock(_) | Tag::List(_) | Tag::Table(_), [first, .., at])
            if length > LONG_BLOCK_BYTES =>
        {
            // The opening fence, or the table's head.
            let head = &text[last.start..*first];
            Cut { settled: &text[..*at], rest: [head, &text[*at..]].concat(), continues: true }
        }
        _ if text.len() > LONG_BLOCK_BYTES => plain(last.start),
        // The lines of a formula can look like blocks until it is closed, but it has no empty one.
        _ => {
            let mut starts = blocks.iter().map(|block| block.start);
            plain(starts.rfind(|&start| follows_empty_line(text, start)).unwrap_or(0))
        }
    }
}

fn blocks(text: &str) -> Vec<Block<'_>> {
    // `2` is a paragraph, and a moment later `2.` is an item of the list above it.
    let last_line = line_start(text, text.len());
    let is_certain = |at: usize| at < last_line || text.len() - at > TELLING_BYTES;
    let mut blocks: Vec<Block> = Vec::new();
    let mut depth = 0;
    for (event, range) in Parser::new_ext(text, EXTENSIONS).into_offset_iter() {
        match (&event, depth, blocks.last_mut()) {
            (Event::Start(_), 0, _) if !is_certain(range.start) => break,
            (Event::Start(tag), 0, _) => {
                let start = line_start(text, range.start);
                blocks.push(Block { tag: tag.clone(), start, parts: Vec::new() });
            }
            (Event::Start(Tag::Item | Tag::TableRow), 1, Some(block))
                if is_certain(range.start) =>
            {
                block.parts.push(line_start(text, range.start));
            }
            (Event::Text(_), 1, Some(block)) => match block.tag {
                Tag::CodeBlock(CodeBlockKind::Fenced(_)) => {
                    let ends = text[range.clone()].match_indices('\n');
                    block.parts.extend(ends.map(|(end, _)| line_start(text, range.start + end)));
                }
                Tag::Paragraph => {
                    let word = last_word_start(&text[range.clone()]);
                    block.parts.extend(word.map(|word| range.start + word));
                }
                _ => {}
            },
            _ => {}
        }
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth -= 1,
            _ => {}
        }
    }
    blocks
}

/// In a script without spaces, any letter will do.
fn last_word_start(text: &str) -> Option<usize> {
    let starts_word = |&(at, letter): &(usize, char)| {
        letter.is_alphabetic() && (text[..at].ends_with(' ') || letter.len_utf8() > 2)
    };
    text.char_indices().rfind(starts_word).map(|(at, _)| at)
}

fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |end| end + 1)
}

fn follows_empty_line(text: &str, line: usize) -> bool {
    text[..line].lines().next_back().is_some_and(|above| above.trim().is_empty())
}
