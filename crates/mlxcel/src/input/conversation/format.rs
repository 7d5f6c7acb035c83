//! What has been learnt of each template.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::escape::ControlTokens;
use super::probe::Profile;

/// More than a model has, and a bound on what a caller's own templates leave behind.
const REMEMBERED_TEMPLATES: usize = 8;

pub(in crate::input) struct ChatFormat {
    pub profile: Profile,
    pub control_tokens: ControlTokens,
    /// The token with which the template closes an answer.
    pub turn_end: Option<u32>,
}

/// By the template's text.
#[derive(Default)]
pub(in crate::input) struct ChatFormats(Mutex<HashMap<String, Arc<ChatFormat>>>);

impl ChatFormats {
    pub fn get(&self, template: &str) -> Option<Arc<ChatFormat>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(template).cloned()
    }

    pub fn remember(&self, template: &str, format: ChatFormat) -> Arc<ChatFormat> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= REMEMBERED_TEMPLATES {
            known.clear();
        }
        known.entry(template.into()).or_insert(format.into()).clone()
    }
}
