//! Every reference checkpoint gives the results that were recorded from transformers or mlx-lm.

use std::fs;

use crate::support::references::check_cases;
use crate::support::*;

fn check_all(kernels: &str) {
    for entry in fs::read_dir(checkpoint("")).unwrap() {
        let folder = entry.unwrap().path();
        check_cases(&folder, &folder, kernels);
    }
}

#[test]
fn with_the_default_kernels() {
    check_all("auto");
}

#[test]
fn with_mlx_operations() {
    check_all("mlx");
}

#[test]
fn with_mlx_operations_compiled_as_on_metal() {
    check_all("compiled");
}
