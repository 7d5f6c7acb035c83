//! The engine's threads, and what it sets for the whole process. These need a process of their own.

use std::path::Path;
use std::thread;

use mlxcel::{Answer, GenerateOptions, Loader, Model, Prompt, Result};

fn llama() -> Loader {
    Loader::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints/llama"))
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
