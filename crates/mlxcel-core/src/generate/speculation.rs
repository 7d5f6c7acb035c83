//! Speculative decoding: guess some tokens, and check them all in one forward pass.
//!
//! Each position is chosen from the model's own logits, with the random key that it would have had
//! anyway, and a guess survives only if it is that token. So the output is exactly what plain
//! decoding gives. A draft model draws with the same keys, which makes it agree more often.

use std::rc::Rc;

use mlx_rs::{Array, transforms};

use super::choice::Pending;
use super::prefill::Prefill;
use super::task::{Request, Task};
use super::{Options, logits_at_position};
use crate::model::{last_logits, wanted_hidden_states};
use crate::ops::{join, token_row};
use crate::{Cache, Error, ErrorKind, LanguageModel, Layout, Result, SequenceId};

const MAX_GUESSES: usize = 64;
/// The lengths of the ending that a lookup tries to find again, the longest first.
const ENDINGS: [usize; 3] = [4, 3, 2];
const DRAFT: SequenceId = SequenceId::new(0);

/// Who guesses ahead.
#[derive(Clone)]
pub enum Drafter {
    /// What followed the last time that the text ended as it does now.
    Lookup,
    /// A smaller model with the same vocabulary.
    Model(Rc<dyn LanguageModel>),
}

/// Refuses a model, or a draft model for it, that cannot speculate.
pub fn check_draft(target: &Layout, draft: Option<&Layout>) -> Result<()> {
    let refuse = |reason: String| {
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("speculative decoding is impossible: {reason}"),
        ))
    };
    for (name, layout) in
        [("model", target)].into_iter().chain(draft.map(|draft| ("draft model", draft)))
    {
        if layout.is_recurrent() {
            return refuse(format!("the {name} has recurrent state, which cannot rewind"));
        }
        if layout.diffusion().is_some() {
            return refuse(format!("the {name} decodes by diffusion"));
        }
    }
    Ok(())
}

pub(super) struct Speculation {
    drafter: Drafter,
    most: usize,
    /// The draft model's state, and how it catches up.
    cache: Cache,
    prefill: Prefill,
}

impl Speculation {
    pub fn new(drafter: &Drafter, most: usize, request: &Request, layout: &Layout) -> Result<Self> {
        check_draft(
            layout,
            match drafter {
                Drafter::Lookup => None,
                Drafter::Model(draft) => Some(draft.layout()),
            },
        )?;
        if !(1..=MAX_GUESSES).contains(&most) {
            return Err(Error::input(format!(
                "the number of draft tokens is {most}, but must be from 1 to {MAX_GUESSES}"
            )));
        }
        if request.constraint.is_some() {
            return Err(Error::input("a JSON schema cannot be combined with speculative decoding"));
        }
        let options =
            Options { prefill_step_size: request.options.prefill_step_size, ..Options::default() };
        Ok(Self {
            drafter: drafter.clone(),
            most,
            cache: Cache::new(),
            prefill: Prefill::new(&options, Vec::new()),
        })
    }

    /// Adds at least one token to `task`, whose last token the model has not read yet.
    pub fn round(
        &mut self,
        task: &mut Task,
        model: &dyn LanguageModel,
        cache: &mut Cache,
    ) -> Result<()> {
        let (len, layout) = (task.tokens.len(), model.layout());
        let room = self.most.min(task.max_len - len - 1).min(room_in_table(layout, len));
        let guesses = match self.drafter.clone() {
            Drafter::Lookup => look_up(&task.tokens, room).chunks(1).map(token_row).collect(),
            Drafter::Model(draft) => self.draft(draft.as_ref(), task, room, layout.vocab_size())?,
        };
        let ids = join(&[&[token_row(&task.tokens[len - 1..])], &guesses[..]].concat(), 1)?;
        let logits = if guesses.is_empty() {
            last_logits(model, &ids, None, cache, task.id)?
        } else {
            let embeddings = model.embed(&ids)?;
            let mut step = cache.step(task.id, &embeddings, 0..guesses.len() + 1)?;
            model.head(&wanted_hidden_states(model, &embeddings, &mut step)?)?
        };

        let (mut chooser, mut choices) = (task.chooser.clone(), Vec::new());
        for row in 0..=guesses.len() {
            choices
                .push((chooser.choose(&logits_at_position(&logits, row)?, None)?, chooser.clone()));
        }
        let chosen = choices.iter().flat_map(|(choice, _)| Pending::arrays(choice));
        transforms::eval(
            chosen.chain([&ids]).chain(cache.arrays(task.id)).chain(self.cache.arrays(DRAFT)),
        )?;
        let guessed: Vec<u32> = ids.to_vec_exact()?;
        for (row, (choice, chooser)) in choices.into_iter().enumerate() {
            task.chooser = chooser;
            task.accept(choice.read()?)?;
            if task.outcome.is_some() || task.tokens.last() != guessed.get(row + 1) {
                break;
            }
        }

        let kept = task.tokens.len() - 1;
        for (cache, id) in [(&mut *cache, task.id), (&mut self.cache, DRAFT)] {
            if !cache.rewind(id, kept.min(cache.len(id))) {
                cache.remove(id);
            }
        }
        task.record(cache);
        task.check_rope(cache, layout);
        Ok(())
    }

