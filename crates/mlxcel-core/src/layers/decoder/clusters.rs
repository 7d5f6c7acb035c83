//! A head that scores only the tokens of a few likely clusters.

use std::rc::Rc;

use mlx_rs::{Array, ops};

use crate::backend::Projection;
use crate::backend::ops::{scalar, top_indices};
use crate::layers::basic::Linear;
use crate::lora::LoraRows;
use crate::shortlist::UNLIKELY;
use crate::{Config, Result, Weights};

/// The head of Gemma 4's assistants.
pub(super) struct Clusters {
    centroids: Linear,
    /// The token ids of each cluster, `[clusters, tokens in each]`.
    members: Array,
    active: i32,
    table: Rc<dyn Projection>,
}

impl Clusters {
    /// `table` has a vector for each token.
    pub fn load(config: &Config, weights: &Weights, table: Rc<dyn Projection>) -> Result<Self> {
        let tokens = config.size("vocab_size")?;
        let count = config.size("num_centroids")?;
        let active = config.size("centroid_intermediate_top_k")?;
        if tokens % count != 0 {
            return Err(config.invalid("num_centroids", format!("does not divide {tokens} tokens")));
        }
        if active > count {
            let complaint = format!("is more than the {count} centroids");
            return Err(config.invalid("centroid_intermediate_top_k", complaint));
        }
        Ok(Self {
            centroids: Linear::load(
                &weights.at("centroids"),
                config.size("hidden_size")?,
                count,
                false,
            )?,
            members: weights.permutation("token_ordering", tokens)?.reshape(&[count, -1])?,
            active,
            table,
        })
    }

    /// `[B, R, D]` to `[B, R, V]`.
    pub fn forward(&self, hidden: &Array, lora: &LoraRows) -> Result<Array> {
        let chosen = top_indices(&self.centroids.forward(hidden, lora)?, self.active)?;
        let tokens = self.members.take_axis(chosen, 0)?.flatten(2, 3)?;
        let vectors = self.table.rows(&tokens, hidden.dtype())?;
        let scores = vectors.matmul(hidden.expand_dims(3)?)?.squeeze_axes(&[3])?;
        let shape = [hidden.dim(0), hidden.dim(1), self.members.size() as i32];
        let others = ops::broadcast_to(scalar(UNLIKELY, hidden)?, &shape)?;
        Ok(others.put_along_axis(tokens, scores, -1)?)
    }
}
