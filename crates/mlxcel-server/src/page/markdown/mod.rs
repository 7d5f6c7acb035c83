//! Turns what a model wrote into HTML that runs nothing and fetches nothing.

mod code;
mod cut;
mod delimiters;
mod dialect;
mod formula;
mod html;
mod sanitize;
#[cfg(test)]
mod tests;

use serde::Serialize;

/// The stack that rendering needs, since formulas are parsed by recursion.
pub(super) const STACK_BYTES: usize = 64 << 20;

#[derive(Default, Serialize)]
pub(super) struct Rendered {
    /// The HTML that further text will not change.
    settled: String,
    /// The HTML of `rest`.
    open: String,
    /// The Markdown to send again, in front of further text.
    rest: String,
    /// Whether the first block of `rest` carries on the last block of `settled`.
    continues: bool,
}

pub(super) fn render_whole(text: &str) -> Rendered {
    Rendered { settled: to_html(text), ..Rendered::default() }
}

/// Renders a text that is still being written, so that only its end has to be rendered again.
pub(super) fn render_partial(text: &str) -> Rendered {
    let cut::Cut { settled, rest, continues } = cut::cut(text);
    Rendered { settled: to_html(settled), open: to_html(&rest), rest, continues }
}

fn to_html(text: &str) -> String {
    sanitize::clean(&html::write(&delimiters::normalize(text)))
}
