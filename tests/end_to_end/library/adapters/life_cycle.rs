//! The life of an adapter in a program.

use std::fs;

use mlxcel::{Adapter, ErrorKind, Model};

use crate::support::adapters::*;
use crate::support::*;

fn logprobs(model: &Model, adapter: Option<&Adapter>) -> Vec<f32> {
    complete(model, tokens(1), &options(adapter, 5)).logprobs.unwrap()
}

#[test]
fn a_trainer_may_overwrite_the_folder_and_the_base_stays_as_it_was() {
    let model = llama().load().unwrap();
    let base = logprobs(&model, None);
    let folder = copy_of(adapter("peft-llama"));
    let first = model.load_adapter(&folder).unwrap();
    set_field(&folder, "adapter_config.json", "lora_alpha", 1);
    let second = model.load_adapter(&folder).unwrap();
    fs::write(folder.path().join("adapter_model.safetensors"), "half").unwrap();
    assert_eq!(model.load_adapter(&folder).unwrap_err().kind(), ErrorKind::InvalidModel);

    let by_default = llama().adapter(adapter("peft-llama")).load().unwrap();
    assert_eq!(logprobs(&model, Some(&first)), logprobs(&by_default, None));
    assert_ne!(logprobs(&model, Some(&first)), logprobs(&model, Some(&second)));
    assert_ne!(logprobs(&model, Some(&first)), base);
    assert_eq!(logprobs(&model, None), base);
}

#[test]
fn a_request_finishes_on_its_adapter_after_the_last_handle_is_dropped() {
    let model = llama().load().unwrap();
    let load = || model.load_adapter(adapter("peft-llama")).unwrap();
    let expected = complete(&model, tokens(1), &options(Some(&load()), 200));
    let answer = model.generate(tokens(1), &options(Some(&load()), 200)).unwrap();
    drop(model.load_adapter(adapter("peft-patterns")).unwrap());
    assert_eq!(answer.finish().unwrap().logprobs, expected.logprobs);
}

#[test]
fn one_of_another_model_is_an_error_even_if_this_one_has_its_like() {
    let models = [(); 2].map(|()| llama().load().unwrap());
    let adapters =
        models.each_ref().map(|model| model.load_adapter(adapter("peft-llama")).unwrap());
    let answer = models[0].generate(tokens(3), &options(Some(&adapters[1]), 1)).unwrap();
    assert!(answer.finish().unwrap_err().to_string().contains("loaded by another model"));
}

#[test]
fn its_bytes_count_against_the_memory_limit_until_it_is_freed() {
    // Room for one copy of the adapter, which has a whole embedding of 320 by 64 in bf16.
    let limit = llama().inspect().unwrap().weight_bytes + 60_000;
    let model = llama().memory_limit(limit).load().unwrap();
    let other = copy_of(adapter("peft-saved-embedding"));
    set_field(&other, "adapter_config.json", "lora_alpha", 1);
    let read = || model.generate(tokens(70), &options(None, 1)).unwrap().finish();

    let first = model.load_adapter(adapter("peft-saved-embedding")).unwrap();
    let again = model.load_adapter(adapter("peft-saved-embedding")).unwrap();
    assert_eq!(model.load_adapter(&other).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(read().unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop((first, again));
    drop(model.load_adapter(&other).unwrap());
    read().unwrap();
}
