//! One sequence's guesses, as a network makes them one after another.
//!
//! They are drawn with the keys that the model will use, which makes the two agree more often.

use mlx_rs::Array;

use super::runner::{Runner, Wanted};
use crate::generate::draw::NextToken;
use crate::{Result, SequenceId};

pub(super) struct Guesser {
    pub id: SequenceId,
    pub count: usize,
    /// What the network reads next.
    pub unread: Vec<NextToken>,
    pub guesses: Vec<NextToken>,
}

impl Guesser {
    pub fn new(id: SequenceId, count: usize, unread: Vec<NextToken>) -> Self {
        Self { id, count, unread, guesses: Vec::new() }
    }
}

impl Runner<'_> {
    /// One more guess for each of `guessers`, from its row of `logits`.
    pub(super) fn draw_guesses(
        &mut self,
        logits: &Array,
        guessers: &mut [&mut Guesser],
    ) -> Result<()> {
        self.launch([logits], &[])?;
        let mut wanted = Vec::new();
        for (row, guesser) in guessers.iter().enumerate() {
            let earlier = guesser.guesses.iter().map(NextToken::id).collect::<Result<Vec<_>>>()?;
            let choice = self.task(guesser.id).choice(&earlier)?;
            wanted.push(Wanted { id: guesser.id, row, choice });
        }
        let draw = self.draw(logits, wanted, false)?;
        self.launch(draw.arrays(), &[])?;
        for (row, guesser) in guessers.iter_mut().enumerate() {
            guesser.unread = vec![NextToken::Pending(draw.row(row))];
            guesser.guesses.extend_from_slice(&guesser.unread);
        }
        Ok(())
    }
}
