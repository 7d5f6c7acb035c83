//! Constrained decoding: an answer's grammar, its `min_tokens` and its budget for reasoning.

use std::sync::Arc;

use mlxcel_core::Result;
use mlxcel_core::generate::Constraint;
use mlxcel_text::grammar::Grammar;
use mlxcel_text::reply::ReasoningBudget;

/// The constraint on an answer's tokens. Each sample follows a copy of its own.
#[derive(Clone)]
pub(super) struct TokenRules {
    pub grammar: Option<Grammar>,
    /// Tokens that end a turn although the grammar does not know them as end tokens.
    pub turn_ends: Vec<u32>,
    pub stop_tokens: Arc<[u32]>,
    pub min_tokens: usize,
    pub reasoning: Option<ReasoningBudget>,
    pub vocab_size: usize,
    /// How many tokens the answer has so far.
    pub generated: usize,
}

impl Constraint for TokenRules {
    fn allowed(&mut self) -> Result<Vec<bool>> {
        let Self { grammar, turn_ends, stop_tokens, min_tokens, reasoning, vocab_size, generated } =
            self;
        let mut allowed = vec![true; *vocab_size];
        if let Some(grammar) = grammar {
            allowed = grammar.allowed(*vocab_size)?;
            if !turn_ends.is_empty() && grammar.may_end()? {
                set(&mut allowed, turn_ends, true);
            }
        }
        let closer = reasoning.as_ref().and_then(|budget| budget.next_token(*generated));
        // The grammar outranks both limits. It may be in the middle of a character when the reasoning
        // should close, or allow only a stop token before `min_tokens`.
        if let Some(closer) = closer.filter(|&id| allowed.get(id as usize) == Some(&true)) {
            allowed.fill(false);
            set(&mut allowed, &[closer], true);
        } else if *generated < *min_tokens {
            let mut without_stops = allowed.clone();
            set(&mut without_stops, stop_tokens, false);
            if without_stops.contains(&true) {
                allowed = without_stops;
            }
        }
        Ok(allowed)
    }

    fn accept(&mut self, token: u32) -> Result<bool> {
        let Self { grammar, turn_ends, reasoning, generated, .. } = self;
        if reasoning.as_mut().is_some_and(|budget| budget.accept(token, *generated)) {
            *reasoning = None;
        }
        *generated += 1;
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
