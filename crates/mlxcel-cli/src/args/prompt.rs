//! The ways to give a prompt.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use mlxcel::{Chat, Message, Prompt, Tokenizer, decode_text, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Args)]
#[command(next_help_heading = "Prompt")]
pub struct TemplateArgs {
    /// Instructions that go before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// More variables for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_config: Option<Map<String, Value>>,
}

impl TemplateArgs {
    /// The conversation before the user has said anything.
    pub fn chat(&self) -> Result<Chat> {
        let mut chat = Chat::new(self.system_prompt.iter().map(Message::system));
        chat.template = self.chat_template.as_ref().map(read_text).transpose()?;
        chat.variables = self.chat_template_config.clone().unwrap_or_default();
        Ok(chat)
    }

    fn is_used(&self) -> bool {
        self.system_prompt.is_some()
            || self.chat_template.is_some()
            || self.chat_template_config.is_some()
    }
}

const TEMPLATE_FLAGS: [&str; 3] = ["system_prompt", "chat_template", "chat_template_config"];

#[derive(Args)]
#[command(next_help_heading = "Prompt", group = ArgGroup::new("input").required(true))]
pub struct PromptArgs {
    /// What the user says; `-` reads it from stdin
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", group = "input")]
    prompt_file: Option<PathBuf>,
    /// A JSON list of messages, or an object with `messages` and `tools`
    #[arg(long, value_name = "FILE", group = "input")]
    messages: Option<PathBuf>,
    /// Token ids, taken as they are
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', group = "input", conflicts_with_all = TEMPLATE_FLAGS,
          value_parser = |id: &str| id.trim().parse::<u32>())]
    prompt_ids: Option<Vec<u32>>,
    /// Continue the text itself, with no chat template
    #[arg(long, conflicts_with = "messages", conflicts_with_all = TEMPLATE_FLAGS)]
    ignore_chat_template: bool,
    #[command(flatten)]
    template: TemplateArgs,
}

/// A prompt that was read before the model loaded, so that a mistake in it shows at once.
pub struct Input {
    prompt: Prompt,
    /// The text to continue if the model turns out to have no chat template.
    plain: Option<String>,
}

impl Input {
    pub fn for_model(self, tokenizer: &Tokenizer) -> Prompt {
        self.plain.filter(|_| !tokenizer.has_chat_template()).map_or(self.prompt, Prompt::Text)
    }
}

impl PromptArgs {
    pub fn read(&self) -> Result<Input> {
        let exactly = |prompt| Ok(Input { prompt, plain: None });
        if let Some(ids) = &self.prompt_ids {
            return exactly(Prompt::Tokens(ids.clone()));
        }
        let mut chat = self.template.chat()?;
        if let Some(path) = &self.messages {
            let Conversation { messages, tools } = Conversation::read(path)?;
            if !chat.messages.is_empty() && messages[0].role() == "system" {
                bail!("{} has a system message already; drop --system-prompt", path.display());
            }
            chat.messages.extend(messages);
            chat.tools = tools;
            return exactly(chat.into());
        }
        let text = self.text()?;
        ensure!(!text.is_empty(), "the prompt is empty");
        if self.ignore_chat_template {
            return exactly(Prompt::Text(text));
        }
        chat.messages.push(Message::user(&text));
        Ok(Input { prompt: chat.into(), plain: (!self.template.is_used()).then_some(text) })
    }

    fn text(&self) -> Result<String> {
        match (&self.prompt_file, self.prompt.as_deref()) {
            (Some(path), _) => Ok(read_text(path)?),
            (None, Some("-")) => {
                let mut bytes = Vec::new();
                io::stdin().read_to_end(&mut bytes).context("cannot read stdin")?;
                decode_text(&bytes).context("stdin is not UTF-8 or UTF-16 text")
            }
            (None, text) => Ok(text.unwrap_or_default().to_owned()),
        }
    }
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a list of messages, or an object with `messages` and `tools`"
)]
struct Conversation {
    messages: Vec<Message>,
    tools: Option<Vec<Value>>,
}

impl Conversation {
    fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let conversation = if text.trim_start().starts_with('[') {
            serde_json::from_str(&text).map(|messages| Self { messages, tools: None })
        } else {
            serde_json::from_str(&text)
        };
        let conversation =
            conversation.with_context(|| format!("{} is not a conversation", path.display()))?;
        ensure!(!conversation.messages.is_empty(), "{} has no messages", path.display());
        Ok(conversation)
    }
}
