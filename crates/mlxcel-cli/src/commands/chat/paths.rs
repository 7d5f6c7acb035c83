//! Paths as people type them, and as terminals type a file that is dropped on them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use mlxcel::MediaKind;
use mlxcel_base::in_home;
use percent_encoding::percent_decode_str;

/// No path has more words. The limit spares a long pasted text a file look-up for each word.
const MOST_WORDS: usize = 64;
/// The longest path on Linux, with room for its escapes.
const MOST_BYTES: usize = 3 * 4096;
const QUOTES: [char; 2] = ['\'', '"'];
const EXTENSIONS: [(MediaKind, &str); 3] = [
    (MediaKind::Image, "bmp gif heic heif jpeg jpg png tif tiff webp"),
    (MediaKind::Video, "avi flv m4v mkv mov mp4 mpeg mpg ogv webm wmv"),
    (MediaKind::Audio, "aac aif aiff caf flac m4a mp3 oga ogg opus wav"),
];

/// The path that all of `text` spells. It need not exist.
pub fn path_of(text: &str) -> PathBuf {
    let mut readings = readings(text.trim());
    readings.swap_remove(readings.iter().position(|path| path.exists()).unwrap_or(0))
}

/// The longest start of `text` that names a file, or else its first word, and the rest.
pub fn split_path(text: &str) -> (PathBuf, &str) {
    let spaces = text.match_indices(char::is_whitespace).map(|(end, _)| end);
    let ends: Vec<usize> = spaces.take(MOST_WORDS).chain([text.len()]).collect();
    let found = ends.iter().rev().find(|&&end| file_of(&text[..end]).is_some());
    let end = *found.unwrap_or(&ends[0]);
    (path_of(&text[..end]), text[end..].trim_start())
}

/// The images, videos and recordings whose paths are in `line`, and the line without those paths.
pub fn take_dropped(line: &str) -> (Vec<(MediaKind, PathBuf)>, String) {
    let line = line.trim();
    let mut files = Vec::new();
    let mut rest = String::new();
    let mut done = 0;
    for (kind, end) in extensions_in(line) {
        let quoted_end = line[end..].starts_with(QUOTES).then_some(end + 1);
        let ends = Vec::from_iter(quoted_end.into_iter().chain([end]));
        let starts = starts_in(line, done, end);
        let mut spans = starts.iter().flat_map(|&start| ends.iter().map(move |&end| start..end));
        let found = spans.find_map(|span| {
            // Within a sentence, a bare `logo.png` is talked about rather than shown.
            let is_path = span.len() == line.len() || line[span.clone()].contains('/');
            Some((is_path.then(|| file_of(&line[span.clone()]))??, span))
        });
        if let Some((path, span)) = found {
            files.push((kind, path));
            rest += line[done..span.start].trim_end();
            done = span.end;
        }
    }
    rest += &line[done..];
    (files, rest.trim().into())
}

/// Where each extension of a media file ends in `line`, and what it stands for.
fn extensions_in(line: &str) -> impl Iterator<Item = (MediaKind, usize)> {
    line.match_indices('.').filter_map(|(dot, _)| {
        let after = &line[dot + 1..];
        let (extension, next) =
            after.split_at(after.find(|c: char| !c.is_alphanumeric()).unwrap_or(after.len()));
        let is_known = |known: &str| known.eq_ignore_ascii_case(extension);
        let (kind, _) = EXTENSIONS.iter().find(|(_, list)| list.split(' ').any(is_known))?;
        // `cat.png.txt` and `cat.png_old` are other files.
        let more = next.strip_prefix(['.', '_', '-']);
        let goes_on = more.is_some_and(|more| more.starts_with(char::is_alphanumeric));
        (!goes_on).then_some((*kind, dot + 1 + extension.len()))
    })
}

/// Where a path that ends at `end` may start, from `first` on, the earliest first. Terminals put no
/// space before a dropped path, so it may start within a word.
fn starts_in(line: &str, first: usize, end: usize) -> Vec<usize> {
    let first = line.ceil_char_boundary(first.max(end.saturating_sub(MOST_BYTES)));
    let first = line[first..end].rfind('\n').map_or(first, |offset| first + offset + 1);
    let mut starts = Vec::new();
    let mut start = first;
    for word in line[first..end].split_inclusive(char::is_whitespace) {
        let within = [word.find(['/', '~', '\'', '"']), word.find("file://")];
        let within = within.into_iter().flatten().min().filter(|&offset| offset > 0);
        if start == 0 || word.contains('/') {
            starts.push(start);
            starts.extend(within.map(|offset| start + offset));
        }
        start += word.len();
    }
    starts.split_off(starts.len().saturating_sub(2 * MOST_WORDS))
}

fn file_of(text: &str) -> Option<PathBuf> {
    readings(text).into_iter().find(|path| path.is_file())
}

/// What `text` may mean, the likeliest first: a word of a shell's, a text in quotes, or itself.
fn readings(text: &str) -> Vec<PathBuf> {
    let word = shlex::split(text).filter(|words| words.len() == 1).and_then(|mut one| one.pop());
    // To a shell, all that follows ` #` is a comment.
    let word = word.filter(|word| word.matches('#').count() == text.matches('#').count());
    let unquoted = QUOTES.iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote));
    [word.as_deref(), unquoted, Some(text)].into_iter().flatten().map(expand).collect()
}

/// Resolves a `file://` URL, or a leading `~`.
fn expand(text: &str) -> PathBuf {
    let url = text.strip_prefix("file://localhost").or(text.strip_prefix("file://"));
    if let Some(path) = url.filter(|path| path.starts_with('/')) {
        return OsString::from_vec(percent_decode_str(path).collect()).into();
    }
    in_home(text).unwrap_or_else(|| text.into())
}
