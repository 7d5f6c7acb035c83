//! Each vision family's values in bf16, against transformers' in f32.
//!
//! As for the text families, our error may be twice what transformers' own is in bf16.

use crate::support::*;

const ALLOWED_RATIO: f64 = 2.0;

/// Our error over transformers', at the upper quartile of the tokens that follow the image.
fn error_ratio(name: &str, image: &str, kernels: &str) -> f64 {
    let records = read_json(fixtures().join("bf16.json"));
    let expected = floats(&records[name]["logprobs"]);
    let reply = mlxcel("generate --dtype bf16 -n 0 --prompt-logprobs", checkpoint(name))
        .args(["-p", records["question"].as_str().unwrap(), "--image"])
        .arg(checkpoint(name).join(image))
        .env("MLXCEL_KERNELS", kernels)
        .json();
    let scores = floats(&reply["prompt_logprobs"]);
    let scores = &scores[scores.len() - expected.len()..];
    let mut errors: Vec<f64> =
        scores.iter().zip(&expected).map(|(got, want)| (got - want).abs()).collect();
    errors.sort_by(f64::total_cmp);
    errors[errors.len() * 3 / 4] / records[name]["rounding"].as_f64().unwrap()
}

#[test]
fn scores_after_an_image_are_within_one_bit() {
    for name in VISION_FAMILIES {
        for kernels in ["auto", "mlx"] {
            let ratio = error_ratio(name, "wide.png", kernels);
            assert!(ratio <= ALLOWED_RATIO, "{name} {kernels}: {ratio}");
        }
    }
}

#[test]
fn the_tolerance_notices_another_image() {
    for name in VISION_FAMILIES {
        let ratio = error_ratio(name, "tall.png", "auto");
        assert!(ratio > ALLOWED_RATIO, "{name}: {ratio}");
    }
}
