//! Lends the memory of streamed experts to long conversations and to adapters.
//!
//! A model that streams fills its budget with experts, and leaves the cache of a working context. Since
//! experts can be read again, they give way when a request needs more than that.

use mlxcel_core::{Streamable, Streaming};

/// Memory goes back to the experts once so many requests in a row have had no use for it. An agent sends
/// short requests between its long ones, whose cached prefix must outlast them.
const REMEMBERED_REQUESTS: usize = 16;

pub(super) struct ExpertLoan {
    /// Each number of experts that the model can hold, from the most on, with the bytes that it frees.
    steps: Vec<(Streaming, u64)>,
    current: usize,
    /// The step that each recent request needed, the latest first.
    recent: [usize; REMEMBERED_REQUESTS],
}

impl ExpertLoan {
    /// For a model with these `weights` that was loaded with `streaming`.
    pub fn new(weights: &Streamable, streaming: Streaming) -> Self {
        let mut choices = vec![streaming];
        if streaming.experts_held().is_some() {
            choices =
                weights.choices().into_iter().skip_while(|choice| *choice != streaming).collect();
        }
        let with_freed =
            |choice| (choice, weights.saved_by(&choice) - weights.saved_by(&streaming));
        Self { steps: choices.into_iter().map(with_freed).collect(), current: 0, recent: [0; _] }
    }

    /// The bytes that the experts have given up.
    pub fn bytes(&self) -> u64 {
        self.steps[self.current].1
    }

    /// The most that they can give up.
    pub fn most_bytes(&self) -> u64 {
        self.steps[self.steps.len() - 1].1
    }

    /// Notes a new request. Returns what the model is to hold if memory goes back to the experts, which
    /// it does only while the model `is_idle`.
    pub fn begin_request(&mut self, is_idle: bool) -> Option<Streaming> {
        let needed = self.recent.iter().copied().max()?;
        self.recent.rotate_right(1);
        self.recent[0] = 0;
        (is_idle && needed < self.current).then(|| self.go_to(needed))
    }

    /// Returns what the model is to hold if the loan must grow to reach `wanted` bytes.
    pub fn ask(&mut self, wanted: u64) -> Option<Streaming> {
        let needed =
            self.steps.partition_point(|&(_, freed)| freed < wanted).min(self.steps.len() - 1);
        self.recent[0] = self.recent[0].max(needed);
        (needed > self.current).then(|| self.go_to(needed))
    }

    fn go_to(&mut self, step: usize) -> Streaming {
        self.current = step;
        self.steps[step].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loan_grows_at_once_and_goes_back_when_it_has_long_been_of_no_use() {
        let steps = [0, 10, 20, 30].map(|freed| (Streaming::default(), freed)).into();
        let mut loan = ExpertLoan { steps, current: 0, recent: Default::default() };
        assert!(loan.ask(11).is_some() && loan.ask(20).is_none() && loan.bytes() == 20);
        for _ in 0..REMEMBERED_REQUESTS {
            assert!(loan.begin_request(true).is_none() && loan.ask(1).is_none());
        }
        assert!(loan.begin_request(false).is_none() && loan.bytes() == 20);
        assert!(loan.begin_request(true).is_some() && loan.bytes() == 10);
        assert!(loan.ask(1000).is_some() && loan.bytes() == 30);
    }
}
