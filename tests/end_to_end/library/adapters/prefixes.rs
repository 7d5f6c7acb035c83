//! No cached prefix serves another adapter or another salt, or outlives a reset.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;

use mlxcel::{Adapter, Loader, Model};
use tempfile::TempDir;

use crate::support::adapters::*;
use crate::support::*;

const LENGTH: usize = 100;

fn is_reused(model: &Model, adapter: Option<&Adapter>, salt: Option<&str>) -> bool {
    let mut options = options(adapter, 1);
    options.cache_salt = salt.map(String::from);
    let cached = complete(model, tokens(LENGTH as u32), &options).cached_tokens;
    assert!([0, LENGTH - 1].contains(&cached), "{cached}");
    cached > 0
}

fn files(folder: &TempDir) -> BTreeSet<OsString> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

#[test]
fn only_equal_salts_and_adapters_share_in_memory_and_on_disk() {
    let folder = TempDir::new().unwrap();
    let ask_all = |model: &Model| {
        let adapter = model.load_adapter(adapter("peft-llama")).unwrap();
        let cases = [(None, None), (None, Some("")), (None, Some("a")), (Some(&adapter), None)];
        [(); 2].map(|()| cases.map(|(adapter, salt)| is_reused(model, adapter, salt)))
    };
    assert_eq!(ask_all(&llama().load().unwrap()), [[false; 4], [true; 4]]);
    let on_disk = || llama().prefix_cache_dir(&folder).load().unwrap();
    assert_eq!(ask_all(&on_disk()), [[false; 4], [true; 4]]);
    assert_eq!(ask_all(&on_disk()), [[true; 4]; 2]);
    assert!(!is_reused(&on_disk(), None, Some("b")));
}

#[test]
fn an_adapters_prefixes_go_with_its_last_handle() {
    let model = llama().load().unwrap();
    let load = || model.load_adapter(adapter("peft-llama")).unwrap();
    let first = load();
    assert!(!is_reused(&model, None, None) && !is_reused(&model, Some(&first), None));
    let second = load();
    drop(first);
    assert!(is_reused(&model, Some(&second), None));
    drop(second);
    assert!(!is_reused(&model, Some(&load()), None));
    assert!(is_reused(&model, None, None));
}

#[test]
fn a_reset_removes_this_models_files_and_no_others() {
    let folder = TempDir::new().unwrap();
    let other = Loader::new(checkpoint("qwen2")).prefix_cache_dir(&folder);
    is_reused(&other.load().unwrap(), None, None);
    let of_other = files(&folder);
    let load = || llama().prefix_cache_dir(&folder).load().unwrap();
    is_reused(&load(), None, Some("an earlier process"));
    assert!(!of_other.is_empty() && files(&folder).len() > of_other.len());

    let model = load();
    let adapter = model.load_adapter(adapter("peft-llama")).unwrap();
    is_reused(&model, None, None);
    is_reused(&model, Some(&adapter), None);
    model.reset_prefix_cache().unwrap();
    assert_eq!(files(&folder), of_other);
    assert!(!is_reused(&model, None, None) && !is_reused(&model, Some(&adapter), None));
    assert!(is_reused(&model, None, None));
}

#[test]
fn a_retired_adapters_files_go_and_the_bases_stay() {
    let folder = TempDir::new().unwrap();
    let load = || llama().prefix_cache_dir(&folder).load().unwrap();
    is_reused(&load(), None, None);
    let of_base = files(&folder);
    let adapted = llama().prefix_cache_dir(&folder).adapter(adapter("peft-llama"));
    is_reused(&adapted.load().unwrap(), None, Some("salted"));
    assert!(files(&folder).len() > of_base.len());

    let model = load();
    mlxcel::serving::forget_prefixes_of(
        &model,
        &model.load_adapter(adapter("peft-llama")).unwrap(),
    )
    .unwrap();
    assert_eq!(files(&folder), of_base);
}
