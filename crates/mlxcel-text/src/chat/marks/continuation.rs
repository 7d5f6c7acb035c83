//! Leaves the last message open, for the model to go on with.

use mlxcel_base::{Error, ErrorKind, Result};

use crate::chat::Chat;
use crate::chat::message::Role;

/// A random word that is appended to the last message, to find that message's end in the rendered
/// text.
pub(crate) struct Continuation(String);

impl Continuation {
    /// Appends the word to the last message. `None` if `chat` asks for a new message.
    pub fn prepare(chat: &mut Chat) -> Result<Option<Self>> {
        let Some(last) = chat.messages.last_mut().filter(|_| chat.continue_final_message) else {
            return Ok(None);
        };
        let asked = chat.variables.insert("add_generation_prompt".into(), false.into());
        if asked.is_some_and(|asked| asked == true) {
            return Err(Error::input(
                "`continue_final_message` goes on with the last message, and \
                 `add_generation_prompt` starts a new one; choose one of them",
            ));
        }
        if last.role != Role::Assistant {
            return Err(Error::input(format!(
                "`continue_final_message` needs a last message of the role `assistant`, not `{}`",
                last.role()
            )));
        }
        if last.has_calls() {
            return Err(Error::input(
                "`continue_final_message` cannot go on with a message that has tool calls",
            ));
        }
        let word = format!("end{}", fastrand::u64(..));
        // The space after the word shows whether the template trims messages.
        last.content.push_str(&format!("{word} "));
        Ok(Some(Self(word)))
    }

    /// Cuts `text` at the end of the last message. As in transformers, white space there stays
    /// unless the template trims messages.
    pub fn cut(&self, text: &mut String) -> Result<()> {
        let (before, after) = text.rsplit_once(&self.0).ok_or_else(|| {
            Error::new(
                ErrorKind::Template,
                "the chat template does not show the last message, so it cannot be continued",
            )
        })?;
        let kept = if after.starts_with(' ') { before } else { before.trim_end() };
        text.truncate(kept.len());
        Ok(())
    }
}
