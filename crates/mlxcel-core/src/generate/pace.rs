//! How far to guess ahead, given how the guesses have fared.

/// The least chance of being kept at which a guess repays its making and its row in the pass.
const WORTHWHILE: f32 = 0.25;
/// What each checked guess leaves of the weight of those before it.
const MEMORY: f32 = 0.9;
/// The tokens between tries of a drafter that fails. Each rest is this many times the last.
const FIRST_REST: usize = 4;
const LONGEST_REST: usize = 256;

pub(super) struct Pace {
    pub most: usize,
    /// Recent guesses that were checked, and those of them that were right.
    checked: f32,
    right: f32,
    /// The tokens until the next try, and the length of that rest.
    resting: usize,
    rest: usize,
}

impl Pace {
    /// It starts at `most`.
    pub fn new(most: usize) -> Self {
        Self { most, checked: 1.0, right: 1.0, resting: 0, rest: 1 }
    }

    /// A guess is kept only if all before it are.
    pub fn worthwhile(&self) -> usize {
        let rate = self.right / self.checked;
        (1..=self.most).take_while(|&count| rate.powi(count as i32) >= WORTHWHILE).count()
    }

    /// The same, or a single try of a drafter that must run to show that it has improved.
    pub fn guesses_to_draft(&self) -> usize {
        if self.resting > 0 { 0 } else { self.worthwhile().max(1) }
    }

    pub fn note_guess(&mut self, is_right: bool) {
        self.checked = MEMORY * self.checked + 1.0;
        self.right = MEMORY * self.right + f32::from(is_right);
    }

    pub fn note_token(&mut self) {
        self.resting = self.resting.saturating_sub(1);
    }

    /// Guesses after the first wrong one say nothing.
    pub fn note_draft(&mut self, made: usize, kept: usize) {
        (0..made.min(kept + 1)).for_each(|guess| self.note_guess(guess < kept));
        if kept > 0 {
            self.rest = 1;
        } else if self.worthwhile() == 0 {
            self.rest = LONGEST_REST.min(self.rest * FIRST_REST);
            self.resting = self.rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Pace;

    /// The guesses made and kept over `tokens`, by a drafter that is right where `knows` says.
    fn run(pace: &mut Pace, tokens: usize, knows: impl Fn(usize) -> bool) -> (usize, usize) {
        let (mut position, mut all_made, mut all_kept) = (0, 0, 0);
        while position < tokens {
            let made = pace.guesses_to_draft();
            let kept = (position..position + made).take_while(|&at| knows(at)).count();
            (0..=kept).for_each(|_| pace.note_token());
            if made > 0 {
                pace.note_draft(made, kept);
            }
            position += kept + 1;
            all_made += made;
            all_kept += kept;
        }
        (all_made, all_kept)
    }

    #[test]
    fn a_drafter_that_is_always_right_is_never_held_back() {
        assert_eq!(run(&mut Pace::new(7), 80, |_| true), (70, 70));
    }

    #[test]
    fn a_useless_drafter_is_seldom_asked_and_can_earn_its_way_back() {
        let mut pace = Pace::new(3);
        let (made, _) = run(&mut pace, 1000, |_| false);
        assert!(made <= 12, "{made}");
        let (_, kept) = run(&mut pace, 1000, |_| true);
        assert!(kept > 500 && pace.guesses_to_draft() == 3, "{kept}");
    }

    #[test]
    fn a_middling_drafter_guesses_less_far() {
        let mut rng = fastrand::Rng::with_seed(1);
        let knows = Vec::from_iter((0..3100).map(|_| rng.f32() < 0.6));
        // Two guesses a pass would keep 1,470 of 3,060, and all sixteen 1,800 of 19,200.
        let (made, kept) = run(&mut Pace::new(16), 3000, |position| knows[position]);
        assert!(kept > 1300 && made < 3 * kept, "{kept} of {made}");
    }
}
