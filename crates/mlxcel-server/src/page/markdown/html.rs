//! Writes Markdown's events as HTML, with raw HTML as text and images as links.

use std::time::{Duration, Instant};

use math_core::{LatexToMathML, MathDisplay};
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

use super::delimiters::MAX_FORMULA_BYTES;
use super::{EXTENSIONS, code};

/// What is nested more deeply keeps its text and loses its markup.
const MAX_DEPTH: usize = 32;
/// Code that comes after this time stays plain.
const TIME_FOR_COLOURS: Duration = Duration::from_secs(3);

pub(super) fn write(markdown: &str) -> String {
    let deadline = Instant::now() + TIME_FOR_COLOURS;
    let mut events = within_depth(Parser::new_ext(markdown, EXTENSIONS));
    let mut output = Vec::new();
    while let Some(event) = events.next() {
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                let source: String = events.by_ref().map_while(text_of).collect();
                output.push(markup(code::write(&source, language_of(&kind), deadline)));
            }
            Event::Start(Tag::HtmlBlock) => output.push(markup(r#"<p class="raw">"#)),
            Event::End(TagEnd::HtmlBlock) => output.push(markup("</p>")),
            Event::Html(text) | Event::InlineHtml(text) => output.push(Event::Text(text)),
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
            // Models write verse and addresses line by line.
            Event::SoftBreak => output.push(Event::HardBreak),
            _ => output.push(event),
        }
    }
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, output.into_iter());
    html
}

fn within_depth<'a>(events: impl Iterator<Item = Event<'a>>) -> impl Iterator<Item = Event<'a>> {
    let mut depth = 0;
    events.filter(move |event| match event {
        Event::Start(_) => {
            depth += 1;
            depth <= MAX_DEPTH
        }
        Event::End(_) => {
            depth -= 1;
            depth < MAX_DEPTH
        }
        _ => true,
    })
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
    if latex.len() <= MAX_FORMULA_BYTES
        && let Ok(converted) = LatexToMathML::default().convert_with_local_state(latex, display)
    {
        return markup(converted.mathml);
    }
    let dollars = if display == MathDisplay::Block { "$$" } else { "$" };
    Event::Text([dollars, latex, dollars].concat().into())
}

fn markup(html: impl Into<String>) -> Event<'static> {
    Event::InlineHtml(html.into().into())
}
