//! When tensors are loaded from the disk, and which never are.

use std::path::{Path, PathBuf};

use mlx_rs::Array;

use super::{Conversion, Weights};
use crate::backend::ffi::pending_operations;
use crate::{Config, KernelChoice, Precision};

fn fixture(name: &str) -> (PathBuf, Config) {
    let folder =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints").join(name);
    let config = Config::read(folder.join("config.json")).unwrap();
    (folder, config)
}

fn open(name: &str) -> Weights {
    let (folder, config) = fixture(name);
    Weights::open(folder, &config, Precision::F32, KernelChoice::Mlx).unwrap()
}

fn waits_for_the_disk(array: &Array) -> bool {
    pending_operations(&[array]).contains(&"Load".into())
}

#[test]
fn reading_is_a_step_of_its_own_before_any_cast() {
    let weights = open("llama");
    let widened = weights.at("lm_head").matrix(&[320, 64]).unwrap().values;
    assert_eq!(pending_operations(&[&widened]), ["Load", "AsType"]);
    weights.evaluate([]).unwrap();
    assert_eq!(pending_operations(&[&widened]), ["AsType"]);
}

#[test]
fn verifying_reads_nothing() {
    let (folder, config) = fixture("llama");
    let weights = Weights::to_verify(&folder, &config, Precision::F32, KernelChoice::Mlx).unwrap();
    let norm = weights.tensor("model.norm.weight", &[64]).unwrap();
    weights.evaluate([]).unwrap();
    assert!(waits_for_the_disk(&norm));
}

#[test]
fn a_conversion_reads_each_tensor_before_it_computes_with_it() {
    let quantize = Conversion { quantize: true, group_size: Some(32), ..Conversion::default() };
    let dequantize = Conversion { dequantize: true, ..Conversion::default() };
    let retype = Conversion { precision: Precision::F16, ..Conversion::default() };
    for (name, conversion) in [
        ("mixtral", &quantize),
        ("llama4_text", &quantize),
        ("gpt_oss-original", &quantize),
        ("gpt_oss-original", &dequantize),
        ("qwen3_next", &quantize),
        ("../fp8/stacked", &quantize),
        ("llama-mlx4", &dequantize),
        ("llama-mlxfp", &dequantize),
        ("llama", &retype),
    ] {
        let (folder, config) = fixture(name);
        let plan = conversion.plan(&folder, &config).unwrap().finish().unwrap().0;
        assert!(plan.iter().all(|(_, tensor)| waits_for_the_disk(&tensor.array)), "{name}");
        for (tensor_name, tensor) in plan {
            assert!(!waits_for_the_disk(&tensor.load_sources().unwrap()), "{name} {tensor_name}");
        }
    }
}

#[test]
fn a_tensor_is_unused_until_it_is_taken_or_skipped() {
    let weights = open("llama-mlx4");
    let unused = |module: &str| -> Vec<String> {
        let names = weights.unused_tensors();
        names.iter().filter_map(|name| Some(name.strip_prefix(module)?.to_owned())).collect()
    };
    for module in ["lm_head", "model.embed_tokens"] {
        assert_eq!(unused(module), [".biases", ".scales", ".weight"]);
    }
    weights.at("lm_head").matrix(&[320, 64]).unwrap();
    weights.usually_dense().skipped().at("model.embed_tokens").matrix(&[320, 64]).unwrap();
    assert!(unused("lm_head").is_empty() && unused("model.embed_tokens").is_empty());
    assert_eq!(unused("model.norm"), [".weight"]);
}
