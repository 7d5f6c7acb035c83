//! What a chat does with each message and each command.

use std::path::Path;

use anyhow::{Context, Result};
use mlxcel::serving::{self, drop_oldest_turns};
use mlxcel::{Answer, Chat, FinishReason, MediaKind, Tokenizer};

use super::attachment::Attachment;
use super::conversation::{Conversation, Entry};
use super::interrupts::Interrupts;
use super::paths::take_dropped;
use super::reply;
use super::saved::{self, Loaded};
use super::settings::Settings;
use super::speaker::Speaker;
use super::thinking::Thinking;
use crate::terminal::{note, progress};

pub struct Session {
    speaker: Speaker,
    pub conversation: Conversation,
    /// What the flags say, for whatever a loaded file leaves open.
    defaults: (Chat, Settings),
    interrupts: Interrupts,
}

impl Session {
    pub fn new(speaker: Speaker, conversation: Conversation) -> Result<Self> {
        let defaults = (conversation.frame.clone(), conversation.settings);
        let session = Self { speaker, conversation, defaults, interrupts: Interrupts::catch()? };
        for file in &session.conversation.waiting {
            session.tokenizer()?.check_takes(file.media.kind())?;
        }
        Ok(session)
    }

    /// Answers a line, with any files that were dropped into it.
    pub fn say_line(&mut self, line: &str) -> Result<()> {
        let (files, text) = take_dropped(line);
        if files.is_empty() {
            return self.say(line);
        }
        let tokenizer = self.tokenizer()?;
        if let Err(refusal) = files.iter().try_for_each(|(kind, _)| tokenizer.check_takes(*kind)) {
            if text.is_empty() {
                note(format_args!("error: {refusal}"));
                return Ok(());
            }
            // The question may be about the path, as when it asks for a command to convert the file.
            note(format_args!("warning: {refusal}, so it gets the line as it was typed"));
            return self.say(line);
        }
        let opened = files.iter().map(|(kind, path)| Attachment::open(*kind, path));
        self.conversation.waiting.extend(opened.collect::<Result<Vec<_>>>()?);
        let when = if text.is_empty() { " to the next message" } else { "" };
        for (_, path) in &files {
            note(format_args!("[added {}{when}]", path.display()));
        }
        self.say(&text)
    }

    pub fn say_with(&mut self, kind: MediaKind, path: &Path, text: &str) -> Result<()> {
        if let Err(refusal) = self.tokenizer()?.check_takes(kind) {
            note(format_args!("error: {refusal}"));
            return Ok(());
        }
        self.conversation.waiting.push(Attachment::open(kind, path)?);
        self.say(text)
    }

    /// Streams the answer to `text`. After an error the conversation is as it was, less the media
    /// that waited, since they may be the cause.
    pub fn say(&mut self, text: &str) -> Result<()> {
        if text.trim().is_empty() {
            return Ok(());
        }
        let mut files = std::mem::take(&mut self.conversation.waiting);
        // They may have been added for another model.
        let tokenizer = self.tokenizer()?;
        files.retain(|file| {
            let warn = |refusal: &_| note(format_args!("warning: {refusal}, so that is left out"));
            tokenizer.check_takes(file.media.kind()).inspect_err(warn).is_ok()
        });
        let question = Entry::question(text, files);
        let mut chat = self.conversation.chat();
        chat.messages.push(question.message.clone());
        self.interrupts.forget();
        let (dropped, answer) = match progress::during("preparing the prompt", || self.start(chat))
        {
            Err(_) if self.interrupts.is_pressed() => {
                note("[stopped, and the message is dropped]");
                return Ok(());
            }
            started => started?,
        };
        if dropped > 1 {
            let turns = dropped / 2;
            note(format_args!("[the context is full, so the oldest turns are forgotten: {turns}]"));
        }
        let completion = self.interrupts.cancelling(answer.canceller(), || reply::show(answer))?;
        match completion.finish_reason {
            FinishReason::Cancelled => note("[stopped]"),
            FinishReason::Length => note("[cut off at the token limit]"),
            _ => {}
        }
        self.conversation.forgotten += dropped;
        self.conversation.entries.extend([question, Entry::answer(&completion)]);
        Ok(())
    }

    /// Drops the oldest messages until an answer has room, and starts it. Also returns their number.
    fn start(&self, mut chat: Chat) -> Result<(usize, Answer)> {
        let (model, options) = self.speaker.get()?;
        let options = self.conversation.settings.apply_to(options.clone())?;
        let is_abandoned = &|| self.interrupts.is_pressed();
        let (tokenizer, context) = (model.tokenizer(), model.context_length());
        let dropped =
            drop_oldest_turns(tokenizer, context, &mut chat, options.max_tokens, is_abandoned)?;
        let request = serving::prepare(model, &chat.into(), 1, &options, is_abandoned)?;
        Ok((dropped, request.submit()?.remove(0)))
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        self.conversation.settings = self.conversation.settings.with(name, value)?;
        Ok(())
    }

    pub fn set_thinking(&mut self, thinking: Thinking) -> Result<()> {
        thinking.apply(&mut self.conversation.frame)?;
        if let Some(obstacle) = thinking.obstacle(&self.conversation.frame, self.tokenizer()?) {
            note(format_args!("warning: this model's chat template {obstacle}"));
        }
        Ok(())
    }

    /// Changes to the model that is named, if one is, and says which one answers.
    pub fn use_model(&mut self, name: Option<&Path>) -> Result<()> {
        if let Some(name) = name {
            let changed = self.speaker.change_to(name);
            changed.with_context(|| format!("cannot change to {}", name.display()))?;
            // This model's context may be longer.
            self.conversation.forgotten = 0;
            self.warn_of_unfit_media();
        }
        self.speaker.get()?;
        note(format_args!("[the model is {}]", self.speaker.name.display()));
        Ok(())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let model = self.speaker.name.to_string_lossy();
        let saved = progress::during("saving", || saved::save(&self.conversation, &model, path));
        let has_replaced = saved.with_context(|| format!("cannot save to {}", path.display()))?;
        let remark = if has_replaced { ", in place of what it held" } else { "" };
        note(format_args!("[saved {} to {}{remark}]", self.length(), path.display()));
        Ok(())
    }

    pub fn load(&mut self, path: &Path) -> Result<()> {
        let (frame, settings) = self.defaults.clone();
        let Loaded { conversation, model, ignored, .. } =
            progress::during("loading", || saved::load(path, frame, settings))?;
        self.conversation = conversation;
        note(format_args!("[loaded {} from {}]", self.length(), path.display()));
        if let Some(model) = model.filter(|model| self.speaker.name != Path::new(model)) {
            note(format_args!("[it was held with {model}; /model changes the model]"));
        }
        if !ignored.is_empty() {
            note(format_args!("warning: these fields are ignored: {}", ignored.join(", ")));
        }
        self.warn_of_unfit_media();
        Ok(())
    }

    fn warn_of_unfit_media(&self) {
        if self.tokenizer().is_ok_and(|model| self.conversation.has_media_unfit_for(model)) {
            note(
                "warning: this model cannot take some of the earlier media, and gets a note instead",
            );
        }
    }

    fn length(&self) -> String {
        match self.conversation.entries.len() {
            1 => "1 message".into(),
            count => format!("{count} messages"),
        }
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        Ok(self.speaker.get()?.0.tokenizer())
    }
}
