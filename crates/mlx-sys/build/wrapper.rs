//! Compiles mlx-c, whose source ships inside the published mlx-sys crate.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use crate::{Result, run};

const SCRATCH_MANIFEST: &str = r#"
[package]
name = "mlx-c-source"
version = "0.0.0"
edition = "2021"

[lib]
path = "lib.rs"

[dependencies]
mlx-sys = "=0.7.0"

[workspace]
"#;

pub fn check_compiler() -> Result<()> {
    let works = cc::Build::new()
        .cpp(true)
        .cargo_warnings(false)
        .try_get_compiler()
        .is_ok_and(|compiler| run(compiler.to_command().arg("--version")).is_ok());
    if !works {
        return Err("a C++ compiler is needed to build the MLX wrapper, and none was found.\n\
             Run `xcode-select --install` on a Mac, install g++ on Linux, or set CXX."
            .into());
    }
    Ok(())
}

/// Has cargo download the published crate, and returns the wrapper's folder inside it.
pub fn locate() -> Result<PathBuf> {
    let scratch = PathBuf::from(env::var("OUT_DIR")?).join("mlx-c-source");
    fs::create_dir_all(&scratch)?;
    fs::write(scratch.join("Cargo.toml"), SCRATCH_MANIFEST)?;
    fs::write(scratch.join("lib.rs"), "")?;
    let (cargo, host) = (env::var("CARGO")?, env::var("HOST")?);
    let metadata = |flags: &[&str]| {
        run(Command::new(&cargo)
            .args(["metadata", "--format-version=1", "--filter-platform", &host])
            .args(flags)
            .current_dir(&scratch))
    };
    let metadata = metadata(&["--offline"])
        .or_else(|_| metadata(&[]))
        .map_err(|error| format!("cargo could not download the MLX wrapper's source:\n{error}"))?;
    let metadata: Value = serde_json::from_slice(&metadata)?;
    let manifest = metadata["packages"]
        .as_array()
        .and_then(|packages| packages.iter().find(|package| package["name"] == "mlx-sys"))
        .and_then(|package| package["manifest_path"].as_str())
        .ok_or("cargo did not report where mlx-sys is")?;
    Ok(Path::new(manifest).with_file_name("src/mlx-c"))
}

pub fn compile(source: &Path, mlx_include: &Path) -> Result<()> {
    let mut files: Vec<PathBuf> = fs::read_dir(source.join("mlx/c"))?
        .filter_map(|entry| Some(entry.ok()?.path()))
        .filter(|path| path.extension().is_some_and(|extension| extension == "cpp"))
        .collect();
    files.sort();
    // As one unit, MLX's headers are parsed once instead of once a file.
    let includes: String =
        files.iter().map(|file| format!("#include \"{}\"\n", file.display())).collect();
    let unit = PathBuf::from(env::var("OUT_DIR")?).join("mlx-c.cpp");
    fs::write(
        &unit,
        [include_str!("prelude.h"), include_str!("extensions.cpp"), &includes].concat(),
    )?;
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .debug(false)
        .warnings(false)
        // The layout of MLX's classes depends on this, and Apple's build has it.
        .define("NDEBUG", None)
        .include(source)
        .include(mlx_include)
        .file(unit)
        .try_compile("mlxc")
        .map_err(|error| {
            format!("the MLX wrapper needs a C++20 compiler, and did not compile:\n{error}")
        })?;
    Ok(())
}
