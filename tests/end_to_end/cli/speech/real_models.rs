//! OpenAI's own weights, against transformers.

use tempfile::TempDir;

use crate::support::speech::{
    assert_segments, cases, command_for, samples_of, speech, text_of, wav,
};
use crate::support::{Run, bare_mlxcel, file_with, mlxcel, python};

const TINY: &str = "openai/whisper-tiny";
const BASE: &str = "openai/whisper-base";
const LOOPING: &str = "de-loop.mp3";

#[test]
#[ignore = "downloads whisper-tiny and whisper-base"]
fn tokens_languages_and_times_are_transformers() {
    for model in [TINY, BASE] {
        for case in cases("real.json", model).iter().filter(|case| case["file"] != LOOPING) {
            let transcript = command_for(case, model).json();
            assert_eq!(transcript["language"], case["language"], "{model}");
            assert_segments(&transcript["segments"], case);
        }
    }
    let case = &cases("real.json", TINY)[0];
    assert_segments(&command_for(case, TINY).env("MLXCEL_KERNELS", "mlx").json()["segments"], case);
}

#[test]
#[ignore = "downloads whisper-base"]
fn the_default_precision_hears_the_same_words() {
    for case in &cases("real.json", BASE)[..2] {
        let transcript =
            mlxcel("transcribe", BASE).arg(speech(case["file"].as_str().unwrap())).json();
        assert_eq!(transcript["text"], text_of(case));
    }
}

#[test]
#[ignore = "downloads whisper-base"]
fn a_loop_that_transformers_falls_into_is_decoded_again() {
    let case = cases("real.json", BASE).into_iter().find(|case| case["file"] == LOOPING).unwrap();
    assert!(text_of(&case).matches("die Hälfte").count() > 50);
    let transcript = command_for(&case, BASE).json();
    let text = transcript["text"].as_str().unwrap();
    assert!(text.matches("die Hälfte").count() < 3 && text.contains("Bibliothek"), "{text}");
    let segments = transcript["segments"].as_array().unwrap();
    assert!(segments.iter().any(|segment| segment["temperature"] != 0.0));
}

#[test]
#[ignore = "downloads whisper-tiny"]
fn words_that_are_really_repeated_are_kept() {
    let sentence = [samples_of("en-short.flac"), vec![0.0; 8000]].concat();
    let file = file_with(wav(&sentence.repeat(5)));
    let text = mlxcel("transcribe", TINY).arg(file.path()).stdout_text();
    assert_eq!(text.matches("Every evening").count(), 5, "{text}");
}

#[test]
#[ignore = "downloads whisper-tiny"]
fn silence_gives_no_text_wherever_it_lies() {
    let (case, silence) = (&cases("real.json", TINY)[0], vec![0.0; 35 * 16_000]);
    let text = |samples: &[f32]| {
        mlxcel("transcribe", TINY).arg(file_with(wav(samples)).path()).json()["text"].clone()
    };
    assert_eq!(text(&silence[..80_000]), "");
    assert_eq!(text(&silence), "");
    let around = text(&[&silence[..480_000], &samples_of("en-short.flac"), &silence].concat());
    assert_eq!(around, text_of(case));
}

#[test]
#[ignore = "downloads whisper-tiny, and needs MLXCEL_PYTHON with mlx"]
fn a_conversion_of_mlx_whispers_takes_the_originals_tokenizer() {
    let original = bare_mlxcel().args(["models", "pull", TINY]).stdout_text();
    let folder = TempDir::new().unwrap();
    python("as_mlx_whisper.py").arg(original.trim()).arg(folder.path()).stdout_text();
    let case = &cases("real.json", TINY)[1];
    let transcript = command_for(case, folder.path()).json();
    assert_eq!(transcript["text"], text_of(case));
    assert_eq!(transcript["segments"][0]["words"], case["segments"][0]["words"]);

    let empty = TempDir::new().unwrap();
    let mut offline = command_for(case, folder.path());
    offline.env("HF_HUB_CACHE", empty.path()).env("HF_HUB_OFFLINE", "1");
    offline.fails(1, "has no tokenizer, and that of openai/whisper-tiny is not at hand");
}
