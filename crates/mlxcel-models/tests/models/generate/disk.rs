//! The prefix cache on disk. Each `Run` stands for a process, and dropping it for a clean exit.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mlxcel_core::generate::{DraftSource, Limits, Options, Request, SchedulerConfig};
use mlxcel_core::{
    Config, DiskCache, DiskKey, DiskKeys, KernelChoice, LanguageModel, Precision, Weights,
};
use tempfile::TempDir;

use crate::support::run::{ROOMY, Run, with_disk};
use crate::support::*;

const KEYS: DiskKeys = DiskKeys {
    model: DiskKey { name: [1; 32], weights: None },
    draft: Some(DiskKey { name: [2; 32], weights: Some([3; 32]) }),
};

fn start_within<'a>(model: &'a dyn LanguageModel, folder: &Path, bytes: u64) -> Run<'a> {
    Run::with(model, with_disk(DiskCache::open(folder, bytes, KEYS).unwrap(), ROOMY))
}

fn start_with_draft<'a>(
    model: &'a dyn LanguageModel,
    draft: Rc<dyn LanguageModel>,
    folder: &Path,
) -> Run<'a> {
    let config = with_disk(DiskCache::open(folder, u64::MAX, KEYS).unwrap(), ROOMY);
    Run::with(model, SchedulerConfig { draft_model: Some(draft), ..config })
}

fn start<'a>(model: &'a dyn LanguageModel, folder: &Path) -> Run<'a> {
    start_within(model, folder, u64::MAX)
}

fn scored(max_tokens: usize) -> Options {
    let mut options = up_to(max_tokens);
    options.logprobs = true;
    options
}

/// Checks the answer against one from no cache at all, and returns the tokens that it reused.
#[track_caller]
fn reused(mut run: Run, model: &dyn LanguageModel, tokens: &[u32], case: &str) -> usize {
    let request = || Request::new(tokens, &scored(4));
    let mut fresh = Run::new(model, ROOMY);
    let want = fresh.answer(request());
    let got = run.answer(request());
    assert_eq!((&got.tokens, got.logprobs.len()), (&want.tokens, 4), "{case}");
    let is_close = got.logprobs.iter().zip(&want.logprobs).all(|(a, b)| (a - b).abs() < 1e-3);
    assert!(is_close, "{case}: {:?} is not {:?}", got.logprobs, want.logprobs);
    got.reused
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

fn bytes_in(folder: &Path) -> u64 {
    files(folder).iter().map(|path| path.metadata().unwrap().len()).sum()
}

/// `prompt` repeats itself after 256 tokens, which would hide a block in the wrong place.
fn text(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|index| 54 + (seed + index * index * 31 + index * 17) % 251).collect()
}

#[test]
fn every_family_goes_on_from_the_disk_with_the_same_answers() {
    for_every_model(|case @ (name, _), model| {
        let folder = TempDir::new().unwrap();
        let case = format!("{case:?}");
        let after_restart =
            |tokens: &[u32]| reused(start(model, folder.path()), model, tokens, &case);
        let first = text(0, 40);
        let next_turn = [&first[..], &generate(model, &first, &up_to(4)), &[9; 5]].concat();
        let fork = |token: u32| [&first[..34], &[token; 5]].concat();
        let got =
            [&first, &first, &next_turn, &fork(7), &fork(8)].map(|tokens| after_restart(tokens));
        // Recurrent state learns where prompts fork from the first that does.
        let first_fork = if is_recurrent(name) { 0 } else { 34 };
        assert_eq!(got, [0, 39, 43, first_fork, 34], "{case}");
    });
}

#[test]
fn another_question_after_a_long_text_starts_near_its_end() {
    for (name, expected) in [
        ("llama", 600),
        ("deepseek_v3", 600),
        ("gemma3_text", 600),
        ("llama4_text", 600),
        ("jamba", 480),
    ] {
        let model = load(&fixture(name), KernelChoice::Auto);
        let folder = TempDir::new().unwrap();
        let ask = |token: u32| {
            let tokens = [text(0, 600), vec![token; 41]].concat();
            reused(start(model.as_ref(), folder.path()), model.as_ref(), &tokens, name)
        };
        assert_eq!([7, 8, 9].map(ask), [0, expected, 600], "{name}");
    }
}

