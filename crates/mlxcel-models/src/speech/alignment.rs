//! When each token was spoken: the path through cross-attention that dynamic time warping finds.

/// The attention of some heads, summed.
pub(super) struct Alignment {
    /// For each token, a value for each step.
    affinity: Vec<f32>,
    steps: usize,
    /// The width of the median filter.
    smoothing: usize,
}

impl Alignment {
    pub fn new(tokens: usize, steps: usize, smoothing: usize) -> Self {
        Self { affinity: vec![0.0; tokens * steps], steps, smoothing }
    }

    /// Adds one head's attention `weights`, for each token and step. Each step is standardised over the
    /// tokens first, so that a step which every token attends to counts for none of them.
    pub fn add(&mut self, mut weights: Vec<f32>) {
        let (steps, tokens) = (self.steps, (weights.len() / self.steps) as f32);
        let over_tokens = |weights: &[f32], term: fn(f32) -> f32| {
            let mut means = vec![0.0; steps];
            for row in weights.chunks_exact(steps) {
                means
                    .iter_mut()
                    .zip(row)
                    .for_each(|(mean, &weight)| *mean += term(weight) / tokens);
            }
            means
        };
        let means = over_tokens(&weights, |weight| weight);
        for row in weights.chunks_exact_mut(steps) {
            row.iter_mut().zip(&means).for_each(|(weight, mean)| *weight -= mean);
        }
        let variances = over_tokens(&weights, |weight| weight * weight);
        for (row, sums) in
            weights.chunks_exact_mut(steps).zip(self.affinity.chunks_exact_mut(steps))
        {
            for (weight, variance) in row.iter_mut().zip(&variances) {
                *weight /= variance.sqrt().max(f32::MIN_POSITIVE);
            }
            sums.iter_mut()
                .zip(medians(row, self.smoothing))
                .for_each(|(sum, median)| *sum += median);
        }
    }

    /// The first step of each token, on the path of most affinity from the first token and step to the last.
    pub fn first_steps(&self) -> Vec<usize> {
        // Each cell gets the best total of a path to it, and how many tokens and steps back that path comes from.
        let mut above = vec![f32::NEG_INFINITY; self.steps + 1];
        above[0] = 0.0;
        let mut moves = Vec::with_capacity(self.affinity.len());
        for row in self.affinity.chunks_exact(self.steps) {
            let mut totals = vec![f32::NEG_INFINITY];
            for (step, affinity) in row.iter().enumerate() {
                let (both, token, time) = (above[step], above[step + 1], totals[step]);
                let (best, back) = match () {
                    () if both > token && both > time => (both, [1_u8, 1]),
                    () if token > both && token > time => (token, [1, 0]),
                    () => (time, [0, 1]),
                };
                totals.push(best + affinity);
                moves.push(back);
            }
            above = totals;
        }
        let mut first_steps = vec![0; self.affinity.len() / self.steps];
        let (mut tokens, mut steps) = (first_steps.len(), self.steps);
        while tokens > 0 && steps > 0 {
            first_steps[tokens - 1] = steps - 1;
            let [token, step] = moves[(tokens - 1) * self.steps + steps - 1].map(usize::from);
            (tokens, steps) = (tokens - token, steps - step);
        }
        first_steps
    }
}

/// The median of the `width` values around each of `values`, which are mirrored at their ends.
fn medians(values: &[f32], width: usize) -> Vec<f32> {
    let reach = width / 2;
    if values.len() <= reach {
        return values.into();
    }
    let before = values[1..=reach].iter().rev();
    let after = values.iter().rev().skip(1).take(reach);
    let padded = Vec::from_iter(before.chain(values).chain(after).copied());
    // An odd-even transposition sort of all windows at once, since its steps are the same for each.
    let mut ranks = Vec::from_iter(padded.windows(values.len()).map(<[f32]>::to_vec));
    for round in 0..ranks.len() {
        for [lower, upper] in ranks[round % 2..].as_chunks_mut().0 {
            for (low, high) in lower.iter_mut().zip(upper) {
                (*low, *high) = (low.min(*high), low.max(*high));
            }
        }
    }
    ranks.swap_remove(reach)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_median_drops_a_spike_and_mirrors_the_ends() {
        assert_eq!(medians(&[5.0, 1.0, 9.0, 2.0, 3.0, 0.0], 3), [1.0, 5.0, 2.0, 3.0, 2.0, 3.0]);
    }

    #[test]
    fn each_token_starts_where_its_attention_does() {
        let owners = [0, 0, 0, 1, 1, 2, 2, 2, 2, 3];
        let attention = (0..4).flat_map(|token| owners.map(|owner| f32::from(owner == token)));
        let mut alignment = Alignment::new(4, owners.len(), 1);
        alignment.add(attention.collect());
        assert_eq!(alignment.first_steps(), [0, 3, 5, 9]);
    }
}
