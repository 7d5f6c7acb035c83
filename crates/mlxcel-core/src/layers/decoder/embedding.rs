//! The token embedding and the LM head.

use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops};

use super::clusters::Clusters;
use crate::backend::ops::{cast, join, scalar, scale, soft_cap};
use crate::backend::{Kernels, Projection};
use crate::layers::basic::{Linear, Norm, normed};
use crate::lora::{LoraRows, LoraTarget, Origin, TargetKind};
use crate::shortlist::UNLIKELY;
use crate::streaming::StoredMatrix;
use crate::weights::lookup_table;
use crate::{Config, Result, Shortlist, Weights};

/// A table with a vector for each token.
pub struct Embedding {
    table: Rc<dyn Projection>,
    /// A tied table as the checkpoint stores it, in the same memory, until a head is loaded.
    stored: Option<StoredMatrix>,
    /// The module's name in the checkpoint.
    name: String,
    target: Option<Rc<LoraTarget>>,
    dtype: Dtype,
    factor: f32,
    norm: Option<Norm>,
}

impl Embedding {
    /// Loads a table of `vocab_size` vectors of `hidden_size`.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let is_head = config.flag("tie_word_embeddings")?;
        Self::sized(weights, [config.size("vocab_size")?, config.size("hidden_size")?], is_head)
    }

    /// Loads a table whose vectors go through `norm` as they are looked up. A tied head has the plain table.
    pub fn load_normed(config: &Config, weights: &Weights, norm: Norm) -> Result<Self> {
        // PEFT adds an update after the norm, but merges it before, so no adapter may change this table.
        Ok(Self { norm: Some(norm), ..Self::load(config, &weights.without_adapters())? })
    }

    /// A table that `is_head` too is read whole at each step, so it cannot stay on the disk.
    pub(super) fn sized(
        weights: &Weights,
        [tokens, width]: [i32; 2],
        is_head: bool,
    ) -> Result<Self> {
        let weights = &weights.on_first_host();
        let stored =
            is_head.then(|| weights.locate(|| weights.matrix(&[tokens, width]))).transpose()?;
        let table = match &stored {
            Some(stored) => weights.keep_as_stored(stored.lazy.clone())?,
            None => lookup_table(weights, &[(weights.clone(), tokens)], width)?,
        };
        let name = weights.path().to_owned();
        let target = weights.lora_target(
            Origin::new(&name, TargetKind::Embedding, width, tokens),
            None,
            None,
        );
        Ok(Self { table, stored, name, target, dtype: weights.dtype(), factor: 1.0, norm: None })
    }

    /// Multiplies every vector by `factor`.
    pub fn scaled_by(self, factor: f32) -> Self {
        Self { factor, ..self }
    }

    /// Casts a caller's embeddings to the model's type, so that they cannot promote its
    /// activations.
    pub(super) fn cast_embeddings(&self, embeddings: &Array) -> Result<Array> {
        cast(embeddings, self.dtype)
    }

    /// Looks up `[B, L]` ids, which must be in range, and returns `[B, L, D]`.
    pub fn forward(&self, ids: &Array, lora: &LoraRows) -> Result<Array> {
        let mut vectors = self.table.rows(ids, self.dtype)?;
        if let Some(adapters) = self.target.as_ref().and_then(|target| target.active(lora)) {
            vectors = adapters.look_up(ids, vectors)?;
        }
        scale(&normed(&vectors, self.norm.as_ref())?, self.factor)
    }
}

/// The LM head. Tying, the logit scale and the soft cap all live here, so that no path can skip one.
pub struct Head {
    scorer: Scorer,
    /// The size of the vocabulary.
    tokens: i32,
    scaling: LogitScaling,
    kernels: &'static dyn Kernels,
}

/// What turns a head's scores into logits: a factor, and then a soft cap.
#[derive(Clone, Copy)]
pub struct LogitScaling {
    /// Multiplies the scores.
    pub factor: f32,
    /// The soft cap, if there is one.
    pub cap: Option<f32>,
}

impl LogitScaling {
    const NONE: Self = Self { factor: 1.0, cap: None };

