//! Drafts from the model's last hidden state, through its prediction layers or an assistant.
//!
//! These passes run on the model's own cache, and leave it as they found it.

use std::rc::Rc;

use mlx_rs::Array;

use super::drafter::{Draft, DraftContext, Drafter};
use crate::backend::ops::{join, select_rows};
use crate::sampling::{NextToken, pack};
use crate::step::Segment;
use crate::{
    Batch, Cache, DraftHead, Error, LanguageModel, Layout, Result, Shortlist, Step, forward,
};

pub(super) struct HeadDrafter {
    /// `None` drafts with the model's own prediction layers.
    pub assistant: Option<Rc<dyn LanguageModel>>,
}

/// A draft head between the target's embedding and an LM head, as a model that [`forward()`] can run.
struct DraftPass<'a> {
    target: &'a dyn LanguageModel,
    /// The model that has the draft head, and whose LM head gives the draft's logits.
    owner: &'a dyn LanguageModel,
    draft_head: &'a dyn DraftHead,
    /// `[1, R, D]`: the hidden state before each row.
    previous: Array,
}

impl Drafter for HeadDrafter {
    fn draft(&self, drafts: &mut [Draft], context: &mut DraftContext) -> Result<()> {
        let target = context.target;
        let owner = self.assistant.as_deref().unwrap_or(target);
        let draft_head = owner
            .draft_head()
            .ok_or_else(|| Error::input("the model was loaded without prediction layers"))?;
        drafts.sort_by_key(|draft| context.caches.target.slot(draft.id));
        let (mut unfilled, hidden_states): (Vec<&mut Draft>, Vec<Array>) = drafts
            .iter_mut()
            .filter_map(|draft| draft.hidden_state.take().map(|state| (draft, state)))
            .unzip();
        if unfilled.is_empty() {
            return Ok(());
        }
        let mut previous = join(&hidden_states, 1)?;
        let sequences = unfilled.iter().map(|draft| &draft.content.tokens[..]);
        let shortlist = Shortlist::new(owner.layout().vocab_size(), sequences);
        while !unfilled.is_empty() {
            let cache = &mut context.caches.target;
            let mut batch = next_batch(&unfilled, cache)?;
            batch.shortlist.clone_from(&shortlist);
            let pass = DraftPass { target, owner, draft_head, previous };
            let output = forward(&pass, &batch, cache)?;
            // An assistant keeps no state, and drafts every token from the same position.
            if self.assistant.is_some() {
                unfilled.iter().try_for_each(|draft| rewind(draft, cache))?;
            }
            context.sample(&output.logits()?.squeeze_axes(&[0])?, &mut unfilled)?;

            let rows = (0..).zip(&unfilled).filter(|(_, draft)| !draft.is_full());
            let rows = Vec::from_iter(rows.map(|(row, _)| row));
            previous = select_rows(&draft_head.next_previous(output.hidden_states()?)?, 1, &rows)?;
            unfilled.retain(|draft| !draft.is_full());
        }
        drafts.iter().try_for_each(|draft| rewind(draft, &mut context.caches.target))
    }

    fn needs_hidden_states(&self) -> bool {
        true
    }
}

/// One row for each of `drafts`: its latest token.
fn next_batch(drafts: &[&mut Draft], cache: &Cache) -> Result<Batch> {
    let segment = |draft: &&mut Draft| Segment::of(draft.content, draft.id, cache.len(draft.id), 1);
    let mut batch = Batch::new(drafts.iter().map(segment).collect(), Some(latest_tokens(drafts)?))?;
    batch.returns_hidden_states = true;
    Ok(batch)
}

/// `[1, R]`: the token that each draft goes on from.
pub(super) fn latest_tokens(drafts: &[&mut Draft]) -> Result<Array> {
    let latest = |draft: &&mut Draft| {
        let known = &draft.content.tokens;
        draft.tokens.last().cloned().unwrap_or(NextToken::Known(known[known.len() - 1]))
    };
    pack(&Vec::from_iter(drafts.iter().map(latest)))
}

/// Takes a draft's rows out of the model's cache again.
pub(super) fn rewind(draft: &Draft, cache: &mut Cache) -> Result<()> {
    if cache.rewind(draft.id, draft.content.tokens.len() - 1) {
        return Ok(());
    }
    Err(Error::model("the draft head advanced state that cannot rewind"))
}

impl LanguageModel for DraftPass<'_> {
    fn layout(&self) -> &Layout {
        self.owner.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.target.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.draft_head.draft_states(embeddings, &self.previous, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.owner.head(hidden)
    }

    fn shortlisted_head(&self, hidden: &Array, shortlist: &Shortlist) -> Result<Array> {
        self.owner.shortlisted_head(hidden, shortlist)
    }
}
