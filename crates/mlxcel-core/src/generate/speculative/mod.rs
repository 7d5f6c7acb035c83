//! Speculative decoding: a drafter proposes a few tokens, and the model verifies them in one pass.
//!
//! Each position is sampled from the model's own logits, with the random key that it would have had
//! anyway. A draft token is accepted only if it is the sampled token. So speculation gives exactly
//! the output of plain decoding.
//!
//! | [`Drafter`] | Drafts from |
//! |---|---|
//! | `PromptLookup` | What followed the last time that the text ended as it does now |
//! | `DraftModel` | A smaller model with a cache of its own |
//! | `HeadDrafter` | The model's last hidden state, through its prediction layers or an assistant |
//! | `BlockDrafter` | The outputs of several of the model's layers, a whole block in one pass |

mod draft_block;
mod draft_head;
mod draft_model;
mod drafter;
mod length;
mod lookup;

use std::rc::Rc;

use mlx_rs::Array;

use self::draft_block::BlockDrafter;
use self::draft_head::HeadDrafter;
use self::draft_model::DraftModel;
pub(super) use self::drafter::{Draft, DraftContext, Drafter};
use self::length::DraftLength;
use self::lookup::PromptLookup;
use crate::cache::MAX_DRAFT_TOKENS;
use crate::sampling::{PendingToken, Token};
use crate::{Error, ErrorKind, LanguageModel, Layout, Prediction, Result};

/// Where a request's draft tokens come from.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum DraftSource {
    /// Nowhere: the request decodes one token a pass.
    #[default]
    Off,
    /// The scheduler's draft model, or else the model's own prediction layers, if there are any.
    Auto,
    /// The prompt and the output so far.
    PromptLookup,
}

/// The drafters that a scheduler can give to requests.
pub(super) struct Drafters {
    lookup: Rc<dyn Drafter>,
    network: Option<Rc<dyn Drafter>>,
}

/// One sequence's part in speculative decoding.
pub(super) struct Speculation {
    pub drafter: Rc<dyn Drafter>,
    length: DraftLength,
    /// `[1, 1, D]`: the model's hidden state of the last token in the cache, if the drafter needs it.
    pub hidden_state: Option<Array>,
}

impl Drafters {
    /// `draft_model` comes with its measured layout.
    pub fn new(
        model: &dyn LanguageModel,
        draft_model: Option<(Rc<dyn LanguageModel>, Layout)>,
    ) -> Result<Self> {
        let network: Option<Rc<dyn Drafter>> = match draft_model {
            Some((assistant, layout)) if layout.prediction() == Some(Prediction::Assistant) => {
                Some(Rc::new(HeadDrafter { assistant: Some(assistant) }))
            }
            Some((draft_model, layout)) => {
                check_draft(model.layout(), Some(&layout))?;
                Some(Rc::new(DraftModel { model: draft_model, layout }))
            }
            None => match model.layout().prediction() {
                Some(Prediction::OwnLayers) => Some(Rc::new(HeadDrafter { assistant: None })),
                Some(Prediction::Block { size, mask_token }) => {
                    Some(Rc::new(BlockDrafter { size, mask_token }))
                }
                _ => None,
            },
        };
        Ok(Self { lookup: Rc::new(PromptLookup), network })
    }

    /// The layout of the draft model, if there is one with a cache of its own.
    pub fn cache_layout(&self) -> Option<&Layout> {
        self.network.as_ref()?.cache_layout()
    }

    /// How a sequence speculates, with drafts of up to `max_len` tokens. `None` if it does not.
    pub fn start(
        &self,
        source: DraftSource,
        max_len: Option<usize>,
        layout: &Layout,
    ) -> Result<Option<Speculation>> {
        let drafter = match (source, &self.network, max_len) {
            (DraftSource::PromptLookup, ..) => &self.lookup,
            (DraftSource::Auto, Some(network), _) => network,
            (_, _, None) => return Ok(None),
            (_, _, Some(_)) => {
                return Err(Error::input(
                    "the number of draft tokens needs a draft model, prediction layers or prompt lookup",
                ));
            }
        };
        let max_len = max_len.unwrap_or(drafter.default_len().min(layout.fused_draft_tokens()));
        if !(1..=MAX_DRAFT_TOKENS).contains(&max_len) {
            return Err(Error::input(format!(
                "the number of draft tokens is {max_len}, but must be from 1 to {MAX_DRAFT_TOKENS}"
            )));
        }
        let length = DraftLength::new(max_len);
        Ok(Some(Speculation { drafter: drafter.clone(), length, hidden_state: None }))
    }
}

impl Speculation {
    /// The longest draft that the sequence may ever have.
    pub fn max_len(&self) -> usize {
        self.length.max
    }

    /// The length of the draft that would follow `tokens` now.
    pub fn planned_len(&self, tokens: &[u32]) -> usize {
        self.drafter.planned_len(tokens, &self.length)
    }

    /// Learns that `next` has followed `tokens`.
    pub fn observe_token(&mut self, tokens: &[u32], next: u32) {
        self.drafter.observe_token(tokens, next, &mut self.length);
    }

    /// Learns that the model accepted so many of the `drafted` tokens.
    pub fn observe_draft(&mut self, drafted: usize, accepted: usize) {
        self.drafter.observe_draft(drafted, accepted, &mut self.length);
    }
}

/// Waits for the tokens that were `sampled` before and after each token of `draft`. Returns the ones
/// that belong to the output, each with whether it was drafted: all up to the first that was not.
pub(super) fn verify(
    sampled: &[PendingToken],
    draft: &[u32],
) -> Result<Vec<(Result<Token>, bool)>> {
    let mut output = Vec::new();
    for (row, pending) in sampled.iter().enumerate() {
        let token = pending.wait()?;
        let was_drafted = token.as_ref().is_ok_and(|token| draft.get(row) == Some(&token.id));
        output.push((token, was_drafted));
        if !was_drafted {
            break;
        }
    }
    Ok(output)
}

/// Refuses a model, or a draft model for it, that cannot speculate.
pub fn check_draft(target: &Layout, draft: Option<&Layout>) -> Result<()> {
    let name = match (target.diffusion(), draft.and_then(Layout::diffusion)) {
        (Some(_), _) => "model",
        (_, Some(_)) => "draft model",
        _ => return Ok(()),
    };
    let message = format!("speculative decoding is impossible: the {name} decodes by diffusion");
    Err(Error::new(ErrorKind::Unsupported, message))
}
