//! From `model_type` to a family.

use std::path::Path;

use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::ImageProcessor;
use serde_json::json;

use super::config::TokenNames;
use super::{
    fast_vlm, gemma3, gemma4, glm_ocr, idefics3, inkling2, kimi_k25, lfm2_vl, lfm3_vl, llama4,
    llava, llava_next, mistral3, muse_glimmer, qwen2_vl, qwen3_vl,
};
use crate::encoder::Encoder;

pub(crate) struct Family {
    /// Fills in a config's defaults, so that it has a `text_config` and a `vision_config`.
    defaults: fn(&Config) -> Result<Config>,
    /// Builds the image processor from the model's config and the preprocessor's.
    pub processor: fn(&Config, &Config, TokenNames) -> Result<ImageProcessor>,
    pub encoder: fn(&Config, &Weights) -> Result<Box<dyn Encoder>>,
    /// Whether `do_resize` means anything. In transformers, LFM2-VL resizes and Inkling 2 does not,
    /// whatever it says.
    heeds_do_resize: bool,
}

macro_rules! family {
    ($module:ident) => {
        Family {
            defaults: $module::defaults,
            processor: $module::processor,
            encoder: $module::encoder,
            heeds_do_resize: true,
        }
    };
}

const LFM2_VL: Family = Family { heeds_do_resize: false, ..family!(lfm2_vl) };

const FAMILIES: &[(&str, Family)] = &[
    ("fast_vlm", family!(fast_vlm)),
    ("gemma3", family!(gemma3)),
    ("gemma4", family!(gemma4)),
    ("gemma4_unified", family!(gemma4)),
    ("glm5_next", family!(glm_ocr)),
    ("glm_ocr", family!(glm_ocr)),
    ("idefics3", family!(idefics3)),
    ("inkling2_loop", Family { heeds_do_resize: false, ..family!(inkling2) }),
    ("kimi_k25", family!(kimi_k25)),
    ("lfm2-vl", LFM2_VL),
    ("lfm2_vl", LFM2_VL),
    ("lfm3_vl", family!(lfm3_vl)),
    ("llama4", family!(llama4)),
    ("llava", family!(llava)),
    ("llava_next", family!(llava_next)),
    ("llava_qwen2", family!(fast_vlm)),
    ("mistral3", family!(mistral3)),
    ("muse_glimmer", family!(muse_glimmer)),
    ("prism_hadamard_qwen35", Family { defaults: qwen3_vl::pack_defaults, ..family!(qwen3_vl) }),
    ("qwen2_5_vl", family!(qwen2_vl)),
    ("qwen2_vl", family!(qwen2_vl)),
    ("qwen3_5", family!(qwen3_vl)),
    ("qwen3_5_moe", family!(qwen3_vl)),
    ("qwen3_vl", family!(qwen3_vl)),
    ("qwen3_vl_moe", family!(qwen3_vl)),
    ("qwen4", family!(qwen3_vl)),
    ("qwen4_exp", family!(qwen3_vl)),
    ("qwen4_moe", family!(qwen3_vl)),
    ("smolvlm", family!(idefics3)),
];

fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|(name, _)| *name == model_type).map(|(_, family)| family)
}

pub(crate) fn of(config: &Config) -> Result<&'static Family> {
    find(&config.model_type()?).ok_or_else(|| config.unsupported("model_type"))
}

/// Whether `config` is that of a text-only conversion. mlx-lm converts most families as text
/// models, and leaves out `vision_config`.
pub(crate) fn has_lost_tower(config: &Config) -> bool {
    /// Families whose published configs may have no `vision_config`, though they have a tower.
    const IMPLYING_A_TOWER: [&str; 6] =
        ["fast_vlm", "idefics3", "llava", "llava_next", "llava_qwen2", "smolvlm"];
    let model_type = config.model_type().unwrap_or_default();
    let is_text_pack = config.raw("tensor_namespace").is_some_and(|name| name == "mlx-lm-text");
    is_text_pack
        || !IMPLYING_A_TOWER.contains(&model_type.as_str()) && config.raw("vision_config").is_none()
}

/// Every `model_type` of a vision family.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|(name, _)| *name)
}

impl Family {
    pub fn complete(&self, config: &Config) -> Result<Config> {
        (self.defaults)(&config.clone().with_alias("image_token_id", "image_token_index"))
    }
}

/// The image processor of the model in `folder`, or `None` if the model takes only text, as
/// does one with neither a preprocessor's config nor an image token in its tokenizer.
/// `token_name` gives the text of a token id.
pub fn image_processor(
    folder: &Path,
    config: &Config,
    token_name: &dyn Fn(u32) -> Option<String>,
) -> Result<Option<ImageProcessor>> {
    let family = config.optional::<String>("model_type")?.and_then(|name| find(&name));
    let Some(family) = family.filter(|_| !has_lost_tower(config)) else {
        return Ok(None);
    };
    let outer = Config::read_if_present(&folder.join("processor_config.json"))?;
    let preprocessor = match outer.maybe("image_processor", Config::section)? {
        Some(nested) => nested,
        None => Config::read_if_present(&folder.join("preprocessor_config.json"))?,
    };
    let config = family.complete(config)?;
    let lacks_token = config.get("image_token_id").is_ok_and(|id| token_name(id).is_none());
    let is_for_text_alone = lacks_token && preprocessor.fields().is_empty();
    if family.heeds_do_resize {
        preprocessor.only("do_resize", true)?;
    }
    let preprocessor = preprocessor.with_defaults(
        json!({"do_rescale": true, "rescale_factor": 1.0 / 255.0, "do_normalize": true}),
    );
    match (family.processor)(&config, &preprocessor, token_name) {
        // FastVLM does without the token, so the family is asked first.
        Err(_) if is_for_text_alone => Ok(None),
        processor => processor.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_with_no_sign_of_images_reads_text_alone() {
        let checkpoints =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints");
        let [bare, whole] = ["kimi_k2", "kimi_k25"].map(|name| checkpoints.join(name));
        let config = Config::read(whole.join("config.json")).unwrap();
        assert!(image_processor(&bare, &config, &|_| None).unwrap().is_none());
        assert!(image_processor(&bare, &config, &|_| Some("<image>".into())).unwrap().is_some());
        let error = image_processor(&whole, &config, &|_| None).err().unwrap().to_string();
        assert!(error.contains("which the tokenizer does not have"), "{error}");
    }
}
