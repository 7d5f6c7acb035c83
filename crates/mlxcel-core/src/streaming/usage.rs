//! Which expert each of a layer's slots holds, and which gives way next.

/// How much a use counts for, one token later.
const DECAY: f32 = 0.98;
/// A chunk of a prompt counts for at most so many tokens, since an answer soon goes its own way.
const MOST_TOKENS: f32 = 16.0;

/// The expert that gives way is the one that has been used least of late.
pub(super) struct Usage {
    slot_of: Vec<Option<usize>>,
    held: Vec<Option<usize>>,
    scores: Vec<f32>,
}

impl Usage {
    pub fn new(experts: usize, slots: usize) -> Self {
        Self { slot_of: vec![None; experts], held: vec![None; slots], scores: vec![0.0; experts] }
    }

    /// Starts again with so many empty `slots`, and remembers which experts were used.
    pub fn resize(&mut self, slots: usize) {
        self.slot_of.fill(None);
        self.held = vec![None; slots];
    }

    pub fn slots(&self) -> usize {
        self.held.len()
    }

    pub fn slot_of(&self, expert: usize) -> Option<usize> {
        self.slot_of[expert]
    }

    /// The number of times that each expert is among `chosen`.
    pub fn tally(&self, chosen: &[u32]) -> Vec<u32> {
        let mut counts = vec![0; self.scores.len()];
        chosen.iter().for_each(|&expert| counts[expert as usize] += 1);
        counts
    }

    /// Records a pass of so many `tokens`, which chose each expert as often as `counts` says.
    pub fn record(&mut self, counts: &[u32], tokens: usize) {
        let weight = MOST_TOKENS.min(tokens as f32);
        let (decay, each) = (DECAY.powf(weight), weight / tokens as f32);
        for (score, &count) in self.scores.iter_mut().zip(counts) {
            *score = *score * decay + count as f32 * each;
        }
    }

    /// The experts with a count, in the order to run them: those that are held, and then the others.
    /// The most used come last, so that they are the ones that stay.
    pub fn in_order(&self, counts: &[u32]) -> Vec<usize> {
        let mut experts = Vec::from_iter((0..counts.len()).filter(|&expert| counts[expert] > 0));
        experts
            .sort_by_key(|&expert| (self.slot_of[expert].is_none(), self.scores[expert].to_bits()));
        experts
    }

    /// Gives `expert` a slot, unless each holds an expert that `is_needed`.
    pub fn assign(&mut self, expert: usize, is_needed: impl Fn(usize) -> bool) -> Option<usize> {
        let free = (0..self.held.len()).filter(|&slot| !self.held[slot].is_some_and(&is_needed));
        let slot =
            free.min_by_key(|&slot| self.held[slot].map(|held| self.scores[held].to_bits()))?;
        self.clear(slot);
        (self.held[slot], self.slot_of[expert]) = (Some(expert), Some(slot));
        Some(slot)
    }

    pub fn clear(&mut self, slot: usize) {
        if let Some(expert) = self.held[slot].take() {
            self.slot_of[expert] = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_slot_is_taken_first_and_then_the_least_used_experts_that_is_not_needed() {
        let mut usage = Usage::new(5, 3);
        usage.record(&usage.tally(&[0, 0, 0, 1, 2, 2]), 3);
        assert_eq!([0, 1, 2].map(|expert| usage.assign(expert, |_| false)), [0, 1, 2].map(Some));
        assert_eq!(usage.assign(3, |expert| expert == 1), Some(2));
        assert_eq!([usage.slot_of(2), usage.assign(4, |_| true)], [None; 2]);
        assert_eq!(usage.in_order(&[1, 1, 1, 0, 1]), [1, 0, 4, 2]);
    }
}
