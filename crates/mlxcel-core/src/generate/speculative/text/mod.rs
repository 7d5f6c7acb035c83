//! Drafts from text that is known already, which cost no forward pass.
//!
//! A draft grows a token at a time. At each position every source suggests a token, and the one with
//! the best chance is taken. So one draft can begin with a key that a grammar forces, go on with a
//! value from the prompt, and end as an earlier answer did.

mod chance;
mod corpus;
mod history;

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;

use self::chance::{Calibration, Evidence, Source};
use self::corpus::{Corpus, GAP, MAX_MATCH};
pub(in crate::generate) use self::history::History;
use self::history::VOLUMES_SEARCHED;
use super::drafter::{Draft, DraftContext, Drafter};
use crate::Result;
use crate::cache::Content;
use crate::generate::{DraftHints, Request};
use crate::sampling::{Forced, NextToken, Sampler};

/// A match of this length that proves right moves its corpus's cursor there.
const SURE_MATCH: usize = 4;
/// The prompt's last tokens stand before the prediction, so that its start is matched too.
const PREDICTION_LEAD_IN: usize = 4;
/// The prediction, the markup, the answer, the prompt, and earlier answers.
const CORPORA: usize = 4 + VOLUMES_SEARCHED;

/// The drafter for every kind of text. Its work is done by then: see [`TextDrafts::propose`].
pub(super) struct TextDrafter;

/// What all samples of a request draft from.
pub(in crate::generate) struct RequestTexts {
    hints: DraftHints,
    prompt_len: usize,
    stop_tokens: Vec<u32>,
    vocab_size: usize,
    /// The prediction, the markup and the prompt. They are indexed when the first sample decodes, so
    /// a request that waits holds no index.
    corpora: OnceCell<[Corpus; 3]>,
}

/// One sequence's drafts from text.
pub(super) struct TextDrafts {
    request: Rc<RequestTexts>,
    uses_history: bool,
    answer: Corpus,
    /// For each corpus, the position after the latest token that the output copied from it.
    cursors: [Option<usize>; CORPORA],
    calibration: Calibration,
    /// The tokens that are likely to come next.
    proposal: VecDeque<Suggestion>,
    /// Whether the sequence has gained a token since `proposal` was made.
    is_stale: bool,
}

#[derive(Clone, Copy)]
struct Suggestion {
    token: u32,
    evidence: Evidence,
    /// The chance that this token is accepted, if all before it are.
    chance: f32,
    /// For each corpus whose sure match suggests this token, the position after that.
    cursors: [Option<usize>; CORPORA],
}

impl Drafter for TextDrafter {
    fn draft(&self, drafts: &mut [Draft], _context: &mut DraftContext) -> Result<()> {
        for draft in drafts {
            let proposed = draft.proposal.iter().take(draft.max_len);
            draft.tokens.extend(proposed.copied().map(NextToken::Known));
        }
        Ok(())
    }

    fn default_len(&self) -> usize {
        16
    }
}

impl RequestTexts {
    pub fn new(request: &Request, vocab_size: usize) -> Self {
        let (hints, prompt_len) = (request.hints.clone(), request.tokens.len());
        let mut stop_tokens = request.options.stop_tokens.clone();
        stop_tokens.sort_unstable();
        Self { hints, prompt_len, stop_tokens, vocab_size, corpora: OnceCell::new() }
    }

    fn corpora(&self, content: &Content) -> &[Corpus; 3] {
        self.corpora.get_or_init(|| {
            let mut prompt = content.tokens[..self.prompt_len].to_vec();
            let prediction =
                Corpus::after(end_of(&prompt, PREDICTION_LEAD_IN), &self.hints.prediction);
            // An image's placeholders are never generated.
            for image in &content.images {
                prompt.get_mut(image.positions.clone()).unwrap_or_default().fill(GAP);
            }
            let markup = [&self.hints.markup.join(&GAP)[..], &[GAP]].concat();
            [prediction, Corpus::after(&[], &markup), Corpus::after(&[], &prompt)]
        })
    }

    /// A stop token gains nothing as a draft, since no token follows it.
    fn is_worth_drafting(&self, token: u32) -> bool {
        (token as usize) < self.vocab_size && self.stop_tokens.binary_search(&token).is_err()
    }
}

impl TextDrafts {
    pub fn new(request: Rc<RequestTexts>, uses_history: bool) -> Self {
        Self {
            request,
            uses_history,
            answer: Corpus::default(),
            cursors: [None; CORPORA],
            calibration: Calibration::default(),
            proposal: VecDeque::new(),
            is_stale: true,
        }
    }

