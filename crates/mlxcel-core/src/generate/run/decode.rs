//! One decode pass: the next token of every sequence, and the guesses of those that speculate.
//!
//! The device starts on the pass before the host has read the tokens that it takes in. Each position
//! is then chosen from the model's own logits, with the key that it would have had anyway, and a
//! guess survives only if it is that token. So speculation gives exactly what plain decoding does.

use mlx_rs::Array;

use super::forward;
use super::runner::{Failure, Runner, Wanted, guarded};
use crate::cache::Input;
use crate::generate::draw::{NextToken, Pending, pack};
use crate::generate::lookup::look_up;
use crate::generate::plan::Decode;
use crate::generate::task::{Method, Phase};
use crate::lora::with_rows;
use crate::{Result, SequenceId};

/// What one sequence brings to the pass: its next token, then any guesses.
struct Row {
    id: SequenceId,
    tokens: Vec<NextToken>,
}

impl Runner<'_> {
    pub(super) fn decode(&mut self, decodes: &[Decode]) -> Result<(), Failure> {
        let rows = self.rows(decodes)?;
        let logits = guarded(|| self.forward(&rows)).map_err(Failure::Building)?;
        let ids: Vec<SequenceId> = rows.iter().map(|row| row.id).collect();
        self.launch(&logits, &ids)?;

        for &Decode { id, .. } in decodes {
            let task = self.task(id);
            task.solo_passes = task.solo_passes.saturating_sub(1);
            if let Phase::Decoding(pending) = &task.phase {
                let token = pending.read()?;
                task.accept(token);
                self.record(id);
                self.check_rope(id);
            }
        }
        if let Some(logits) = logits {
            self.choose(&rows, &logits)?;
        }
        Ok(())
    }

    /// In the order of the sequences' seats.
    fn rows(&mut self, decodes: &[Decode]) -> Result<Vec<Row>> {
        let mut drafted = self.draft_guesses(decodes)?;
        drafted.extend(self.predicted_guesses(decodes)?);
        let mut rows = Vec::new();
        for &Decode { id, rows: most } in decodes.iter().filter(|decode| decode.rows > 0) {
            let task = self.task(id);
            let known = &task.content.tokens;
            let mut tokens = vec![match &task.phase {
                Phase::Decoding(pending) => NextToken::Pending(pending.clone()),
                _ => NextToken::Known(known[known.len() - 1]),
            }];
            if matches!(task.method, Method::Lookup(_)) && most > 1 {
                let mut guesses = look_up(known, most - 1);
                if let Some(guide) = &mut task.guide
                    && !guesses.is_empty()
                {
                    guesses = guide.plausible(guesses);
                }
                tokens.extend(guesses.iter().copied().map(NextToken::Known));
            }
            tokens.extend(drafted.remove(&id).unwrap_or_default());
            rows.push(Row { id, tokens });
        }
        rows.sort_by_key(|row| self.caches.target.seat(row.id));
        Ok(rows)
    }

    fn forward(&mut self, rows: &[Row]) -> Result<Option<Array>> {
        if rows.is_empty() {
            return Ok(None);
        }
        for Row { id, tokens } in rows {
            self.caches.target.sequence(*id).is_guessing = tokens.len() > 1;
        }
        let input = |Row { id, tokens }: &Row| (*id, Input::new(tokens.len(), 0..tokens.len()));
        let ids = pack(rows.iter().flat_map(|row| &row.tokens))?;
        let lora =
            self.lora_rows(rows.iter().map(|row| (row.id, row.tokens.len(), row.tokens.len())));
        with_rows(&lora, || {
            forward::logits(self.model, self.caches.target, rows.iter().map(input).collect(), &ids)
        })
        .map(Some)
    }

    fn choose(&mut self, rows: &[Row], logits: &Array) -> Result<()> {
        let mut wanted: Vec<Wanted> = Vec::new();
        let mut turns = Vec::new();
        let mut first_row = 0;
        for Row { id, tokens } in rows {
            let guesses = tokens[1..].iter().map(NextToken::id).collect::<Result<Vec<_>>>()?;
            let first_wanted = wanted.len();
            if !self.task(*id).is_finished() {
                for ahead in 0..tokens.len() {
                    wanted.extend(self.want(*id, first_row + ahead, &guesses[..ahead]));
                }
            }
            turns.push((*id, first_wanted..wanted.len(), guesses));
            first_row += tokens.len();
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let draw = self.draw(logits, wanted, true)?;
        self.launch(draw.arrays(), &[])?;
        for (id, own, guesses) in turns.into_iter().filter(|(_, own, _)| !own.is_empty()) {
            self.take_up(id, &Vec::from_iter(own.map(|row| draw.row(row))), &guesses)?;
        }
        Ok(())
    }

    /// Hands a task the tokens `chosen` for it: one more than it had `guesses`.
    pub(super) fn take_up(
        &mut self,
        id: SequenceId,
        chosen: &[Pending],
        guesses: &[u32],
    ) -> Result<()> {
        let task = self.task(id);
        // With nothing to guess, the next pass need not wait for this token.
        if guesses.is_empty() && task.guesses() == 0 {
            task.enter(Phase::Decoding(chosen[0].clone()));
            self.record(id);
            return Ok(());
        }
        self.take_up_now(id, chosen, guesses)
    }

    /// The same, waiting for the device.
    pub(super) fn take_up_now(
        &mut self,
        id: SequenceId,
        chosen: &[Pending],
        guesses: &[u32],
    ) -> Result<()> {
        let task = self.task(id);
        task.enter(Phase::Speculating);
        task.check_guesses(chosen, guesses)?;
        let kept = task.len() - 1;
        if !self.caches.rewind(id, kept) {
            self.restart(id, Phase::Admitted);
        }
        self.record(id);
        self.check_rope(id);
        Ok(())
    }
}
