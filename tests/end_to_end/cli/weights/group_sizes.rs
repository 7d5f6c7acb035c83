//! Quantising matrices that the group size does not divide, and the bits that a weight then takes.

use std::path::Path;

use mlxcel::family::mlx_rs::Array;
use tempfile::TempDir;

use crate::support::convert::convert;
use crate::support::*;

fn bits_in_file(model: &Path, parameters: f64) -> f64 {
    let tensors = Array::load_safetensors(model.join("model.safetensors")).unwrap();
    8.0 * tensors.values().map(Array::nbytes).sum::<usize>() as f64 / parameters
}

#[test]
fn a_matrix_takes_the_largest_group_that_divides_it() {
    let folder = TempDir::new().unwrap();
    for (name, module, group) in [
        ("llama", "mlp.down_proj", 128),
        ("llama", "mlp.up_proj", 64),
        ("granitemoe", "block_sparse_moe.switch_mlp.down_proj", 32),
    ] {
        let target = folder.path().join(module);
        convert("-q --q-group-size 128", &checkpoint(name), &target);
        let tensors = Array::load_safetensors(target.join("model.safetensors")).unwrap();
        let width = |part: &str| tensors[&format!("model.layers.0.{module}.{part}")].dim(-1);
        assert_eq!(8 * width("weight") / width("scales"), group, "{module}");
    }
}

#[test]
fn convert_and_inspect_give_the_bits_that_the_file_has() {
    for name in ["llama", "phi3", "granitemoe", "granite-other"] {
        let folder = TempDir::new().unwrap();
        let target = folder.path().join("model");
        let mut command = mlxcel("convert -q --q-group-size 128", checkpoint(name));
        let notes = command.arg("--mlx-path").arg(&target).output().unwrap().stderr;
        let inspection = mlxcel("inspect", &target).json();
        let bits = bits_in_file(&target, inspection["parameters"].as_f64().unwrap());
        assert!((inspection["bits_per_weight"].as_f64().unwrap() - bits).abs() < 1e-6, "{name}");
        let words = format!("{bits:.2} bits a weight");
        assert!(String::from_utf8(notes).unwrap().contains(&words), "{name}");
        assert!(mlxcel("inspect --dtype f32", &target).stdout_text().contains(&words), "{name}");
    }
}

#[test]
fn a_config_alone_tells_the_bits() {
    let folder = TempDir::new().unwrap();
    let target = folder.path().join("model");
    convert("-q --q-group-size 128", &checkpoint("llama"), &target);
    let bits = || mlxcel("inspect", &target).json()["bits_per_weight"].take();
    let with_weights = bits();
    std::fs::remove_file(target.join("model.safetensors")).unwrap();
    assert_eq!(bits(), with_weights);
}
