//! Writes a code block, with a class on whatever gets a colour.

use std::sync::LazyLock;
use std::time::Instant;

use ammonia::clean_text;
use syntect::easy::ScopeRegionIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};

/// Each run of lines is an element, so that the browser lays out only those in view.
const LINES_PER_RUN: usize = 50;
/// Grammars are slow on minified code. From a longer line on, a block stays plain.
const MAX_LINE_BYTES: usize = 2000;

/// The first that matches a scope gives its class. An empty class is no colour.
pub(super) const CLASSES: [(&str, &str); 15] = [
    ("comment", "comment"),
    ("string", "string"),
    ("constant", "constant"),
    ("keyword.operator", ""),
    ("keyword", "keyword"),
    ("storage", "keyword"),
    ("entity.name.tag", "keyword"),
    ("entity", "name"),
    ("support", "name"),
    ("variable.function", "name"),
    ("variable.language", "constant"),
    ("meta.interpolation", ""),
    ("markup.heading", "name"),
    ("markup.inserted", "string"),
    ("markup.deleted", "keyword"),
];

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(two_face::syntax::extra_newlines);
static SCOPES: LazyLock<Vec<(Scope, &str)>> = LazyLock::new(|| {
    CLASSES.iter().filter_map(|&(scope, class)| Some((Scope::new(scope).ok()?, class))).collect()
});

pub(super) fn write(source: &str, language: &str, deadline: Instant) -> String {
    let mut html = format!(r#"<div class="code" data-language="{}">"#, clean_text(language));
    let mut painter = Painter::of(language);
    let lines: Vec<_> = source.split_inclusive('\n').collect();
    for run in lines.chunks(LINES_PER_RUN) {
        html.push_str("<pre><code>");
        for line in run {
            let is_cheap = line.len() <= MAX_LINE_BYTES && Instant::now() < deadline;
            match painter.as_mut().filter(|_| is_cheap).and_then(|painter| painter.paint(line)) {
                Some(painted) => html.push_str(&painted),
                None => {
                    painter = None;
                    html.push_str(&clean_text(line));
                }
            }
        }
        html.push_str("</code></pre>");
    }
    html + "</div>"
}

struct Painter {
    parser: ParseState,
    scopes: ScopeStack,
}

impl Painter {
    fn of(language: &str) -> Option<Self> {
        let token = match language {
            "" => return None,
            "shell" | "console" => "bash",
            "csharp" => "cs",
            "golang" => "go",
            "jsx" => "tsx",
            "jsonc" => "json",
            _ => language,
        };
        let syntax = SYNTAXES.find_syntax_by_token(token)?;
        Some(Self { parser: ParseState::new(syntax), scopes: ScopeStack::new() })
    }

    fn paint(&mut self, line: &str) -> Option<String> {
        let changes = self.parser.parse_line(line, &SYNTAXES).ok()?;
        let mut regions = Vec::new();
        for (text, change) in ScopeRegionIterator::new(&changes, line) {
            self.scopes.apply(change).ok()?;
            if !text.is_empty() {
                regions.push((self.class(), text));
            }
        }
        let spans = regions.chunk_by(|one, next| one.0 == next.0).map(|span| {
            let text: String = span.iter().map(|(_, text)| clean_text(text)).collect();
            match span[0].0 {
                "" => text,
                class => format!(r#"<span class="{class}">{text}</span>"#),
            }
        });
        Some(spans.collect())
    }

    fn class(&self) -> &'static str {
        let class_of = |&scope| SCOPES.iter().find(|(known, _)| known.is_prefix_of(scope));
        self.scopes.as_slice().iter().rev().find_map(class_of).map_or("", |(_, class)| class)
    }
}
