//! Decides, for each decode pass, which sequences draft, from what, and how far.

use std::rc::Rc;

use super::acceptance::{Acceptance, WORTHWHILE};
use super::clock::PassClock;
use super::cost::{BatchClass, CostCurve};
use super::drafter::Drafter;
use super::length::{Lengths, choose};
use super::sequence::{LengthRule, NetworkDrafts, Speculation};
use super::text::{History, RequestTexts, TextDrafter, TextDrafts};
use crate::cache::{Content, MAX_DRAFT_TOKENS};
use crate::generate::{DraftSource, Request};
use crate::sampling::Sampler;
use crate::{Error, Layout, Result};

/// About the most tokens that are proposed from text for one pass. It bounds the host's work, and the
/// memory of a grammar's masks.
const PROPOSED_PER_PASS: usize = 128;
/// The gain that is expected of a sequence with a grammar, before it has shown any.
const GAIN_UNDER_A_GRAMMAR: f32 = 0.5;

pub(in crate::generate) struct Speculator {
    network: Option<Rc<dyn Drafter>>,
    pub history: History,
    pub clock: PassClock,
    /// Whether a token's logits are the same bits in a pass of any size, as on our CPU kernels.
    is_exact: bool,
    /// The most draft tokens that Metal's fused attention verifies.
    fused_len: usize,
}

/// A sequence that may draft in the next pass.
pub(in crate::generate) struct Candidate<'a> {
    pub speculation: &'a mut Speculation,
    pub content: &'a Content,
    pub sampler: &'a mut Sampler,
    /// The most draft tokens that the output has room for.
    pub room: usize,
}

/// The drafts that would be best for some candidates.
struct Choice {
    /// For each candidate, the length of its draft and whether the network makes it.
    drafts: Vec<(usize, bool)>,
    gain: f32,
    wait_cost: f32,
}

impl Speculator {
    pub fn new(
        network: Option<Rc<dyn Drafter>>,
        layout: &Layout,
        is_exact: bool,
        prefix_cache_bytes: u64,
    ) -> Self {
        Self {
            network,
            history: History::new(prefix_cache_bytes),
            clock: PassClock::default(),
            is_exact,
            fused_len: layout.fused_draft_tokens(),
        }
    }

    /// The layout of the draft model, if there is one with a cache of its own.
    pub fn cache_layout(&self) -> Option<&Layout> {
        self.network.as_ref()?.cache_layout()
    }

    /// How one sample of a request speculates. `None` if it does not.
    pub fn start(
        &self,
        request: &Request,
        texts: &Rc<RequestTexts>,
        layout: &Layout,
    ) -> Result<Option<Speculation>> {
        let options = &request.options;
        let (source, max_len) = (options.drafts, options.num_draft_tokens);
        match (source, max_len) {
            (DraftSource::Off, None) => return Ok(None),
            (DraftSource::Off, Some(_)) => {
                return Err(Error::input(
                    "the number of draft tokens is set, but speculation is switched off",
                ));
            }
            (DraftSource::Auto, None) if layout.diffusion().is_some() => return Ok(None),
            (_, Some(len)) if !(1..=MAX_DRAFT_TOKENS).contains(&len) => {
                return Err(Error::input(format!(
                    "the number of draft tokens is {len}, but must be from 1 to {MAX_DRAFT_TOKENS}"
                )));
            }
            (DraftSource::Network, _) if self.network.is_none() => {
                return Err(Error::input("there is neither a draft model nor a prediction layer"));
            }
            _ => {}
        }
        // With MLX's operations, the shape of a pass can change the last bits of its logits.
        let is_repeatable =
            !self.is_exact && (options.repeatable_drafts || options.sampling.seed.is_some());
        let network = self.network.clone().filter(|_| source != DraftSource::Text);
        Ok(Some(Speculation {
            rule: match max_len {
                Some(len) => LengthRule::UpTo(len),
                None if is_repeatable => LengthRule::Repeatable,
                None => LengthRule::Measured,
            },
            text: (source != DraftSource::Network)
                .then(|| TextDrafts::new(texts.clone(), !is_repeatable)),
            network: network.map(|drafter| NetworkDrafts {
                drafter,
                acceptance: Acceptance::default(),
                hidden_state: None,
            }),
            usual_gain: if request.constraint.is_some() { GAIN_UNDER_A_GRAMMAR } else { 0.0 },
            planned_len: 0,
            is_by_network: false,
        }))
    }

    /// Plans the drafts of `candidates`, whose tokens the host knows, for a pass of `batch`.
    pub fn plan(&self, candidates: &mut [Candidate], batch: BatchClass) {
        if candidates.is_empty() {
            return;
        }
        self.propose(candidates, batch);
        let choice = self.choose(candidates, batch, 0);
        for (Candidate { speculation, .. }, draft) in candidates.iter_mut().zip(choice.drafts) {
            (speculation.planned_len, speculation.is_by_network) = draft;
        }
    }

