//! Compiles the one C++ class through which MLX calls the kernels.

use std::env;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src/primitive.cpp");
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
        .include(env::var("DEP_MLX_INCLUDE")?)
        .include(env::var("DEP_MLX_WRAPPER")?)
        .file("src/primitive.cpp")
        .try_compile("mlxcel_primitive")?;
    Ok(())
}
