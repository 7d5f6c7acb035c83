//! Which tokens an answer may go on with: its grammar, its least length and its reasoning's budget.

use std::collections::VecDeque;
use std::sync::Arc;

use mlxcel_core::Result;
use mlxcel_core::generate::Constraint;

use super::grammar::{Check, Grammar};
use crate::Tokenizer;
use crate::markup::ReasoningFormat;

/// Each sample follows a copy.
#[derive(Clone)]
pub(crate) struct Rules {
    pub(super) grammar: Option<Grammar>,
    /// Tokens that end a turn although the grammar does not know them as end tokens.
    pub(super) turn_ends: Vec<u32>,
    pub(super) stop_tokens: Arc<[u32]>,
    pub(super) min_tokens: usize,
    pub(super) reasoning: Option<ReasoningBudget>,
}

#[derive(Clone)]
struct Progress {
    rules: Rules,
    vocab_size: usize,
    generated: usize,
}

/// Closes the reasoning once it has had its tokens.
#[derive(Clone)]
pub(super) struct ReasoningBudget {
    tokens: usize,
    format: &'static ReasoningFormat,
    tokenizer: Arc<Tokenizer>,
    /// What is yet to be written of the closing marker.
    closer: VecDeque<u32>,
    is_open: bool,
    /// The end of the output, in which a marker may be about to complete.
    recent: Vec<u8>,
}

impl Rules {
    /// What a finished answer must pass, beyond these.
    pub fn check(&self) -> Option<Arc<Check>> {
        self.grammar.as_ref()?.check.clone()
    }

    /// About the memory that all copies share.
    pub fn bytes(&self) -> usize {
        self.grammar.as_ref().map_or(0, |grammar| grammar.bytes)
    }

    pub fn start(&self, vocab_size: usize) -> impl Constraint + use<> {
        Progress { rules: self.clone(), vocab_size, generated: 0 }
    }
}

impl Constraint for Progress {
    fn allowed(&mut self) -> Result<Vec<bool>> {
        let Rules { grammar, turn_ends, stop_tokens, min_tokens, reasoning } = &mut self.rules;
        let mut allowed = vec![true; self.vocab_size];
        if let Some(grammar) = grammar {
            allowed = grammar.allowed(self.vocab_size)?;
            if !turn_ends.is_empty() && grammar.may_end()? {
                set(&mut allowed, turn_ends, true);
            }
        }
        let closer = reasoning.as_ref().and_then(|budget| budget.next_token(self.generated));
        // The grammar comes first: it may be in the middle of a character, or have nothing to add.
        if let Some(closer) = closer.filter(|&id| allowed.get(id as usize) == Some(&true)) {
            allowed.fill(false);
            set(&mut allowed, &[closer], true);
        } else if self.generated < *min_tokens {
            let mut going_on = allowed.clone();
            set(&mut going_on, stop_tokens, false);
            if going_on.contains(&true) {
                allowed = going_on;
            }
        }
        Ok(allowed)
    }

    fn accept(&mut self, token: u32) -> Result<bool> {
        let Rules { grammar, turn_ends, reasoning, .. } = &mut self.rules;
        if reasoning.as_mut().is_some_and(|budget| budget.accept(token, self.generated)) {
            *reasoning = None;
        }
        self.generated += 1;
        match grammar {
            Some(_) if turn_ends.contains(&token) => Ok(true),
            Some(grammar) => grammar.accept(token),
            None => Ok(false),
        }
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

fn set(mask: &mut [bool], ids: &[u32], value: bool) {
    for &id in ids {
        if let Some(entry) = mask.get_mut(id as usize) {
            *entry = value;
        }
    }
}

impl ReasoningBudget {
    /// Longer than any marker.
    const RECENT_BYTES: usize = 64;

    pub fn new(
        tokens: usize,
        format: &'static ReasoningFormat,
        is_open: bool,
        tokenizer: &Arc<Tokenizer>,
    ) -> Result<Self> {
        let closer = tokenizer.plain_ids(format.close)?.into();
        Ok(Self {
            tokens,
            format,
            tokenizer: tokenizer.clone(),
            closer,
            is_open,
            recent: Vec::new(),
        })
    }

    fn next_token(&self, generated: usize) -> Option<u32> {
        self.closer.front().copied().filter(|_| self.is_open && generated >= self.tokens)
    }

    /// Says whether the reasoning is over, or will not begin.
    fn accept(&mut self, token: u32, generated: usize) -> bool {
        if self.next_token(generated) == Some(token) {
            self.closer.pop_front();
        }
        self.recent.extend(self.tokenizer.token_bytes(token));
        let recent = String::from_utf8_lossy(&self.recent);
        if !self.is_open {
            self.is_open = recent.trim_start().starts_with(self.format.open);
            return !self.is_open && !self.format.open.starts_with(recent.trim_start());
        }
        let is_closed = recent.contains(self.format.close);
        self.recent.drain(..self.recent.len().saturating_sub(Self::RECENT_BYTES));
        is_closed
    }
}
