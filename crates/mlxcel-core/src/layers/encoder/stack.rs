//! The layers of an encoder, one after another.

use mlx_rs::Array;

use super::attention::Rows;
use super::grouping::Grouping;
use super::{EncoderAttention, EncoderPattern, PackedTexts};
use crate::backend::Positions;
use crate::backend::ops::select_rows;
use crate::layers::basic::{Norm, bytes_per_value};
use crate::layers::feed_forward::{Mlp, MlpSpec};
use crate::lora::NO_LORA;
use crate::{Result, Weights};

/// Where a block's norms are. Each pair is the attention's and the feed-forward network's.
pub enum NormPlacement {
    /// After each sum with the residual, as in BERT.
    AfterSum([Norm; 2]),
    /// On each input, as in Llama.
    Input([Norm; 2]),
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
    fn forward(&self, x: &Array, rows: Rows) -> Result<Array> {
        let residual = match rows.outputs {
            Some((outputs, _)) => select_rows(x, 1, outputs)?,
            None => x.clone(),
        };
        let x = self.half_block(0, x, &residual, |x| self.attention.forward(x, rows))?;
        self.half_block(1, &x, &x, |x| self.mlp.run(x, NO_LORA))
    }

    fn half_block(
        &self,
        half: usize,
        x: &Array,
        residual: &Array,
        layer: impl Fn(&Array) -> Result<Array>,
    ) -> Result<Array> {
        Ok(match &self.norms {
            NormPlacement::AfterSum(norms) => norms[half].forward(&residual.add(layer(x)?)?)?,
            NormPlacement::Input(norms) => residual.add(layer(&norms[half].forward(x)?)?)?,
            NormPlacement::InputAndOutput(inputs, outputs) => {
                residual.add(outputs[half].forward(&layer(&inputs[half].forward(x)?)?)?)?
            }
        })
    }
}

/// An encoder's blocks, and a final norm if the family has one.
pub struct Encoder {
    blocks: Vec<EncoderBlock>,
    norm: Option<Norm>,
    /// Whether texts of different lengths are padded to attend in one call.
    pads_texts: bool,
    /// Roughly the memory that one block needs for a token.
    token_bytes: u64,
    /// The memory of the attention scores for a pair of tokens.
    score_bytes: u64,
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
        let scores = specs().map(|spec| spec.on_metal(weights).stored_bytes()).max();
        Self {
            token_bytes: values * bytes_per_value(weights.dtype()),
            score_bytes: scores.filter(|_| pads_texts).unwrap_or(0),
            blocks,
            norm,
            pads_texts,
        }
    }

    /// Roughly the memory that a pass needs for each token, and for each pair of tokens in a text.
    pub fn working_bytes(&self) -> [u64; 2] {
        [self.token_bytes, self.score_bytes]
    }

    /// Embeddings `[1, T, D]` to the hidden states of the rows that `texts` wants.
    pub fn forward(&self, embeddings: &Array, texts: &PackedTexts) -> Result<Array> {
        let positions = texts.positions();
        let wanted_rows = texts.wanted_rows();
        let wanted_positions = texts.wanted.as_deref().map(|wanted| Positions::new(wanted.into()));
        let wanted = wanted_rows.as_deref().zip(wanted_positions.as_ref());

        let mut groupings: Vec<((EncoderPattern, bool), Grouping)> = Vec::new();
        let mut x = embeddings.clone();
        for (index, block) in self.blocks.iter().enumerate() {
            let outputs = wanted.filter(|_| index + 1 == self.blocks.len());
            let kind = (block.attention.pattern, outputs.is_some());
            let known = groupings.iter().position(|(known, _)| *known == kind);
            if known.is_none() {
                groupings.push((kind, Grouping::new(texts, kind.0, kind.1, self.pads_texts)?));
            }
            let (_, grouping) = &groupings[known.unwrap_or(groupings.len() - 1)];
            x = block.forward(&x, Rows { positions: &positions, outputs, grouping })?;
        }
        match &self.norm {
            Some(norm) => norm.forward(&x),
            None => Ok(x),
        }
    }
}
