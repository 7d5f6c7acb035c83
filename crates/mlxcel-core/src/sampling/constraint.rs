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

    /// The token to draft where `allowed`, one of its masks, leaves the text only one way to go on.
    fn forced(&self, _allowed: &[bool]) -> Option<Forced> {
        None
    }

    /// The first of the vocabulary's last tokens, if those compete as one. Where together they are likelier
    /// than each other token that is allowed, one of them comes next. Whisper's timestamps are such tokens.
    fn pooled_from(&self) -> Option<u32> {
        None
    }
}

/// The longest token that spells only text that a constraint forces.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Forced {
    /// Its id.
    pub token: u32,
    /// Whether longer tokens are allowed too, which go on into text that is not forced.
    pub may_merge: bool,
}

/// A constraint's token masks, each computed once however often a draft asks for it.
pub(super) struct Masks {
    constraint: Box<dyn Constraint>,
    /// The draft tokens that have been followed since the last accepted token.
    draft: Vec<u32>,
    /// What is allowed before the first draft token, and after each.
    masks: Vec<Vec<bool>>,
    /// A fork of the constraint that has taken all of `draft`, if one is at hand.
    after_draft: Option<Box<dyn Constraint>>,
}

impl Masks {
    pub fn new(constraint: Box<dyn Constraint>) -> Self {
        Self { constraint, draft: Vec::new(), masks: Vec::new(), after_draft: None }
    }

    /// `None` if the output cannot go on after `draft`, so that no token sampled there is kept.
    pub fn allowed(&mut self, draft: &[u32]) -> Result<Option<&[bool]>> {
        if let Some(shared) = self.draft.iter().zip(draft).position(|(old, new)| old != new) {
            self.draft.truncate(shared);
            self.masks.truncate(shared + 1);
            self.after_draft = None;
        }
        if self.masks.is_empty() {
            self.masks.push(self.constraint.allowed()?);
        }
        while self.draft.len() < draft.len() && self.follow(draft[self.draft.len()]) {}
        Ok(self.masks.get(draft.len()).map(Vec::as_slice))
    }

    pub fn pooled_from(&self) -> Option<u32> {
        self.constraint.pooled_from()
    }

    /// What the constraint forces after `draft`.
    pub fn forced(&mut self, draft: &[u32]) -> Option<Forced> {
        self.allowed(draft).ok()??;
        self.constraint.forced(&self.masks[draft.len()])
    }

    /// Takes the next token, and says whether the output is now complete.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        if self.draft.first() == Some(&token) {
            self.draft.remove(0);
            self.masks.remove(0);
        } else {
            self.draft.clear();
            self.masks.clear();
            self.after_draft = None;
        }
        self.constraint.accept(token)
    }

    /// Extends the draft by `token`, if the output can go on after it. An error is not reported
    /// here: if the model accepts the token, the constraint itself meets the same error.
    fn follow(&mut self, token: u32) -> bool {
        if self.masks[self.draft.len()].get(token as usize) != Some(&true) {
            return false;
        }
        let (mut fork, untaken) = match self.after_draft.take() {
            Some(fork) => (fork, &[][..]),
            None => (self.constraint.fork(), &self.draft[..]),
        };
        let goes_on =
            untaken.iter().chain([&token]).all(|&id| matches!(fork.accept(id), Ok(false)));
        let Some(Ok(mask)) = goes_on.then(|| fork.allowed()) else {
            return false;
        };
        self.draft.push(token);
        self.masks.push(mask);
        self.after_draft = Some(fork);
        true
    }
}
