//! `--prefix-cache-dir`, across real processes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use mlxcel::{GenerateOptions, Loader};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::http::*;
use crate::support::*;

const TEXT_OF_PROMPT: &str = "A prompt that is long enough to be worth keeping.";

fn generate(model: &Path, flags: &str) -> Command {
    let mut command = mlxcel(&format!("generate -n 6 --ignore-eos --logprobs {flags}"), model);
    command.args(["-p", TEXT_OF_PROMPT]);
    command
}

/// Checks the answer against one with no cache, and returns the tokens that came from `folder`.
#[track_caller]
fn cached_by(command: &mut Command, folder: &Path) -> u64 {
    let want = command.json();
    let got = command.arg("--prefix-cache-dir").arg(folder).stdout_text();
    let got: Value = serde_json::from_str(&got).unwrap();
    assert_eq!(got["token_ids"], want["token_ids"], "{command:?}");
    assert_close(&command, &got["logprobs"], &want["logprobs"], 1e-3);
    got["cached_tokens"].as_u64().unwrap()
}

fn serve(model: &str, folder: &Path) -> Server {
    Server::start(mlxcel("serve", checkpoint(model)).arg("--prefix-cache-dir").arg(folder))
}

/// The text of the answer, and the tokens that came from a cache.
fn complete(server: &Server, prompt: &str) -> (Value, u64) {
    let body = json!({"prompt": prompt, "max_tokens": 5, "temperature": 0, "ignore_eos": true});
    let reply = server.send(TEXT, body).json();
    let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    (reply["choices"][0]["text"].clone(), cached)
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

fn await_entries(folder: &Path, count: usize) {
    let is_entry = |path: &&PathBuf| path.extension().is_some_and(|end| end == "mlxcel-entry");
    for _ in 0..6000 {
        if files(folder).iter().filter(is_entry).count() == count {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("there never were {count} entries");
}

#[test]
fn generate_goes_on_from_the_last_run_with_any_state_and_drafter() {
    let draft = format!("--draft-model {}", checkpoint("mistral").display());
    let assistant = checkpoint("../predictions/gemma4_text-assistant");
    let assistant = format!("--draft-model {}", assistant.display());
    for kernels in ["auto", "mlx"] {
        for (name, flags) in [
            ("llama", "--kv-bits 8"),
            ("llama", &draft),
            ("gemma4_text", &assistant),
            ("qwen3_next-other", "--mtp"),
            ("deepseek_v3", "--prompt-lookup"),
            ("jamba", ""),
        ] {
            let folder = TempDir::new().unwrap();
            let cached = [(); 2].map(|()| {
                let flags = format!("--dtype f32 --ignore-chat-template {flags}");
                let mut command = generate(&checkpoint(name), &flags);
                cached_by(command.env("MLXCEL_KERNELS", kernels), folder.path())
            });
            // The fixtures' tokens are bytes, after one that starts the text.
            assert_eq!(cached, [0, TEXT_OF_PROMPT.len() as u64], "{name} {flags} {kernels}");
        }
    }
}

#[test]
fn other_weights_or_settings_find_nothing_and_a_copy_finds_all() {
    let model = copy_of("llama");
    let folder = TempDir::new().unwrap();
    let is_cached = |flags: &str| cached_by(&mut generate(model.path(), flags), folder.path()) > 0;
    for flags in ["--dtype f32", "--dtype auto", "--dtype bf16", "--kv-bits 8", "--kv-bits 4"] {
        assert_eq!([is_cached(flags), is_cached(flags)], [false, true], "{flags}");
    }
    assert!(cached_by(&mut generate(&checkpoint("llama"), ""), folder.path()) > 0);
    if cfg!(target_arch = "x86_64") {
        let mut command = generate(model.path(), "--dtype f32");
        assert_eq!(cached_by(command.env("MLXCEL_KERNELS", "mlx"), folder.path()), 0);
    }

    let weights = model.path().join("model.safetensors");
    let modified = weights.metadata().unwrap().modified().unwrap();
    let mut bytes = fs::read(&weights).unwrap();
    // The lowest bit of one weight.
    let place = bytes.len() - 1000;
    bytes[place] ^= 1;
    fs::write(&weights, bytes).unwrap();
    fs::File::open(&weights).unwrap().set_modified(modified).unwrap();
    assert_eq!([is_cached(""), is_cached("")], [false, true]);
    set_field(&model, "config.json", "rope_theta", 100.0);
    assert!(!is_cached(""));
}

#[test]
fn an_image_is_restored_only_for_the_same_pixels_and_settings() {
    let images = TempDir::new().unwrap();
    for name in ["gemma3", "qwen3_vl", "qwen3_5"] {
        let model = copy_of(name);
        let folder = TempDir::new().unwrap();
        let cached = |shade: u8| {
            let path = images.path().join("image.png");
            image::RgbImage::from_pixel(50, 40, image::Rgb([shade, 0, 0])).save(&path).unwrap();
            let mut command = generate(model.path(), "--dtype f32");
            cached_by(command.arg("--image").arg(path), folder.path())
        };
        assert_eq!([cached(10), cached(250)], [0, 0], "{name}");
        assert!(cached(10) > TEXT_OF_PROMPT.len() as u64, "{name}");

        let mut settings = read_json(model.path().join("processor_config.json"));
        settings["image_processor"]["image_mean"] = json!([0.1, 0.2, 0.3]);
        fs::write(model.path().join("processor_config.json"), settings.to_string()).unwrap();
        assert_eq!(cached(10), 0, "{name}");
    }
}

#[test]
fn a_prefix_outlives_a_kill_and_a_stop_in_files_that_only_the_owner_reads() {
    let parent = TempDir::new().unwrap();
    for signal in ["KILL", "TERM"] {
        let folder = parent.path().join(signal).join("prefixes");
        let server = serve("jamba", &folder);
        let (answer, cached) = complete(&server, TEXT_OF_PROMPT);
        assert_eq!(cached, 0);
        if signal == "KILL" {
            await_entries(&folder, 1);
        }
        server.stop(signal);

        let mode = |path: &PathBuf| path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!(mode(&folder), 0o700);
        assert!(files(&folder).iter().all(|path| mode(path) == 0o600));
        let restarted = complete(&serve("jamba", &folder), TEXT_OF_PROMPT);
        assert_eq!(restarted, (answer, TEXT_OF_PROMPT.len() as u64));
    }
}

#[test]
fn two_servers_see_each_others_entries_and_another_model_sees_none() {
    let folder = TempDir::new().unwrap();
    let servers = ["llama", "llama", "qwen2"].map(|model| serve(model, folder.path()));
    let prompts = ["x", "y"].map(|letter| letter.repeat(40));
    for (writer, prompt) in prompts.iter().enumerate() {
        let (answer, _) = complete(&servers[writer], prompt);
        await_entries(folder.path(), writer + 1);
        assert_eq!(complete(&servers[1 - writer], prompt), (answer, 40));
    }
    assert_eq!(complete(&servers[2], &prompts[0]).1, 0);
}

#[test]
fn a_disk_that_takes_nothing_fails_no_request() {
    let folder = TempDir::new().unwrap();
    let want = generate(&checkpoint("llama"), "").json();
    let mut command = generate(&checkpoint("llama"), "--json");
    command.arg("--prefix-cache-dir").arg(folder.path());
    // A write then fails midway, as on a full disk, and for root too.
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 4; exec \"$@\"", "sh"]);
    let output = limited.arg(command.get_program()).args(command.get_args()).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && message.contains("cannot keep prefixes in"), "{message}");
    let got: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(got["token_ids"], want["token_ids"]);
    assert_eq!(files(folder.path()), [] as [PathBuf; 0]);

    let path = folder.path().join("prefixes");
    let server = serve("llama", &path);
    fs::remove_dir(&path).unwrap();
    fs::write(&path, "in the way").unwrap();
    assert_eq!(complete(&server, TEXT_OF_PROMPT).1, 0);
    assert!(server.stop("TERM").status.success());
}

