//! Writes Markdown's events as HTML, with raw HTML as text and images as links.

use std::time::{Duration, Instant};

use ammonia::clean_text;
use linkify::{LinkFinder, LinkKind};
use math_core::MathDisplay;
use pulldown_cmark::{
    CodeBlockKind, CowStr, Event, LinkType, Parser, Tag, TagEnd, TextMergeStream,
};

use super::code;
use super::dialect::EXTENSIONS;
use super::formula::to_mathml;

/// What is nested more deeply keeps its text and loses its markup.
const MAX_DEPTH: usize = 32;
/// Code that comes after this time stays plain.
const TIME_FOR_COLOURS: Duration = Duration::from_secs(3);

pub(super) fn write(markdown: &str) -> String {
    let deadline = Instant::now() + TIME_FOR_COLOURS;
    let mut events = TextMergeStream::new(events(markdown));
    let mut output = Vec::new();
    let mut open_links = 0;
    while let Some(event) = events.next() {
        match event {
            Event::Start(Tag::Link { .. } | Tag::Image { .. }) => open_links += 1,
            Event::End(TagEnd::Link | TagEnd::Image) => open_links -= 1,
            _ => {}
        }
        match event {
            Event::Text(text) if open_links == 0 => push_with_links(&mut output, &text),
            Event::Start(Tag::CodeBlock(kind)) => {
                let source: String = events.by_ref().map_while(text_of).collect();
                output.push(markup(code::write(&source, language_of(&kind), deadline)));
            }
            Event::Start(Tag::HtmlBlock) => output.push(markup(r#"<p class="raw">"#)),
            Event::End(TagEnd::HtmlBlock) => output.push(markup("</p>")),
            Event::Start(Tag::Image { link_type, dest_url, title, id }) => {
                output.push(Event::Start(Tag::Link { link_type, dest_url, title, id }));
                output.push(Event::Text("Image: ".into()));
            }
            Event::End(TagEnd::Image) => output.push(Event::End(TagEnd::Link)),
            Event::Start(Tag::Table(_)) => output.extend([markup(r#"<div class="table">"#), event]),
            Event::End(TagEnd::Table) => output.extend([event, markup("</div>")]),
            Event::InlineMath(latex) => output.push(formula(&latex, MathDisplay::Inline)),
            Event::DisplayMath(latex) => output.push(formula(&latex, MathDisplay::Block)),
            Event::TaskListMarker(done) => {
                output.push(Event::Text(if done { "☑ " } else { "☐ " }.into()));
            }
            _ => output.push(event),
        }
    }
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, output.into_iter());
    html
}

/// The parser's events within the limit of depth, with raw HTML escaped and lines as they were written.
fn events(markdown: &str) -> impl Iterator<Item = Event<'_>> {
    let mut depth = 0;
    let events = Parser::new_ext(markdown, EXTENSIONS).into_offset_iter();
    events.filter_map(move |(event, range)| match event {
        Event::Start(_) => {
            depth += 1;
            (depth <= MAX_DEPTH).then_some(event)
        }
        Event::End(_) => {
            depth -= 1;
            (depth < MAX_DEPTH).then_some(event)
        }
        Event::Html(text) | Event::InlineHtml(text) => Some(markup(clean_text(&text))),
        // Models write verse line by line, and code without a fence.
        Event::SoftBreak => {
            let line = &markdown[range.end..];
            let indent = &line[..line.len() - line.trim_start_matches([' ', '\t']).len()];
            if depth > 1 || indent.is_empty() {
                return Some(Event::HardBreak);
            }
            Some(markup(format!(r#"<br><span class="raw">{indent}</span>"#)))
        }
        _ => Some(event),
    })
}

/// Makes a link of each address on the web.
fn push_with_links(output: &mut Vec<Event>, text: &str) {
    for span in LinkFinder::new().kinds(&[LinkKind::Url]).spans(text) {
        let piece = CowStr::from(span.as_str().to_owned());
        if span.kind().is_some() && piece.starts_with("http") {
            let link = Tag::Link {
                link_type: LinkType::Autolink,
                dest_url: piece.clone(),
                title: "".into(),
                id: "".into(),
            };
            output.extend([Event::Start(link), Event::Text(piece), Event::End(TagEnd::Link)]);
        } else {
            output.push(Event::Text(piece));
        }
    }
}

fn text_of(event: Event) -> Option<String> {
    if let Event::Text(text) = event { Some(text.into_string()) } else { None }
}

fn language_of<'a>(kind: &'a CodeBlockKind) -> &'a str {
    match kind {
        CodeBlockKind::Fenced(info) => info.split([' ', ',', ':', '{']).next().unwrap_or_default(),
        CodeBlockKind::Indented => "",
    }
}

fn formula(latex: &str, display: MathDisplay) -> Event<'static> {
    if let Some(mathml) = to_mathml(latex, display) {
        return markup(mathml);
    }
    let dollars = if display == MathDisplay::Block { "$$" } else { "$" };
    Event::Text([dollars, latex, dollars].concat().into())
}

fn markup(html: impl Into<String>) -> Event<'static> {
    Event::InlineHtml(html.into().into())
}
