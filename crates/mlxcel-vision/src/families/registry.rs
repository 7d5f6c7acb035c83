//! From `model_type` to a family.

use std::path::Path;

use mlxcel_audio::SAMPLE_RATE;
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::ImageProcessor;
use mlxcel_media::{AudioProcessor, Processor, VideoProcessor};
use serde_json::json;

use super::config::TokenNames;
use super::{
    fast_vlm, gemma3, gemma4, gemma4_audio, gemma4_video, glm_ocr, idefics3, inkling2, kimi_k25,
    lfm2_vl, lfm3_vl, llama4, llava, llava_next, mistral3, muse_glimmer, qwen_video, qwen2_vl,
    qwen3_asr, qwen3_vl, smolvlm_video,
};
use crate::encoder::{AudioEncoder, Encoder};

const PREPROCESSOR: &str = "preprocessor_config.json";
const VIDEO_PREPROCESSOR: &str = "video_preprocessor_config.json";

/// Builds a processor from the model's config and that processor's settings.
type ReadProcessor<T> = fn(&Config, &Config, TokenNames) -> Result<T>;
type LoadEncoder<T> = fn(&Config, &Weights) -> Result<T>;

pub(crate) struct Family {
    /// Fills in a config's defaults, so that it has a `text_config`, and a `vision_config` if the family
    /// sees.
    defaults: fn(&Config) -> Result<Config>,
    /// The name by which the layers ask for a stored tensor, where publishers differ much.
    pub tensor_name: Option<fn(&str) -> String>,
    pub vision: Option<Vision>,
    video: Option<ReadProcessor<VideoProcessor>>,
    pub audio: Option<Audio>,
    /// Whether `do_resize` means anything. In transformers, LFM2-VL resizes and Inkling 2 does not,
    /// whatever it says.
    heeds_do_resize: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Vision {
    processor: ReadProcessor<ImageProcessor>,
    pub encoder: LoadEncoder<Box<dyn Encoder>>,
}

/// For the models whose config has an `audio_config`.
#[derive(Clone, Copy)]
pub(crate) struct Audio {
    processor: ReadProcessor<AudioProcessor>,
    /// Gives `None` if the checkpoint has no audio tower.
    pub encoder: LoadEncoder<Option<Box<dyn AudioEncoder>>>,
}

macro_rules! family {
    ($module:ident) => {
        Family {
            defaults: $module::defaults,
            tensor_name: None,
            vision: Some(Vision { processor: $module::processor, encoder: $module::encoder }),
            video: None,
            audio: None,
            heeds_do_resize: true,
        }
    };
}

const GEMMA4: Family = Family {
    video: Some(gemma4_video::processor),
    audio: Some(Audio { processor: gemma4_audio::processor, encoder: gemma4_audio::encoder }),
    ..family!(gemma4)
};
const LFM2_VL: Family = Family { heeds_do_resize: false, ..family!(lfm2_vl) };
const QWEN2_VL: Family = Family { video: Some(qwen_video::qwen2_processor), ..family!(qwen2_vl) };
const QWEN3_VL: Family = Family { video: Some(qwen_video::qwen3_processor), ..family!(qwen3_vl) };
const QWEN3_ASR: Family = Family {
    defaults: qwen3_asr::defaults,
    tensor_name: Some(qwen3_asr::tensor_name),
    vision: None,
    video: None,
    audio: Some(Audio { processor: qwen3_asr::processor, encoder: qwen3_asr::encoder }),
    heeds_do_resize: false,
};

const FAMILIES: &[(&str, Family)] = &[
    ("fast_vlm", family!(fast_vlm)),
    ("gemma3", family!(gemma3)),
    ("gemma4", GEMMA4),
    ("gemma4_unified", GEMMA4),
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
    ("prism_hadamard_qwen35", Family { defaults: qwen3_vl::pack_defaults, ..QWEN3_VL }),
    ("qwen2_5_vl", QWEN2_VL),
    ("qwen2_vl", QWEN2_VL),
    ("qwen3_5", QWEN3_VL),
    ("qwen3_5_moe", QWEN3_VL),
    ("qwen3_asr", QWEN3_ASR),
    ("qwen3_vl", QWEN3_VL),
    ("qwen3_vl_moe", QWEN3_VL),
    ("qwen4", QWEN3_VL),
    ("qwen4_exp", QWEN3_VL),
    ("qwen4_moe", QWEN3_VL),
    ("smolvlm", Family { video: Some(smolvlm_video::processor), ..family!(idefics3) }),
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

/// Every `model_type` of a family that sees or hears.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|(name, _)| *name)
}

impl Family {
    pub fn complete(&self, config: &Config) -> Result<Config> {
        (self.defaults)(&config.clone().with_alias("image_token_id", "image_token_index"))
    }

