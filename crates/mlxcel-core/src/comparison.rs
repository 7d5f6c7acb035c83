//! How far one model's predictions are from another's.

use rayon::prelude::*;

use crate::backend::ops::{cast, token_row};
use crate::{Batch, Cache, Digest, LanguageModel, Result, SequenceId, forward};

/// The rows that go through the head at once, which bounds the memory of the logits.
const ROWS_AT_ONCE: usize = 64;

/// Running totals over the tokens that both models have predicted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    tokens: usize,
    divergence: f64,
    agreements: usize,
}

impl Comparison {
    /// Adds rows of logits, each of `vocab_size`, that a model and its reference gave for the same tokens.
    /// Returns for each row what both take from a logit to make it a log-probability.
    pub fn add(&mut self, logits: &[f32], reference: &[f32], vocab_size: usize) -> Vec<[f64; 2]> {
        let rows = logits.par_chunks(vocab_size).zip(reference.par_chunks(vocab_size));
        let rows: Vec<Row> = rows.map(|(logits, reference)| Row::new(logits, reference)).collect();
        self.tokens += rows.len();
        self.divergence += rows.iter().map(|row| row.divergence).sum::<f64>();
        self.agreements += rows.iter().filter(|row| row.agrees).count();
        rows.iter().map(|row| row.log_totals).collect()
    }

    /// How many rows were compared.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The mean of `KL(reference ‖ model)`, in nats.
    pub fn kl_divergence(&self) -> f64 {
        self.divergence / self.tokens as f64
    }

    /// The share of the rows in which both find the same token the likeliest.
    pub fn top_token_agreement(&self) -> f64 {
        self.agreements as f64 / self.tokens as f64
    }
}

struct Row {
    divergence: f64,
    agrees: bool,
    /// The log of the sum of exponentials, for the model and for the reference.
    log_totals: [f64; 2],
}

impl Row {
    fn new(logits: &[f32], reference: &[f32]) -> Self {
        let [top, reference_top] = [logits, reference].map(|row| {
            (0..row.len()).fold(0, |best, id| if row[id] > row[best] { id } else { best })
        });
        let (mut total, mut reference_total, mut gaps) = (0.0, 0.0, 0.0);
        for (logit, reference_logit) in logits.iter().zip(reference) {
            let (own, other) = (logit - logits[top], reference_logit - reference[reference_top]);
            let weight = f64::from(other.exp());
            total += f64::from(own.exp());
            reference_total += weight;
            // A token that the reference rules out adds nothing, even if its logit is infinite.
            gaps += if weight > 0.0 { weight * f64::from(other - own) } else { 0.0 };
        }
        let divergence = gaps / reference_total + (total / reference_total).ln();
        Self {
            // Rounding can take it just below zero.
            divergence: if divergence < 0.0 { 0.0 } else { divergence },
            agrees: top == reference_top,
            log_totals: [
                f64::from(logits[top]) + total.ln(),
                f64::from(reference[reference_top]) + reference_total.ln(),
            ],
        }
    }
}

/// Hands `take` the logits after each of `tokens`, a few rows at a time. A pass has at most `chunk` tokens.
pub fn stream_logits(
    model: &dyn LanguageModel,
    tokens: &[u32],
    adapter: Option<Digest>,
    chunk: usize,
    mut take: impl FnMut(Vec<f32>) -> Result<()>,
) -> Result<()> {
    tokens.iter().try_for_each(|&id| model.layout().check_token(id.into()))?;
    let (mut cache, id) = (Cache::new(), SequenceId::default());
    cache.expect_len(id, tokens.len());
    // A diffusion model's tokens also see those that follow them.
    let chunk = if model.layout().diffusion().is_some() { tokens.len() } else { chunk };
    for tokens in tokens.chunks(chunk.max(1)) {
        let mut batch = Batch::single(&cache, id, &token_row(tokens), 0..tokens.len(), adapter)?;
        batch.rows_per_head_call = Some(ROWS_AT_ONCE);
        for logits in forward(model, &batch, &mut cache)?.logit_slices {
            let logits = cast(&logits, mlx_rs::Dtype::Float32)?.contiguous()?;
            crate::backend::sharing::eval(cache.arrays(id).chain([&logits]), tokens.len())?;
            take(logits.to_vec_exact()?)?;
        }
    }
    Ok(())
}
