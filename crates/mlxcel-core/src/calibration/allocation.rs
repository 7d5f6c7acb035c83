//! Shares a number of bits out among a model's linear layers.

/// The bits that a weight can have.
pub(super) const WIDTHS: [i32; 6] = [2, 3, 4, 5, 6, 8];
/// A layer's harm is measured at this width, where it stands well above the noise of `bf16`.
pub(super) const TRIAL_WIDTH: i32 = 3;

/// Weights that get the same number of bits.
pub(super) struct Claim {
    pub weights: u64,
    /// The KL divergence when they alone are rounded to [`TRIAL_WIDTH`].
    pub harm: f64,
}

impl Claim {
    /// Harm grows with the square of the step between two codes.
    fn harm_at(&self, width: i32) -> f64 {
        let steps = |width: i32| f64::from((1 << width) - 1);
        self.harm * (steps(TRIAL_WIDTH) / steps(width)).powi(2)
    }
}

/// The width of each claim's weights. All start at the least, and the `spare` bits go step by step to
/// where they undo the most harm.
pub(super) fn allocate(claims: &[Claim], mut spare: u64) -> Vec<i32> {
    let mut widths = vec![WIDTHS[0]; claims.len()];
    let mut steps = Vec::new();
    for (index, claim) in claims.iter().enumerate() {
        for (&from, &to) in WIDTHS.iter().zip(&WIDTHS[1..]) {
            let cost = claim.weights * (to - from) as u64;
            let gain = (claim.harm_at(from) - claim.harm_at(to)) / cost as f64;
            steps.push((gain, index, from, to, cost));
        }
    }
    steps.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (_, index, from, to, cost) in steps {
        if widths[index] == from && cost <= spare {
            (widths[index], spare) = (to, spare - cost);
        }
    }
    widths
}
