//! Puts earlier reasoning where a template reads it.

use serde_json::Value;

use super::needs::ToolNeeds;
use super::prober::{ANSWER, Prober, THOUGHT, answer, question, quotes};
use crate::chat::message::{Content, Message, Part, Role};

#[derive(Clone, Copy)]
enum Place {
    Field(&'static str),
    /// The first part of the content.
    Part,
}

pub(crate) struct ReasoningForm {
    place: Place,
    /// Beside calls it takes either reasoning or a text, and shows both as reasoning.
    excludes_text: bool,
    /// Turns with reasoning, as the template renders them.
    pub sample: String,
}

impl ReasoningForm {
    /// `None` if the template shows no reasoning.
    pub fn learn(prober: Prober, tools: &ToolNeeds) -> Option<Self> {
        let render = |mut messages: Vec<Message>, place: Place| {
            place.put(&mut messages[1], THOUGHT.into());
            prober.with_tool(prober.offers_tool || messages.len() > 2).render(messages)
        };
        let fields = ["reasoning_content", "thinking", "reasoning"].map(Place::Field);
        fields.into_iter().chain([Place::Part]).find_map(|place| {
            let in_round = render(tools.round(""), place);
            let sample = render(vec![question(), answer()], place) + &in_round;
            let is_printed_list = matches!(place, Place::Part) && quotes(&sample, "thinking");
            (sample.contains(THOUGHT) && !is_printed_list).then(|| Self {
                place,
                excludes_text: !in_round.is_empty()
                    && render(tools.round(ANSWER), place).is_empty(),
                sample,
            })
        })
    }

    pub fn apply(&self, message: &mut Message) {
        let own = match self.place {
            Place::Field(name) => message.fields.get(name).and_then(Value::as_str),
            Place::Part => None,
        };
        let own = own.filter(|text| !text.is_empty()).map(String::from);
        let reasoning = own.or_else(|| message.reasoning());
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

impl Place {
    fn put(self, message: &mut Message, reasoning: String) {
        match self {
            Self::Field(name) => {
                message.fields.insert(name.into(), reasoning.into());
            }
            Self::Part => message.content.parts_mut().insert(0, Part::Thinking(reasoning)),
        }
    }
}
