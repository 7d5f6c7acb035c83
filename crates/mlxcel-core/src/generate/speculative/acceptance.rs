//! How likely a network's draft tokens are to be accepted, given how many of its recent ones were.

/// The least chance of acceptance at which a draft token is sent, where its cost does not count.
pub(super) const WORTHWHILE: f32 = 0.25;
/// Each verified draft token multiplies the weight of the earlier ones by this.
const DECAY: f32 = 0.9;
/// A failing drafter rests for this many tokens, and each further rest is this many times longer.
const FIRST_REST: usize = 4;
const LONGEST_REST: usize = 256;
/// A drafter that is passed over is tried again after this many tokens, since it may only have been
/// unlucky. Each further interval is twice as long.
const FIRST_RETRY: usize = 1;
const LATEST_RETRY: usize = 64;

pub(super) struct Acceptance {
    /// Decaying counts of the draft tokens that were verified, and of those that were accepted.
    verified: f32,
    accepted: f32,
    /// The tokens since the latest draft.
    undrafted: usize,
    /// How many tokens after the latest draft the drafter rests.
    rest: usize,
    /// How many tokens after the latest draft it is tried again, whatever its rate.
    retry_after: usize,
}

impl Default for Acceptance {
    /// A drafter is trusted until it has failed.
    fn default() -> Self {
        Self { verified: 1.0, accepted: 1.0, undrafted: 0, rest: 0, retry_after: FIRST_RETRY }
    }
}

impl Acceptance {
    /// The chance of each of `max_len` draft tokens, which counts only if all before it do.
    ///
    /// A network is judged only when it runs. So when it is due to be tried, its first token is
    /// given as certain.
    pub fn chances(&self, max_len: usize) -> Vec<f32> {
        if self.undrafted < self.rest {
            return Vec::new();
        }
        let is_due = self.rate() < WORTHWHILE || self.undrafted >= self.retry_after;
        let chance = |len| if is_due && len == 1 { 1.0 } else { self.rate().powi(len as i32) };
        (1..=max_len).map(chance).collect()
    }

    pub fn note_token(&mut self) {
        self.undrafted += 1;
    }

    /// Notes a whole draft. Its tokens after the first rejected one say nothing of the drafter.
    pub fn note_draft(&mut self, drafted: usize, accepted: usize) {
        for index in 0..drafted.min(accepted + 1) {
            self.verified = DECAY * self.verified + 1.0;
            self.accepted = DECAY * self.accepted + f32::from(index < accepted);
        }
        let is_failing = accepted == 0 && self.rate() < WORTHWHILE;
        self.rest = if is_failing { LONGEST_REST.min(self.rest.max(1) * FIRST_REST) } else { 0 };
        // The draft's own pass has added its accepted tokens and one more.
        let was_retried = self.undrafted > self.retry_after + accepted;
        self.retry_after =
            if was_retried { LATEST_RETRY.min(2 * self.retry_after) } else { FIRST_RETRY };
        self.undrafted = 0;
    }

    fn rate(&self) -> f32 {
        self.accepted / self.verified
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The draft tokens made and kept over `tokens`, by a drafter that is right where `knows` says.
    fn run(
        acceptance: &mut Acceptance,
        max_len: usize,
        tokens: usize,
        knows: impl Fn(usize) -> bool,
    ) -> (usize, usize) {
        let (mut position, mut all_made, mut all_kept) = (0, 0, 0);
        while position < tokens {
            let made = acceptance.chances(max_len).partition_point(|&chance| chance >= WORTHWHILE);
            let kept = (position..position + made).take_while(|&at| knows(at)).count();
            (0..=kept).for_each(|_| acceptance.note_token());
            if made > 0 {
                acceptance.note_draft(made, kept);
            }
            position += kept + 1;
            all_made += made;
            all_kept += kept;
        }
        (all_made, all_kept)
    }

    #[test]
    fn a_drafter_that_is_always_right_is_never_held_back() {
        assert_eq!(run(&mut Acceptance::default(), 7, 80, |_| true), (70, 70));
    }

    #[test]
    fn a_useless_drafter_is_seldom_asked_and_can_earn_its_way_back() {
        let mut acceptance = Acceptance::default();
        let (made, _) = run(&mut acceptance, 3, 1000, |_| false);
        assert!(made <= 12, "{made}");
        let (_, kept) = run(&mut acceptance, 3, 1000, |_| true);
        assert!(kept > 500 && acceptance.chances(3)[2] > 0.99, "{kept}");
    }

    /// The share of `tokens` that were drafted, where a draft token must have an even chance.
    fn drafted_share(tokens: usize, knows: impl Fn(usize) -> bool) -> f32 {
        let (mut acceptance, mut drafted) = (Acceptance::default(), 0);
        for position in 0..tokens {
            let is_drafted = acceptance.chances(1).first().is_some_and(|&chance| chance >= 0.5);
            acceptance.note_token();
            if is_drafted {
                let accepted = usize::from(knows(position));
                (0..accepted).for_each(|_| acceptance.note_token());
                acceptance.note_draft(1, accepted);
                drafted += 1;
            }
        }
        drafted as f32 / tokens as f32
    }

    #[test]
    fn an_unlucky_start_is_soon_forgiven_and_a_weak_drafter_is_seldom_retried() {
        assert!(drafted_share(40, |position| position >= 2) > 0.8);
        let mut rng = fastrand::Rng::with_seed(1);
        let knows = Vec::from_iter((0..4000).map(|_| rng.f32() < 0.3));
        let share = drafted_share(4000, |position| knows[position]);
        assert!(share < 0.1, "{share}");
    }

    #[test]
    fn a_middling_drafter_gets_shorter_drafts() {
        let mut rng = fastrand::Rng::with_seed(1);
        let knows = Vec::from_iter((0..3100).map(|_| rng.f32() < 0.6));
        // Two draft tokens a pass would keep 1,470 of 3,060, and all sixteen 1,800 of 19,200.
        let (made, kept) = run(&mut Acceptance::default(), 16, 3000, |position| knows[position]);
        assert!(kept > 1300 && made < 3 * kept, "{kept} of {made}");
    }
}
