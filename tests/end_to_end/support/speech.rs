//! The recordings, the tiny Whisper checkpoints, and what transformers hears.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::{fixtures, mlxcel, read_json};

pub fn speech(name: &str) -> PathBuf {
    fixtures().join("speech").join(name)
}

/// The cases that `file` has for `model`.
pub fn cases(file: &str, model: &str) -> Vec<Value> {
    read_json(speech(file))[model].as_array().unwrap().clone()
}

/// The text of a case's segments, as one.
pub fn text_of(case: &Value) -> String {
    super::joined(case["segments"].as_array().unwrap(), "/text").trim().into()
}

/// `mlxcel transcribe` in `f32`, with the recording and the flags of `case`.
pub fn command_for(case: &Value, model: impl AsRef<OsStr>) -> Command {
    let mut command = mlxcel("transcribe --dtype f32", model);
    command.arg(speech(case["file"].as_str().unwrap()));
    command.args(case["flags"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap()));
    command
}

/// Holds `segments` to transformers' tokens and times, and to its mean log-probabilities within 0.002.
#[track_caller]
pub fn assert_segments(segments: &Value, case: &Value) {
    let [got, want] = [segments, &case["segments"]].map(|list| list.as_array().unwrap());
    let name = format!("{} {}", case["file"], case["flags"]);
    assert!(!want.is_empty() && got.len() == want.len(), "{name}: {segments}");
    for (got, want) in got.iter().zip(want) {
        for key in ["tokens", "text", "start", "end", "words"] {
            assert_eq!(got[key], want[key], "{name}: {key}");
        }
        let [got, want] = [got, want].map(|segment| segment["avg_logprob"].as_f64().unwrap());
        assert!((got - want).abs() <= 0.002, "{name}: {got} is not {want}");
    }
}

/// A WAV file of one channel at 16 kHz.
pub fn wav(samples: &[f32]) -> Vec<u8> {
    let bytes = 2 * samples.len() as u32;
    let format = b"WAVEfmt \x10\0\0\0\x01\0\x01\0\x80\x3e\0\0\0\x7d\0\0\x02\0\x10\0data";
    let mut file =
        [&b"RIFF"[..], &(bytes + 36).to_le_bytes(), format, &bytes.to_le_bytes()].concat();
    file.extend(samples.iter().flat_map(|sample| ((sample * 32_768.0) as i16).to_le_bytes()));
    file
}

pub fn samples_of(name: &str) -> Vec<f32> {
    mlxcel::Recording::open(speech(name)).unwrap().samples(f64::MAX).unwrap()
}
