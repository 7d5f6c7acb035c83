//! An encoder, its pooling, and the modules that follow the pooling.

use std::path::Path;

use mlx_rs::{Array, Dtype, ops};
use mlxcel_base::retrieval::is_encoder;
use mlxcel_core::backend::ops::{cast, token_row};
use mlxcel_core::backend::sharing;
use mlxcel_core::layers::{Embedding, Encoder, NO_LORA, PackedTexts};
use mlxcel_core::{Config, Result, Weights};

use super::bert::{self, BertEmbeddings};
use super::dense::Dense;
use super::pooling::Pooling;
use super::recipe::{Recipe, Stage};
use super::{Text, decoders};

/// The smallest norm that a vector is divided by, as in PyTorch's `normalize`.
const MIN_NORM: f32 = 1e-12;

enum Input {
    Bert(BertEmbeddings),
    Tokens(Embedding),
}

enum Output {
    Dense(Dense),
    Normalize,
}

/// Turns each text into a vector. A reranker's vector has one value, the score.
pub struct RetrievalModel {
    input: Input,
    encoder: Encoder,
    pooling: Pooling,
    outputs: Vec<Output>,
    dimensions: usize,
}

impl RetrievalModel {
    /// `open_module` opens the weights in a module's folder, given its config.
    pub fn load(
        recipe: &Recipe,
        weights: &Weights,
        mut open_module: impl FnMut(&Path, &Config) -> Result<Weights>,
    ) -> Result<Self> {
        let config = &recipe.config;
        let mut width =
            config.size("hidden_size")?.saturating_mul(recipe.pooling.modes.len() as i32);
        let mut outputs = Vec::new();
        for stage in &recipe.stages {
            match stage {
                Stage::Normalize => outputs.push(Output::Normalize),
                Stage::Dense { folder, config } => {
                    let dense = Dense::of_module(config, &open_module(folder, config)?, width)?;
                    width = dense.outputs;
                    outputs.push(Output::Dense(dense));
                }
                Stage::Classifier(function) => {
                    outputs
                        .extend(bert::classifier(config, weights, *function)?.map(Output::Dense));
                    width = 1;
                }
            }
        }
        let (input, encoder) = if is_encoder(&config.model_type()?) {
            let (embeddings, encoder) = bert::load(config, weights)?;
            (Input::Bert(embeddings), encoder)
        } else {
            let (embedding, encoder) = decoders::load(config, weights)?;
            (Input::Tokens(embedding), encoder)
        };
        let pooling = recipe.pooling.clone();
        Ok(Self { input, encoder, pooling, outputs, dimensions: width as usize })
    }

    /// The number of values in each vector.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// As [`Encoder::working_bytes`].
    pub fn working_bytes(&self) -> [u64; 2] {
        self.encoder.working_bytes()
    }

    /// The lazy hidden states that pooling needs, `[1, rows, D]`. The texts' ids must be in the
    /// vocabulary, and their lengths within the context.
    pub fn hidden_states(&self, texts: &[Text]) -> Result<Array> {
        let ids = token_row(&Vec::from_iter(texts.iter().flat_map(|text| &text.ids).copied()));
        let embeddings = match &self.input {
            Input::Bert(embeddings) => embeddings.forward(&ids, texts)?,
            Input::Tokens(embedding) => embedding.forward(&ids, NO_LORA)?,
        };
        let wanted = texts.iter().map(|text| self.pooling.only_row(text)).collect();
        let packed = PackedTexts::new(texts.iter().map(|text| text.ids.len()), wanted);
        self.encoder.forward(&embeddings, &packed)
    }

    /// The vector of each text, from one pass.
    pub fn run(&self, texts: &[Text]) -> Result<Vec<Vec<f32>>> {
        let hidden = self.hidden_states(texts)?;
        let width = hidden.dim(-1) as usize;
        sharing::eval([&hidden], texts.iter().map(|text| text.ids.len()).sum())?;
        let hidden = computed(&hidden)?;
        let mut rows = hidden.as_slice::<f32>();
        let mut pooled = Vec::new();
        for text in texts {
            let is_narrowed = self.pooling.only_row(text).is_some();
            let text_rows;
            (text_rows, rows) = rows.split_at(width * if is_narrowed { 1 } else { text.ids.len() });
            if is_narrowed {
                pooled.extend(text_rows);
            } else {
                self.pooling.pool(text, text_rows, width, &mut pooled);
            }
        }
        let shape = [texts.len() as i32, (pooled.len() / texts.len()) as i32];
        let mut vectors = Array::from_slice(&pooled, &shape);
        for output in &self.outputs {
            vectors = match output {
                Output::Dense(dense) => dense.forward(&vectors)?,
                Output::Normalize => {
                    let lengths = vectors.square()?.sum_axis(-1, true)?.sqrt()?;
                    vectors.divide(ops::maximum(lengths, Array::from_f32(MIN_NORM))?)?
                }
            };
        }
        Ok(computed(&vectors)?.as_slice().chunks(self.dimensions).map(<[f32]>::to_vec).collect())
    }
}

/// `x` evaluated as contiguous `f32`, for the host to read.
fn computed(x: &Array) -> Result<Array> {
    let x = cast(x, Dtype::Float32)?.contiguous()?;
    x.eval()?;
    Ok(x)
}
