//! One sequence's part in speculative decoding.

use std::rc::Rc;

use mlx_rs::Array;

use super::acceptance::Acceptance;
use super::drafter::Drafter;
use super::text::{TextDrafter, TextDrafts};

/// How much of [`Speculation::usual_gain`] each pass leaves.
const GAIN_DECAY: f32 = 0.85;

pub(in crate::generate) struct Speculation {
    pub(super) rule: LengthRule,
    pub(super) text: Option<TextDrafts>,
    pub(super) network: Option<NetworkDrafts>,
    /// How much faster drafts have lately made its passes, or would have: 1 is twice as fast.
    pub(super) usual_gain: f32,
    /// The length of its next draft, and whether the network makes that.
    pub(super) planned_len: usize,
    pub(super) is_by_network: bool,
}

/// What decides the length of a sequence's drafts.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum LengthRule {
    /// Their chances, and what rows have been measured to cost.
    Measured,
    /// Their chances, and fixed costs. The same request then always runs the same passes.
    Repeatable,
    /// Their chances alone, up to a length that the user has chosen.
    UpTo(usize),
}

pub(super) struct NetworkDrafts {
    pub drafter: Rc<dyn Drafter>,
    pub acceptance: Acceptance,
    /// `[1, 1, D]`: the model's hidden state of the last token in the cache, if the drafter needs it.
    pub hidden_state: Option<Array>,
}

impl Speculation {
    pub fn planned_len(&self) -> usize {
        self.planned_len
    }

    pub fn is_by_network(&self) -> bool {
        self.is_by_network
    }

    /// The drafter of the next draft.
    pub fn drafter(&self) -> Rc<dyn Drafter> {
        let network = self.network_drafter().filter(|_| self.is_by_network);
        network.cloned().unwrap_or_else(|| Rc::new(TextDrafter))
    }

    pub fn network_drafter(&self) -> Option<&Rc<dyn Drafter>> {
        self.network.as_ref().map(|network| &network.drafter)
    }

    /// Goes on with drafts from text alone.
    pub fn drop_network(&mut self) {
        self.network = None;
        self.is_by_network = false;
    }

    /// The tokens that text suggests next.
    pub fn proposal(&self) -> Vec<u32> {
        self.text.as_ref().map(TextDrafts::proposed_tokens).unwrap_or_default()
    }

    /// Replaces the hidden state that the network drafts from, and returns the old one.
    pub fn swap_hidden_state(&mut self, state: Option<Array>) -> Option<Array> {
        std::mem::replace(&mut self.network.as_mut()?.hidden_state, state)
    }

    /// Learns that `next` has followed `tokens`.
    pub fn observe_token(&mut self, tokens: &[u32], next: u32) {
        if let Some(text) = &mut self.text {
            text.observe(tokens, next);
        }
        if let Some(network) = &mut self.network {
            network.acceptance.note_token();
        }
    }

    /// Learns that the model accepted so many of the `drafted` tokens.
    pub fn observe_draft(&mut self, drafted: usize, accepted: usize) {
        if let Some(network) = self.network.as_mut().filter(|_| self.is_by_network) {
            network.acceptance.note_draft(drafted, accepted);
        }
    }

    pub(super) fn observe_gain(&mut self, gain: f32) {
        self.usual_gain = GAIN_DECAY * self.usual_gain + (1.0 - GAIN_DECAY) * gain;
    }
}
