//! What a constraint allows next, and after each guess.

use super::Constraint;
use crate::Result;

pub(super) struct Guide {
    constraint: Box<dyn Constraint>,
    /// The guesses that have been followed since the last token.
    guesses: Vec<u32>,
    /// What is allowed before the first of them, and after each.
    masks: Vec<Vec<bool>>,
    /// The constraint after all of them.
    scout: Option<Box<dyn Constraint>>,
}

impl Guide {
    pub fn new(constraint: Box<dyn Constraint>) -> Self {
        Self { constraint, guesses: Vec::new(), masks: Vec::new(), scout: None }
    }

    /// `None` if the output cannot go on after `guesses`, so that nobody will read that choice.
    pub fn allowed(&mut self, guesses: &[u32]) -> Result<Option<&[bool]>> {
        if self.guesses.iter().zip(guesses).any(|(old, new)| old != new) {
            self.forget_guesses();
        }
        if self.masks.is_empty() {
            self.masks.push(self.constraint.allowed()?);
        }
        while self.guesses.len() < guesses.len() && self.follow(guesses[self.guesses.len()]) {}
        Ok(self.masks.get(guesses.len()).map(Vec::as_slice))
    }

    /// The start of `guesses` that could be right.
    pub fn plausible<'a>(&mut self, guesses: &'a [u32]) -> &'a [u32] {
        let count = (0..guesses.len()).take_while(|&index| {
            matches!(self.allowed(&guesses[..index]), Ok(Some(mask)) if mask[guesses[index] as usize])
        });
        &guesses[..count.count()]
    }

    /// Takes the next token, and says whether the output is now complete.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.forget_guesses();
        self.constraint.accept(token)
    }

    /// A failure here belongs to a guess. If that is right, the constraint itself fails on it too.
    fn follow(&mut self, guess: u32) -> bool {
        if !self.masks[self.guesses.len()][guess as usize] {
            return false;
        }
        let scout =
            self.scout.take().or_else(|| self.guesses.is_empty().then(|| self.constraint.fork()));
        let Some(mut scout) = scout else {
            return false;
        };
        let Ok(false) = scout.accept(guess) else {
            return false;
        };
        let Ok(mask) = scout.allowed() else {
            return false;
        };
        self.guesses.push(guess);
        self.masks.push(mask);
        self.scout = Some(scout);
        true
    }

    fn forget_guesses(&mut self) {
        self.guesses.clear();
        self.masks.clear();
        self.scout = None;
    }
}
