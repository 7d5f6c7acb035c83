//! An encoder, its pooling, and the modules that follow the pooling.

use std::path::Path;
use std::sync::{Arc, Weak};

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::cast;
use mlxcel_core::backend::sharing;
use mlxcel_core::layers::{Encoder, PackedTexts, SharedPrefix};
use mlxcel_core::{Config, Result, Weights};

use super::Text;
use super::dense::{Dense, Function};
use super::embeddings::Embeddings;
use super::families::Family;
use super::output::Output;
use super::pooling::Pooling;
use super::recipe::Recipe;
use super::stages::Stage;

/// Turns each text into a vector. A reranker's vector has one value, the score.
pub struct RetrievalModel {
    embeddings: Embeddings,
    encoder: Encoder,
    pooling: Pooling,
    /// The model applies this to each token. It is linear, so here it follows each pooling mode instead.
    projection: Option<Output>,
    outputs: Vec<Output>,
    dimensions: usize,
    /// The prefixes that have been read, each for as long as some text has it.
    prefixes: Vec<(Weak<[u32]>, SharedPrefix)>,
}

impl RetrievalModel {
    /// `open_module` opens the weights in a module's folder, given its config.
    pub fn load(
        recipe: &Recipe,
        weights: &Weights,
        mut open_module: impl FnMut(&Path, &Config) -> Result<Weights>,
    ) -> Result<Self> {
        let config = &recipe.config;
        let family = Family::of(config)?;
        let projection = family.projection.map(|load| load(config, weights)).transpose()?;
        let hidden = config.size("hidden_size")?;
        let pooled = projection.as_ref().map_or(hidden, |projection| projection.width(hidden));
        let pooled = pooled.saturating_mul(recipe.pooling.modes.len() as i32);
        let width =
            |outputs: &[Output]| outputs.iter().fold(pooled, |width, output| output.width(width));

        let mut outputs = Vec::new();
        for stage in &recipe.stages {
            match stage {
                Stage::Normalize => outputs.push(Output::Normalize),
                Stage::Dense { folder, config } => {
                    let dense =
                        Dense::of_module(config, &open_module(folder, config)?, width(&outputs))?;
                    outputs.push(Output::Dense(dense));
                }
                Stage::MergedDense(index) => {
                    let shape = [width(&outputs), if *index == 0 { 4 * hidden } else { hidden }];
                    let dense = Dense::load(
                        &weights.at("dense").at(index),
                        shape,
                        false,
                        Function::Identity,
                    )?;
                    outputs.push(Output::Dense(dense));
                }
                Stage::Classifier(function) => {
                    let load =
                        family.classifier.ok_or_else(|| config.unsupported("architectures"))?;
                    outputs.extend(load(config, weights, *function)?);
                }
                Stage::Margin(_) => {}
            }
        }
        let (embeddings, encoder) = (family.load)(config, weights)?;
        if let [Stage::Margin(function)] = recipe.stages[..] {
            // Until the tokenizer has named the answers, the model is only measured.
            let answers = recipe.answer_tokens.unwrap_or_default();
            outputs.push(Output::margin(config, weights, &embeddings.words, answers, function)?);
        }
        let (pooling, dimensions) = (recipe.pooling.clone(), width(&outputs) as usize);
        Ok(Self {
            embeddings,
            encoder,
            pooling,
            projection,
            outputs,
            dimensions,
            prefixes: Vec::new(),
        })
    }

    /// The number of values in each vector.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// As [`Encoder::working_bytes`].
    pub fn working_bytes(&self) -> [u64; 2] {
        self.encoder.working_bytes()
    }

    /// The memory of the prefixes that have been read, and of those that `texts` would add.
    pub fn prefix_bytes(&self, texts: &[Text]) -> u64 {
        let runs = texts.chunk_by(share_a_prefix).filter_map(|run| run[0].prefix.as_ref());
        let new: usize = runs.filter(|ids| self.prefix(ids).is_none()).map(|ids| ids.len()).sum();
        let held = self.prefixes.iter().flat_map(|(_, prefix)| prefix.arrays()).map(Array::nbytes);
        new as u64 * self.encoder.prefix_token_bytes() + held.sum::<usize>() as u64
    }

    /// Drops the prefixes that no text has any more, or `all` of them.
    pub fn release_prefixes(&mut self, all: bool) {
        self.prefixes.retain(|(ids, _)| !all && ids.strong_count() > 0);
    }

    fn prefix(&self, ids: &Arc<[u32]>) -> Option<&SharedPrefix> {
        let known = self.prefixes.iter().find(|(known, _)| known.ptr_eq(&Arc::downgrade(ids)));
        known.map(|(_, prefix)| prefix)
    }

    /// The lazy hidden states that pooling needs, `[1, rows, D]`. The texts must have the same prefix,
    /// their ids must be in the vocabulary, and their lengths within the context.
    pub fn hidden_states(&mut self, texts: &[Text]) -> Result<Array> {
        let shared = texts[0].prefix.as_ref();
        if let Some(ids) = shared.filter(|ids| self.prefix(ids).is_none()) {
            let alone = Text { ids: ids.to_vec(), ..Text::default() };
            let prefix = self.encoder.read_prefix(&self.embeddings.forward(&[alone])?)?;
            sharing::eval(prefix.arrays(), ids.len())?;
            self.prefixes.push((Arc::downgrade(ids), prefix));
        }
        let wanted = texts.iter().map(|text| self.pooling.only_row(text)).collect();
        let packed = PackedTexts::new(texts.iter().map(|text| text.ids.len()), wanted)
            .after(shared.and_then(|ids| self.prefix(ids)));
        self.encoder.forward(&self.embeddings.forward(texts)?, &packed)
    }

    /// The vector of each text. Neighbours with the same prefix, or with none, share a pass.
    pub fn run(&mut self, texts: &[Text]) -> Result<Vec<Vec<f32>>> {
        let passes = texts.chunk_by(share_a_prefix).map(|texts| self.run_pass(texts));
        Ok(passes.collect::<Result<Vec<_>>>()?.concat())
    }

    fn run_pass(&mut self, texts: &[Text]) -> Result<Vec<Vec<f32>>> {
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
        let mut vectors =
            Array::from_slice(&pooled, &[(pooled.len() / width) as i32, width as i32]);
        if let Some(projection) = &self.projection {
            vectors = projection.forward(&vectors)?;
        }
        vectors = vectors.reshape(&[texts.len() as i32, -1])?;
        for output in &self.outputs {
            vectors = output.forward(&vectors)?;
        }
        Ok(computed(&vectors)?.as_slice().chunks(self.dimensions).map(<[f32]>::to_vec).collect())
    }
}

fn share_a_prefix(one: &Text, other: &Text) -> bool {
    let address = |text: &Text| text.prefix.as_ref().map(|ids| ids.as_ptr());
    address(one) == address(other)
}

/// `x` evaluated as contiguous `f32`, for the host to read.
fn computed(x: &Array) -> Result<Array> {
    let x = cast(x, Dtype::Float32)?.contiguous()?;
    x.eval()?;
    Ok(x)
}
