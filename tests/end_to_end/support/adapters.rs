//! The adapters among the fixtures.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use mlxcel::family::mlx_rs::{self, Array};
use mlxcel::{Adapter, Completion, GenerateOptions, Loader, Model, Precision, Prompt};

use crate::support::*;

pub fn adapter(name: &str) -> PathBuf {
    fixtures().join("adapters").join(name)
}

pub fn edit_adapter(folder: &Path, edit: impl FnOnce(&mut HashMap<String, Array>)) {
    let path = folder.join("adapter_model.safetensors");
    let mut tensors = Array::load_safetensors(&path).unwrap();
    edit(&mut tensors);
    mlx_rs::transforms::eval(tensors.values()).unwrap();
    Array::save_safetensors(tensors, None, path).unwrap();
}

pub fn llama() -> Loader {
    Loader::new(checkpoint("llama")).precision(Precision::F32)
}

pub fn tokens(length: u32) -> Prompt {
    Prompt::Tokens((0..length).map(|index| 54 + index * index % 251).collect())
}

pub fn options(adapter: Option<&Adapter>, max_tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(max_tokens);
    options.ignore_eos = true;
    options.logprobs = true;
    options.adapter = adapter.cloned();
    options
}

pub fn complete(model: &Model, prompt: Prompt, options: &GenerateOptions) -> Completion {
    model.generate(prompt, options).unwrap().finish().unwrap()
}
