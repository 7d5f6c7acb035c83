//! A stack of residual blocks between an embedding and a head: the shape of every text family.

use mlx_rs::Array;

use super::norm::normed;
use super::{Embedding, Head, Layer, Norm, PerLayerEmbedding};
use crate::ops::scale;
use crate::{Config, Diffusion, Error, LanguageModel, Layout, Result, StateSize, Step, Weights};

/// `x + body(norm(x))`, perhaps with a second norm after the body.
pub struct Residual {
    before: Option<Norm>,
    body: Box<dyn Layer>,
    after: Option<Norm>,
    /// What the sum is multiplied by.
    gain: Option<Array>,
}

impl Residual {
    pub fn new(before: Norm, body: impl Layer + 'static) -> Self {
        Self { before: Some(before), ..Self::bare(body) }
    }

    /// `x + body(x)`.
    pub fn bare(body: impl Layer + 'static) -> Self {
        Self { before: None, body: Box::new(body), after: None, gain: None }
    }

    pub fn with_output_norm(self, after: Norm) -> Self {
        Self { after: Some(after), ..self }
    }

    pub fn with_gain(self, gain: Array) -> Self {
        Self { gain: Some(gain), ..self }
    }

    /// `x` feeds the body, and `kept`, the rows of it that the body yields, go around.
    fn forward(&self, x: &Array, kept: &Array, step: &mut Step) -> Result<Array> {
        let sum = match (&self.before, &self.after) {
            (Some(before), None) => self.body.forward_residual(x, before, kept, step)?,
            (before, after) => {
                let update = self.body.forward(&normed(x, before.as_ref())?, step)?;
                kept.add(normed(&update, after.as_ref())?)?
            }
        };
        Ok(match &self.gain {
            Some(gain) => sum.multiply(gain)?,
            None => sum,
        })
    }
}

/// The sum of a layer with state and one without, on the same input.
pub struct Parallel<M, F>(pub M, pub F);

impl<M: Layer, F: Layer> Layer for Parallel<M, F> {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        Ok(self.0.forward(x, step)?.add(self.1.forward(&step.output_rows(x)?, step)?)?)
    }

    fn state(&self) -> Option<StateSize> {
        self.0.state()
    }
}

/// A whole text model.
pub struct Decoder {
    embedding: Embedding,
    blocks: Vec<Residual>,
    norm: Norm,
    head: Head,
    layout: Layout,
    width: i32,
    stream_scale: f32,
    per_layer_embedding: Option<PerLayerEmbedding>,
    has_deepstack: bool,
}

impl Decoder {
    /// Puts `blocks` and the final `norm` between the embedding and the head, where most
    /// checkpoints keep those.
    pub fn load(
        config: &Config,
        weights: &Weights,
        blocks: Vec<Residual>,
        norm: Norm,
        context_length: i32,
    ) -> Result<Self> {
        let mut embedding = Embedding::load(config, &weights.at("model.embed_tokens"))?;
        let head = Head::load(config, &weights.at("lm_head"), &mut embedding)?;
        Self::new(config, embedding, blocks, norm, head, context_length)
    }

    pub fn new(
        config: &Config,
        embedding: Embedding,
        blocks: Vec<Residual>,
        norm: Norm,
        head: Head,
        context_length: i32,
    ) -> Result<Self> {
        let states = blocks.iter().filter_map(|block| block.body.state()).collect();
        let layout = Layout::new(config.size("vocab_size")? as usize, context_length as usize)
            .with_states(states);
        Ok(Self {
            embedding,
            blocks,
            norm,
            head,
            layout,
            width: config.size("hidden_size")?,
            stream_scale: 1.0,
            per_layer_embedding: None,
            has_deepstack: false,
        })
    }

    /// Has the generate loop decode by masked diffusion.
    pub fn with_diffusion(self, diffusion: Diffusion) -> Self {
        Self { layout: self.layout.with_diffusion(diffusion), ..self }
    }

    /// Multiplies the embeddings by `factor` as they enter the blocks.
    pub fn with_stream_scale(self, factor: f32) -> Self {
        Self { stream_scale: factor, ..self }
    }

    /// Gives each [`PerLayerGate`](super::PerLayerGate) among the blocks its input.
    pub fn with_per_layer_embedding(self, embedding: Option<PerLayerEmbedding>) -> Self {
        Self { per_layer_embedding: embedding, ..self }
    }

    /// Adds an image's further sets of features to its rows, one after each of the first layers.
    /// A layer is two blocks.
    pub fn with_deepstack(self) -> Self {
        Self { has_deepstack: true, ..self }
    }
}

impl LanguageModel for Decoder {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.embedding.forward(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        if embeddings.shape().last() != Some(&self.width) {
            return Err(Error::input(format!(
                "embeddings of shape {:?} do not have this model's width of {}",
                embeddings.shape(),
                self.width
            )));
        }
        // After the last block that writes state, an unread row can affect nothing, so that block drops it.
        let last_writer = self.blocks.iter().rposition(|block| block.body.state().is_some());
        let mut x = scale(&self.embedding.in_own_type(embeddings)?, self.stream_scale)?;
        if let Some(embedding) = &self.per_layer_embedding {
            step.layer_inputs = embedding.forward(&x, step)?;
        }
        for (index, block) in self.blocks.iter().enumerate() {
            step.enter(index, Some(index) == last_writer);
            x = block.forward(&x, &step.output_rows(&x)?, step)?;
            if self.has_deepstack
                && index % 2 == 1
                && let Some(features) = step.extra_input(index as i32 / 2)?
            {
                x = x.add(step.yielded_rows(&features)?)?;
            }
        }
        self.norm.forward(&x)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.head.forward(hidden)
    }
}
