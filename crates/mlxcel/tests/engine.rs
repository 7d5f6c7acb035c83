//! The engine's threads, and what it sets for the whole process. These need a process of their own.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use mlxcel::family::mlx_rs::{Array, memory};
use mlxcel::family::{LanguageModel, Layout, Llama3Model, Step};
use mlxcel::serving::LoadedModel;
use mlxcel::{Answer, ErrorKind, GenerateOptions, Loader, Model, Precision, Prompt, Result};
use mlxcel_core::backend::device;

fn llama() -> Loader {
    Loader::new(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints/llama"),
    )
}

fn ask(model: &Model) -> Result<Answer> {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(2);
    model.generate(Prompt::Tokens(vec![60, 61]), &options)
}

#[test]
#[cfg(target_os = "linux")]
fn models_that_are_loaded_and_dropped_leave_no_threads_behind() {
    const LOADS: usize = 40;
    let count_threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    // From a new thread each time, as `spawn_blocking` may.
    let use_once = || thread::spawn(|| ask(&llama().load()?)?.finish()).join().unwrap().unwrap();
    use_once();
    let before = count_threads();
    for _ in 0..LOADS {
        use_once();
    }
    // The tests beside this one start a few.
    let after = count_threads();
    assert!(after < before + LOADS / 2, "{before} threads became {after}");
}

/// A model that, once armed, lets the test act and then panics outside any request's own work.
struct Fragile {
    inner: Llama3Model,
    is_armed: Arc<AtomicBool>,
    meeting: Arc<Barrier>,
}

impl LanguageModel for Fragile {
    fn layout(&self) -> &Layout {
        if self.is_armed.swap(false, SeqCst) {
            self.meeting.wait();
            self.meeting.wait();
            panic!("broken on purpose");
        }
        self.inner.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.inner.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.inner.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.inner.head(hidden)
    }
}

#[test]
fn requests_that_are_queued_when_the_engine_panics_get_an_error() {
    let is_armed = Arc::new(AtomicBool::new(false));
    let meeting = Arc::new(Barrier::new(2));
    let loader = llama().family("llama", {
        let is_armed = is_armed.clone();
        let meeting = meeting.clone();
        move |config, weights| {
            let inner = Llama3Model::load(config, weights)?;
            Ok(Box::new(Fragile { inner, is_armed: is_armed.clone(), meeting: meeting.clone() }))
        }
    });
    let model = loader.load().unwrap();
    is_armed.store(true, SeqCst);
    let first = ask(&model).unwrap();
    meeting.wait();
    let queued = ask(&model).unwrap();
    meeting.wait();

    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || _ = sender.send(queued.finish()));
    let outcome = outcome.recv_timeout(Duration::from_secs(60)).expect("the request hangs");
    assert!(outcome.unwrap_err().to_string().contains("broken on purpose"));
    assert_eq!(first.finish().unwrap_err().kind(), ErrorKind::Backend);
    assert!(ask(&model).is_err() && LoadedModel::Language(model.clone()).status().is_none());
    drop(model);
    ask(&llama().load().unwrap()).unwrap().finish().unwrap();
}

#[test]
fn a_family_that_panics_while_it_loads_gives_an_error() {
    let error = llama().family("llama", |_, _| panic!("no such layer")).load().err().unwrap();
    assert!(error.to_string().contains("no such layer"), "{error}");
}

#[test]
fn only_a_model_in_f32_switches_tf32_off() {
    llama().load().unwrap();
    assert!(device::allows_tf32());
    llama().precision(Precision::F32).load().unwrap();
    assert!(!device::allows_tf32());
}

#[test]
fn mlx_keeps_few_spare_buffers_while_any_model_has_a_memory_limit() {
    // MLX tells its limit only in exchange for a new one.
    let spare_bytes = || {
        let limit = memory::set_cache_limit(0).unwrap();
        memory::set_cache_limit(limit).unwrap();
        limit
    };
    let limited = llama().memory_limit(50_000_000).no_wire().load().unwrap();
    let _unlimited = llama().load().unwrap();
    assert!(spare_bytes() < 50_000_000);
    drop(limited);
    assert!(spare_bytes() > 50_000_000);
}
