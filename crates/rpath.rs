//! The build script of every crate that links MLX.
//!
//! Link arguments do not pass from a dependency to its dependents, so each crate tells its own
//! binaries and tests where the library is.

fn main() {
    println!("cargo::rerun-if-env-changed=DEP_MLX_LIB");
    // A crate that needs no MLX still links it in a build of the whole workspace, where cargo turns
    // on the feature `mlx` of mlxcel-base for every crate. That crate passes the folder on.
    let folder = std::env::var("DEP_MLX_LIB").or_else(|_| std::env::var("DEP_MLXCEL_BASE_LIB"));
    if let Ok(folder) = folder {
        println!("cargo::metadata=lib={folder}");
        // A packed archive brings its own copy, which comes first.
        let is_mac = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos");
        let binary_folder = if is_mac { "@executable_path" } else { "$ORIGIN" };
        println!("cargo::rustc-link-arg=-Wl,-rpath,{binary_folder}/../lib/mlxcel/mlx/lib");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
    if let Ok(build) = std::env::var("DEP_MLX_BUILD") {
        println!("cargo::rustc-env=MLXCEL_MLX_BUILD={build}");
    }
}
