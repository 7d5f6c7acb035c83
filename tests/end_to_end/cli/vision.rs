//! Images in prompts, and the layouts that vision checkpoints come in.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use image::{Rgb, RgbImage};
use mlxcel::family::mlx_rs::Array;
use mlxcel::{Chat, GenerateOptions, Image, Loader, Message, Model, Precision};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn plain(width: u32, height: u32, colour: [u8; 3]) -> Image {
    let mut bytes = std::io::Cursor::new(Vec::new());
    RgbImage::from_pixel(width, height, Rgb(colour))
        .write_to(&mut bytes, image::ImageFormat::Png)
        .unwrap();
    Image::from_bytes(bytes.get_ref()).unwrap()
}

fn asking(image: Image) -> Chat {
    Chat::new([Message::user("x").with_image(image)])
}

fn describe(model: &Path) -> Value {
    mlxcel("generate --dtype f32 -n 5 --ignore-eos --logprobs -p x", model)
        .arg("--image")
        .arg(checkpoint("llava/wide.png"))
        .json()
}

#[test]
fn images_of_any_size_get_the_tokens_that_transformers_gives() {
    for (name, cases) in read_json(fixtures().join("tilings.json")).as_object().unwrap() {
        let tokenizer = Loader::new(checkpoint(name)).load_tokenizer().unwrap();
        for case in cases.as_array().unwrap() {
            let [width, height] = serde_json::from_value(case["size"].clone()).unwrap();
            let ids =
                tokenizer.encode(&asking(plain(width, height, [0; 3])).into()).unwrap().token_ids;
            assert_eq!(json!(ids), case["prompt_token_ids"], "{name} {width} × {height}");
        }
    }
}

#[test]
fn the_thinnest_images_are_answered() {
    for name in VISION_FAMILIES {
        let (model, mut options) =
            (Model::load(checkpoint(name)).unwrap(), GenerateOptions::default());
        options.max_tokens = Some(1);
        // Qwen's rule refuses thinner ones, Inkling shrinks none, and the tiny Gemma 4 has no positions for them.
        let long = match name {
            "glm_ocr" | "inkling2_loop" | "lfm3_vl" => 200,
            _ if name.starts_with("qwen") || name.starts_with("prism") => 200,
            _ if name.starts_with("gemma4") => 5,
            _ => 30_000,
        };
        for (width, height) in [(1, 1), (1, long), (long, 1)] {
            let answer = model
                .generate(asking(plain(width, height, [9; 3])), &options)
                .and_then(|answer| answer.finish());
            assert_eq!(
                answer.map(|done| done.token_ids.len()).map_err(|error| error.to_string()),
                Ok(1),
                "{name} {width} × {height}"
            );
        }
    }
}

#[test]
fn a_cached_image_is_reused_and_another_of_its_size_is_not() {
    for name in [
        "gemma3",
        "gemma4",
        "gemma4_unified",
        "idefics3",
        "llava_next",
        "mistral3",
        "qwen3_5",
        "qwen3_vl",
    ] {
        let (load, mut options) = (
            || Loader::new(checkpoint(name)).precision(Precision::F32).load().unwrap(),
            GenerateOptions::default(),
        );
        (options.max_tokens, options.logprobs, options.ignore_eos) = (Some(4), true, true);
        let ask = |model: &Model, colour| {
            model.generate(asking(plain(50, 40, colour)), &options).unwrap().finish().unwrap()
        };
        let model = load();
        let [red, blue, red_again] =
            [[255, 0, 0], [0, 0, 255], [255, 0, 0]].map(|colour| ask(&model, colour));
        assert_ne!(red.logprobs, blue.logprobs, "{name}");
        assert_close(name, &json!(blue.logprobs), &json!(ask(&load(), [0, 0, 255]).logprobs), 1e-4);
        assert_close(name, &json!(red_again.logprobs), &json!(red.logprobs), 1e-4);
        // Recurrent state is kept from before the generation prompt.
        let read_again = if name == "qwen3_5" { "assistant:".len() } else { 1 };
        assert_eq!(red_again.cached_tokens + read_again, red.prompt_token_ids.len(), "{name}");

        let together = [[255, 0, 0], [0, 0, 255]]
            .map(|colour| model.generate(asking(plain(50, 40, colour)), &options).unwrap());
        assert_eq!(
            together.map(|answer| answer.finish().unwrap().token_ids),
            [red.token_ids, blue.token_ids],
            "{name}"
        );
    }
}

