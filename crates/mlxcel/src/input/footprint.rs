//! About how much memory a request holds while it waits.

use serde_json::{Map, Value};

use super::content::Content;
use super::expectation::Reading;
use super::part::{ImagePart, Part};
use crate::{GenerateOptions, Message, Prompt};

/// What the allocator adds to a block.
const OVERHEAD: usize = 16;

impl Prompt {
    /// The memory that it holds, but for images that are decoded.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Illustrated(text, _) => text.len(),
            Self::Tokens(ids) => size_of_val(&ids[..]),
            Self::Chat(chat) => {
                let tools = chat.tools.iter().flatten().map(of_value);
                of_map(&chat.variables)
                    + tools.chain(chat.messages.iter().map(of_message)).sum::<usize>()
            }
        }
    }
}

impl GenerateOptions {
    /// The memory that they hold.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        let texts = self.stop.iter().chain(&self.regex).chain(&self.cache_salt);
        let texts = texts.chain(self.allowed_tools.iter().flatten());
        let texts = texts.chain(self.input_grammars.values().map(|grammar| &grammar.definition));
        texts.map(|text| size_of::<String>() + text.len() + OVERHEAD).sum::<usize>()
            + self.json_schema.as_ref().map_or(0, of_value)
            + size_of_val(&self.stop_tokens[..])
            + self.sampling.logit_bias.len() * size_of::<(u64, f64)>()
    }
}

impl Reading {
    pub fn bytes(&self) -> usize {
        self.tools.iter().map(|tool| tool.name.len() + of_value(&tool.parameters)).sum()
    }
}

fn of_message(message: &Message) -> usize {
    let of_part = |part: &Part| match part {
        Part::Text { text, fields } => text.len() + of_map(fields),
        Part::Image(ImagePart::Url { url, .. }) => url.len(),
        Part::Thinking(text) => text.len(),
        _ => 0,
    };
    let content = match &message.content {
        Content::Text(text) => text.len(),
        Content::Parts(parts) => parts.iter().map(|part| size_of::<Part>() + of_part(part)).sum(),
    };
    size_of::<Message>() + content + of_map(&message.fields)
}

fn of_value(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len() + OVERHEAD,
            Value::Array(items) => items.iter().map(of_value).sum::<usize>() + OVERHEAD,
            Value::Object(members) => of_map(members),
            _ => 0,
        }
}

/// Its table has room for at least three members, each with a hash and an index.
fn of_map(members: &Map<String, Value>) -> usize {
    let spare = 3_usize.saturating_sub(members.len()) * size_of::<(String, Value)>();
    let of_member = |(key, value): (&String, &Value)| {
        size_of::<(String, u64, usize)>() + key.len() + OVERHEAD + of_value(value)
    };
    spare + members.iter().map(of_member).sum::<usize>() + 4 * OVERHEAD
}
