//! Models that are larger than their memory limit, and read weights from the disk.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use mlxcel::{BatchRequest, Completion, ErrorKind, KernelChoice, Loader, Model, Precision};
use tempfile::TempDir;

use crate::support::adapters::*;
use crate::support::*;

/// In so short a context, all that a limit has above the least goes to weights.
fn loader(folder: impl AsRef<Path>) -> Loader {
    Loader::new(folder.as_ref()).context_length(NonZeroUsize::new(64).unwrap())
}

/// `loader` with memory for so many `quarters` of the weights that could stay on the disk.
fn holding(loader: &Loader, quarters: u64) -> Loader {
    let size = loader.inspect().unwrap();
    let (least, whole) =
        (size.least_memory_bytes, size.weight_bytes + size.cache_bytes_at_full_context);
    loader.clone().memory_limit(least + (whole - least) * quarters / 4)
}

fn has_experts(folder: &Path) -> bool {
    // Each token of this one uses all of its experts.
    if folder.ends_with("mixtral-other") {
        return false;
    }
    let file = fs::read(folder.join("model.safetensors")).unwrap_or_default();
    let header = String::from_utf8_lossy(&file[..file.len().min(100_000)]);
    [".experts.", ".switch_mlp.", ".input_linear."].iter().any(|name| header.contains(name))
        && [".gate.", "router"].iter().any(|name| header.contains(name))
}

fn mixtures() -> Vec<PathBuf> {
    let all = fs::read_dir(checkpoint("")).unwrap().map(|entry| entry.unwrap().path());
    let mixtures = Vec::from_iter(all.filter(|folder| has_experts(folder)));
    assert!(mixtures.len() > 80, "{}", mixtures.len());
    mixtures
}

/// A prompt that needs every expert, and then a batch of short ones.
fn answers(model: &Model) -> Vec<Completion> {
    let mut scored = options(None, 6);
    scored.prompt_logprobs = true;
    let batch = [1, 2, 5].map(|length| BatchRequest::new(tokens(length), options(None, 5)));
    let first = complete(model, tokens(40), &scored);
    [first].into_iter().chain(model.generate_batch(batch).flat_map(Result::unwrap)).collect()
}

