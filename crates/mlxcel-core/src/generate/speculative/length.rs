//! How long each draft of a pass is: as long as its tokens are likelier than their rows are costly.

use super::cost::CostCurve;

/// A pass with drafts must promise this much more speed than a plain one.
const MARGIN: f32 = 0.02;

/// The drafts of one pass.
#[derive(Debug, PartialEq)]
pub(super) struct Lengths {
    /// One for each sequence.
    pub lens: Vec<usize>,
    /// The tokens that the drafts are expected to gain, less the ones that their time is worth.
    pub profit: f32,
    /// How much faster than a plain pass they are expected to be: 1 is twice as fast.
    pub gain: f32,
}

/// Chooses the most profitable drafts for a pass of `sequences`.
///
/// `chances` has, for some of those sequences, the chance that each possible draft token is accepted.
/// `speed` is their usual speed against plain decoding, which says how many tokens time is worth.
pub(super) fn choose(
    chances: &[Vec<f32>],
    sequences: usize,
    speed: f32,
    costs: &CostCurve,
) -> Lengths {
    let of_sequence = |(index, chances): (usize, &Vec<f32>)| {
        Vec::from_iter(chances.iter().map(|&chance| (chance, index)))
    };
    let mut tokens = Vec::from_iter(chances.iter().enumerate().flat_map(of_sequence));
    // Chances fall along a draft, so the likeliest tokens are the starts of drafts.
    tokens.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut best = Lengths { lens: vec![0; chances.len()], profit: 0.0, gain: 0.0 };
    let (mut best_rows, mut expected) = (0, 0.0);
    for (rows, (chance, _)) in (1..=costs.max_rows).zip(&tokens) {
        expected += chance;
        let cost = costs.cost(rows);
        let profit = expected - speed * cost * sequences as f32;
        let gain = (1.0 + expected / sequences as f32) / (1.0 + cost) - 1.0;
        if profit > best.profit && gain > MARGIN {
            (best_rows, best.profit, best.gain) = (rows, profit, gain);
        }
    }
    tokens[..best_rows].iter().for_each(|&(_, index)| best.lens[index] += 1);
    best
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::generate::speculative::cost::{BatchClass, PassShape, PassTimes};

    /// A name, and the seconds of a pass with so many rows.
    type Machine = (&'static str, fn(f32) -> f32);

    /// The speed against plain decoding on a machine whose passes take `seconds(rows)`, give or take a
    /// tenth, with drafts whose tokens are each right with `chance`.
    fn speed(sequences: usize, chance: f32, seconds: impl Fn(f32) -> f32) -> f32 {
        let (batch, mut times) = (BatchClass::new(sequences, 100), PassTimes::default());
        let chances = vec![Vec::from_iter((1..=16).map(|len| chance.powi(len))); sequences];
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut tokens, mut elapsed) = (0.0, 0.0);
        for _ in 0..2000 {
            let Lengths { lens, .. } = choose(&chances, sequences, 1.0, &times.curve(batch, false));
            let draft_rows = lens.iter().sum();
            let time = seconds((sequences + draft_rows) as f32);
            tokens +=
                lens.iter().map(|&len| 1.0 + chances[0][..len].iter().sum::<f32>()).sum::<f32>();
            elapsed += time;
            times.count(batch);
            let shape = PassShape { batch, draft_rows, by_network: false, follows_a_wait: false };
            times.record(shape, Duration::from_secs_f32(time * (0.9 + 0.2 * rng.f32())));
        }
        tokens / elapsed / (sequences as f32 / seconds(sequences as f32))
    }

    #[test]
    fn no_machine_gets_slower() {
        let machines: [Machine; 4] = [
            ("every row costs a pass", |rows| rows),
            ("rows cost more and more", |rows| rows.powf(1.2)),
            (
                "a slow kernel takes over",
                |rows| if [1.0, 8.0, 32.0].contains(&rows) { 1.0 } else { 9.0 },
            ),
            ("half of a pass is fixed", |rows| 1.0 + rows),
        ];
        for (name, seconds) in machines {
            for (sequences, chance) in
                [1, 8, 32].into_iter().flat_map(|n| [0.3, 0.6, 0.9].map(|p| (n, p)))
            {
                let speed = speed(sequences, chance, seconds);
                assert!(speed > 0.97, "{name}, {sequences} sequences at {chance}: {speed}");
            }
        }
    }

    #[test]
    fn a_machine_gets_most_of_what_its_best_length_would_give() {
        let machines: [Machine; 3] = [
            ("rows are cheap", |rows| 10.0 + rows),
            ("a ninth row is dear", |rows| if rows > 8.0 { 30.0 + rows } else { 10.0 + rows }),
            (
                "any draft is dear, and more rows are not",
                |rows| if rows > 1.0 { 16.0 } else { 10.0 },
            ),
        ];
        for (name, seconds) in machines {
            let of_length = |len: i32| {
                let tokens: f32 = (0..=len).map(|accepted| 0.85_f32.powi(accepted)).sum();
                tokens * seconds(1.0) / seconds(1.0 + len as f32)
            };
            let best = (0..=16).map(of_length).fold(0.0, f32::max);
            let speed = speed(1, 0.85, seconds);
            assert!(speed > 0.85 * best, "{name}: {speed} of {best}");
        }
    }

    #[test]
    fn a_batch_spends_its_rows_on_its_surest_drafts() {
        let chances = [vec![0.3, 0.1], vec![0.99, 0.98, 0.97], Vec::new()];
        let costs = CostCurve::fixed(BatchClass::new(8, 100), false);
        assert_eq!(choose(&chances, 8, 1.0, &costs).lens, [0, 3, 0]);
    }
}
