//! The `context` of `/api/generate`: a list of numbers that a client sends back to go on with a
//! conversation.
//!
//! Ollama's holds tokens. This one holds the turns themselves, so that the next prompt goes through the
//! chat template like any other. It is a version, and then JSON at three bytes to a number.

use mlxcel::Message;
use serde::{Deserialize, Serialize};

use crate::error::{ApiError, Result};
use crate::request::Fields;

const NAME: &str = "context";
const VERSION: u32 = 1;

#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Context {
    pub system: Option<String>,
    /// What the user and the model said, in turns.
    pub turns: Vec<String>,
}

impl Context {
    pub fn take(fields: &mut Fields) -> Result<Self> {
        let numbers: Vec<u32> = fields.take(NAME)?.unwrap_or_default();
        if numbers.is_empty() {
            return Ok(Self::default());
        }
        let foreign = || {
            let complaint = "was not made by this server; leave it out to start a new conversation";
            ApiError::invalid(NAME, complaint)
        };
        let packed = numbers.strip_prefix(&[VERSION]).ok_or_else(foreign)?;
        let unpack = |number: &u32| number.to_le_bytes().into_iter().take(3);
        let json = String::from_utf8(packed.iter().flat_map(unpack).collect());
        let json = json.map_err(|_| foreign())?;
        fields.count_embedded(&json)?;
        serde_json::from_str(&json).map_err(|_| foreign())
    }

    pub fn to_numbers(&self) -> Vec<u32> {
        let mut json = serde_json::to_vec(self).expect("texts can be written as JSON");
        json.resize(json.len().next_multiple_of(3), b' ');
        let pack = |&[low, middle, high]: &[u8; 3]| u32::from_le_bytes([low, middle, high, 0]);
        [VERSION].into_iter().chain(json.as_chunks().0.iter().map(pack)).collect()
    }

    pub fn messages(&self) -> Vec<Message> {
        let speakers = [Message::user, Message::assistant].into_iter().cycle();
        let turns = self.turns.iter().zip(speakers).map(|(text, speaker)| speaker(text));
        self.system.iter().map(Message::system).chain(turns).collect()
    }
}
