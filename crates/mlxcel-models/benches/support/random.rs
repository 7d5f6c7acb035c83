//! Models of any family with random weights. The code that loads a family tells which tensors it has.

use std::collections::HashMap;

use mlx_rs::{Array, Dtype, ops};
use mlxcel_core::{Config, KernelChoice, LanguageModel, Precision, Weights};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Loads the model, or its `text_config` if it has one.
fn load(config: &Config, weights: &Weights) -> Result<Box<dyn LanguageModel>> {
    let text = config.maybe("text_config", Config::section)?;
    Ok(mlxcel_models::load(text.as_ref().unwrap_or(config), weights)?)
}

/// The tensors of a checkpoint of `config`, as lazy zeros.
pub fn tensors_of(config: &Config) -> Result<Vec<(String, Array)>> {
    let blueprint = Weights::blueprint(config, Precision::Auto, KernelChoice::from_env()?)?;
    load(config, &blueprint)?;
    Ok(blueprint.placeholders())
}

/// Unless `config` says otherwise, the model has 4 bits and a tied head.
pub fn random_model(config: Value) -> Result<Box<dyn LanguageModel>> {
    let config = Config::from_value(config).with_defaults(
        json!({"tie_word_embeddings": true, "quantization": {"bits": 4, "group_size": 64}}),
    );
    let middle = (1 << (config.section("quantization")?.count("bits")? - 1)) as f32 - 0.5;
    let mut tensors = HashMap::new();
    let mut rng = fastrand::Rng::with_seed(0);
    for (name, zeros) in tensors_of(&config)? {
        // The experts of a stack are alike, which is quicker to make.
        let one = &zeros.shape()[zeros.ndim().saturating_sub(2)..];
        let values = 0..one.iter().product::<i32>();
        let tensor = match zeros.dtype() {
            Dtype::Uint32 => Array::from_iter(values.map(|_| rng.u32(..)), one),
            // Hashes follow from the config.
            Dtype::Int64 if !name.ends_with("tid2eid") => continue,
            Dtype::Int64 => {
                let experts = config.count("n_routed_experts")?;
                Array::from_iter(values.map(|index| index % experts), one)
            }
            _ if name.ends_with(".scales") => Array::from_f32(0.01),
            _ if name.ends_with(".biases") => Array::from_f32(-0.01 * middle),
            _ if zeros.ndim() < 2 => Array::from_f32(1.0),
            _ => Array::from_iter(values.map(|_| 0.1 * (rng.f32() - 0.5)), one),
        };
        tensors.insert(name, ops::broadcast_to(tensor.as_dtype(zeros.dtype())?, zeros.shape())?);
    }
    let folder = tempfile::tempdir()?;
    Array::save_safetensors(tensors, None, folder.path().join("model.safetensors"))?;
    load(
        &config,
        &Weights::open(folder.path(), &config, Precision::Auto, KernelChoice::from_env()?)?,
    )
}
