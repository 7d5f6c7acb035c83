//! Fetches Apple's MLX build and compiles the C wrapper against it.

mod library;
mod wheel;
mod wrapper;

use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() {
    if let Err(error) = build() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=build");
    wrapper::check_compiler()?;
    let prefix = library::locate()?;
    let (include, lib) = (prefix.join("include"), prefix.join("lib"));
    let source = wrapper::locate()?;
    wrapper::compile(&source, &include)?;

    println!("cargo::rustc-link-search=native={}", lib.display());
    println!("cargo::rustc-link-lib=dylib=mlx");
    println!("cargo::metadata=lib={}", lib.display());
    println!("cargo::metadata=include={}", include.display());
    println!("cargo::metadata=wrapper={}", source.display());
    Ok(())
}

/// Runs `command` and returns its output, or the end of what it complained about.
fn run(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output()?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<&str> = complaint.trim().lines().collect();
    Err(lines[lines.len().saturating_sub(6)..].join("\n").into())
}