    /// Whether to wait for the tokens that a pass has just sampled, in order to draft after them.
    /// Otherwise the next pass is queued at once, with no drafts.
    ///
    /// Waiting pays if the proposals reach beyond those tokens, or if drafts have lately been worth it.
    pub fn is_worth_waiting(&self, candidates: &mut [Candidate], batch: BatchClass) -> bool {
        if candidates.is_empty() {
            return false;
        }
        self.propose(candidates, batch);
        let Choice { gain, wait_cost, .. } = self.choose(candidates, batch, 0);
        candidates.iter_mut().for_each(|one| one.speculation.observe_gain(gain));
        usual_gain(candidates) > wait_cost || self.choose(candidates, batch, 1).gain > wait_cost
    }

    fn propose(&self, candidates: &mut [Candidate], batch: BatchClass) {
        // Under a grammar, each proposed token takes a mask. So a proposal ends soon after the last
        // token that could repay its row.
        let least_price =
            self.costs(candidates, batch, false).least_row_cost() * batch.sequences as f32;
        let usual_len = TextDrafter.default_len().min(PROPOSED_PER_PASS / batch.sequences).max(2);
        for Candidate { speculation, content, sampler, room } in candidates {
            let (max_len, min_chance) = match speculation.rule {
                LengthRule::UpTo(len) => (len, WORTHWHILE),
                _ => (usual_len, least_price.min(1.0)),
            };
            if let Some(text) = &mut speculation.text {
                text.propose(content, sampler, &self.history, max_len.min(*room), min_chance);
            }
        }
    }

    /// One repeatable sequence makes the whole pass follow fixed costs, since all rows shape its logits.
    fn costs(&self, candidates: &[Candidate], batch: BatchClass, by_network: bool) -> CostCurve {
        match candidates.iter().any(|one| one.speculation.rule == LengthRule::Repeatable) {
            true => CostCurve::fixed(batch, by_network),
            false => self.clock.times.curve(batch, by_network),
        }
    }

    /// The best drafts after the next `unknown` tokens, from text alone or also from the network.
    fn choose(&self, candidates: &[Candidate], batch: BatchClass, unknown: usize) -> Choice {
        let chances = Vec::from_iter(candidates.iter().map(|one| self.chances(one, unknown)));
        let sum = |chances: &[f32]| chances.iter().sum::<f32>();
        let prefers_network = |[text, network]: &[Vec<f32>; 2]| sum(network) > sum(text);
        let is_users = |one: &Candidate| matches!(one.speculation.rule, LengthRule::UpTo(_));
        let speed = 1.0 + usual_gain(candidates);
        let with = |network: bool| {
            let costs = self.costs(candidates, batch, network);
            let offered = candidates.iter().zip(&chances).map(|(one, both)| match is_users(one) {
                true => Vec::new(),
                false => both[usize::from(network && prefers_network(both))].clone(),
            });
            (choose(&Vec::from_iter(offered), batch.sequences, speed, &costs), network, costs.wait)
        };
        let options = [Some(with(false)), chances.iter().any(prefers_network).then(|| with(true))];
        let best = options.into_iter().flatten().max_by(|a, b| a.0.profit.total_cmp(&b.0.profit));
        let (Lengths { lens, mut gain, .. }, network, mut wait_cost) =
            best.expect("text is an option");

        let mut drafts = Vec::new();
        for ((one, both), mut len) in candidates.iter().zip(&chances).zip(lens) {
            let by_network = prefers_network(both) && (network || is_users(one));
            if is_users(one) {
                let likely = &both[usize::from(by_network)];
                len = likely.partition_point(|&chance| chance >= WORTHWHILE);
                gain += sum(&likely[..len]);
                wait_cost = wait_cost.min(CostCurve::fixed(batch, false).wait);
            }
            drafts.push((len, by_network));
        }
        Choice { drafts, gain, wait_cost }
    }

    /// The chance of each token that text could draft after the next `unknown` tokens, and of each
    /// that the network could.
    fn chances(&self, candidate: &Candidate, unknown: usize) -> [Vec<f32>; 2] {
        let Speculation { rule, text, network, .. } = &*candidate.speculation;
        let room = candidate.room.saturating_sub(unknown);
        let mut of_text = text.as_ref().map(TextDrafts::chances).unwrap_or_default();
        of_text.drain(..unknown.min(of_text.len()));
        of_text.truncate(if *rule == LengthRule::Repeatable {
            room.min(self.fused_len)
        } else {
            room
        });
        let of_network = network.as_ref().map(|NetworkDrafts { drafter, acceptance, .. }| {
            let max_len = match *rule {
                LengthRule::UpTo(len) => len,
                _ => drafter.default_len().min(self.fused_len),
            };
            acceptance.chances(max_len.min(room))
        });
        [of_text, of_network.unwrap_or_default()]
    }
}

fn usual_gain(candidates: &[Candidate]) -> f32 {
    let gains = candidates.iter().map(|one| one.speculation.usual_gain);
    gains.sum::<f32>() / candidates.len().max(1) as f32
}
