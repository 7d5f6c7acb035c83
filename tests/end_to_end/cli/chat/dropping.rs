//! Files that are dropped into a chat.

use std::fs;
use std::path::Path;

use mlxcel::MediaKind;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tempfile::TempDir;

use super::paths::{path_of, split_path, take_dropped};
use super::support::*;
use crate::support::arbitrary::{self, check};
use crate::support::media::{case_of, media};
use crate::support::*;

const SCREENSHOT: &str = "Screenshot 2026-01-02 at 3.04.05\u{202f}PM.png";
const STYLES: usize = 6;

/// `path` as one terminal or another types it.
fn typed(path: &Path, style: usize) -> String {
    let path = path.to_str().unwrap();
    let escaped = |is_special: fn(char) -> bool| {
        String::from_iter(
            path.chars().map(|c| if is_special(c) { format!("\\{c}") } else { c.into() }),
        )
    };
    match style {
        0 => escaped(|c| c.is_ascii() && !c.is_alphanumeric() && !"/.".contains(c)),
        1 => escaped(|c| !c.is_alphanumeric() && !"/.".contains(c)),
        2 => format!("'{}'", path.replace('\'', r"'\''")),
        3 => format!("\"{}\"", escaped(|c| "\"\\$`".contains(c))),
        4 => format!("file://{}", utf8_percent_encode(path, NON_ALPHANUMERIC))
            .replace("%2F", "/")
            .replace("%2E", "."),
        _ => path.into(),
    }
}

fn name() -> impl Strategy<Value = String> {
    const PIECES: [&str; 16] = [
        "a", " ", "'", "\"", "\\", "#", " #", "%20", "(1)", "~", "$", "&", "é", "語", "\u{202f}",
        ".png ",
    ];
    let extension = select(&["png", "JPG", "heic"][..]);
    (vec(select(&PIECES[..]), 0..6), extension)
        .prop_map(|(pieces, extension)| format!("x{}.{extension}", pieces.concat()))
}

#[test]
fn any_name_is_found_however_it_is_typed() {
    let files = vec((name(), 0..STYLES), 1..4);
    let question =
        select(&[("", ""), ("What's this?", ""), ("Is \"a/b.png\" in ", "?"), ("", " Why")][..]);
    check(500, (files, question, select(&["", " ", "\n"][..])), |(files, (before, after), gap)| {
        let folder = TempDir::new()?;
        let mut expected = Vec::new();
        let mut texts = Vec::new();
        for (index, (name, style)) in files.iter().enumerate() {
            let path = folder.path().join(format!("{index}{name}"));
            fs::write(&path, "")?;
            let text = typed(&path, *style);
            prop_assert_eq!(&path_of(&format!("{text} ")), &path);
            let with_question = format!("{text} and 'so' on");
            prop_assert_eq!(split_path(&with_question), (path.clone(), "and 'so' on"));
            expected.push((MediaKind::Image, path));
            texts.push(text);
        }
        // A URL that follows an extension directly would make it another.
        let gap = if files.iter().any(|file| file.1 == 4) { " " } else { gap };
        let line = format!("{before}{}{after} ", texts.join(gap));
        let rest = format!("{}{after}", before.trim_end());
        prop_assert_eq!(take_dropped(&line), (expected, rest.trim().into()), "{}", line);
        Ok(())
    });
}

#[test]
fn text_that_names_no_file_stays_as_it_is() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("here.png"), "").unwrap();
    let mentions = [".png", "/gone.png", "/here.png.txt", "/here.pngs", "/here.png_old"];
    let mention =
        select(mentions.map(|name| format!("{}{name} ", folder.path().display())).to_vec());
    let marks = select(&[".png", "./", "file://", "%ff.png", "'/"][..]).prop_map(String::from);
    check(500, vec(prop_oneof![arbitrary::text(), mention, marks], 0..8), |pieces| {
        let line = pieces.concat();
        prop_assert_eq!(take_dropped(&line), (Vec::new(), line.trim().into()));
        Ok(())
    });
}

#[test]
fn a_dropped_image_is_seen() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(SCREENSHOT);
    fs::copy(checkpoint("llava/wide.png"), &path).unwrap();
    fs::copy(&path, folder.path().join("a.png")).unwrap();
    let chat = |lines: &str| run(&mut chat_in(&folder, "llava"), lines);
    let expected = chat("/image a.png What is it?\n").succeeds();
    assert_ne!(expected, chat("What is it?\n").succeeds());
    let mut lines =
        Vec::from_iter((0..STYLES).map(|style| format!("{} \nWhat is it?", typed(&path, style))));
    lines.extend(
        ["What is it?~/a.png", "./a.png What is it?", "a.png\nWhat is it?"].map(String::from),
    );
    let ended = chat(&(lines.join("\n/reset\n") + "\n")).says("to the next message]");
    assert_eq!(ended.succeeds(), expected.repeat(lines.len()));

    for line in ["Is a.png large?", "./b.png?"] {
        assert_eq!(
            chat(&format!("{line}\n")).succeeds(),
            chat(&format!("\"\"\"{line}\"\"\"\n")).succeeds()
        );
    }
    assert!(!chat("\"\"\"./a.png\"\"\"\n").notes.contains("added"));
    fs::write(folder.path().join("b.png"), "text").unwrap();
    chat("./b.png?\n").fails("cannot add ./b.png");
}

#[test]
fn so_are_videos_and_recordings() {
    let (_, model) = case_of("gemma4-audio");
    let folder = TempDir::new().unwrap();
    let [clip, chirp] = ["clip.mp4", "chirp.wav"].map(|name| typed(&media(name), 0));
    let chat = |lines: String| run(&mut chat_in(&folder, model.path()), &lines).succeeds();
    assert_eq!(
        chat(format!("{clip} {chirp} x\n")),
        chat(format!("/video {clip}\n/audio {chirp} x\n"))
    );
}

#[test]
fn a_model_that_cannot_see_says_so() {
    let folder = TempDir::new().unwrap();
    fs::copy(checkpoint("llava/wide.png"), folder.path().join("a.png")).unwrap();
    let chat = |lines: &str| run(&mut chat_in(&folder, "llama"), lines);
    assert_eq!(chat("./a.png\n").says("reads only text").succeeds(), "");
    let expected = chat("\"\"\"Shrink ./a.png\"\"\"\n").succeeds();
    assert_eq!(chat("Shrink ./a.png\n").says("reads only text").succeeds(), expected);
}
