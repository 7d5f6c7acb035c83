//! Speculative decoding: a drafter proposes a few tokens, and the model verifies them in one pass.
//!
//! Each position is sampled from the model's own logits, with the random key that it would have had
//! anyway. A draft token is accepted only if it is the sampled token. So speculation gives exactly
//! the output of plain decoding.
//!
//! | [`Drafter`] | Drafts from |
//! |---|---|
//! | `TextDrafter` | A grammar, the markup of tool calls, a prediction, the prompt and answers |
//! | `DraftModel` | A smaller model with a cache of its own |
//! | `HeadDrafter` | The model's last hidden state, through its prediction layers or an assistant |
//! | `BlockDrafter` | The outputs of several of the model's layers, a whole block in one pass |
//!
//! The [`Speculator`] plans each pass. It weighs the chance of each draft token (`text`,
//! `acceptance`) against the cost of its row (`clock`, `cost`), and so chooses the drafts (`length`).

mod acceptance;
mod clock;
mod cost;
mod draft_block;
mod draft_head;
mod draft_model;
mod drafter;
mod length;
mod sequence;
mod speculator;
mod text;

use std::rc::Rc;

pub(super) use self::cost::BatchClass;
use self::draft_block::BlockDrafter;
use self::draft_head::HeadDrafter;
use self::draft_model::DraftModel;
pub(super) use self::drafter::{Draft, DraftContext, Drafter};
pub(super) use self::sequence::Speculation;
pub(super) use self::speculator::{Candidate, Speculator};
pub(super) use self::text::RequestTexts;
use crate::sampling::{PendingToken, Token};
use crate::{Error, ErrorKind, LanguageModel, Layout, Prediction, Result};

/// The network that drafts for `model`, if there is one. `draft_model` comes with its measured layout.
pub(super) fn network_drafter(
    model: &dyn LanguageModel,
    draft_model: Option<(Rc<dyn LanguageModel>, Layout)>,
) -> Result<Option<Rc<dyn Drafter>>> {
    Ok(match draft_model {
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
    })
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
