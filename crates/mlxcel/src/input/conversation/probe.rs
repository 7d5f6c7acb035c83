//! What a template can do, learnt by rendering small conversations.

use serde_json::{Map, Value, json};

use super::variables::{Form, Renderer};
use crate::input::message::Role;
use crate::input::part::{ImagePart, Part};
use crate::{Chat, Message};

/// Texts that no template writes itself.
const QUESTION: &str = "probe0question";
const ANSWER: &str = "probe0answer";
const TOOL: &str = "probe0tool";

pub(in crate::input) struct Profile {
    pub form: Form,
    pub shows_tools: bool,
    /// What follows the assistant's text in a conversation's last message.
    pub ending: String,
    /// All that the probes rendered, which has every token that the template builds turns with.
    pub sample: String,
}

impl Profile {
    /// `image_marker` is `None` for a model that reads only text.
    pub fn learn(
        renderer: Renderer,
        variables: &Map<String, Value>,
        image_marker: Option<&str>,
    ) -> Self {
        let chat = |messages: Vec<Message>| Chat {
            messages,
            variables: variables.clone(),
            ..Chat::default()
        };
        let exchange = || vec![Message::user(QUESTION), Message::assistant(ANSWER)];
        let form = match image_marker {
            Some(marker) => form_for_images(renderer, chat(exchange()), marker),
            None => Form::Text,
        };
        let render = |chat: &Chat| renderer.render(chat, &form).unwrap_or_default();

        let mut answered = chat(exchange());
        answered.variables.insert("add_generation_prompt".into(), false.into());
        let answered = render(&answered);
        let instructed = render(&chat(vec![Message::system("a"), Message::user(QUESTION)]));
        let with_tool = |messages| Chat { tools: Some(vec![tool()]), ..chat(messages) };
        let offered = render(&with_tool(vec![Message::user(QUESTION)]));
        let called = render(&with_tool(round_of_tool_use()));
        Self {
            // One that fails on this tool has at least looked at it.
            shows_tools: offered.contains(TOOL) || offered.is_empty(),
            ending: answered.rsplit_once(ANSWER).map_or("", |(_, ending)| ending).into(),
            sample: [answered, instructed, offered, called].concat(),
            form,
        }
    }

    /// What the template writes after the last message, to open the assistant's turn.
    pub fn generation_prompt(&self, renderer: Renderer, variables: &Map<String, Value>) -> String {
        let mut probe =
            Chat { variables: variables.clone(), ..Chat::new([Message::user(QUESTION)]) };
        let opened = renderer.render(&probe, &self.form).unwrap_or_default();
        probe.variables.insert("add_generation_prompt".into(), false.into());
        let Ok(history) = renderer.render(&probe, &self.form) else {
            return String::new();
        };
        let shared = opened.chars().zip(history.chars()).take_while(|(a, b)| a == b).count();
        opened.chars().skip(shared).collect()
    }
}

/// A template that expects parts drops a string without a word, and the reverse prints a list.
fn form_for_images(renderer: Renderer, mut chat: Chat, marker: &str) -> Form {
    let render =
        |chat: &Chat, always| renderer.render(chat, &Form::Parts { always }).unwrap_or_default();
    let of_strings = render(&chat, false);
    let takes_strings = of_strings.contains(QUESTION) && of_strings.contains(ANSWER);
    chat.messages[0].content.parts_mut().insert(0, Part::Image(ImagePart::Awaited));
    let of_parts = render(&chat, !takes_strings);
    if of_parts.contains(QUESTION) && of_parts.contains(marker) {
        Form::Parts { always: !takes_strings }
    } else {
        Form::Marked(marker.into())
    }
}

fn tool() -> Value {
    let property = json!({"type": "string", "description": "a"});
    let parameters = json!({"type": "object", "properties": {"a": property}, "required": ["a"]});
    json!({"type": "function", "function": {"name": TOOL, "description": "a", "parameters": parameters}})
}

fn round_of_tool_use() -> Vec<Message> {
    const ID: &str = "abcdefghi";
    let function = json!({"name": TOOL, "arguments": {"a": "a"}});
    let mut call = Message::assistant("");
    let calls = json!([{"id": ID, "type": "function", "function": function}]);
    call.fields.insert("tool_calls".into(), calls);
    let mut result = Message::new(Role::Tool, "a".into());
    result.fields.insert("tool_call_id".into(), ID.into());
    result.fields.insert("name".into(), TOOL.into());
    vec![Message::user(QUESTION), call, result]
}
