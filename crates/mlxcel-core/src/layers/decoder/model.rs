//! Residual blocks between an embedding and a head: the shape of every text family.

use mlx_rs::Array;

use super::stack::Block;
use super::{Assistant, DFlash, Embedding, Head, Layers, PerLayerEmbedding, PredictionLayer};
use crate::backend::ops::{scale, split_all};
use crate::layers::basic::{Norm, normed};
use crate::lora::scoped_rows;
use crate::{
    BlockHead, Config, Diffusion, DraftHead, Error, LanguageModel, Layout, PipelineStage,
    Prediction, Result, Shortlist, StateSize, Step, Weights,
};

/// A text model, or one host's stage of it.
pub struct Decoder {
    embedding: Embedding,
    blocks: Vec<Block>,
    /// The index of the last block that writes state.
    last_writer: Option<usize>,
    /// The index of each layer's last block.
    layer_ends: Vec<usize>,
    stage: PipelineStage,
    norm: Option<Norm>,
    head: Head,
    layout: Layout,
    width: i32,
    /// Whether the state between blocks is several vectors of that width.
    has_streams: bool,
    stream_scale: f32,
    per_layer_embedding: Option<PerLayerEmbedding>,
    has_deepstack: bool,
    prediction_layer: Option<PredictionLayer>,
    dflash: Option<DFlash>,
    assistant: Option<Assistant>,
}

impl Decoder {
    /// Loads the embedding and the head from where most checkpoints keep them.
    ///
    /// Call this before loading the layers. The CPU kernels briefly hold a second copy of the head,
    /// which would otherwise come on top of the whole model.
    pub fn load_ends(config: &Config, weights: &Weights) -> Result<(Embedding, Head)> {
        let mut embedding = Embedding::load(config, &weights.at("model.embed_tokens"))?;
        let head = Head::load(config, &weights.at("lm_head"), &mut embedding)?;
        Ok((embedding, head))
    }

