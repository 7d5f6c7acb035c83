//! Constrained decoding: which tokens may come next, and which after each draft token.

use crate::Result;

/// Limits the output to a language, such as the JSON that fits a schema.
pub trait Constraint: Send {
    /// For each token of the vocabulary, whether it may come next.
    fn allowed(&mut self) -> Result<Vec<bool>>;

    /// Takes the next token, and says whether the output is now complete.
    fn accept(&mut self, token: u32) -> Result<bool>;

    /// A copy in the same state, for another sample or to follow a draft.
    fn fork(&self) -> Box<dyn Constraint>;
}

/// A constraint's token masks, each computed once however often a draft asks for it.
pub(super) struct Masks {
    constraint: Box<dyn Constraint>,
    /// The draft tokens that have been followed since the last accepted token.
    draft: Vec<u32>,
    /// What is allowed before the first draft token, and after each.
    masks: Vec<Vec<bool>>,
    /// A fork of the constraint that has taken all of `draft`.
    after_draft: Option<Box<dyn Constraint>>,
}

impl Masks {
    pub fn new(constraint: Box<dyn Constraint>) -> Self {
        Self { constraint, draft: Vec::new(), masks: Vec::new(), after_draft: None }
    }

    /// `None` if the output cannot go on after `draft`, so that no token sampled there is kept.
    pub fn allowed(&mut self, draft: &[u32]) -> Result<Option<&[bool]>> {
        if self.draft.iter().zip(draft).any(|(old, new)| old != new) {
            self.forget_draft();
        }
        if self.masks.is_empty() {
            self.masks.push(self.constraint.allowed()?);
        }
        while self.draft.len() < draft.len() && self.follow(draft[self.draft.len()]) {}
        Ok(self.masks.get(draft.len()).map(Vec::as_slice))
    }

    /// How many of the first tokens of `draft` the constraint allows.
    pub fn allowed_len(&mut self, draft: &[u32]) -> usize {
        let is_allowed = |&index: &usize| matches!(self.allowed(&draft[..index]), Ok(Some(mask)) if mask[draft[index] as usize]);
        (0..draft.len()).take_while(is_allowed).count()
    }

    /// Takes the next token, and says whether the output is now complete.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.forget_draft();
        self.constraint.accept(token)
    }

    /// Extends the draft by `token`, if the output can go on after it. An error is not reported
    /// here: if the model accepts the token, the constraint itself meets the same error.
    fn follow(&mut self, token: u32) -> bool {
        if !self.masks[self.draft.len()][token as usize] {
            return false;
        }
        let fork = self.after_draft.take();
        let Some(mut fork) = fork.or_else(|| self.draft.is_empty().then(|| self.constraint.fork()))
        else {
            return false;
        };
        let Ok(false) = fork.accept(token) else {
            return false;
        };
        let Ok(mask) = fork.allowed() else {
            return false;
        };
        self.draft.push(token);
        self.masks.push(mask);
        self.after_draft = Some(fork);
        true
    }

    fn forget_draft(&mut self) {
        self.draft.clear();
        self.masks.clear();
        self.after_draft = None;
    }
}
