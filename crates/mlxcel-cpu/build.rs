//! Compiles the C++ through which MLX calls the kernels.

use std::env;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let sources =
        ["launch.cpp", "merge.cpp", "program.cpp"].map(|name| format!("src/graph/{name}"));
    for file in sources.iter().map(String::as_str).chain(["src/graph/program.h"]) {
        println!("cargo::rerun-if-changed={file}");
    }
    if let Ok(folder) = env::var("DEP_MLX_LIB") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
    if env::var("CARGO_CFG_TARGET_ARCH")? != "x86_64" {
        return Ok(());
    }
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(2)
        .warnings(false)
        // The layout of MLX's classes depends on this, and Apple's build has it.
        .define("NDEBUG", None)
        // `handles` reads an array as the shared pointer that it is.
        .flag("-fno-strict-aliasing")
        .include(env::var("DEP_MLX_INCLUDE")?)
        .include(env::var("DEP_MLX_WRAPPER")?)
        .files(sources)
        .try_compile("mlxcel_graph")?;
    Ok(())
}
