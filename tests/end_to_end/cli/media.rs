//! Video and audio in prompts, and the layouts that checkpoints with audio come in.

use std::fs;
use std::path::Path;

use mlxcel::family::mlx_rs::Array;
use mlxcel::{Chat, GenerateOptions, Loader, Message, Precision, Recording, Video};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::convert::convert;
use crate::support::media::*;
use crate::support::references::{check_case, check_cases};
use crate::support::*;

fn check_all(kernels: &str) {
    for case in cases() {
        let model = model_for(&case);
        check_case(model.path(), &media(""), &case, |generate, _| {
            generate.env("MLXCEL_KERNELS", kernels).json()
        });
    }
}

#[test]
fn every_family_gives_the_results_of_transformers() {
    check_all("auto");
}

#[test]
fn every_family_gives_them_with_mlx_operations() {
    check_all("mlx");
}

fn arguments(case: &Value) -> impl Iterator<Item = String> {
    let folder = media("").display().to_string();
    case["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(move |word| word.as_str().unwrap().replace("{model}", &folder))
}

#[test]
fn positions_in_time_and_spans_of_sound_outlast_chunks() {
    for name in ["qwen2_5_vl", "gemma4-audio"] {
        let (case, model) = case_of(name);
        check_case(model.path(), &media(""), &case, |generate, _| {
            generate.args(["--prefill-step-size", "5"]).json()
        });
    }
}

#[test]
fn in_bf16_the_error_is_at_most_twice_that_of_transformers() {
    for case in cases() {
        let model = model_for(&case);
        let mut generate = mlxcel("generate --dtype bf16 -n 0", model.path());
        let got = floats(
            &generate.args(arguments(&case)).env("MLXCEL_KERNELS", "mlx").json()["prompt_logprobs"],
        );
        let want = floats(&case["expect"]["prompt_logprobs"]);
        let mut errors = Vec::from_iter(got.iter().zip(want).map(|(got, want)| (got - want).abs()));
        errors.sort_by(f64::total_cmp);
        let (error, rounding) = (errors[errors.len() * 3 / 4], case["rounding"].as_f64().unwrap());
        assert!(error <= 2.0 * rounding, "{}: {error} against {rounding}", case["checkpoint"]);
    }
}

fn tone(hertz: f32) -> Recording {
    let samples = Vec::from_iter((0..4000).map(|at| (at as f32 * hertz / 8000.0).sin() / 2.0));
    Recording::from_samples(samples, 8000).unwrap()
}

#[test]
fn a_prefix_is_reused_for_the_same_content_and_no_other() {
    let (_, folder) = case_of("gemma4-audio");
    let load = || Loader::new(folder.path()).precision(Precision::F32).load().unwrap();
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.logprobs, options.ignore_eos) = (Some(2), true, true);
    let ask = |model: &mlxcel::Model, video: Video, hertz| {
        let message = Message::user("x").with_video(video).with_audio(tone(hertz));
        model.generate(Chat::new([message]), &options).unwrap().finish().unwrap()
    };
    let model = load();
    let by_path = || Video::open(media("clip.mp4")).unwrap();
    let low = ask(&model, by_path(), 900.0);
    let again =
        ask(&model, Video::from_bytes(fs::read(media("clip.mp4")).unwrap()).unwrap(), 900.0);
    assert_eq!(again.cached_tokens + 1, low.prompt_token_ids.len());
    let high = ask(&model, by_path(), 5000.0);
    let audio_token = low.prompt_token_ids.iter().position(|&id| id == 315);
    assert_eq!(
        (Some(high.cached_tokens), &high.prompt_token_ids),
        (audio_token, &low.prompt_token_ids)
    );
    assert_ne!(high.logprobs, low.logprobs);
    assert_close(
        "high",
        &json!(high.logprobs),
        &json!(ask(&load(), by_path(), 5000.0).logprobs),
        1e-4,
    );
}

#[test]
fn chat_and_batch_files_take_what_generate_does() {
    let (_, model) = case_of("gemma4-audio");
    let (clip, chirp) = (media("clip.mp4"), media("chirp.wav"));
    let command =
        |name: &str| mlxcel(&format!("{name} --dtype f32 -n 4 --ignore-eos"), model.path());
    let expected =
        command("generate -p x").arg("--audio").arg(&chirp).arg("--video").arg(&clip).json();

    let input = format!(
        "/audio {0} x\n/reset\n/video {1}\n/audio {0}\nx\n",
        chirp.display(),
        clip.display()
    );
    let output = command("chat").arg("--video").arg(&clip).with_stdin(input.as_bytes());
    let text = expected["text"].as_str().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{text}\n").repeat(2));

    let content = json!([
        {"type": "video_url", "video_url": {"url": format!("data:video/mp4;base64,{}", in_base64("clip.mp4"))}},
        {"type": "audio_url", "audio_url": {"url": format!("data:audio/wav;base64,{}", in_base64("chirp.wav"))}},
        {"type": "text", "text": "x"},
    ]);
    let by_name = json!({"prompt": "x", "videos": clip, "audios": [chirp]});
    let batch = file_with(format!(
        "{by_name}\n{}",
        json!({"messages": [{"role": "user", "content": content}]})
    ));
    let records = command("generate").arg("--batch").arg(batch.path()).stdout_text();
    let prompts = records.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let got = Vec::from_iter(
        prompts.map(|record| [record["prompt_token_ids"].clone(), record["token_ids"].clone()]),
    );
    assert_eq!(got, vec![[expected["prompt_token_ids"].clone(), expected["token_ids"].clone()]; 2]);
}