#[test]
fn chat_takes_images_by_flag_and_by_command() {
    let (image, expected) = (checkpoint("llava/wide.png"), describe(&checkpoint("llava")));
    let input = format!("x\n/reset\n/image '{}'\nx\n", image.display());
    let output = mlxcel("chat --dtype f32 -n 5 --ignore-eos", checkpoint("llava"))
        .arg("--image")
        .arg(&image)
        .with_stdin(input.as_bytes());
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        format!("{}\n", expected["text"].as_str().unwrap()).repeat(2)
    );
}

#[test]
fn fewer_tiles_can_be_asked_for() {
    for (name, placeholder, per_tile, few) in
        [("idefics3", 4, 4, 5), ("llama4", 15, 4, 3), ("llava_next", 4, 17, 3)]
    {
        let count = |flags: &str| {
            let ids = mlxcel(&format!("generate -n 1 -p x {flags}"), checkpoint(name))
                .arg("--image")
                .arg(fixtures().join("cat.png"))
                .json();
            ids["prompt_token_ids"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|id| **id == placeholder)
                .count()
        };
        let [one, some, all] =
            ["--max-image-tiles 1", &format!("--max-image-tiles {few}"), ""].map(count);
        assert!(
            one == per_tile && one < some && some <= few * per_tile && some < all,
            "{name}: {one} {some} {all}"
        );
    }
}

#[test]
fn a_limit_on_tiles_shrinks_an_image_that_is_read_whole() {
    let model = copy_of("qwen3_vl");
    let mut settings =
        read_json(model.path().join("processor_config.json"))["image_processor"].take();
    settings["size"]["longest_edge"] = json!(1 << 24);
    set_field(&model, "processor_config.json", "image_processor", settings);
    let config = read_json(model.path().join("config.json"));
    let side = 2 * config["vision_config"]["patch_size"].as_u64().unwrap() as u32;
    let placeholders = |loader: Loader| {
        let prompt = asking(plain(56 * side, 20 * side, [0; 3])).into();
        let ids = loader.load_tokenizer().unwrap().encode(&prompt).unwrap().token_ids;
        ids.into_iter().filter(|&id| config["image_token_id"] == id).count()
    };
    assert_eq!(placeholders(Loader::new(model.path())), 56 * 20);
    assert_eq!(placeholders(Loader::new(model.path()).max_image_tiles(NonZeroUsize::MIN)), 28 * 10);
}

