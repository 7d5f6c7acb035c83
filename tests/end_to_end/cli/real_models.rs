//! Real checkpoints and real peers. These tests need downloads or Python, and run only on request.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mlxcel::family::mlx_rs::Array;
use mlxcel::family::{Cache, LanguageModel, Layout, Llama3Model, SequenceId, Step};
use mlxcel::{Chat, Image, Loader, Message, Precision, Result};
use tempfile::TempDir;

use crate::support::convert::{check_scores_in_mlx_lm, convert, scores};
use crate::support::http::Server;
use crate::support::hub_mock::{Hub, files_of};
use crate::support::*;

const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
const SMOLVLM2: &str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct";

#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_gives_the_greedy_tokens_of_transformers() {
    for expected in read_json(fixtures().join("smollm2.json"))["answers"].as_array().unwrap() {
        let got = mlxcel("generate --dtype f32 -n 64", SMOLLM2)
            .args(["-p", expected["question"].as_str().unwrap()])
            .json();
        for key in ["prompt_token_ids", "token_ids", "text"] {
            assert_eq!(got[key], expected[key], "{key}");
        }
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_scores_a_page_as_transformers_does() {
    let expected =
        read_json(fixtures().join("smollm2.json"))["page_mean_logprob"].as_f64().unwrap();
    for (dtype, tolerance) in [("f32", 1e-4), ("auto", 0.01)] {
        let mut command = mlxcel(
            &format!("generate --dtype {dtype} -n 0 --ignore-chat-template --prompt-logprobs"),
            SMOLLM2,
        );
        let scores = floats(
            &command.arg("--prompt-file").arg(fixtures().join("page.txt")).json()["prompt_logprobs"],
        );
        let mean = scores.iter().sum::<f64>() / scores.len() as f64;
        assert!((mean - expected).abs() < tolerance, "{dtype}: {mean}, not {expected}");
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn rounding_activations_costs_smollm2_in_4_bits_under_1_percent_of_perplexity() {
    let folder = TempDir::new().unwrap();
    let model = folder.path().join("model");
    convert("-q", SMOLLM2.as_ref(), &model);
    let [rounded, exact] = ["auto", "f32"].map(|dtype| {
        mlxcel(&format!("perplexity --dtype {dtype}"), &model)
            .arg(fixtures().join("page.txt"))
            .json()["perplexity"]
            .as_f64()
            .unwrap()
    });
    assert!((rounded / exact - 1.0).abs() < 0.01, "{rounded} against {exact}");
}

#[test]
#[ignore = "downloads 520 MB"]
fn smolvlm_gives_the_tokens_of_transformers() {
    for expected in read_json(fixtures().join("smolvlm.json")).as_array().unwrap() {
        let mut command = mlxcel("generate --dtype f32 -n 32", SMOLVLM);
        command.args(["-p", "What is this?", "--image"]).arg(fixtures().join("cat.png"));
        // The most tiles are the default.
        if expected["tiles"] != 13 {
            command.arg(format!("--max-image-tiles={}", expected["tiles"]));
        }
        let got = command.json();
        for key in ["prompt_token_ids", "token_ids"] {
            assert_eq!(got[key], expected[key], "{key}");
        }
    }
}

#[test]
#[ignore = "downloads 710 MB"]
fn granite_gives_the_tokens_and_scores_of_transformers() {
    let mut calls = Vec::new();
    for expected in read_json(fixtures().join("granite.json")).as_array().unwrap() {
        let chat = file_with(expected["chat"].to_string());
        let mut command = mlxcel("generate --dtype f32 --logprobs -n 40", GRANITE);
        let got = command.arg("--messages").arg(chat.path()).json();
        for key in ["prompt_token_ids", "token_ids"] {
            assert_eq!(got[key], expected[key], "{key}");
        }
        assert_close(&expected["chat"], &got["logprobs"], &expected["logprobs"], 1e-3);
        calls.extend(got["tool_calls"].as_array().cloned().unwrap_or_default());
    }
    let [call] = &calls[..] else { panic!("{calls:?}") };
    assert_eq!(call["name"], "get_weather");
    assert_eq!(call["arguments"], serde_json::json!({"city": "Boston"}));
}

/// Llama with an entry point that computes every row's logits, and notes how many that were.
struct FullLogits(Llama3Model, Arc<AtomicUsize>);

impl LanguageModel for FullLogits {
    fn layout(&self) -> &Layout {
        self.0.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.0.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.0.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.0.head(hidden)
    }

    fn forward_last_logits_with_embeddings_and_sequence_id(
        &self,
        ids: &Array,
        embeddings: Option<&Array>,
        cache: &mut Cache,
        id: SequenceId,
        last: usize,
    ) -> Result<Array> {
        let embeddings = embeddings.cloned().map_or_else(|| self.embed(ids), Ok)?;
        let mut step = cache.step_with_ids(id, ids, &embeddings, 0..ids.dim(1) as usize)?;
        let all = self.head(&self.hidden_states(&embeddings, &mut step)?)?;
        self.1.fetch_max(all.dim(1) as usize, Relaxed);
        Ok(all.take_axis(Array::from_slice(&[last as u32], &[1]), 1)?)
    }
}

#[test]
#[ignore = "downloads 520 MB"]
fn smolvlm_gives_the_same_tokens_with_full_logits() {
    let (expected, rows) =
        (&read_json(fixtures().join("smolvlm.json"))[2], Arc::<AtomicUsize>::default());
    let counter = rows.clone();
    let loader = Loader::new(SMOLVLM).precision(Precision::F32).max_image_tiles(NonZeroUsize::MIN);
    let loader = loader.family("llama", move |config, weights| {
        Ok(Box::new(FullLogits(Llama3Model::load(config, weights)?, counter.clone())))
    });
    let chat =
        Chat::new([Message::user("What is this?")
            .with_image(Image::open(fixtures().join("cat.png")).unwrap())]);
    let done =
        loader.load().unwrap().generate(chat, &Default::default()).unwrap().finish().unwrap();
    assert_eq!(serde_json::json!(done.token_ids), expected["token_ids"]);
    assert_eq!(rows.load(Relaxed), done.prompt_token_ids.len());
}

#[test]
#[ignore = "downloads 270 MB"]
fn a_hub_model_loads_inside_an_async_runtime() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(
        runtime.block_on(async { mlxcel::Model::load(SMOLLM2) }).unwrap().context_length(),
        8192
    );
}

#[test]
#[ignore = "downloads 270 MB, and needs MLXCEL_PYTHON with openai"]
fn openais_client_drives_the_server() {
    let server = Server::start(&mut mlxcel("serve --dtype f32 --api-key secret", SMOLLM2));
    python("openai_client.py")
        .arg(format!("http://{}/v1", server.address))
        .arg(fixtures())
        .env("NO_PROXY", "127.0.0.1")
        .stdout_text();
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with mlx-lm"]
fn mlx_lm_computes_the_same_scores_from_our_conversions() {
    let folder = TempDir::new().unwrap();
    let quantised = [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "cohere2",
        "mixtral",
        "gemma3_text",
        "deepseek_v3",
        "nemotron_h",
        "gemma4",
        "gemma4-moe",
        "glm4_moe",
        "glm4_moe_lite",
        "gpt_oss",
        "gpt_oss-original",
        "granite",
        "granitemoe",
        "granitemoehybrid",
        "granitemoehybrid-dense",
        "kimi_k2",
        "kimi_k25",
        "laguna",
        "lfm2",
        "lfm2_moe",
        "minimax_m2",
        "mistral3",
        "mistral4",
        "qwen3_next",
        "smollm3",
    ]
    .map(|name| (name, "-q --q-group-size 32"));
    let others = [
        ("llama", "-q --q-bits 3"),
        ("llama", "-q --q-mode mxfp4"),
        ("llama", "-q --q-mode nvfp4"),
        ("llama", "--dtype float16"),
        // Most of these matrices take a smaller group, which the config must name as mlx-lm does.
        ("llama", "-q --q-group-size 128"),
        ("gemma4-moe", "-q --q-group-size 128"),
        ("granitemoehybrid", "-q --q-group-size 128"),
        ("mistral3", "-q --q-group-size 128"),
        ("nemotron_h", "-q --q-group-size 128"),
        ("qwen3_5_moe", "-q --q-group-size 128 --dtype f32"),
        // mlx-lm adds 1 to these norms in the stored type, and bf16 would round the sum.
        ("qwen3_5", "-q --q-group-size 32 --dtype f32"),
        ("qwen3_5_moe", "-q --q-group-size 32 --dtype f32"),
        ("gpt_oss-original", "-d"),
        ("mixtral-mlx4", "-d"),
    ];
    let targets = Vec::from_iter(quantised.into_iter().chain(others).map(|(name, flags)| {
        let target = folder.path().join(format!("{name}{flags}"));
        convert(flags, &checkpoint(name), &target);
        // mlx-lm always truncates YaRN's ramp.
        let config = target.join("config.json");
        let text = std::fs::read_to_string(&config).unwrap();
        std::fs::write(config, text.replace(r#""truncate": false"#, r#""truncate": true"#))
            .unwrap();
        target
    }));
    check_scores_in_mlx_lm(&targets);
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with huggingface_hub"]
fn the_cache_is_interchangeable_with_pythons() {
    const FILES: [&str; 6] = [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "tokenizer.json",
        "model.safetensors",
    ];
    let theirs = |hub: &Hub, offline: &str| {
        hub.direct(python("hub_client.py")).args(FILES).env("HF_HUB_OFFLINE", offline).stdout_text()
    };
    let ours = |hub: &Hub, offline: &str| {
        hub.mlxcel("generate test/model hello -n 4").env("HF_HUB_OFFLINE", offline).stdout_text()
    };
    let expected = mlxcel("generate -p hello -n 4", checkpoint("llama")).stdout_text();
    for is_python_first in [true, false] {
        let hub = Hub::serving(files_of("llama"));
        if is_python_first {
            theirs(&hub, "0")
        } else {
            ours(&hub, "0")
        };
        let bytes = hub.mlxcel("models list").json()[0]["bytes"].take();
        for offline in ["1", "0"] {
            assert_eq!(ours(&hub, offline), expected);
            assert!(theirs(&hub, offline).ends_with(&format!("model.safetensors\n{bytes} main\n")));
        }
        assert_eq!(hub.state().gets.len(), FILES.len());
    }
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with mlx"]
fn global_scales_mean_what_they_do_in_mlx() {
    let folder = TempDir::new().unwrap();
    let [packed, unpacked, ours] =
        ["packed", "unpacked", "ours"].map(|name| folder.path().join(name));
    python("mlx_global_scale.py")
        .args([&checkpoint("qwen3_moe"), &packed, &unpacked])
        .stdout_text();
    assert_close("loaded", &scores(&packed), &scores(&unpacked), 2e-3);
    convert("-d --dtype f32", &packed, &ours);
    assert_close("dequantised", &scores(&ours), &scores(&unpacked), 2e-3);
}

#[test]
#[ignore = "needs MLXCEL_PYTHON"]
fn on_a_terminal_typing_works_progress_shows_and_no_text_steers() {
    let folder = TempDir::new().unwrap();
    let mut command = python("terminal.py");
    command
        .arg(env!("CARGO_BIN_EXE_mlxcel"))
        .arg(checkpoint("llama"))
        .arg(folder.path())
        .stdout_text();
}

#[test]
#[ignore = "downloads 1 GB"]
fn smolvlm2_watches_a_clip_as_transformers_does() {
    let expected = read_json(fixtures().join("media/smolvlm2.json"));
    let folder = TempDir::new().unwrap();
    let clip = folder.path().join("pan.mov");
    let pan = expected["ffmpeg"].as_array().unwrap().iter().filter_map(|word| word.as_str());
    let mut ffmpeg = std::process::Command::new("ffmpeg");
    ffmpeg.args(["-loop", "1", "-framerate", "6", "-i"]).arg(fixtures().join("cat.png"));
    ffmpeg.args(pan).arg(&clip).stdout_text();
    let mut generate = mlxcel("generate --dtype f32 -n 8 --ignore-eos --logprobs", SMOLVLM2);
    let got = generate
        .args(["-p", expected["question"].as_str().unwrap()])
        .arg("--video")
        .arg(clip)
        .json();
    for key in ["prompt_token_ids", "token_ids"] {
        assert_eq!(got[key], expected[key], "{key}");
    }
    assert_close("logprobs", &got["logprobs"], &expected["logprobs"], 2e-3);
}