    /// Up to `count` guesses, each `[1, 1]` and still on the device.
    fn draft(
        &mut self,
        draft: &dyn LanguageModel,
        task: &Task,
        count: usize,
        vocab_size: usize,
    ) -> Result<Vec<Array>> {
        let (len, layout) = (task.tokens.len(), draft.layout());
        let count = count.min(room_in_table(layout, len).saturating_add(1));
        let unread = &task.tokens[self.cache.len(DRAFT)..];
        // Models of one tokenizer can pad their vocabularies differently.
        if count == 0 || unread.iter().any(|&id| id as usize >= layout.vocab_size()) {
            return Ok(Vec::new());
        }
        if layout
            .rope_switch()
            .is_some_and(|limit| self.cache.sequence(DRAFT).long_rope != (len > limit))
        {
            self.cache.remove(DRAFT);
        }
        self.cache.sequence(DRAFT).tentative = count;
        let mut logits = loop {
            match self.prefill.read_chunk(draft, &mut self.cache, DRAFT, &task.tokens, true)? {
                Some(logits) => break logits,
                None => transforms::eval(self.cache.arrays(DRAFT))?,
            }
        };
        let (mut chooser, mut guesses) = (task.chooser.clone(), Vec::new());
        loop {
            let guess = chooser.choose(&resize(&logits, vocab_size as i32)?, None)?.ids;
            transforms::async_eval([&guess])?;
            guesses.push(guess);
            if guesses.len() == count {
                return Ok(guesses);
            }
            logits = last_logits(draft, &guesses[guesses.len() - 1], None, &mut self.cache, DRAFT)?;
        }
    }
}

/// How many tokens can follow `len` before LongRoPE changes its table.
fn room_in_table(layout: &Layout, len: usize) -> usize {
    layout.rope_switch().and_then(|limit| limit.checked_sub(len)).unwrap_or(usize::MAX)
}

/// `logits` for a vocabulary of `size`, in which any added token is impossible.
fn resize(logits: &Array, size: i32) -> Result<Array> {
    let missing = size - logits.dim(-1);
    if missing <= 0 {
        return crate::ops::narrow(logits, -1, 0..size);
    }
    let impossible = mlx_rs::ops::broadcast_to(
        crate::ops::scalar(f32::NEG_INFINITY, logits)?,
        &[1, 1, missing],
    )?;
    join(&[logits.clone(), impossible], -1)
}

/// Up to `count` tokens that followed the latest earlier occurrence of the end of `tokens`.
fn look_up(tokens: &[u32], count: usize) -> &[u32] {
    let after = |length: usize| {
        let ending = tokens.get(tokens.len().checked_sub(length)?..)?;
        let start =
            tokens[..tokens.len() - 1].windows(length).rposition(|window| window == ending)?;
        // A short match is weak evidence, and a wrong guess costs time.
        let trusted = if length == ENDINGS[0] { count } else { count.min(length - 1) };
        Some(&tokens[start + length..tokens.len().min(start + length + trusted)])
    };
    ENDINGS.into_iter().find_map(after).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::look_up;

    #[test]
    fn a_lookup_prefers_the_longest_ending_and_then_the_latest() {
        assert_eq!(look_up(&[1, 2, 3, 4, 5, 6, 7, 3, 4, 9, 1, 2, 3, 4], 3), [5, 6, 7]);
        assert_eq!(look_up(&[3, 4, 5, 6, 3, 4, 9, 8, 3, 4], 3), [9]);
        assert!(look_up(&[1, 2, 3, 1], 3).is_empty() && look_up(&[1], 3).is_empty());
    }
}