fn bits(answer: &Completion) -> Vec<u32> {
    let of_prompt = answer.prompt_logprobs.iter().flatten().flatten();
    let logprobs =
        of_prompt.chain(answer.logprobs.iter().flatten()).map(|logprob| logprob.to_bits());
    logprobs.chain(answer.token_ids.iter().copied()).collect()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn every_mixture_gives_the_same_bits_with_any_share_of_its_experts() {
    for folder in mixtures() {
        let loader = loader(&folder).kernels(KernelChoice::Auto);
        let want = answers(&loader.load().unwrap());
        assert_eq!(want[0].expert_misses, None);
        for quarters in [0, 1] {
            let got = answers(&holding(&loader, quarters).load().unwrap());
            assert!(got.iter().map(bits).eq(want.iter().map(bits)), "{folder:?} with {quarters}");
            assert!(quarters > 0 || got[0].expert_misses > Some(0), "{folder:?} does not stream");
        }
    }
}

#[test]
fn every_mixture_gives_the_same_tokens_with_mlxs_operations() {
    for folder in mixtures() {
        let loader = loader(&folder).kernels(KernelChoice::Mlx).precision(Precision::F32);
        let [want, got] = [loader.clone(), holding(&loader, 0)].map(|loader| {
            let batch =
                [40, 2, 3].map(|length| BatchRequest::new(tokens(length), options(None, 4)));
            Vec::from_iter(loader.load().unwrap().generate_batch(batch).flat_map(Result::unwrap))
        });
        for (got, want) in got.into_iter().zip(want) {
            assert!(got.token_ids == want.token_ids && got.expert_misses > Some(0), "{folder:?}");
            assert_close(&folder, &got.logprobs.into(), &want.logprobs.into(), 1e-3);
        }
    }
}

#[test]
fn tables_give_the_same_bits_from_the_disk() {
    for name in [
        "llama",
        "llama-mlxfp",
        "llama-mlxbits",
        "gemma4_text",
        "gemma4-mlx4",
        "qwen4_text",
        "prism_hadamard_qwen35",
    ] {
        for kernels in [KernelChoice::Auto, KernelChoice::Mlx] {
            let loader = loader(checkpoint(name)).kernels(kernels);
            let size = loader.inspect().unwrap();
            assert!(
                size.least_memory_bytes < size.weight_bytes + size.cache_bytes_at_full_context,
                "{name}"
            );
            let [want, got] = [loader.clone(), holding(&loader, 0)].map(|loader| {
                bits(&complete(&loader.load().unwrap(), tokens(40), &options(None, 4)))
            });
            assert_eq!(got, want, "{name}");
        }
    }
}

#[test]
fn adapters_change_streamed_experts_as_they_do_resident_ones() {
    for name in ["peft-gpt_oss", "peft-granitemoe", "peft-llama4_text", "peft-mixtral"] {
        let base = adapter(name)
            .join(read_json(adapter(name).join("cases.json"))[0]["base"].as_str().unwrap());
        let loader = Loader::new(base).precision(Precision::F32);
        let limit = loader.inspect().unwrap().weight_bytes;
        let [want, got] = [loader.clone(), loader.memory_limit(limit)].map(|loader| {
            let model = loader.load().unwrap();
            let adapter = model.load_adapter(adapter(name)).unwrap();
            let batch = [Some(&adapter), None]
                .map(|adapter| BatchRequest::new(tokens(30), options(adapter, 4)));
            Vec::from_iter(model.generate_batch(batch).flat_map(Result::unwrap))
        });
        assert_ne!(got[0].logprobs, got[1].logprobs, "{name}");
        for (got, want) in got.into_iter().zip(want) {
            assert_close(name, &got.logprobs.into(), &want.logprobs.into(), 1e-4);
        }
    }
}

#[test]
fn drafts_and_both_prefix_caches_work_while_experts_stream() {
    let (folder, prefixes) = (checkpoint("qwen3_5_moe-other"), TempDir::new().unwrap());
    let whole = Loader::new(&folder)
        .precision(Precision::F32)
        .draft_model(fixtures().join("drafters/mtp-moe-4bit"));
    let whole = whole.prefix_cache_dir(prefixes.path());
    let limit = whole.inspect().unwrap().weight_bytes + 50_000;
    let mut drafting = options(None, 12);
    drafting.num_draft_tokens = Some(3);
    let want = complete(&whole.load().unwrap(), tokens(90), &drafting);

    let model = whole.memory_limit(limit).load().unwrap();
    let [from_disk, from_memory] = [(); 2].map(|()| complete(&model, tokens(90), &drafting));
    for got in [from_disk, from_memory] {
        assert!(got.token_ids == want.token_ids && got.expert_misses > Some(0));
        assert!(got.cached_tokens > 60 && got.draft_tokens > 0, "{got:?}");
    }
}

#[test]
fn experts_give_way_to_a_long_prompt_and_to_a_long_answer_and_then_come_back() {
    let copy = large_mixture();
    let loader = Loader::new(copy.path()).precision(Precision::F32);
    let loader = loader.context_length(NonZeroUsize::new(10_000).unwrap());
    // One expert of each layer stays on the disk, which leaves room for about 6,000 tokens.
    let limit = loader.inspect().unwrap().weight_bytes;
    let models = [loader.clone().memory_limit(limit), loader].map(|loader| loader.load().unwrap());
    let cached_tokens = |prompt, answer| {
        let [got, want] =
            models.each_ref().map(|model| complete(model, tokens(prompt), &options(None, answer)));
        assert!(got.token_ids == want.token_ids && got.token_ids.len() == answer);
        got.cached_tokens
    };
    assert_eq!(
        [cached_tokens(6000, 600), cached_tokens(9000, 2), cached_tokens(9000, 2)],
        [0, 6000, 8999]
    );
    for _ in 0..20 {
        cached_tokens(1, 3);
    }
    assert!(cached_tokens(9000, 2) < 8999);
}

#[test]
fn the_least_memory_is_exactly_what_a_model_is_refused_below() {
    for name in ["qwen3_moe", "gemma4-moe-mlx4", "llava", "qwen2"] {
        let loader = Loader::new(checkpoint(name));
        let least = loader.inspect().unwrap().least_memory_bytes;
        assert!(loader.clone().memory_limit(least).load().is_ok(), "{name}");
        let refusal = loader.memory_limit(least - 1).load().err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory, "{name}");
    }
}

#[test]
fn a_file_that_changes_in_use_is_named_and_gives_no_wrong_token() {
    let shrink = |file: &File| file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    let overwrite = |file: &File| file.write_all_at(&[7; 50_000], 20_000).unwrap();
    let disguise = |file: &File| {
        let modified = file.metadata().unwrap().modified().unwrap();
        overwrite(file);
        file.set_modified(modified).unwrap();
    };
    for name in ["granitemoe", "qwen3_next", "llama"] {
        for change in [&shrink as &dyn Fn(&File), &overwrite, &disguise] {
            let copy = copy_of(name);
            let path = copy.path().join("model.safetensors");
            let model = holding(&loader(copy.path()), 0).load().unwrap();
            complete(&model, tokens(3), &options(None, 2));
            change(&File::options().write(true).open(&path).unwrap());
            let batch = [20, 30].map(|length| BatchRequest::new(tokens(length), options(None, 4)));
            for outcome in model.generate_batch(batch) {
                let message = outcome.unwrap_err().to_string();
                assert!(message.contains(&format!("{} has changed", path.display())), "{message}");
            }
        }
    }
}

#[test]
fn a_file_that_is_deleted_or_replaced_in_use_is_still_read_as_it_was() {
    let copy = copy_of("mixtral");
    let model = holding(&loader(copy.path()), 0).load().unwrap();
    let want = answers(&loader(copy.path()).load().unwrap());
    let path = copy.path().join("model.safetensors");
    fs::remove_file(&path).unwrap();
    fs::copy(checkpoint("mixtral-other/model.safetensors"), path).unwrap();
    assert!(
        answers(&model)
            .iter()
            .map(|got| &got.token_ids)
            .eq(want.iter().map(|want| &want.token_ids))
    );
}
