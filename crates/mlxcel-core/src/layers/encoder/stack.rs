//! The layers of an encoder, one after another.

use mlx_rs::Array;

use super::attention::Rows;
use super::grouping::Grouping;
use super::{EncoderAttention, EncoderPattern, PackedTexts, PerLayerInputs, SharedPrefix};
use crate::backend::ops::select_rows;
use crate::layers::basic::{Norm, bytes_per_value, normed};
use crate::layers::feed_forward::{Mlp, MlpSpec};
use crate::lora::NO_LORA;
use crate::{Result, Weights};

/// Where a block's norms are. Each pair is the attention's and the feed-forward network's.
pub enum NormPlacement {
    /// After each sum with the residual, as in BERT.
    AfterSum([Norm; 2]),
    /// On each input, as in Llama.
    Input([Norm; 2]),
    /// On the input of the feed-forward network alone, as in ModernBERT's first block.
    MlpInput(Norm),
    /// On each input and each output, as in Gemma.
    InputAndOutput([Norm; 2], [Norm; 2]),
}

/// Attention, and then a feed-forward network.
pub struct EncoderBlock {
    /// The block's first half.
    pub attention: EncoderAttention,
    /// The block's second half.
    pub mlp: Mlp,
    /// The norms of both halves.
    pub norms: NormPlacement,
}

impl EncoderBlock {
    /// Also returns the keys and the values of the input rows.
    fn forward(&self, x: &Array, rows: Rows) -> Result<(Array, [Array; 2])> {
        let residual = match rows.outputs {
            Some((outputs, _)) => select_rows(x, 1, outputs)?,
            None => x.clone(),
        };
        let (update, kv) = self.attention.forward(&self.input(0, x)?, rows)?;
        let x = self.sum(0, &residual, &update)?;
        let update = self.mlp.run(&self.input(1, &x)?, NO_LORA)?;
        Ok((self.sum(1, &x, &update)?, kv))
    }

    fn input(&self, half: usize, x: &Array) -> Result<Array> {
        match &self.norms {
            NormPlacement::Input(norms) | NormPlacement::InputAndOutput(norms, _) => {
                norms[half].forward(x)
            }
            NormPlacement::MlpInput(norm) if half == 1 => norm.forward(x),
            NormPlacement::MlpInput(_) | NormPlacement::AfterSum(_) => Ok(x.clone()),
        }
    }

    fn sum(&self, half: usize, residual: &Array, update: &Array) -> Result<Array> {
        Ok(match &self.norms {
            NormPlacement::AfterSum(norms) => norms[half].forward(&residual.add(update)?)?,
            NormPlacement::InputAndOutput(_, norms) => {
                residual.add(norms[half].forward(update)?)?
            }
            NormPlacement::Input(_) | NormPlacement::MlpInput(_) => residual.add(update)?,
        })
    }
}

/// An encoder's blocks, and a final norm if the family has one.
pub struct Encoder {
    blocks: Vec<EncoderBlock>,
    norm: Option<Norm>,
    per_layer_inputs: Option<PerLayerInputs>,
    /// Whether texts of different lengths are padded to attend in one call.
    pads_texts: bool,
    /// Roughly the memory that one block needs for a token.
    token_bytes: u64,
    /// The memory of the attention scores for a pair of tokens.
    score_bytes: u64,
    /// The memory of all blocks' keys and values for a token.
    kv_bytes: u64,
}

impl Encoder {
    /// Assembles an encoder. `mlp` is the shape of its feed-forward networks, to estimate memory
    /// by.
    pub fn new(
        blocks: Vec<EncoderBlock>,
        norm: Option<Norm>,
        mlp: &MlpSpec,
        weights: &Weights,
    ) -> Self {
        let pads_texts = weights.kernels().is_mlx();
        let specs = || blocks.iter().map(|block| &block.attention.spec);
        let heads = specs().map(|spec| (spec.heads + spec.kv_heads) as u64 * spec.head_dim as u64);
        let values = 4 * heads.max().unwrap_or(0) + 4 * mlp.width as u64 + 3 * mlp.hidden as u64;
        let value_bytes = bytes_per_value(weights.dtype());
        let scores = blocks.iter().map(|EncoderBlock { attention, .. }| {
            // A bias is spelt out for each head, and once more with the mask.
            let biases =
                if attention.has_distance_bias() { 2 * attention.spec.heads as u64 } else { 0 };
            attention.spec.on_metal(weights).stored_bytes() + biases * value_bytes
        });
        let kv_values: u64 =
            specs().map(|spec| 2 * spec.kv_heads as u64 * spec.head_dim as u64).sum();
        Self {
            token_bytes: values * value_bytes,
            score_bytes: scores.max().filter(|_| pads_texts).unwrap_or(0),
            kv_bytes: kv_values * value_bytes,
            blocks,
            norm,
            per_layer_inputs: None,
            pads_texts,
        }
    }

