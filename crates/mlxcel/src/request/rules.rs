//! Constrained decoding: an answer's grammar, its `min_tokens` and its budget for reasoning.

use std::sync::Arc;

use mlxcel_core::Result;
use mlxcel_core::generate::{Constraint, Forced};
use mlxcel_text::grammar::Grammar;
use mlxcel_text::reply::ReasoningBudget;

use crate::Tokenizer;

/// A mask that allows more tokens than this is taken to force nothing.
const MAX_ALLOWED_IF_FORCED: usize = 256;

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
    pub tokenizer: Arc<Tokenizer>,
    /// How many tokens the answer has so far.
    pub generated: usize,
}

impl Constraint for TokenRules {
    fn allowed(&mut self) -> Result<Vec<bool>> {
        let Self {
            grammar,
            turn_ends,
            stop_tokens,
            min_tokens,
            reasoning,
            vocab_size,
            generated,
            ..
        } = self;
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

    fn forced(&self, allowed: &[bool]) -> Option<Forced> {
        let ids = (0..).zip(allowed).filter(|(_, is_allowed)| **is_allowed).map(|(id, _)| id);
        let spelt =
            ids.take(MAX_ALLOWED_IF_FORCED + 1).map(|id| (self.tokenizer.token_bytes(id), id));
        Some(Vec::from_iter(spelt))
            .filter(|tokens| tokens.len() <= MAX_ALLOWED_IF_FORCED)
            .and_then(forced_among)
    }
}

/// The longest of `tokens` that each other one begins with, or is the beginning of.
fn forced_among(mut tokens: Vec<(&[u8], u32)>) -> Option<Forced> {
    // Before a number, many vocabularies allow only a space and this. The digits follow the space.
    tokens.retain(|&(bytes, _)| bytes != b" -");
    tokens.sort_by_key(|(bytes, _)| bytes.len());
    let begins_the_rest = |&index: &usize| {
        tokens[index..].iter().all(|(longer, _)| longer.starts_with(tokens[index].0))
    };
    let last = (0..tokens.len()).take_while(begins_the_rest).last()?;
    Some(Forced { token: tokens[last].1, may_merge: last + 1 < tokens.len() })
}

fn set(mask: &mut [bool], ids: &[u32], value: bool) {
    for &id in ids {
        if let Some(entry) = mask.get_mut(id as usize) {
            *entry = value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_token_within_the_forced_text_is_drafted() {
        let forced = |tokens: &[&'static str]| {
            let forced =
                forced_among(tokens.iter().map(|text| text.as_bytes()).zip(0..).collect())?;
            Some((tokens[forced.token as usize], forced.may_merge))
        };
        assert_eq!(forced(&["n", "name", "na"]), Some(("name", false)));
        assert_eq!(forced(&["\"", "\":", "\":\"", "\":["]), Some(("\":", true)));
        assert_eq!(forced(&["t", "true", "f", "false"]), None);
        assert_eq!(forced(&[" ", " -"]), Some((" ", false)));
        assert_eq!(forced(&[]), None);
    }
}
