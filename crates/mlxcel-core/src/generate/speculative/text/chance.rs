//! The chance that the model accepts a token that some text suggests.
//!
//! It starts from fixed log-odds, and then learns from one sequence's own tokens. So it depends on no
//! other request.

use super::corpus::{Match, Support};

/// Where a suggestion comes from.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Source {
    /// The request's grammar allows no other text.
    Grammar,
    /// The end of such text, which may yet merge with what follows it.
    GrammarEnd,
    /// The output that the caller expects.
    Prediction,
    /// The markup of the calls that the request's tools allow.
    Markup,
    Answer,
    Prompt,
    EarlierAnswer,
}

const SOURCES: usize = Source::EarlierAnswer as usize + 1;
/// The shortest match of each class of length. Each class of each source is corrected on its own.
const CLASSES: [usize; 3] = [0, 2, 5];
/// How far one token moves the log-odds of its own class, and those of all classes.
const CLASS_RATE: f32 = 0.35;
const SHARED_RATE: f32 = 0.08;
const MAX_CORRECTION: f32 = 4.0;

/// Why a token is suggested.
#[derive(Clone, Copy, Debug)]
pub(super) struct Evidence {
    source: Source,
    class: usize,
    log_odds: f32,
}

/// What one sequence has taught about its evidence.
#[derive(Default)]
pub(super) struct Calibration {
    by_class: [[f32; CLASSES.len()]; SOURCES],
    shared: f32,
}

impl Evidence {
    pub fn forced(may_merge: bool) -> Self {
        let (source, log_odds) =
            if may_merge { (Source::GrammarEnd, 0.5) } else { (Source::Grammar, 3.0) };
        Self { source, class: 0, log_odds }
    }

    /// The figures for the prompt and for answers, here and in [`Self::among`], are a logistic
    /// regression on the `tune` requests of the everyday benchmark.
    pub fn matched(source: Source, found: &Match) -> Self {
        let of_source = match source {
            Source::Prediction => 0.3,
            Source::Markup => 0.8,
            Source::Answer => -1.0,
            Source::Prompt => -0.75,
            _ => -1.5,
        };
        let of_support = match found.support {
            Support::Once => 0.0,
            Support::Unanimous => 1.4,
            Support::Disputed => -0.6,
        };
        let of_place = if found.is_near { 1.25 } else { 0.0 };
        let log_odds = of_source + of_support + of_place + 0.9 * (found.len as f32).ln();
        let class = CLASSES.iter().rposition(|&shortest| shortest <= found.len).unwrap_or(0);
        Self { source, class, log_odds }
    }

    /// This evidence, given that so many other sources suggest the same token, and so many another.
    pub fn among(self, agreeing: usize, disagreeing: usize) -> Self {
        let shift = 1.35 * agreeing as f32 - 0.9 * disagreeing as f32;
        Self { log_odds: self.log_odds + shift, ..self }
    }
}

impl Calibration {
    pub fn chance(&self, evidence: Evidence) -> f32 {
        let Evidence { source, class, log_odds } = evidence;
        1.0 / (1.0 + (-log_odds - self.by_class[source as usize][class] - self.shared).exp())
    }

    pub fn observe(&mut self, evidence: Evidence, was_right: bool) {
        let error = f32::from(was_right) - self.chance(evidence);
        let of_class = &mut self.by_class[evidence.source as usize][evidence.class];
        for (correction, rate) in [(of_class, CLASS_RATE), (&mut self.shared, SHARED_RATE)] {
            *correction = (*correction + rate * error).clamp(-MAX_CORRECTION, MAX_CORRECTION);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chance_settles_at_the_share_of_tokens_that_are_right() {
        for right_in_ten in [1, 5, 9] {
            let (mut calibration, evidence) = (Calibration::default(), Evidence::forced(true));
            (0..200).for_each(|turn| calibration.observe(evidence, turn * 7 % 10 < right_in_ten));
            let error = calibration.chance(evidence) - right_in_ten as f32 / 10.0;
            assert!(error.abs() < 0.1, "{right_in_ten}: {error}");
        }
    }
}
