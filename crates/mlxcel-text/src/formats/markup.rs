//! Which formats one model writes, and which of their markers are tokens of its vocabulary.

use std::sync::Arc;

use super::call_format::CallFormat;
use super::calls::{CALL_FORMATS, asked_for_by};
use super::reasoning::{REASONING_FORMATS, ReasoningFormat};

/// The tokens of a vocabulary that markers are made of. Where such a token exists, only the token
/// is the marker. The same characters in other tokens are plain text.
#[derive(Clone, Debug, Default)]
pub(crate) struct MarkerTokens(Arc<[(u32, String)]>);

impl MarkerTokens {
    /// Picks the marker tokens out of a vocabulary's added tokens.
    pub fn among<'a>(added_tokens: impl IntoIterator<Item = (u32, &'a str)>) -> Self {
        let of_calls = CALL_FORMATS.iter().map(CallFormat::spellings);
        let of_reasoning = REASONING_FORMATS.iter().map(ReasoningFormat::spellings);
        let spellings = Vec::from_iter(of_calls.chain(of_reasoning)).join(" ");
        let is_tag = |text: &str| {
            let is_one_word = !text.contains(char::is_whitespace);
            text.len() > 2
                && is_one_word
                && text.starts_with(['<', '[', '｜'])
                && text.ends_with(['>', ']', '｜'])
        };
        let tags = added_tokens.into_iter().filter(|(_, text)| is_tag(text));
        let used = tags.filter(|(_, text)| spellings.contains(text));
        Self(used.map(|(id, text)| (id, text.to_owned())).collect())
    }

    pub fn spelling(&self, id: u32) -> Option<&str> {
        self.0.iter().find(|(known, _)| *known == id).map(|(_, text)| text.as_str())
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
    /// Recognises a model's formats. `sample` is its template's rendering of reasoning and of a
    /// call of `tool`. If that shows no known format, the vocabulary's marker tokens decide.
    pub fn learn(sample: &str, tool: &str, shows_calls: bool, tokens: MarkerTokens) -> Self {
        let of_template = || CALL_FORMATS.iter().filter(|format| shows_calls && !format.is_stray);
        let calls = (of_template().find(|format| sample.contains(&format.beginning_of(tool))))
            .or_else(|| of_template().find(|format| tokens.has_any_in(format.opener())))
            .or_else(|| asked_for_by(sample));
        let reasoning = ReasoningFormat::shown_in(sample)
            .or_else(|| REASONING_FORMATS.iter().find(|format| tokens.has_any_in(format.open)));
        Self {
            calls: calls.unwrap_or(&CALL_FORMATS[0]),
            reasoning: reasoning.unwrap_or(&REASONING_FORMATS[0]),
            tokens,
        }
    }

    /// The markup for a request that switches `thinking` on, for which `template` may ask the model
    /// for more markers.
    pub fn when_thinking(self, template: &str) -> Self {
        Self {
            reasoning: ReasoningFormat::asked_for_by(template).unwrap_or(self.reasoning),
            ..self
        }
    }

    /// The call formats of the model's family.
    pub fn family_call_formats(&self) -> Vec<&'static CallFormat> {
        CALL_FORMATS.iter().filter(|format| format.family == self.calls.family).collect()
    }

    /// The call formats to look for: the family's, and then the others, into which models stray. If
    /// the model has a token to open a call with, an opener that it can only spell out is a
    /// quotation, and that format is left out. So is one that would hold back any answer's first word.
    pub fn likely_call_formats(&self) -> Vec<&'static CallFormat> {
        let is_spelt = |format: &CallFormat| {
            !format.open.is_empty() && !self.tokens.has_any_in(format.opener())
        };
        let of_family = self.family_call_formats();
        let has_token = of_family.iter().any(|format| self.tokens.has_any_in(format.opener()));
        let others = (CALL_FORMATS.iter())
            .filter(|format| format.family != self.calls.family && !format.begins_with_name());
        of_family
            .into_iter()
            .chain(others.filter(|format| !(has_token && is_spelt(format))))
            .collect()
    }
}