#[test]
fn the_size_limit_counts_and_removes_only_our_files() {
    let folder = TempDir::new().unwrap();
    let notes = folder.path().join("notes.txt");
    fs::write(&notes, [b'x'; 200_000]).unwrap();
    let cached = |letter: &str| {
        let flags =
            "generate --dtype f32 -n 1 --ignore-chat-template --prefix-cache-dir-size 100KB";
        let mut command = mlxcel(flags, checkpoint("llama"));
        command.arg("--prefix-cache-dir").arg(folder.path()).args(["-p", &letter.repeat(80)]);
        command.json()["cached_tokens"].as_u64().unwrap()
    };
    // A token takes 512 bytes, so two prompts fit.
    assert_eq!(["a", "b", "c", "b", "a"].map(cached), [0, 0, 0, 80, 0]);
    let bytes: u64 = files(folder.path()).iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!(notes.exists() && bytes <= 300_000, "{bytes}");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let file = file_with("");
    let folder = TempDir::new().unwrap();
    let with_folder = |model: &str, flags: &str, folder: &Path| {
        let mut command = generate(&checkpoint(model), flags);
        command.args(["--json", "--prefix-cache-dir"]).arg(folder);
        command
    };
    generate(&checkpoint("llama"), "--prefix-cache-dir-size 1GB").fails(2, "--prefix-cache-dir <");
    with_folder("llama", "", file.path()).fails(1, "it is not a folder");
    with_folder("llama", "--prefix-cache-dir-size 0", folder.path()).fails(1, "on disk is 0");
    with_folder("llada", "", folder.path()).fails(1, "a diffusion model has no prefixes");
    let loader = Loader::new(checkpoint("llama")).prefix_cache_dir_bytes(1 << 20);
    assert!(loader.load().err().unwrap().to_string().contains("but no folder"));
}

#[test]
fn dropping_a_model_keeps_what_an_unfinished_answer_has_read() {
    let folder = TempDir::new().unwrap();
    let load = || Loader::new(checkpoint("llama")).prefix_cache_dir(folder.path()).load().unwrap();
    let prompt = || mlxcel::Prompt::Tokens(Vec::from_iter(60..100));
    let mut options = GenerateOptions::default();
    options.ignore_eos = true;
    let mut answer = load().generate(prompt(), &options).unwrap();
    answer.next().unwrap().unwrap();
    drop(answer);
    options.max_tokens = Some(1);
    assert_eq!(load().generate(prompt(), &options).unwrap().finish().unwrap().cached_tokens, 39);
}