#[test]
fn quantised_and_half_precision_state_is_restored() {
    let forms = [(Precision::F32, Some(4)), (Precision::Bf16, Some(8)), (Precision::F16, None)];
    for name in ["llama", "gemma2", "deepseek_v3", "qwen3_5_text"] {
        for (kernels, (precision, bits)) in
            BOTH_KERNELS.into_iter().flat_map(|kernels| forms.map(|form| (kernels, form)))
        {
            let config = Config::read(fixture(name).join("config.json")).unwrap();
            let weights = Weights::open(fixture(name), &config, precision, kernels).unwrap();
            let model = mlxcel_models::load(&config, &weights.with_cache_bits(bits)).unwrap();
            let folder = TempDir::new().unwrap();
            let answer = |run: &mut Run| {
                let output = run.answer(Request::new(&text(0, 40), &scored(4)));
                (output.reused, output.tokens.clone(), output.logprobs.clone())
            };
            // Rounding depends on where a prompt is cut, so this is held against the cache in memory.
            let mut first = start(model.as_ref(), folder.path());
            answer(&mut first);
            let from_memory = answer(&mut first);
            drop(first);
            let from_disk = answer(&mut start(model.as_ref(), folder.path()));
            assert_eq!(
                (from_disk.0, &from_disk),
                (39, &from_memory),
                "{name} {kernels:?} {bits:?}"
            );
        }
    }
}

#[test]
fn sequences_that_end_in_a_slab_are_stored_while_the_others_go_on() {
    for name in ["llama", "gemma3_text", "jamba", "deepseek_v3"] {
        let model = load(&fixture(name), KernelChoice::Mlx);
        let model = model.as_ref();
        let folder = TempDir::new().unwrap();
        let mut conversations = [1, 2, 3].map(|seed| text(seed, 20 + seed));
        for turn in 0..2 {
            let mut run = start(model, folder.path());
            let lengths = [3, 90, 9];
            let ids = [0, 1, 2].map(|at| run.submit(&conversations[at], &up_to(lengths[at])));
            for (at, tokens) in conversations.iter_mut().enumerate() {
                let output = run.finish(ids[at]);
                assert_eq!(output.tokens, generate(model, tokens, &up_to(lengths[at])), "{name}");
                assert_eq!(output.reused, turn * (tokens.len() - 1), "{name}");
                tokens.extend(&output.tokens);
            }
        }
    }
}

#[test]
fn a_draft_is_restored_with_its_model() {
    for name in ["llama", "mistral", "jamba"] {
        for kernels in BOTH_KERNELS {
            let model = load(&fixture(name), kernels);
            let draft = Rc::new(Counted(load(&fixture(name), kernels), Cell::new(0)));
            let folder = TempDir::new().unwrap();
            let mut tokens = text(0, 100);
            for turn in 0..2 {
                draft.1.set(0);
                let mut run = start_with_draft(model.as_ref(), draft.clone(), folder.path());
                let output = run
                    .answer(Request::new(&tokens, &drafting(DraftSource::Network, 2, &up_to(7))));
                assert_eq!(output.tokens, generate(model.as_ref(), &tokens, &up_to(7)), "{name}");
                assert_eq!(output.reused, turn * 106, "{name}");
                // The draft is the model itself, so a rejected token shows a wrong state.
                assert_eq!([output.drafted, output.accepted], [4, 4], "{name}");
                assert_eq!(draft.1.get() < 20, turn == 1, "{name}");
                tokens.extend(&output.tokens);
            }
        }
    }
}

