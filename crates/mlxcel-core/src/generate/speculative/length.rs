//! How many tokens to draft, given how many of the recent ones were accepted.

/// The least chance of acceptance at which a draft token repays its making and its row in the pass.
const WORTHWHILE: f32 = 0.25;
/// Each verified draft token multiplies the weight of the earlier ones by this.
const DECAY: f32 = 0.9;
/// A failing drafter rests for this many tokens, and each further rest is this many times longer.
const FIRST_REST: usize = 4;
const LONGEST_REST: usize = 256;

pub(crate) struct DraftLength {
    pub max: usize,
    /// Decaying counts of the draft tokens that were verified, and of those that were accepted.
    verified: f32,
    accepted: f32,
    /// The tokens until the drafter is tried again.
    resting: usize,
    /// The length of the latest rest.
    rest: usize,
}

impl DraftLength {
    /// The first draft has `max` tokens.
    pub fn new(max: usize) -> Self {
        Self { max, verified: 1.0, accepted: 1.0, resting: 0, rest: 1 }
    }

    /// The longest draft whose last token is worthwhile. That token counts only if all before it do.
    pub fn worthwhile(&self) -> usize {
        let rate = self.accepted / self.verified;
        (1..=self.max).take_while(|&count| rate.powi(count as i32) >= WORTHWHILE).count()
    }

    /// The length for a drafter that is judged only when it runs: none while it rests, and otherwise
    /// at least one token, so that it can show that it has improved.
    pub fn next_try(&self) -> usize {
        if self.resting > 0 { 0 } else { self.worthwhile().max(1) }
    }

    pub fn note_draft_token(&mut self, is_accepted: bool) {
        self.verified = DECAY * self.verified + 1.0;
        self.accepted = DECAY * self.accepted + f32::from(is_accepted);
    }

    pub fn note_token(&mut self) {
        self.resting = self.resting.saturating_sub(1);
    }

    /// Notes a whole draft. Its tokens after the first rejected one say nothing of the drafter.
    pub fn note_draft(&mut self, drafted: usize, accepted: usize) {
        (0..drafted.min(accepted + 1)).for_each(|index| self.note_draft_token(index < accepted));
        if accepted > 0 {
            self.rest = 1;
        } else if self.worthwhile() == 0 {
            self.rest = LONGEST_REST.min(self.rest * FIRST_REST);
            self.resting = self.rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DraftLength;

    /// The draft tokens made and kept over `tokens`, by a drafter that is right where `knows` says.
    fn run(
        length: &mut DraftLength,
        tokens: usize,
        knows: impl Fn(usize) -> bool,
    ) -> (usize, usize) {
        let (mut position, mut all_made, mut all_kept) = (0, 0, 0);
        while position < tokens {
            let made = length.next_try();
            let kept = (position..position + made).take_while(|&at| knows(at)).count();
            (0..=kept).for_each(|_| length.note_token());
            if made > 0 {
                length.note_draft(made, kept);
            }
            position += kept + 1;
            all_made += made;
            all_kept += kept;
        }
        (all_made, all_kept)
    }

    #[test]
    fn a_drafter_that_is_always_right_is_never_held_back() {
        assert_eq!(run(&mut DraftLength::new(7), 80, |_| true), (70, 70));
    }

    #[test]
    fn a_useless_drafter_is_seldom_asked_and_can_earn_its_way_back() {
        let mut length = DraftLength::new(3);
        let (made, _) = run(&mut length, 1000, |_| false);
        assert!(made <= 12, "{made}");
        let (_, kept) = run(&mut length, 1000, |_| true);
        assert!(kept > 500 && length.next_try() == 3, "{kept}");
    }

    #[test]
    fn a_middling_drafter_gets_shorter_drafts() {
        let mut rng = fastrand::Rng::with_seed(1);
        let knows = Vec::from_iter((0..3100).map(|_| rng.f32() < 0.6));
        // Two draft tokens a pass would keep 1,470 of 3,060, and all sixteen 1,800 of 19,200.
        let (made, kept) = run(&mut DraftLength::new(16), 3000, |position| knows[position]);
        assert!(kept > 1300 && made < 3 * kept, "{kept} of {made}");
    }
}
