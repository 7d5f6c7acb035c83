//! The formats of reasoning.

/// The markers around a model's reasoning, and around its answer if it has any.
#[derive(Debug)]
pub(crate) struct ReasoningFormat {
    pub open: &'static str,
    pub close: &'static str,
    /// What opens the next message, where a reply is made of several.
    pub next_message: Option<&'static str>,
    /// The markers that open the answer, if the family has any. The first is the usual one.
    pub answer_openers: &'static [&'static str],
    pub answer_close: Option<&'static str>,
}

const THINK: ReasoningFormat = ReasoningFormat {
    open: "<think>",
    close: "</think>",
    next_message: None,
    answer_openers: &[],
    answer_close: None,
};

const COMMAND_R: ReasoningFormat = ReasoningFormat {
    open: "<|START_THINKING|>",
    close: "<|END_THINKING|>",
    next_message: None,
    answer_openers: &["<|START_RESPONSE|>"],
    answer_close: Some("<|END_RESPONSE|>"),
};

pub(crate) static REASONING_FORMATS: [ReasoningFormat; 8] = [
    THINK,
    // Mistral
    ReasoningFormat { open: "[THINK]", close: "[/THINK]", ..THINK },
    // Gemma 4
    ReasoningFormat { open: "<|channel>thought", close: "<channel|>", ..THINK },
    // gpt-oss
    ReasoningFormat {
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        next_message: Some("<|start|>assistant"),
        answer_openers: &[
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ],
        answer_close: Some("<|end|>"),
    },
    COMMAND_R,
    // North Mini Code
    ReasoningFormat {
        answer_openers: &["<|START_TEXT|>"],
        answer_close: Some("<|END_TEXT|>"),
        ..COMMAND_R
    },
    // Muse Glimmer
    ReasoningFormat {
        open: " to=self<|message|>",
        close: "<|eom|>",
        next_message: Some("<|start|>assistant"),
        answer_openers: &[" to=user<|message|>", "<|message|>"],
        answer_close: Some("<|eom|>"),
    },
    // Inkling
    ReasoningFormat {
        open: "<|content_thinking|>",
        close: "<|end_message|>",
        next_message: Some("<|message_model|>"),
        answer_openers: &["<|content_text|>"],
        answer_close: Some("<|end_message|>"),
    },
];

/// Granite 3.3's format. It is not in the table, since another model's answer may well be a
/// `<response>` element.
static THINK_THEN_RESPOND: ReasoningFormat =
    ReasoningFormat { answer_openers: &["<response>"], answer_close: Some("</response>"), ..THINK };

impl ReasoningFormat {
    /// The format that the instructions in `template` ask for.
    pub(super) fn asked_for_by(template: &str) -> Option<&'static Self> {
        let format = &THINK_THEN_RESPOND;
        let mut markers = [format.open, format.close].into_iter().chain(format.answer_close);
        markers.all(|marker| template.contains(marker)).then_some(format)
    }

    /// The format that a template's `sample` shows. Its answer's markers tell apart the formats whose
    /// reasoning looks alike.
    pub fn shown_in(sample: &str) -> Option<&'static Self> {
        let alike = || REASONING_FORMATS.iter().filter(|format| sample.contains(format.open));
        let first = alike().next()?;
        let shows_answer = |format: &&Self| {
            format.open == first.open
                && format.answer_openers.iter().any(|opener| sample.contains(opener))
        };
        alike().find(shows_answer).or(Some(first))
    }

    /// The format whose reasoning `prompt` leaves open.
    pub fn opened_by(prompt: &str) -> Option<&'static Self> {
        let prompt = prompt.trim_end();
        REASONING_FORMATS.iter().find(|format| prompt.ends_with(format.open))
    }

    /// The format of the reasoning that `beginning`, the start of a reply, opens and does not
    /// close.
    pub fn left_open_by(beginning: &str) -> Option<&'static Self> {
        let beginning = beginning.trim_start();
        (REASONING_FORMATS.iter()).find(|format| {
            beginning.starts_with(format.open.trim_start()) && !beginning.contains(format.close)
        })
    }

    /// What ends a message and not the turn, where a reply is made of several.
    pub fn message_end(&self) -> Option<&'static str> {
        self.next_message.and(self.answer_close)
    }

    /// All the fixed text that the format can have, in which to look for marker tokens.
    pub(super) fn spellings(&self) -> String {
        let optional = [self.next_message, self.answer_close].map(Option::unwrap_or_default);
        [&[self.open, self.close], &optional, self.answer_openers].concat().join(" ")
    }
}
