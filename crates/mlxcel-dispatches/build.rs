//! Compiles the counter, which takes the place of some of MLX's functions.

use std::env;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for file in ["counter.cpp", "cost.h", "fused.h"] {
        println!("cargo::rerun-if-changed=src/{file}");
    }
    if let Ok(folder) = env::var("DEP_MLX_LIB") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .warnings(false)
        // The layout of MLX's classes depends on this, and Apple's build has it.
        .define("NDEBUG", None)
        .include(env::var("DEP_MLX_INCLUDE")?)
        .file("src/counter.cpp")
        .try_compile("mlxcel_dispatches")?;
    Ok(())
}