#[test]
fn a_text_without_a_template_has_each_kind_at_its_marker() {
    let (_, model) = case_of("gemma4-audio");
    let mut generate = mlxcel("generate -n 0 --ignore-chat-template -p a<|video|>b", model.path());
    let got = generate
        .arg("--video")
        .arg(media("clip.mp4"))
        .arg("--audio")
        .arg(media("click.wav"))
        .json();
    let tokenizer = Loader::new(model.path()).load_tokenizer().unwrap();
    let ids: Vec<u32> = serde_json::from_value(got["prompt_token_ids"].clone()).unwrap();
    assert_eq!(
        tokenizer.decode(&ids).unwrap().replace("<|video|>", ""),
        "<s><|audio><|audio|><audio|>a00:00 <|image><image|> 00:02 <|image><image|>b"
    );
}

#[test]
fn typed_markers_stay_text() {
    for (name, typed) in [("gemma4-audio", "<|video|><|audio|>"), ("idefics3", "<video><image>")] {
        let (_, model) = case_of(name);
        let tokenizer = Loader::new(model.path()).load_tokenizer().unwrap();
        let length = |text: &str| {
            let message = Message::user(text).with_video(Video::open(media("clip.mp4")).unwrap());
            tokenizer.encode(&Chat::new([message]).into()).unwrap().token_ids.len()
        };
        // These tokenizers have a token for each byte.
        assert_eq!(length(typed), length("") + typed.len(), "{name}");
    }
}