    /// Assembles a model. `norm` is the final norm, before the head.
    pub fn new(
        config: &Config,
        embedding: Embedding,
        layers: Layers,
        norm: impl Into<Option<Norm>>,
        head: Head,
        context_length: i32,
    ) -> Result<Self> {
        let layout = Layout::new(config.size("vocab_size")? as usize, context_length as usize)
            .with_states(layers.states())
            .with_layers(layers.sizes.clone())
            .with_streamed_rows(layers.streamed_row_bytes());
        Ok(Self {
            embedding,
            last_writer: layers.last_writer(),
            layer_ends: layers.ends(),
            stage: layers.stage().clone(),
            has_streams: layers.has_streams(),
            blocks: layers.into_blocks(),
            norm: norm.into(),
            head,
            layout,
            width: config.size("hidden_size")?,
            stream_scale: 1.0,
            per_layer_embedding: None,
            has_deepstack: false,
            prediction_layer: None,
            dflash: None,
            assistant: None,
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

    /// Adds DeepStack features to an image's rows: one set after each of the first layers. A layer
    /// must be two blocks.
    pub fn with_deepstack(self) -> Self {
        Self { has_deepstack: true, ..self }
    }

    /// Adds a multi-token prediction (MTP) layer, with which the model drafts its own next tokens.
    pub fn with_prediction_layer(self, layer: PredictionLayer) -> Self {
        let layout = self.layout_with(layer.states(), Prediction::OwnLayers);
        Self { layout, prediction_layer: Some(layer), ..self }
    }

    /// Adds a DFlash drafter, which must have the model's width and vocabulary.
    pub fn with_dflash(self, dflash: DFlash) -> Result<Self> {
        if self.has_streams {
            return Err(Error::model(
                "DFlash cannot draft for a model with several residual streams",
            ));
        }
        let (taps, layers) = (&dflash.tapped_layers, self.layer_count());
        if !taps.is_sorted_by(|a, b| a < b) || taps.last().is_none_or(|&last| last >= layers) {
            return Err(Error::model(format!(
                "the drafter's `target_layer_ids` are {taps:?}, but must be some of the model's \
                 {layers} layers, in order"
            )));
        }
        let block = Prediction::Block { size: dflash.block_size, mask_token: dflash.mask_token };
        let layout = self.layout_with(dflash.states(), block);
        Ok(Self { layout, dflash: Some(dflash), ..self })
    }

    /// The hidden size.
    pub fn width(&self) -> i32 {
        self.width
    }

    /// The number of layers, each of which may be several blocks.
    pub fn layer_count(&self) -> usize {
        self.layer_ends.len()
    }

    /// The layout with a drafter whose `states` follow those of the blocks.
    fn layout_with(&self, states: impl Iterator<Item = StateSize>, kind: Prediction) -> Layout {
        let own = self.layout.layers().iter().flat_map(|layer| layer.states.clone());
        self.layout.clone().with_states(own.chain(states).collect()).with_prediction(kind)
    }

    fn dflash(&self) -> Result<&DFlash> {
        self.dflash.as_ref().ok_or_else(|| Error::input("the model was loaded without DFlash"))
    }

    /// Turns the decoder into an assistant, which only drafts tokens for another model.
    pub fn into_assistant(self, assistant: Assistant) -> Self {
        Self {
            layout: self.layout.with_prediction(Prediction::Assistant),
            assistant: Some(assistant),
            ..self
        }
    }

    /// Checks the width of `embeddings`. DeepStack features lie beside them, `[B, L, (1 + K) · D]`,
    /// and become the inputs of the first `K` layers.
    fn split_deepstack(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        match embeddings.shape().last() {
            Some(&width) if width == self.width => Ok(embeddings.clone()),
            Some(_) if self.has_streams && !self.stage.is_first() => Ok(embeddings.clone()),
            Some(&width) if self.has_deepstack && width > 0 && width % self.width == 0 => {
                let widths = vec![self.width; (width / self.width) as usize];
                step.layer_inputs = split_all(embeddings, -1, &widths)?;
                Ok(step.layer_inputs.remove(0))
            }
            _ => Err(Error::input(format!(
                "embeddings of shape {:?} do not have this model's width of {}",
                embeddings.shape(),
                self.width
            ))),
        }
    }

    /// Runs the blocks and the final norm. A later pipeline stage gets the output of the stage
    /// before it as `embeddings`.
    fn run(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        let mut x = self.embedding.cast_embeddings(&self.split_deepstack(embeddings, step)?)?;
        // After the last block that writes state, an unwanted row can affect nothing, so that block
        // drops it. A prediction layer needs every row of the last block, and DFlash of its taps.
        let tapped_layers = self.dflash.iter().flat_map(|dflash| &dflash.tapped_layers);
        let tapped_blocks = Vec::from_iter(tapped_layers.map(|&layer| self.layer_ends[layer]));
        let last_writer = self.last_writer.filter(|writer| {
            self.prediction_layer.is_none() && tapped_blocks.iter().all(|block| block < writer)
        });
        let mut taps = Vec::new();
        if self.stage.is_first() {
            x = scale(&x, self.stream_scale)?;
            if let Some(embedding) = &self.per_layer_embedding {
                step.layer_inputs = embedding.forward(&x, step)?;
            }
        }
        for (index, block) in self.blocks.iter().enumerate() {
            step.enter(index, Some(index) == last_writer);
            let block = match block {
                Block::Local(block) => block,
                Block::StandIn(state) => {
                    step.stand_in(state)?;
                    continue;
                }
                Block::Idle => continue,
            };
            x = block.forward(&x, &step.output_rows(&x)?, step)?;
            if self.has_deepstack
                && index % 2 == 1
                && let Some(features) = step.layer_inputs.get(index / 2)
            {
                x = x.add(step.yielded_rows(features)?)?;
            }
            if tapped_blocks.contains(&index) {
                taps.push(x.clone());
            }
            if tapped_blocks.last() == Some(&index) {
                x = self.dflash()?.append_kv(self.blocks.len(), &taps, step)?;
            }
        }
        normed(&x, self.norm.as_ref().filter(|_| self.stage.is_last()))
    }
}

impl LanguageModel for Decoder {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.embedding.forward(ids, &scoped_rows())
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        if self.assistant.is_some() {
            return Err(Error::input("an assistant only drafts for another model"));
        }
        let hidden = self.run(embeddings, step)?;
        if let Some(layer) = &self.prediction_layer {
            let embeddings = self.embedding.cast_embeddings(embeddings)?;
            layer.append_kv(self.blocks.len(), &embeddings, &hidden, step)?;
        }
        Ok(hidden)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.head.forward(hidden, &scoped_rows())
    }

    fn shares_prompt_ends(&self) -> bool {
        true
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        (self.prediction_layer.is_some() || self.assistant.is_some()).then_some(self)
    }

    fn block_head(&self) -> Option<&dyn BlockHead> {
        self.dflash.is_some().then_some(self)
    }

    fn shortlisted_head(&self, hidden: &Array, shortlist: &Shortlist) -> Result<Array> {
        self.head.forward_draft(hidden, &scoped_rows(), Some(shortlist), None)
    }
}

impl BlockHead for Decoder {
    fn block_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        let embeddings = scale(&self.embedding.cast_embeddings(embeddings)?, self.stream_scale)?;
        self.dflash()?.forward(self.blocks.len(), &embeddings, step)
    }

    fn block_logits(&self, states: &Array, shortlist: Option<&Shortlist>) -> Result<Array> {
        self.head.forward_draft(states, &scoped_rows(), shortlist, Some(self.dflash()?.scaling))
    }

    fn logits_after(&self, previous: &Array, states: &Array, logits: &Array) -> Result<Array> {
        match &self.dflash()?.selector {
            Some(selector) => selector.forward(previous, states, logits),
            None => Ok(logits.clone()),
        }
    }
}

impl DraftHead for Decoder {
    fn draft_states(&self, embeddings: &Array, previous: &Array, step: &mut Step) -> Result<Array> {
        match (&self.assistant, &self.prediction_layer) {
            (Some(assistant), _) => self.run(&assistant.project_in(embeddings, previous)?, step),
            (_, Some(layer)) => {
                let embeddings = self.embedding.cast_embeddings(embeddings)?;
                layer.predict(self.blocks.len(), &embeddings, previous, step)
            }
            _ => Err(Error::input("the model was loaded without prediction layers")),
        }
    }

    fn next_previous(&self, draft_states: &Array) -> Result<Array> {
        match &self.assistant {
            Some(assistant) => assistant.project_out(draft_states),
            None => Ok(draft_states.clone()),
        }
    }
}