#[test]
fn an_image_too_thin_for_its_model_is_an_error() {
    for (name, message) in
        [("qwen3_5", "more than 200 times the other"), ("gemma4", "has positions for 64 a side")]
    {
        let model = Model::load(checkpoint(name)).unwrap();
        let answer = model.generate(asking(plain(201, 1, [0; 3])), &GenerateOptions::default());
        let error = answer.and_then(|answer| answer.finish()).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn a_model_without_audio_and_video_refuses_them_by_name() {
    for name in ["gemma3", "idefics3", "gpt_oss"] {
        for kind in ["audio", "input_audio", "video", "video_url"] {
            let content = json!([{"type": "text", "text": "x"}, {"type": kind, kind: "a.bin"}]);
            let messages = file_with(json!([{"role": "user", "content": content}]).to_string());
            let mut command = mlxcel("generate", checkpoint(name));
            command
                .arg("--messages")
                .arg(messages.path())
                .fails(1, &format!("a part of type `{kind}`"));
        }
    }
}

#[test]
fn an_image_that_cannot_be_used_is_an_error() {
    let with_image = |words: &str, name: &str| {
        let mut command = mlxcel(words, checkpoint(name));
        command.arg("--image").arg(checkpoint("llava/wide.png"));
        command
    };
    with_image("generate -p x", "llama").fails(1, "reads only text");
    with_image("generate -p x --ignore-chat-template", "llama").fails(1, "reads only text");
    with_image("generate -p <image> --parse-special-tokens", "llava")
        .fails(1, "2 of the marker <image>");
    with_image("generate -p x --context-length 12", "llava").fails(1, "context of 12");
    mlxcel("generate -p x --image missing.png", checkpoint("llava"))
        .fails(1, "missing.png is missing");
}

fn renamed(name: String, pairs: &[(&str, &str)]) -> String {
    pairs.iter().fold(name, |name, (old, new)| name.replace(old, new))
}

fn channels_last(tensor: Array) -> Array {
    if tensor.ndim() == 4 { tensor.transpose_axes(&[0, 2, 3, 1]).unwrap() } else { tensor }
}

#[test]
fn the_names_and_layouts_of_mlx_vlm_give_the_same_answers() {
    let idefics3 = [
        ("lm_head", "language_model.lm_head"),
        ("model.text_model", "language_model"),
        ("model.vision_model", "vision_model"),
        ("model.connector", "connector"),
    ];
    let tower = [("vision_tower.", "vision_tower.vision_model.")];
    for (name, pairs) in [("idefics3", &idefics3[..]), ("llava_next", &tower), ("gemma3", &tower)] {
        let copy = copy_of(name);
        map_tensors(&copy, |name, tensor| (renamed(name, pairs), channels_last(tensor)));
        assert_eq!(
            describe(copy.path())["logprobs"],
            describe(&checkpoint(name))["logprobs"],
            "{name}"
        );
    }
}

/// The FastVLM fixture as Apple publishes such models: a flat config, and no image token.
fn in_apples_layout() -> TempDir {
    let copy = copy_of("fast_vlm");
    let stages = [
        ("stages.0.blocks", "network.0"),
        ("stages.1.downsample", "network.1"),
        ("stages.1.blocks", "network.2"),
        ("stages.2.downsample", "network.3"),
        ("stages.2.blocks", "network.4"),
        ("stages.3.downsample", "network.5"),
        ("stages.3.pos_emb", "network.6"),
        ("stages.3.blocks", "network.7"),
        ("stages.4.downsample", "network.8"),
        ("stages.4.pos_emb", "network.9"),
        ("stages.4.blocks", "network.10"),
        ("timm_model", "vision_tower.model"),
        ("stem.", "patch_embed."),
        (".mlp.", ".convffn."),
        (".gamma", ""),
        ("proj.0.reparam_conv", "proj.0.lkb_reparam"),
        ("final_conv", "conv_exp"),
        ("se.fc1", "se.reduce"),
        ("se.fc2", "se.expand"),
    ];
    let others = [
        ("model.language_model", "model"),
        ("multi_modal_projector.linear_1", "mm_projector.0"),
        ("multi_modal_projector.linear_2", "mm_projector.2"),
    ];
    map_tensors(&copy, |name, tensor| {
        (
            if name.contains("vision_tower") {
                renamed(name, &stages)
            } else {
                renamed(name, &others)
            },
            tensor,
        )
    });
    let mut config = read_json(copy.path().join("config.json"))["text_config"].take();
    config["model_type"] = "llava_qwen2".into();
    config["mm_vision_tower"] = "mobileclip_l_1024".into();
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    let tokenizer = fs::read_to_string(copy.path().join("tokenizer.json")).unwrap();
    fs::write(copy.path().join("tokenizer.json"), tokenizer.replace("<image>", "<unused>"))
        .unwrap();
    fs::write(
        copy.path().join("chat_template.jinja"),
        "{{ bos_token }}user: {{ messages[0].content | replace('\\n', '') }}|assistant:",
    )
    .unwrap();
    copy
}

#[test]
fn both_layouts_of_fastvlm_give_the_same_answer() {
    let (expected, apple) = (describe(&checkpoint("fast_vlm")), in_apples_layout());
    assert_eq!(describe(apple.path())["logprobs"], expected["logprobs"]);

    let pairs = [
        ("model.vision_tower.vision_tower.model", "vision_tower.vision_model"),
        ("patch_embed", "patch_embed.blocks"),
        ("model.mm_projector", "mm_projector"),
    ];
    map_tensors(&apple, |name, tensor| match renamed(name, &pairs) {
        name if name.contains("layer_scale") => (name, tensor.transpose_axes(&[1, 2, 0]).unwrap()),
        name if name.starts_with("model.") => (format!("language_model.{name}"), tensor),
        name => (name, channels_last(tensor)),
    });
    assert_eq!(describe(apple.path())["logprobs"], expected["logprobs"]);
}
