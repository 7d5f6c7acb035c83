//! The engine's threads, and what it sets for the whole process. These need a process of their own.

use std::path::Path;

use mlxcel::family::mlx_rs::memory;
use mlxcel::{Loader, Precision};
use mlxcel_core::backend::device;

fn llama() -> Loader {
    Loader::new(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints/llama"),
    )
}

#[test]
#[cfg(target_os = "linux")]
fn models_that_are_loaded_and_dropped_leave_no_threads_behind() {
    let ask = |model: &mlxcel::Model| {
        let mut options = mlxcel::GenerateOptions::default();
        options.max_tokens = Some(2);
        model.generate(mlxcel::Prompt::Tokens(vec![60, 61]), &options)
    };
    const LOADS: usize = 40;
    let count_threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    // From a new thread each time, as `spawn_blocking` may.
    let use_once =
        || std::thread::spawn(move || ask(&llama().load()?)?.finish()).join().unwrap().unwrap();
    use_once();
    let before = count_threads();
    for _ in 0..LOADS {
        use_once();
    }
    // The tests beside this one start a few.
    let after = count_threads();
    assert!(after < before + LOADS / 2, "{before} threads became {after}");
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