    /// The settings of an image or a video processor, with the defaults that all families share.
    fn for_pixels(&self, settings: &Config) -> Result<Config> {
        if self.heeds_do_resize {
            settings.only("do_resize", true)?;
        }
        Ok(settings.with_defaults(
            json!({"do_rescale": true, "rescale_factor": 1.0 / 255.0, "do_normalize": true}),
        ))
    }
}

/// The processor of the model in `folder`. It takes nothing if the model reads only text, as does one
/// with neither a preprocessor's config nor an image token in its tokenizer. `token_name` gives the
/// text of a token id.
pub fn processor(
    folder: &Path,
    config: &Config,
    token_name: &dyn Fn(u32) -> Option<String>,
) -> Result<Processor> {
    let family = config.optional::<String>("model_type")?.and_then(|name| find(&name));
    let Some(family) = family.filter(|family| family.vision.is_none() || !has_lost_tower(config))
    else {
        return Ok(Processor::default());
    };
    let config = family.complete(config)?;
    let mut image = None;
    if let Some(vision) = family.vision {
        let preprocessor = settings(folder, "image_processor", &[PREPROCESSOR])?;
        let lacks_token = config.get("image_token_id").is_ok_and(|id| token_name(id).is_none());
        let is_for_text_alone = lacks_token && preprocessor.fields().is_empty();
        image = match (vision.processor)(&config, &family.for_pixels(&preprocessor)?, token_name) {
            // FastVLM does without the token, so the family is asked first.
            Err(_) if is_for_text_alone => return Ok(Processor::default()),
            processor => Some(processor?),
        };
    }
    let video = family.video.map(|read| {
        let settings = settings(folder, "video_processor", &[VIDEO_PREPROCESSOR, PREPROCESSOR])?;
        read(&config, &family.for_pixels(&settings)?, token_name)
    });
    let audio = family.audio.filter(|_| config.raw("audio_config").is_some()).map(|audio| {
        let settings = settings(folder, "feature_extractor", &[PREPROCESSOR])?;
        settings.only("sampling_rate", SAMPLE_RATE)?;
        settings.only("dither", 0.0)?;
        (audio.processor)(&config, &settings, token_name)
    });
    Ok(Processor { image, video, audio, towerless: Vec::new() })
}

/// The settings of one processor: a `section` of `processor_config.json`, or else the first of the
/// older `files` that is there.
fn settings(folder: &Path, section: &str, files: &[&str]) -> Result<Config> {
    let outer = Config::read_if_present(&folder.join("processor_config.json"))?;
    let file = files.iter().map(|file| folder.join(file)).find(|path| path.exists());
    match outer.maybe(section, Config::section)? {
        Some(nested) => Ok(nested),
        None => file.map_or_else(|| Ok(Config::from_value(json!({}))), Config::read),
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use mlxcel_media::VideoMetadata;
    use serde_json::Value;

    use super::*;

    #[test]
    fn only_a_folder_with_no_sign_of_images_reads_text_alone() {
        let checkpoints =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/checkpoints");
        let [bare, whole] = ["kimi_k2", "kimi_k25"].map(|name| checkpoints.join(name));
        let config = Config::read(whole.join("config.json")).unwrap();
        assert!(processor(&bare, &config, &|_| None).unwrap().image.is_none());
        assert!(processor(&bare, &config, &|_| Some("<image>".into())).unwrap().image.is_some());
        let error = processor(&whole, &config, &|_| None).err().unwrap().to_string();
        assert!(error.contains("which the tokenizer does not have"), "{error}");
    }

    /// As `checksum` in `make_media.py`.
    fn checksum(text: &str) -> u64 {
        text.bytes().fold(0, |total, byte| (total * 257 + u64::from(byte)) % 1_000_000_007)
    }

    #[test]
    fn videos_of_any_length_get_the_frames_and_timestamps_that_transformers_gives() {
        let recorded = include_str!("../../../../tests/fixtures/media/frames.json");
        let token_name = |id| match id {
            151652 => Some("<|vision_start|>".into()),
            151653 => Some("<|vision_end|>".into()),
            255999 => Some("<|image>".into()),
            258882 => Some("<image|>".into()),
            _ => Some("<placeholder>".into()),
        };
        for record in serde_json::from_str::<Vec<Value>>(recorded).unwrap() {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join(VIDEO_PREPROCESSOR), record["settings"].to_string())
                .unwrap();
            let vision = json!({"image_size": 224, "patch_size": if record["model_type"] == "qwen2_vl" { 14 } else { 16 }});
            let config = json!({"model_type": record["model_type"], "vision_config": vision});
            let video =
                processor(folder.path(), &Config::from_value(config), &token_name).unwrap().video;
            let video = video.unwrap().unwrap();
            for expected in record["videos"].as_array().unwrap() {
                let (frames, fps, width, height) =
                    serde_json::from_value(expected["video"].clone()).unwrap();
                let metadata = VideoMetadata {
                    frames,
                    fps,
                    duration: frames as f64 / fps,
                    size: (width, height),
                };
                let plan = video.plan(&metadata, NonZeroUsize::MAX).unwrap();
                let frames = Vec::from_iter(plan.groups.iter().flat_map(|group| &group.frames));
                let runs = plan.groups.chunk_by(|_, next| next.opening.is_empty());
                let text =
                    runs.map(|run| format!("{}[{}]", run[0].opening, run.len() * plan.tokens));
                let text = text.collect::<String>() + &plan.ending;
                let got = json!({
                    "video": expected["video"], "count": frames.len(), "ending": text[text.len().saturating_sub(40)..],
                    "checksums": {"frames": checksum(&format!("{frames:?}")), "text": checksum(&text)},
                });
                assert_eq!(got, *expected, "{} {}", record["model_type"], record["settings"]);
            }
        }
    }
}