#[test]
fn what_cannot_be_used_is_refused_with_the_cause() {
    let with = |flag: &str, file: &Path, model: &Path| {
        let mut command = mlxcel("generate -p x", model);
        command.arg(flag).arg(file);
        command
    };
    let (clip, chirp, gemma) = (media("clip.mp4"), media("chirp.wav"), checkpoint("gemma4-audio"));
    with("--video", &clip, &checkpoint("llava"))
        .fails(1, "`video`, but this model reads only text and images");
    with("--video", &clip, &checkpoint("qwen3_asr")).fails(1, "reads only text and audio");
    with("--audio", &chirp, &checkpoint("gemma4")).fails(1, "reads only text, images and video");
    with("--audio", &chirp, &checkpoint("llama"))
        .arg("--ignore-chat-template")
        .fails(1, "has a recording");
    // This fixture's settings for video are a real model's, whose patches are larger.
    with("--video", &clip, &gemma).fails(1, "video_processor.pooling_kernel_size is 3");

    let (_, model) = case_of("qwen3_vl");
    with("--video", &chirp, model.path()).fails(1, "chirp.wav is not an MP4");
    with("--video", &clip, model.path())
        .env("PATH", programs(&[]).path())
        .fails(1, "brew install ffmpeg");
    // A video that is too long for the context is refused before any frame is decoded.
    let only_probes = programs(&[("ffprobe", r#"exec ffprobe "$@""#)]);
    let mut cramped = with("--video", &clip, model.path());
    cramped
        .args(["--context-length", "8"])
        .env("PATH", only_probes.path())
        .fails(1, "context of 8");

    let tokenizer = Loader::new(gemma).load_tokenizer().unwrap();
    for (samples, expected) in
        [(480_001, "longer than the limit of 30 seconds"), (160, "too short")]
    {
        let recording = Recording::from_samples(vec![0.0; samples], 16_000).unwrap();
        let error = tokenizer
            .encode(&Chat::new([Message::user("").with_audio(recording)]).into())
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_model_loads_without_a_towers_tensors_and_says_so() {
    let audio = json!({"type": "input_audio", "input_audio": {"data": in_base64("chirp.wav")}});
    let image = json!({"type": "image", "url": "data:image/png;base64,AAAA"});
    for (family, dropped, flag, file, part, tower) in [
        ("gemma4-audio", &["audio_tower"][..], "--audio", media("chirp.wav"), &audio, "audio"),
        ("gemma4-audio", &["audio"], "--audio", media("chirp.wav"), &audio, "audio"),
        (
            "gemma3",
            &["vision_", "projector"],
            "--image",
            fixtures().join("cat.png"),
            &image,
            "vision",
        ),
    ] {
        let model = copy_of(family);
        let is_kept = |name: &str| dropped.iter().all(|dropped| !name.contains(dropped));
        edit_tensors(&model, |tensors| tensors.retain(|name, _| is_kept(name)));
        let output = mlxcel("generate -p x -n 1", model.path()).output().unwrap();
        assert!(
            output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("warning")
        );
        let reason = format!("as it was saved without its {tower} tower");
        mlxcel("generate", model.path()).arg(flag).arg(file).fails(1, &reason);

        let turns = [("user", json!([part])), ("assistant", json!("a")), ("user", json!("b"))];
        let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let messages = file_with(json!(turns).to_string());
        let got =
            mlxcel("generate -n 1", model.path()).arg("--messages").arg(messages.path()).json();
        let ids: Vec<u32> = serde_json::from_value(got["prompt_token_ids"].clone()).unwrap();
        let prompt = Loader::new(model.path()).load_tokenizer().unwrap().decode(&ids).unwrap();
        assert!(prompt.contains("was left out here") && prompt.contains(&reason), "{prompt}");
    }
}

/// Moves the channels of each convolution to the end, as MLX has them.
fn channels_last(name: &str, tensor: Array) -> Array {
    let is_convolution = name.contains("audio_tower") && tensor.ndim() > 2;
    if is_convolution { tensor.move_axis(1, -1).unwrap().contiguous().unwrap() } else { tensor }
}

fn check_heard(model: &TempDir, name: &str) {
    let case = &read_json(checkpoint(name).join("cases.json"))[1];
    check_case(model.path(), &checkpoint(name), case, |generate, _| generate.json());
}

#[test]
fn gemma_hears_in_mlx_vlms_layout_and_without_settings_for_audio() {
    let model = copy_of("gemma4-audio");
    map_tensors(&model, |name, tensor| {
        let is_audio = name.contains("audio");
        let new_name = if is_audio { name.replace("model.", "") } else { name.clone() };
        (new_name, channels_last(&name, tensor))
    });
    set_field(&model, "processor_config.json", "feature_extractor", Value::Null);
    check_heard(&model, "gemma4-audio");
}

#[test]
fn qwen3_asr_loads_in_qwens_layout_and_in_mlx_audios() {
    for prefix in ["thinker.", ""] {
        let model = copy_of("qwen3_asr");
        map_tensors(&model, |name, tensor| {
            let name = (name.replace("model.multi_modal_projector.linear_", "audio_tower.proj"))
                .replace("model.audio_tower", "audio_tower")
                .replace("model.language_model", "model");
            let tensor = if prefix.is_empty() { channels_last(&name, tensor) } else { tensor };
            (format!("{prefix}{name}"), tensor)
        });
        let mut thinker = read_json(model.path().join("config.json"));
        thinker["text_config"]["rope_scaling"] =
            json!({"interleaved": true, "mrope_section": [4, 2, 2], "rope_type": "default"});
        let config = json!({"model_type": "qwen3_asr", "thinker_config": thinker});
        fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        check_heard(&model, "qwen3_asr");
    }
}

#[test]
fn a_template_that_only_hears_gets_its_recording_and_refuses_text() {
    let template = file_with(
        "{% for m in messages if m.content is not string %}{% for c in m.content if c.type == 'audio' %}\
         [<|audio_pad|>]{% endfor %}{% endfor %}:",
    );
    let generate = |text| {
        let mut generate = mlxcel("generate -n 0", checkpoint("qwen3_asr"));
        generate.args(["-p", text]).arg("--chat-template").arg(template.path());
        generate.arg("--audio").arg(media("click.wav"));
        generate
    };
    // The start token, three characters, and half a second in 7 tokens.
    assert_eq!(generate("").json()["prompt_token_ids"].as_array().unwrap().len(), 11);
    generate("x").fails(1, "no place for the user's text");
}

#[test]
fn audio_towers_are_counted_streamed_and_converted() {
    for (name, towers) in
        [("gemma4-audio", "vision and audio towers"), ("qwen3_asr", "audio tower")]
    {
        let folder = checkpoint(name);
        let tensors = Array::load_safetensors(folder.join("model.safetensors")).unwrap();
        let size = mlxcel("inspect --dtype f32 --context-length 64", &folder).json();
        assert_eq!(
            size["parameters"],
            tensors.values().map(|tensor| tensor.size()).sum::<usize>(),
            "{name}"
        );

        let case = &read_json(folder.join("cases.json"))[1];
        check_case(&folder, &folder, case, |generate, _| {
            let whole = ["weight_bytes", "cache_bytes_at_full_context"]
                .map(|key| size[key].as_u64().unwrap());
            let limit = (whole[0] + whole[1] - 1).to_string();
            let output = generate.args(["--json", "--memory-limit", &limit]).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(said.contains(&format!("as needed: {towers}")), "{said}");
            serde_json::from_slice(&output.stdout).unwrap()
        });

        let target = TempDir::new().unwrap();
        let [plain, quantised] = ["plain", "quantised"].map(|name| target.path().join(name));
        convert("--dtype f32", &folder, &plain);
        fs::copy(folder.join("config.v5.json"), plain.join("config.v5.json")).unwrap();
        check_cases(&plain, &folder, "auto");
        convert("-q --q-group-size 32", &folder, &quantised);
        mlxcel("generate -n 1", &quantised).arg("--audio").arg(media("chirp.wav")).json();
    }
}
