//! Which tokens an answer may go on with: its grammar, its least length and its reasoning's budget.

use std::sync::Arc;

use mlxcel_core::Result;
use mlxcel_core::generate::Constraint;
use mlxcel_text::grammar::{Check, Grammar};
use mlxcel_text::reply::ReasoningBudget;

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
