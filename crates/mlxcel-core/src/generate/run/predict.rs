//! The passes of prediction layers and of assistants, which guess from the model's hidden states.
//!
//! They run on the model's own cache, and leave it as they found it.

use std::collections::HashMap;
use std::rc::Rc;

use mlx_rs::Array;

use super::forward;
use super::guesser::Guesser;
use super::runner::Runner;
use crate::backend::ops::{join, select_rows};
use crate::cache::Input;
use crate::generate::draw::{NextToken, pack};
use crate::generate::plan::Decode;
use crate::generate::task::{Method, Source};
use crate::lora::with_rows;
use crate::{Error, LanguageModel, Result, SequenceId};

/// The sequences that one network guesses for, in the order of their seats.
struct Group {
    assistant: Option<Rc<dyn LanguageModel>>,
    guessers: Vec<Guesser>,
    /// The last hidden state of each.
    hidden: Vec<Array>,
}

impl Runner<'_> {
    /// The guesses of each such sequence, the last of them still on the device.
    pub(super) fn predicted_guesses(
        &mut self,
        decodes: &[Decode],
    ) -> Result<HashMap<SequenceId, Vec<NextToken>>> {
        let mut guesses = HashMap::new();
        for mut group in self.groups(decodes)? {
            self.predict(&mut group)?;
            guesses.extend(group.guessers.into_iter().map(|guesser| (guesser.id, guesser.guesses)));
        }
        Ok(guesses)
    }

    fn groups(&mut self, decodes: &[Decode]) -> Result<Vec<Group>> {
        let mut decodes = Vec::from_iter(decodes.iter().filter(|decode| decode.rows > 1));
        decodes.sort_by_key(|decode| self.caches.target.seat(decode.id));
        let mut groups: Vec<Group> = Vec::new();
        for &Decode { id, rows } in decodes {
            let task = &self.tasks[&id];
            let assistant = match &task.method {
                Method::Draft(Source::Assistant(model), _) => Some(model.clone()),
                Method::Draft(Source::PredictionLayers, _) => None,
                _ => continue,
            };
            let Some(hidden) = self.caches.target.sequence(id).last_hidden()? else { continue };
            let address = |model: &Option<Rc<dyn LanguageModel>>| {
                model.as_ref().map(|model| Rc::as_ptr(model).addr())
            };
            let place =
                groups.iter().position(|group| address(&group.assistant) == address(&assistant));
            let place = place.unwrap_or_else(|| {
                groups.push(Group { assistant, guessers: Vec::new(), hidden: Vec::new() });
                groups.len() - 1
            });
            let last = NextToken::Known(task.content.tokens[task.len() - 1]);
            groups[place].guessers.push(Guesser::new(id, rows - 1, vec![last]));
            groups[place].hidden.push(hidden);
        }
        Ok(groups)
    }

    fn predict(&mut self, group: &mut Group) -> Result<()> {
        let network = group.assistant.as_deref().unwrap_or(self.model);
        let cache = &self.caches.target;
        let starts = Vec::from_iter(group.guessers.iter().map(|own| (own.id, cache.len(own.id))));
        let mut hidden = join(&group.hidden, 1)?;
        let mut guessers = Vec::from_iter(&mut group.guessers);
        while !guessers.is_empty() {
            let ids = pack(guessers.iter().flat_map(|guesser| &guesser.unread))?;
            let inputs = guessers.iter().map(|guesser| (guesser.id, Input::last_of(1))).collect();
            let lora = self.lora_rows(guessers.iter().map(|guesser| (guesser.id, 1, 1)));
            let mut step = self.caches.target.packed_step(inputs, Some(&ids))?;
            *step.previous_hidden() = Some(hidden);
            let own =
                network.hidden_states(&with_rows(&lora, || self.model.embed(&ids))?, &mut step)?;
            let next = step.previous_hidden().take().unwrap_or_else(|| own.clone());
            drop(step);
            if group.assistant.is_some() {
                self.take_back(&starts)?;
            }
            self.draw_guesses(&with_rows(&lora, || forward::head(network, &own))?, &mut guessers)?;

            let goes_on = |guesser: &Guesser| guesser.guesses.len() < guesser.count;
            let rows = (0..).zip(&guessers).filter(|(_, guesser)| goes_on(guesser));
            hidden = select_rows(&next, 1, &Vec::from_iter(rows.map(|(row, _)| row)))?;
            guessers.retain(|guesser| goes_on(guesser));
        }
        self.take_back(&starts)
    }

    fn take_back(&mut self, starts: &[(SequenceId, usize)]) -> Result<()> {
        if starts.iter().all(|&(id, len)| self.caches.target.rewind(id, len)) {
            return Ok(());
        }
        Err(Error::model("the model read its guesses with more than its prediction layers"))
    }
}
