//! The ways to give a prompt.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use mlxcel::{Chat, Media, Message, Prompt, Tokenizer};
use mlxcel_base::read_text;
use mlxcel_text::template::template_in;
use serde_json::{Map, Value, json};

use super::{MediaArgs, MediaFile, ModelArgs, open_media};
use crate::files::{has_piped_input, parse_json, read_conversation, read_input};
use crate::terminal::{self, progress};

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
    #[arg(long, value_name = "JSON", value_parser = parse_json::<Map<String, Value>>, visible_alias = "chat-template-args")]
    chat_template_config: Option<Map<String, Value>>,
    /// Read control tokens that users and tools type, such as <|im_end|>, as those tokens
    #[arg(long)]
    parse_special_tokens: bool,
}

impl TemplateArgs {
    /// The conversation before the user has said anything.
    pub fn chat(&self) -> Result<Chat> {
        let mut chat = Chat::new(self.system_prompt.iter().map(Message::system));
        if let Some(path) = &self.chat_template {
            let template = template_in(read_text(path)?);
            chat.template = Some(
                template.with_context(|| format!("{} is not a chat template", path.display()))?,
            );
        }
        chat.parse_special_tokens = self.parse_special_tokens;
        chat.variables = self.chat_template_config.clone().unwrap_or_default();
        Ok(chat)
    }

    pub fn system_prompt(&self) -> Option<&str> {
        self.system_prompt.as_deref()
    }

    fn is_used(&self) -> bool {
        self.system_prompt.is_some()
            || self.chat_template.is_some()
            || self.chat_template_config.is_some()
    }
}

const TEMPLATE_FLAGS: [&str; 3] = ["system_prompt", "chat_template", "chat_template_config"];

#[derive(Args)]
#[command(
    next_help_heading = "Prompt",
    group = ArgGroup::new("input").args(["image", "video", "audio"]).required(true).multiple(true),
    group = ArgGroup::new("whole_input").conflicts_with_all(["prompt", "prompt_file"]),
)]
pub struct PromptArgs {
    /// The model, unless --model names it, and what the user says
    #[arg(value_names = ["MODEL", "TEXT"], group = "input", num_args = 1..=2, help_heading = None)]
    words: Vec<String>,
    /// What the user says; `-` reads it from stdin
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// What the user says, from a file, or from stdin for `-`; it goes after any other text
    #[arg(long, value_name = "FILE", group = "input")]
    prompt_file: Option<PathBuf>,
    /// A JSON list of messages, or an object with `messages` and `tools`
    #[arg(long, value_name = "FILE", groups = ["input", "whole_input"])]
    messages: Option<PathBuf>,
    /// Token ids, taken as they are
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', groups = ["input", "whole_input"],
        conflicts_with = "media", conflicts_with_all = TEMPLATE_FLAGS,
          value_parser = |id: &str| id.trim().parse::<u32>())]
    prompt_ids: Option<Vec<u32>>,
    #[command(flatten)]
    media: MediaArgs,

    /// Continue the text itself, with no chat template
    #[arg(long, conflicts_with = "messages", conflicts_with_all = TEMPLATE_FLAGS)]
    ignore_chat_template: bool,
    /// Go on with the last message, which is the assistant's, rather than start a new one
    #[arg(long, conflicts_with_all = ["prompt", "prompt_file", "prompt_ids", "ignore_chat_template"])]
    continue_final_message: bool,
    #[command(flatten)]
    template: TemplateArgs,
}

/// What a prompt is made from.
pub enum PromptSource {
    Text(String),
    /// A conversation. Its template variables are in the [`PromptStyle`] instead.
    Conversation(Chat),
    Tokens(Vec<u32>),
}

/// What the flags say about every prompt.
#[derive(Clone)]
pub struct PromptStyle {
    /// The chat before any turn: the system message, the template and its variables.
    opening: Chat,
    ignores_template: bool,
    /// Whether a flag needs the template, so that a model without one is an error.
    insists_on_template: bool,
    media: Vec<Media>,
}

impl PromptArgs {
    /// Decides which positional argument is the model and which is the text. With `is_batch`, the
    /// input comes from `--batch`.
    pub fn assign_words(&mut self, model: &mut ModelArgs, is_batch: bool) -> Result<()> {
        let has_text = is_batch
            || self.prompt.is_some()
            || self.messages.is_some()
            || self.prompt_ids.is_some();
        if self.words.len() > usize::from(!has_text)
            || !self.words.is_empty() && model.source().is_err()
        {
            model.set(Some(self.words.remove(0).into()))?;
        }
        if let Some(text) = self.words.pop() {
            ensure!(
                !has_text && self.words.is_empty(),
                "`{text}` is one prompt too many; put the whole text in quotes"
            );
            self.prompt = Some(text);
        }
        Ok(())
    }