    /// Learns that `next` has followed `tokens`. A suggestion is judged whether or not it was sent.
    pub fn observe(&mut self, tokens: &[u32], next: u32) {
        if tokens.len() == self.request.prompt_len {
            self.answer.add_text(end_of(tokens, MAX_MATCH), &[]);
        }
        self.answer.push(next);
        self.is_stale = true;
        let Some(suggestion) = self.proposal.pop_front() else { return };
        self.calibration.observe(suggestion.evidence, suggestion.token == next);
        if suggestion.token == next {
            move_cursors(&mut self.cursors, &suggestion);
        } else {
            self.proposal.clear();
        }
    }

    /// Works out up to `max_len` tokens that are likely to follow `content`, unless that is done.
    /// It ends with the first token whose chance is below `min_chance`.
    pub fn propose(
        &mut self,
        content: &Content,
        sampler: &mut Sampler,
        history: &History,
        max_len: usize,
        min_chance: f32,
    ) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        let [prediction, markup, prompt] = self.request.corpora(content);
        let [latest, older] =
            if self.uses_history { history.answers_for(content) } else { [None; VOLUMES_SEARCHED] };
        let corpora = [
            (Source::Prediction, Some(prediction)),
            (Source::Markup, Some(markup)),
            (Source::Answer, Some(&self.answer)),
            (Source::Prompt, Some(prompt)),
            (Source::EarlierAnswer, latest),
            (Source::EarlierAnswer, older),
        ];
        let mut text = end_of(&content.tokens, MAX_MATCH).to_vec();
        let known = text.len();
        let (mut cursors, mut chance) = (self.cursors, 1.0);
        self.proposal.clear();
        while self.proposal.len() < max_len && chance >= min_chance {
            let forced = sampler.forced_after(&text[known..]);
            let mut suggestions = suggestions(&corpora, &cursors, &text, forced);
            suggestions.retain(|one| sampler.allows(&text[known..], one.token));
            let Some(best) = surest(&suggestions, &self.calibration) else { break };
            if !self.request.is_worth_drafting(best.token) {
                break;
            }
            move_cursors(&mut cursors, &best);
            chance *= best.chance;
            text.push(best.token);
            self.proposal.push_back(best);
        }
    }

    pub fn proposed_tokens(&self) -> Vec<u32> {
        self.proposal.iter().map(|suggestion| suggestion.token).collect()
    }

    /// For each proposed token, the chance that it is accepted, which takes all before it too.
    pub fn chances(&self) -> Vec<f32> {
        let accepted = |chance: &mut f32, suggestion: &Suggestion| {
            *chance *= suggestion.chance;
            Some(*chance)
        };
        self.proposal.iter().scan(1.0, accepted).collect()
    }
}

/// What each source suggests after `text`, with no chance worked out yet.
fn suggestions(
    corpora: &[(Source, Option<&Corpus>); CORPORA],
    cursors: &[Option<usize>; CORPORA],
    text: &[u32],
    forced: Option<Forced>,
) -> Vec<Suggestion> {
    let suggest =
        |token, evidence| Suggestion { token, evidence, chance: 0.0, cursors: [None; CORPORA] };
    let of_grammar =
        forced.map(|Forced { token, may_merge }| suggest(token, Evidence::forced(may_merge)));
    let of_corpora = corpora.iter().enumerate().filter_map(|(index, &(source, corpus))| {
        let found = corpus?.find(text, cursors[index])?;
        let mut suggestion = suggest(found.token, Evidence::matched(source, &found));
        suggestion.cursors[index] = (found.len >= SURE_MATCH || found.is_near && found.len > 1)
            .then_some(found.position + 1);
        Some(suggestion)
    });
    of_grammar.into_iter().chain(of_corpora).collect()
}

/// The suggestion with the best chance, merged with the others for the same token.
fn surest(suggestions: &[Suggestion], calibration: &Calibration) -> Option<Suggestion> {
    let weighed = suggestions.iter().map(|one| {
        let agreeing = || suggestions.iter().filter(|other| other.token == one.token);
        let count = agreeing().count();
        let evidence = one.evidence.among(count - 1, suggestions.len() - count);
        let mut merged = Suggestion { evidence, chance: calibration.chance(evidence), ..*one };
        agreeing().for_each(|other| move_cursors(&mut merged.cursors, other));
        merged
    });
    weighed.max_by(|a, b| a.chance.total_cmp(&b.chance))
}

fn move_cursors(cursors: &mut [Option<usize>; CORPORA], taken: &Suggestion) {
    for (cursor, moved) in cursors.iter_mut().zip(taken.cursors) {
        *cursor = moved.or(*cursor);
    }
}

fn end_of(tokens: &[u32], len: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(len)..]
}
