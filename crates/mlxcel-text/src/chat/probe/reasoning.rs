//! Where a template looks for the reasoning of earlier turns.

use serde_json::Value;

use super::needs::ToolNeeds;
use super::prober::{ANSWER, Prober, THOUGHT, answer, question, quotes};
use crate::chat::message::{Content, Message, Part, Role};

#[derive(Clone, Copy)]
enum ReasoningPlace {
    Field(&'static str),
    /// The first part of the content.
    Part,
}

pub(crate) struct ReasoningForm {
    place: ReasoningPlace,
    /// In a message with calls, the template takes reasoning or a text but not both, and shows
    /// either as reasoning.
    excludes_text: bool,
    /// Turns with reasoning, as the template renders them.
    pub sample: String,
}

impl ReasoningForm {
    /// `None` if the template shows no reasoning.
    pub fn learn(prober: Prober, tools: &ToolNeeds) -> Option<Self> {
        let render = |mut messages: Vec<Message>, place: ReasoningPlace| {
            place.put(&mut messages[1], THOUGHT.into());
            prober.with_tool(prober.offers_tool || messages.len() > 2).render(messages)
        };
        let fields = ["reasoning_content", "thinking", "reasoning"].map(ReasoningPlace::Field);
        fields.into_iter().chain([ReasoningPlace::Part]).find_map(|place| {
            let in_round = render(tools.round(""), place);
            let sample = render(vec![question(), answer()], place) + &in_round;
            let is_printed_list =
                matches!(place, ReasoningPlace::Part) && quotes(&sample, "thinking");
            (sample.contains(THOUGHT) && !is_printed_list).then(|| Self {
                place,
                excludes_text: !in_round.is_empty()
                    && render(tools.round(ANSWER), place).is_empty(),
                sample,
            })
        })
    }

    /// Puts the reasoning of an assistant's message where the template looks for it.
    pub fn apply(&self, message: &mut Message) {
        let in_place = match self.place {
            ReasoningPlace::Field(name) => message.fields.get(name).and_then(Value::as_str),
            ReasoningPlace::Part => None,
        };
        let in_place = in_place.filter(|text| !text.is_empty()).map(String::from);
        let reasoning = in_place.or_else(|| message.reasoning());
        let Some(mut reasoning) = reasoning.filter(|_| message.role == Role::Assistant) else {
            return;
        };
        if self.excludes_text && message.has_calls() {
            message.content.join_texts();
            if let Content::Text(text) = &mut message.content
                && !text.is_empty()
            {
                reasoning.extend(["\n\n", &std::mem::take(text)]);
            }
        }
        self.place.put(message, reasoning);
    }
}

impl ReasoningPlace {
    fn put(self, message: &mut Message, reasoning: String) {
        match self {
            Self::Field(name) => {
                message.fields.insert(name.into(), reasoning.into());
            }
            Self::Part => message.content.parts_mut().insert(0, Part::Thinking(reasoning)),
        }
    }
}