    /// Reads the input. Call this before the model loads, so that a mistake shows at once. A file of messages
    /// may add variables to `style`.
    pub fn source(&self, style: &mut PromptStyle) -> Result<PromptSource> {
        if let Some(ids) = &self.prompt_ids {
            return Ok(PromptSource::Tokens(ids.clone()));
        }
        if let Some(path) = &self.messages {
            let mut chat = style.blank_chat();
            read_conversation(path, &mut chat)?;
            chat.variables.append(&mut style.opening.variables);
            style.opening.variables = std::mem::take(&mut chat.variables);
            return Ok(PromptSource::Conversation(chat));
        }
        let reads_stdin = self.prompt.as_deref() == Some("-")
            || self.prompt_file.as_deref().is_some_and(is_stdin);
        if !reads_stdin && has_piped_input() {
            terminal::note("stdin is not read; add `--prompt-file -` to put it after the prompt");
        }
        let typed = match self.prompt.as_deref() {
            Some("-") => Some(read_input(Path::new("-"))?),
            other => other.map(String::from),
        };
        let from_file = self.prompt_file.as_deref().map(read_input).transpose()?;
        let texts =
            Vec::from_iter(typed.into_iter().chain(from_file).filter(|text| !text.is_empty()));
        ensure!(!texts.is_empty() || !self.media_files().is_empty(), "the prompt is empty");
        Ok(PromptSource::Text(texts.join("\n\n")))
    }

    pub fn media_files(&self) -> Vec<MediaFile> {
        self.media.files()
    }

    /// What these flags say about every prompt, apart from its media, for a batch's fingerprint.
    pub fn describe(&self, style: &PromptStyle) -> Value {
        let chat = &style.opening;
        json!([
            self.template.system_prompt,
            chat.template,
            chat.variables,
            chat.parse_special_tokens,
            chat.continue_final_message,
            style.ignores_template,
        ])
    }

    pub fn style(&self) -> Result<PromptStyle> {
        let mut opening = self.template.chat()?;
        opening.continue_final_message = self.continue_final_message;
        Ok(PromptStyle {
            opening,
            ignores_template: self.ignore_chat_template,
            insists_on_template: self.template.is_used() || self.continue_final_message,
            media: progress::during("opening the files", || open_media(&self.media_files()))?,
        })
    }
}

fn is_stdin(path: &Path) -> bool {
    path == "-" || path == "/dev/stdin"
}

impl PromptStyle {
    /// An empty chat to read a file's conversation into.
    pub fn blank_chat(&self) -> Chat {
        let mut chat = Chat::default();
        chat.continue_final_message = self.opening.continue_final_message;
        chat
    }

    /// Adds variables for the template, which outrank those of the flag.
    pub fn with_variables(mut self, variables: Map<String, Value>) -> Self {
        self.insists_on_template |= !variables.is_empty();
        self.opening.variables.extend(variables);
        self
    }

    /// Has a text continued as it is, with no chat template.
    pub fn without_template(self) -> Self {
        Self { ignores_template: true, ..self }
    }

    /// The prompt from `source`, with the flags' media and then `more_media`.
    pub fn prompt(
        &self,
        source: PromptSource,
        more_media: Vec<Media>,
        tokenizer: &Tokenizer,
    ) -> Result<Prompt> {
        let mut chat = self.opening.clone();
        let media = [self.media.clone(), more_media].concat();
        let is_plain =
            self.ignores_template || !(self.insists_on_template || tokenizer.has_chat_template());
        match source {
            PromptSource::Tokens(ids) if media.is_empty() => return Ok(Prompt::Tokens(ids)),
            PromptSource::Tokens(_) => {
                bail!("token ids cannot be combined with images, video or audio")
            }
            PromptSource::Text(text) if text.is_empty() && media.is_empty() => {
                bail!("the prompt is empty")
            }
            PromptSource::Text(text) if is_plain => return Ok(Prompt::WithMedia(text, media)),
            PromptSource::Text(text) => chat.messages.push(Message::user(text)),
            PromptSource::Conversation(conversation) => {
                ensure!(
                    !self.ignores_template,
                    "messages need the chat template; drop --ignore-chat-template"
                );
                let has_system = conversation.messages.first().is_some_and(Message::is_system);
                ensure!(
                    chat.messages.is_empty() || !has_system,
                    "the conversation has a system message already; drop --system-prompt"
                );
                chat.messages.extend(conversation.messages);
                chat.tools = conversation.tools;
                chat.continue_final_message = conversation.continue_final_message;
            }
        }
        for media in media {
            let (messages, kind) = (&mut chat.messages, media.kind());
            let place = messages
                .iter()
                .position(|message| message.lacks(kind))
                .or(messages.iter().rposition(|message| message.role() == "user"));
            let place = place.with_context(|| {
                format!("the conversation has no user message to put the {} in", kind.noun())
            })?;
            messages[place] = messages[place].clone().with_media(media);
        }
        Ok(chat.into())
    }
}