    fn apply(self, scores: &Array, kernels: &(dyn Kernels + 'static)) -> Result<Array> {
        let Some(cap) = self.cap else {
            return scale(scores, self.factor);
        };
        let [logits] = kernels.elementwise(
            [self.factor, cap],
            [scores],
            [],
            |[factor, cap], [scores], []| Ok([soft_cap(&scale(scores, factor)?, cap)?]),
        )?;
        Ok(logits)
    }
}

enum Scorer {
    Full(Linear),
    Clusters(Clusters),
}

impl Head {
    /// Loads the head from `weights`, or shares the table of `embedding` if the config ties them.
    ///
    /// As in transformers, a stored head that differs from the table is used even then, since
    /// fine-tuning often leaves the flag on.
    pub fn load(config: &Config, weights: &Weights, embedding: &mut Embedding) -> Result<Self> {
        let weights = &weights.on_first_host();
        let is_tied = config.flag("tie_word_embeddings")?;
        let width = config.size("hidden_size")?;
        let tokens = config.size("vocab_size")?;
        let projection = match embedding.stored.take() {
            Some(table) if is_tied && !weights.differs_from(&table.lazy)? => {
                embedding.table = weights.arrange(table)?;
                let origin = Origin::new(weights.path(), TargetKind::Linear, width, tokens);
                Linear::new(embedding.table.clone(), None, origin.tied_to(&embedding.name), weights)
            }
            _ => Linear::load(weights, width, tokens, false)?,
        };
        Ok(Self {
            scorer: Scorer::Full(projection),
            tokens,
            scaling: LogitScaling::NONE,
            kernels: weights.kernels(),
        })
    }

    /// Loads a head for `vocab_size` tokens, which may be stored with `padded` rows.
    pub fn load_unpadded(config: &Config, weights: &Weights, padded: i32) -> Result<Self> {
        let weights = &weights.on_first_host();
        let tokens = config.size("vocab_size")?;
        let is_padded =
            weights.shape_of("weight").is_none_or(|shape| shape.first() == Some(&padded));
        let rows = if is_padded { padded } else { tokens };
        let width = config.size("hidden_size")?;
        let matrix = weights.locate(|| weights.matrix(&[rows, width]))?.rows(0..tokens)?;
        let origin = Origin::new(weights.path(), TargetKind::Linear, width, tokens);
        let projection = Linear::new(weights.arrange(matrix)?, None, origin, weights);
        Ok(Self {
            scorer: Scorer::Full(projection),
            tokens,
            scaling: LogitScaling::NONE,
            kernels: weights.kernels(),
        })
    }

    /// A head that scores a few clusters of tokens. `weights` is the whole checkpoint.
    pub fn clustered(config: &Config, weights: &Weights, embedding: &Embedding) -> Result<Self> {
        let head = weights.at("lm_head");
        let stored = embedding.stored.as_ref();
        let table = match stored {
            Some(table)
                if config.flag("tie_word_embeddings")? && !head.differs_from(&table.lazy)? =>
            {
                embedding.table.clone()
            }
            _ => Embedding::load(config, &head)?.table,
        };
        let clusters = Clusters::load(config, &weights.at("masked_embedding"), table)?;
        let tokens = config.size("vocab_size")?;
        Ok(Self {
            scorer: Scorer::Clusters(clusters),
            tokens,
            scaling: LogitScaling::NONE,
            kernels: weights.kernels(),
        })
    }

    /// Multiplies the logits by `factor`.
    pub fn scaled_by(mut self, factor: f32) -> Self {
        self.scaling.factor = factor;
        self
    }

    /// Puts a soft cap on the logits.
    pub fn capped_at(mut self, cap: Option<f32>) -> Self {
        self.scaling.cap = cap;
        self
    }

    /// `[B, R, D]` hidden states to `[B, R, V]` logits.
    pub fn forward(&self, hidden: &Array, lora: &LoraRows) -> Result<Array> {
        self.forward_draft(hidden, lora, None, None)
    }

    /// [`Self::forward`] for a drafter, which may have a shortlist, and a scaling of its own.
    pub(super) fn forward_draft(
        &self,
        hidden: &Array,
        lora: &LoraRows,
        shortlist: Option<&Shortlist>,
        scaling: Option<LogitScaling>,
    ) -> Result<Array> {
        let scaled = |scores| scaling.unwrap_or(self.scaling).apply(&scores, self.kernels);
        let projection = match &self.scorer {
            Scorer::Full(projection) => projection,
            Scorer::Clusters(clusters) => return scaled(clusters.forward(hidden, lora)?),
        };
        // An adapter can change a range of a layer's outputs, but not a scattered few.
        let Some(Shortlist { rare, recent }) = shortlist.filter(|_| !projection.is_adapted(lora))
        else {
            return scaled(projection.forward(hidden, lora)?);
        };
        let shape = |tokens: usize| [hidden.dim(0), hidden.dim(1), tokens as i32];
        let of_range = |ids| scaled(projection.outputs(ids)?.forward(hidden, lora)?);
        let common = of_range(0..rare.start as i32)?;
        let unscored = ops::broadcast_to(scalar(UNLIKELY, &common)?, &shape(rare.len()))?;
        let logits = join(&[common, unscored, of_range(rare.end as i32..self.tokens)?], -1)?;
        if recent.is_empty() {
            return Ok(logits);
        }
        let ids = Array::from_slice(recent, &[recent.len() as i32]);
        let of_recent = scaled(projection.multiply_outputs(hidden, &ids)?)?;
        Ok(logits.put_along_axis(ops::broadcast_to(ids, &shape(recent.len()))?, of_recent, -1)?)
    }
}