#[test]
fn recurrent_state_that_ended_within_a_draft_is_restored() {
    let model = load(&fixture("jamba"), KernelChoice::Auto);
    let draft: Rc<dyn LanguageModel> = load(&fixture("jamba"), KernelChoice::Auto).into();
    let answer = generate(model.as_ref(), &text(0, 40), &up_to(3));
    let mut options = up_to(20);
    options.stop_tokens = vec![answer[2]];
    let folder = TempDir::new().unwrap();
    let request = Request::new(&text(0, 40), &drafting(DraftSource::Network, 4, &options));
    assert_eq!(
        start_with_draft(model.as_ref(), draft, folder.path()).answer(request).tokens,
        answer
    );
    let tokens = [text(0, 40), answer, vec![9; 3]].concat();
    assert_eq!(reused(start(model.as_ref(), folder.path()), model.as_ref(), &tokens, "jamba"), 42);
}

#[test]
fn no_entry_serves_another_key_adapter_or_rope_table() {
    let model = load(&fixture("phi3"), KernelChoice::Auto);
    let model = model.as_ref();
    let folder = TempDir::new().unwrap();
    let ask = |key: u8, adapter: Option<u8>, length: u32| {
        let keys = DiskKeys { model: [key; 32].into(), draft: None };
        let mut run = Run::with(
            model,
            with_disk(DiskCache::open(folder.path(), u64::MAX, keys).unwrap(), ROOMY),
        );
        let adapter = adapter.map(|digest| [digest; 32]);
        run.answer(Request { adapter, ..Request::new(&text(0, length), &up_to(1)) }).reused
    };
    // The short table ends at 32 tokens.
    let cases = [(1, None, 25), (2, None, 25), (1, Some(1), 25), (1, Some(2), 25), (1, None, 40)];
    for turn in 0..2 {
        for (key, adapter, length) in cases {
            assert_eq!(ask(key, adapter, length), turn * (length as usize - 1));
        }
    }
}

#[test]
fn a_damaged_or_missing_file_is_not_used_and_is_written_again() {
    type Damage = fn(&Path, Vec<u8>);
    let damages: [Damage; 5] = [
        |path, _| fs::remove_file(path).unwrap(),
        |path, bytes| fs::write(path, &bytes[..bytes.len() / 2]).unwrap(),
        |path, _| fs::write(path, "").unwrap(),
        |path, mut bytes| {
            let middle = bytes.len() / 2;
            bytes[middle] ^= 0x40;
            fs::write(path, bytes).unwrap();
        },
        |path, mut bytes| {
            bytes[8] += 1;
            fs::write(path, bytes).unwrap();
        },
    ];
    // What comes before a bad file is still of use: whole blocks, or an earlier checkpoint.
    for (name, expected) in [("llama", [0, 256, 512]), ("lfm2", [0, 450, 599])] {
        let model = load(&fixture(name), KernelChoice::Auto);
        let model = model.as_ref();
        let folder = TempDir::new().unwrap();
        let ask = || reused(start(model, folder.path()), model, &text(0, 600), name);
        assert_eq!(ask(), 0);
        let paths = files(folder.path());
        let originals = Vec::from_iter(paths.iter().map(|path| (path, fs::read(path).unwrap())));
        for damage in damages {
            let ask_after = |is_spoilt: &dyn Fn(&Path) -> bool| {
                files(folder.path()).iter().for_each(|path| fs::remove_file(path).unwrap());
                for (path, bytes) in &originals {
                    fs::write(path, bytes).unwrap();
                    if is_spoilt(path) {
                        damage(path, bytes.clone());
                    }
                }
                let reused = ask();
                assert_eq!(ask(), 599, "{name}");
                reused
            };
            let outcomes = paths.iter().map(|spoilt| ask_after(&|path| path == spoilt));
            assert_eq!(BTreeSet::from_iter(outcomes), expected.into(), "{name}");
            assert_eq!(ask_after(&|_| true), 0, "{name}");
        }
    }
}

