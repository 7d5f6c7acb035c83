//! What has been learnt of each template.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::{Map, Value};

use super::escape::ControlTokens;
use super::probe::Profile;
use super::variables::Renderer;

/// More than a model and its adapters have, and a bound on what a caller's own leave behind.
const REMEMBERED_TEMPLATES: usize = 32;

pub(in crate::input) struct ChatFormat {
    pub profile: Profile,
    pub control_tokens: ControlTokens,
    /// The token with which the template closes an answer.
    pub turn_end: Option<u32>,
}

#[derive(Default)]
pub(in crate::input) struct ChatFormats(Mutex<HashMap<Key, Arc<ChatFormat>>>);

/// All that a [`Renderer`] holds.
type Key = (String, Map<String, Value>, bool);

fn key_of(Renderer { template, named_tokens, is_for_tools }: Renderer) -> Key {
    (template.into(), named_tokens.clone(), is_for_tools)
}

impl ChatFormats {
    pub fn get(&self, renderer: Renderer) -> Option<Arc<ChatFormat>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key_of(renderer)).cloned()
    }

    pub fn remember(&self, renderer: Renderer, format: ChatFormat) -> Arc<ChatFormat> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= REMEMBERED_TEMPLATES {
            known.clear();
        }
        known.entry(key_of(renderer)).or_insert(format.into()).clone()
    }
}
