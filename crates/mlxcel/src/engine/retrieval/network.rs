//! From a recipe to a retrieval model: measured, checked or loaded.

use std::path::Path;

use mlx_rs::{Dtype, memory};
use mlxcel_core::backend::device;
use mlxcel_core::{Config, Precision, Result, Weights};
use mlxcel_models::retrieval::{Recipe, RetrievalModel};

use super::passes::Extent;
use crate::engine::allocator::Residency;
use crate::engine::network::{Checkpoint, Settings};
use crate::engine::threads;

/// What a retrieval model's configs imply.
#[derive(Clone)]
pub(crate) struct RetrievalSize {
    pub dimensions: usize,
    pub parameters: u64,
    pub weight_bytes: u64,
    pub quantization: Option<String>,
    pub dtype: Dtype,
    pub loadable: Result<()>,
    /// For a token, and for a pair of tokens in a text.
    working_bytes: [u64; 2],
}

impl RetrievalSize {
    /// Reads no weights, and needs none.
    pub fn measure(recipe: &Recipe, settings: &Settings) -> Result<Self> {
        let Settings { precision, kernels, .. } = *settings;
        Self::of(recipe, move |_, config| Weights::blueprint(config, precision, kernels))
    }

    /// Checks that every tensor is there with its shape, and reads none.
    pub fn verify(recipe: &Recipe, settings: &Settings) -> Result<Self> {
        let Settings { precision, kernels, .. } = *settings;
        Self::of(recipe, move |folder, config| {
            Weights::to_verify(folder, config, precision, kernels)
        })
    }

    fn of(
        recipe: &Recipe,
        open: impl Fn(&Path, &Config) -> Result<Weights> + Send + 'static,
    ) -> Result<Self> {
        let recipe = recipe.clone();
        threads::run(move || {
            let (model, all) = build(&recipe, open)?;
            Ok(Self {
                dimensions: model.dimensions(),
                parameters: all.iter().map(Weights::parameters).fold(0, u64::saturating_add),
                weight_bytes: all.iter().map(Weights::bytes).fold(0, u64::saturating_add),
                quantization: all[0].describe_quantization(),
                dtype: all[0].dtype(),
                loadable: all[0].check_loadable(),
                working_bytes: model.working_bytes(),
            })
        })
    }

    /// About what a pass over so many texts of this length holds beside the weights.
    pub fn pass_bytes(&self, texts: usize, longest: usize) -> u64 {
        let [token, pair] = self.working_bytes;
        let tokens = Extent { texts, longest }.tokens() as u64;
        tokens.saturating_mul(token.saturating_add(pair.saturating_mul(longest as u64)))
    }
}

pub(super) struct RetrievalNetwork {
    pub model: RetrievalModel,
    /// Last, so that it is dropped after the weights.
    _residency: Residency,
}

impl RetrievalNetwork {
    pub fn load(recipe: &Recipe, settings: &Settings) -> Result<Self> {
        let Settings { precision, kernels, .. } = *settings;
        if precision == Precision::F32 {
            device::forbid_tf32();
        }
        let mut residency = Residency::new(settings.memory_limit)?;
        let (model, all) =
            build(recipe, |folder, config| Weights::open(folder, config, precision, kernels))?;
        let checkpoint =
            Checkpoint { folder: recipe.folder.clone(), config: recipe.config.clone() };
        all.iter().try_for_each(|weights| checkpoint.check_unused(weights, settings))?;
        memory::clear_cache()?;
        if settings.wires_weights {
            residency.wire(all.iter().map(Weights::bytes).sum())?;
        }
        Ok(Self { model, _residency: residency })
    }
}

/// The model, and the weights of the transformer and of each module.
fn build(
    recipe: &Recipe,
    open: impl Fn(&Path, &Config) -> Result<Weights>,
) -> Result<(RetrievalModel, Vec<Weights>)> {
    let weights = open(&recipe.folder, &recipe.config)?;
    let mut all = vec![weights.clone()];
    let model = RetrievalModel::load(recipe, &weights, |folder, config| {
        open(folder, config).inspect(|weights| all.push(weights.clone()))
    })?;
    Ok((model, all))
}
