//! From `model_type` to a family.

use mlxcel_core::{Config, Result, Weights};

use super::settings::Speller;
use super::{fast_vlm, gemma3, idefics3, llama4, llava, llava_next};
use crate::Processor;
use crate::model::Encoder;

pub(crate) struct Family {
    /// Fills in a config's defaults, so that it has a `text_config` and a `vision_config`.
    defaults: fn(&Config) -> Result<Config>,
    /// Takes the whole config and the image processor's settings.
    pub processor: fn(&Config, &Config, Speller) -> Result<Processor>,
    pub encoder: fn(&Config, &Weights) -> Result<Box<dyn Encoder>>,
}

macro_rules! family {
    ($module:ident) => {
        Family {
            defaults: $module::defaults,
            processor: $module::processor,
            encoder: $module::encoder,
        }
    };
}

const FAMILIES: [(&str, Family); 8] = [
    ("fast_vlm", family!(fast_vlm)),
    ("gemma3", family!(gemma3)),
    ("idefics3", family!(idefics3)),
    ("llama4", family!(llama4)),
    ("llava", family!(llava)),
    ("llava_next", family!(llava_next)),
    ("llava_qwen2", family!(fast_vlm)),
    ("smolvlm", family!(idefics3)),
];

pub(crate) fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|(name, _)| *name == model_type).map(|(_, family)| family)
}

#[doc(hidden)]
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|(name, _)| *name)
}

impl Family {
    pub fn complete(&self, config: &Config) -> Result<Config> {
        (self.defaults)(&config.clone().with_alias("image_token_id", "image_token_index"))
    }
}
