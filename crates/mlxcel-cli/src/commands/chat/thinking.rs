//! `/set think`.

use std::str::FromStr;

use anyhow::{Context, Result};
use mlxcel::{Chat, Message, Tokenizer};
use mlxcel_server::request::{Fields, take_template_settings};
use serde_json::json;

const EFFORT: &str = "reasoning_effort";
const LEVELS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Clone, Copy)]
pub enum Thinking {
    Switch(bool),
    Level(&'static str),
}

impl FromStr for Thinking {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.to_lowercase().as_str() {
            "" | "on" | "true" => Self::Switch(true),
            "off" | "false" | "none" => Self::Switch(false),
            level => Self::Level(LEVELS.into_iter().find(|known| *known == level).with_context(
                || format!("think cannot be `{text}`; it is on, off, {}", LEVELS.join(", ")),
            )?),
        })
    }
}

impl Thinking {
    /// Sets the template's variables as a request to the server would.
    pub fn apply(self, chat: &mut Chat) -> Result<()> {
        let request = match self {
            Self::Switch(is_on) => json!({"enable_thinking": is_on}),
            Self::Level(level) => json!({EFFORT: level}),
        };
        chat.variables.shift_remove(EFFORT);
        take_template_settings(&mut Fields::lenient(&request.to_string())?, chat)?;
        Ok(())
    }

    /// Says what the template of `chat` lacks to follow this setting, if anything.
    pub fn obstacle(self, chat: &Chat, tokenizer: &Tokenizer) -> Option<&'static str> {
        let prompt = |thinking: Self| {
            let mut probe = chat.clone();
            probe.messages = vec![Message::user("Hello")];
            thinking.apply(&mut probe).ok()?;
            Some(tokenizer.encode(&probe.into()).ok()?.text)
        };
        let has_switch = prompt(Self::Switch(false)) != prompt(Self::Switch(true));
        let has_levels = prompt(Self::Level("minimal")) != prompt(Self::Level("max"));
        match (self, has_switch, has_levels) {
            (_, false, false) => Some("has no setting for thinking, so this changes nothing"),
            (Self::Switch(false), false, true) => {
                Some("cannot switch thinking off; try /set think low")
            }
            (Self::Level(_), true, false) => Some("knows no levels, so thinking is just on"),
            _ => None,
        }
    }
}