#[test]
fn ten_turns_leave_little_more_than_the_last_alone() {
    let wide = edited("mistral", |config| config["sliding_window"] = 1000.into());
    for source in
        [fixture("llama"), fixture("gemma3_text"), fixture("qwen3_5_text"), wide.path().into()]
    {
        let model = load(&source, KernelChoice::Auto);
        let answer = |folder: &TempDir, turn: u32| {
            // As a template does that drops an answer's reasoning.
            let tokens = [text(0, 80 * turn), vec![1, 2, 3]].concat();
            let request = Request { generation_prompt_len: 3, ..Request::new(&tokens, &up_to(9)) };
            start(model.as_ref(), folder.path()).answer(request).reused
        };
        let [all, last] = [(); 2].map(|()| TempDir::new().unwrap());
        for turn in 1..=10 {
            assert_eq!(answer(&all, turn), 80 * (turn as usize - 1), "{source:?}");
        }
        answer(&last, 10);
        let [all, last] = [all, last].map(|folder| bytes_in(folder.path()));
        assert!(2 * all <= 3 * last, "{source:?}: {all} bytes against {last}");
    }
}

#[test]
fn the_limit_holds_and_the_prefix_that_was_used_last_stays() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let model = model.as_ref();
    let folder = TempDir::new().unwrap();
    let limit = model.layout().cache_bytes(250);
    let ask = |seed: u32, length: u32| {
        let run = start_within(model, folder.path(), limit);
        let reused = reused(run, model, &text(seed, length), "llama");
        assert!(bytes_in(folder.path()) <= limit);
        reused
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(|seed| ask(seed, 100)), [0, 0, 99, 0, 99, 0]);
    // Of a sequence that is too long, the start is kept.
    assert_eq!(ask(4, 600), 0);
    assert!((240..250).contains(&ask(4, 600)));
    drop(start_within(model, folder.path(), 1000));
    assert!(bytes_in(folder.path()) <= 1000);
}

#[test]
fn recurrent_state_keeps_the_checkpoint_that_fits_the_limit() {
    let model = load(&fixture("qwen3_5_text"), KernelChoice::Auto);
    let model = model.as_ref();
    let folder = TempDir::new().unwrap();
    let limit = model.layout().cache_bytes(240);
    let ask = |tokens: &[u32]| {
        reused(start_within(model, folder.path(), limit), model, tokens, "qwen3_5_text")
    };
    assert_eq!([ask(&text(0, 200)), ask(&text(0, 200))], [0, 199]);
    assert!(bytes_in(folder.path()) <= limit);
}

#[test]
fn the_disk_serves_the_next_turn_where_memory_keeps_nothing() {
    let model = load(&fixture("jamba"), KernelChoice::Auto);
    let folder = TempDir::new().unwrap();
    let mut run = Run::with(
        model.as_ref(),
        with_disk(
            DiskCache::open(folder.path(), u64::MAX, KEYS).unwrap(),
            Limits { prefix_cache_bytes: 0, ..ROOMY },
        ),
    );
    let reused =
        [50, 100, 150].map(|len| run.answer(Request::new(&text(0, len), &up_to(1))).reused);
    assert_eq!(reused, [0, 50, 100]);
}

#[test]
fn requests_that_wait_for_the_disk_can_be_cancelled_or_evicted() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let model = model.as_ref();
    let folder = TempDir::new().unwrap();
    let prompts = Vec::from_iter((0..12).map(|at| [text(at % 3, 150), vec![at; 20]].concat()));
    let cache_bytes = model.layout().cache_bytes(1000);
    for turn in 0..2 {
        let mut run = Run::with(
            model,
            with_disk(
                DiskCache::open(folder.path(), u64::MAX, KEYS).unwrap(),
                Limits { cache_bytes, ..ROOMY },
            ),
        );
        let ids = Vec::from_iter(prompts.iter().map(|tokens| run.submit(tokens, &up_to(400))));
        run.step();
        run.scheduler.cancel(ids[0]);
        for (tokens, &id) in prompts.iter().zip(&ids).skip(1) {
            let output = run.finish(id);
            assert_eq!(output.tokens, generate(model, tokens, &up_to(400)));
            assert!(turn == 0 || output.reused >= 150);
        }
    }
}
