//! The ways to give a prompt.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use mlxcel::tools::{decode_text, read_text};
use mlxcel::{Chat, Image, Message, Prompt, Tokenizer};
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
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    chat_template_config: Option<Map<String, Value>>,
}

fn parse_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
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
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', group = "input",
        conflicts_with_all = TEMPLATE_FLAGS,
          value_parser = |id: &str| id.trim().parse::<u32>())]
    prompt_ids: Option<Vec<u32>>,
    /// A picture, which goes before the text; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "prompt_ids")]
    image: Vec<PathBuf>,

    /// Continue the text itself, with no chat template
    #[arg(long, conflicts_with = "messages", conflicts_with_all = TEMPLATE_FLAGS)]
    ignore_chat_template: bool,
    #[command(flatten)]
    template: TemplateArgs,
}

/// What a prompt is made from.
pub enum Source {
    Text(String),
    Conversation(Conversation),
    Tokens(Vec<u32>),
}

/// What the flags say about every prompt.
pub struct PromptStyle {
    opening: Chat,
    ignores_template: bool,
    insists_on_template: bool,
    images: Vec<Image>,
}

impl PromptArgs {
    /// Reading comes before the model loads, so that a mistake shows at once.
    pub fn source(&self) -> Result<Source> {
        let text =
            match (&self.prompt_ids, &self.messages, &self.prompt_file, self.prompt.as_deref()) {
                (Some(ids), ..) => return Ok(Source::Tokens(ids.clone())),
                (_, Some(path), ..) => return Conversation::read(path).map(Source::Conversation),
                (_, _, Some(path), _) => read_text(path)?,
                (.., Some("-")) => read_input(Path::new("-"))?,
                (.., text) => text.unwrap_or_default().to_owned(),
            };
        ensure!(!text.is_empty() || !self.image.is_empty(), "the prompt is empty");
        Ok(Source::Text(text))
    }

    pub fn style(&self) -> Result<PromptStyle> {
        Ok(PromptStyle {
            opening: self.template.chat()?,
            ignores_template: self.ignore_chat_template,
            insists_on_template: self.template.is_used(),
            images: self.image.iter().map(Image::open).collect::<Result<_, _>>()?,
        })
    }
}

impl PromptStyle {
    /// The prompt from `source`, with the flags' images and then `more_images`.
    pub fn prompt(
        &self,
        source: Source,
        more_images: Vec<Image>,
        tokenizer: &Tokenizer,
    ) -> Result<Prompt> {
        let mut chat = self.opening.clone();
        let images = [self.images.clone(), more_images].concat();
        let is_plain =
            self.ignores_template || !(self.insists_on_template || tokenizer.has_chat_template());
        match source {
            Source::Tokens(ids) if images.is_empty() => return Ok(Prompt::Tokens(ids)),
            Source::Tokens(_) => bail!("token ids cannot be combined with images"),
            Source::Text(text) if text.is_empty() && images.is_empty() => {
                bail!("the prompt is empty")
            }
            Source::Text(text) if is_plain => return Ok(Prompt::Illustrated(text, images)),
            Source::Text(text) => chat.messages.push(Message::user(text)),
            Source::Conversation(Conversation { messages, tools }) => {
                ensure!(
                    !self.ignores_template,
                    "messages need the chat template; drop --ignore-chat-template"
                );
                let has_system = messages.first().is_some_and(|first| first.role() == "system");
                ensure!(
                    chat.messages.is_empty() || !has_system,
                    "the conversation has a system message already; drop --system-prompt"
                );
                chat.messages.extend(messages);
                chat.tools = tools;
            }
        }
        for image in images {
            let messages = &mut chat.messages;
            let place = messages
                .iter()
                .position(Message::lacks_image)
                .or(messages.iter().rposition(|message| message.role() == "user"));
            let place =
                place.context("the conversation has no user message to put the image in")?;
            messages[place] = messages[place].clone().with_image(image);
        }
        Ok(chat.into())
    }
}

/// A text file, or stdin for `-`.
pub fn read_input(path: &Path) -> Result<String> {
    if path != "-" {
        return Ok(read_text(path)?);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).context("cannot read stdin")?;
    decode_text(&bytes).context("stdin is not UTF-8 or UTF-16 text")
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a list of messages, or an object with `messages` and `tools`"
)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Value>>,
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