    /// Gives each block an input of its own, which is added after it.
    pub fn with_per_layer_inputs(self, inputs: PerLayerInputs) -> Self {
        Self { per_layer_inputs: Some(inputs), ..self }
    }

    /// The memory that a [`SharedPrefix`] holds for each token.
    pub fn prefix_token_bytes(&self) -> u64 {
        self.kv_bytes
    }

    /// Roughly the memory that a pass needs for each token, and for each pair of tokens in a text.
    pub fn working_bytes(&self) -> [u64; 2] {
        [self.token_bytes, self.score_bytes]
    }

    /// Embeddings `[1, T, D]` to the hidden states of the rows that `texts` wants.
    pub fn forward(&self, embeddings: &Array, texts: &PackedTexts) -> Result<Array> {
        normed(&self.run(embeddings, texts)?.0, self.norm.as_ref())
    }

    /// Reads the embeddings `[1, T, D]` of tokens that texts begin with. Every block must be causal. The
    /// result is lazy, and leaves out all that follows the last block's keys and values.
    pub fn read_prefix(&self, embeddings: &Array) -> Result<SharedPrefix> {
        let length = embeddings.dim(1);
        let (_, layers) =
            self.run(embeddings, &PackedTexts::new([length as usize], Some(vec![0])))?;
        // A view would keep the whole of a joined product alive.
        let own = |[keys, values]: [Array; 2]| Ok([keys.contiguous()?, values.contiguous()?]);
        Ok(SharedPrefix { length, layers: layers.into_iter().map(own).collect::<Result<_>>()? })
    }

    /// The wanted rows after the last block, and each block's keys and values.
    fn run(&self, embeddings: &Array, texts: &PackedTexts) -> Result<(Array, Vec<[Array; 2]>)> {
        let positions = texts.positions();
        let (wanted_rows, wanted_positions) = (texts.wanted_rows(), texts.wanted_positions());
        let wanted = wanted_rows.as_deref().zip(wanted_positions.as_ref());

        let mut groupings: Vec<((EncoderPattern, bool), Grouping)> = Vec::new();
        let mut layers = Vec::new();
        let mut x = embeddings.clone();
        for (index, block) in self.blocks.iter().enumerate() {
            let wanted = wanted.filter(|_| index + 1 == self.blocks.len());
            // A bias by distance takes a query's position from its row, so all rows must attend.
            let outputs = wanted.filter(|_| !block.attention.has_distance_bias());
            let kind = (block.attention.pattern, outputs.is_some());
            let known = groupings.iter().position(|(known, _)| *known == kind);
            if known.is_none() {
                groupings.push((kind, Grouping::new(texts, kind.0, kind.1, self.pads_texts)?));
            }
            let (_, grouping) = &groupings[known.unwrap_or(groupings.len() - 1)];
            let prefix = texts.prefix.map(|prefix| &prefix.layers[index]);
            let kv;
            (x, kv) =
                block.forward(&x, Rows { positions: &positions, outputs, grouping, prefix })?;
            layers.push(kv);
            let of_wanted =
                |x: &Array| wanted.map_or(Ok(x.clone()), |(rows, _)| select_rows(x, 1, rows));
            if outputs.is_none() {
                x = of_wanted(&x)?;
            }
            if let Some(inputs) = &self.per_layer_inputs {
                x = inputs.add(index, &x, &of_wanted(embeddings)?)?;
            }
        }
        Ok((x, layers))
    }
}
