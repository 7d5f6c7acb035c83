//! Which formats are one model's own, and which of their markers are tokens.

use std::sync::Arc;

use super::call_format::CallFormat;
use super::calls::{CALL_FORMATS, asked_for_by};
use super::reasoning::{REASONING_FORMATS, ReasoningFormat};

/// The tokens of a vocabulary that markers are made of. Only such a token is the marker: its spelling
/// in other tokens is text.
#[derive(Clone, Debug, Default)]
pub(crate) struct MarkerTokens(Arc<[(u32, String)]>);

impl MarkerTokens {
    pub fn among<'a>(added_tokens: impl IntoIterator<Item = (u32, &'a str)>) -> Self {
        let of_calls = CALL_FORMATS.iter().map(CallFormat::spellings);
        let of_reasoning = REASONING_FORMATS.iter().map(ReasoningFormat::spellings);
        let spellings = Vec::from_iter(of_calls.chain(of_reasoning)).join(" ");
        let is_tag = |text: &str| {
            let is_one_word = !text.contains(char::is_whitespace);
            text.len() > 2
                && is_one_word
                && text.starts_with(['<', '['])
                && text.ends_with(['>', ']'])
        };
        let tags = added_tokens.into_iter().filter(|(_, text)| is_tag(text));
        let used = tags.filter(|(_, text)| spellings.contains(text));
        Self(used.map(|(id, text)| (id, text.to_owned())).collect())
    }

    pub fn spelling(&self, id: u32) -> Option<&str> {
        self.0.iter().find(|(own, _)| *own == id).map(|(_, text)| text.as_str())
    }

    /// Each token in `marker`: where it starts, its id and its spelling.
    pub fn within<'a>(&'a self, marker: &'a str) -> impl Iterator<Item = (usize, u32, &'a str)> {
        self.0.iter().flat_map(move |(id, text)| {
            marker.match_indices(text.as_str()).map(move |(start, text)| (start, *id, text))
        })
    }

    pub fn has_any_in(&self, marker: &str) -> bool {
        self.within(marker).next().is_some()
    }
}

/// How one model marks its replies.
#[derive(Clone, Debug)]
pub(crate) struct Markup {
    pub calls: &'static CallFormat,
    pub reasoning: &'static ReasoningFormat,
    pub tokens: MarkerTokens,
}

impl Markup {
    /// `sample` is what the template made of reasoning, and of a call of `tool`. Where it shows
    /// neither, the vocabulary may.
    pub fn learn(sample: &str, tool: &str, shows_calls: bool, tokens: MarkerTokens) -> Self {
        let of_template = || CALL_FORMATS.iter().filter(|format| shows_calls && !format.is_stray);
        let calls = (of_template().find(|format| sample.contains(&format.beginning_of(tool))))
            .or_else(|| of_template().find(|format| tokens.has_any_in(format.opener())))
            .or_else(|| asked_for_by(sample));
        let reasoning = (REASONING_FORMATS.iter().find(|format| sample.contains(format.open)))
            .or_else(|| REASONING_FORMATS.iter().find(|format| tokens.has_any_in(format.open)));
        Self {
            calls: calls.unwrap_or(&CALL_FORMATS[0]),
            reasoning: reasoning.unwrap_or(&REASONING_FORMATS[0]),
            tokens,
        }
    }

    /// For a request that switches `thinking` on, where `template` may then ask for more markers.
    pub fn when_thinking(self, template: &str) -> Self {
        Self {
            reasoning: ReasoningFormat::asked_for_by(template).unwrap_or(self.reasoning),
            ..self
        }
    }

    pub fn own_call_formats(&self) -> Vec<&'static CallFormat> {
        CALL_FORMATS.iter().filter(|format| format.family == self.calls.family).collect()
    }

    /// Models stray into other families' formats. But one that has a token to open a call with only
    /// quotes those that it has to spell.
    pub fn likely_call_formats(&self) -> Vec<&'static CallFormat> {
        let is_spelt = |format: &CallFormat| {
            !format.open.is_empty() && !self.tokens.has_any_in(format.opener())
        };
        let own = self.own_call_formats();
        let has_token = own.iter().any(|format| self.tokens.has_any_in(format.opener()));
        let others = CALL_FORMATS.iter().filter(|format| format.family != self.calls.family);
        own.into_iter().chain(others.filter(|format| !(has_token && is_spelt(format)))).collect()
    }
}
