//! Transcription through the library.

use mlxcel::{ErrorKind, Loader, Precision, Recording, TranscribeOptions};
use serde_json::json;

use crate::support::speech::{assert_segments, cases, samples_of, speech};

#[test]
fn samples_in_memory_are_transcribed_window_by_window() {
    let transcriber =
        Loader::new(speech("whisper")).precision(Precision::F32).load_transcriber().unwrap();
    assert_eq!(Vec::from_iter(transcriber.languages()), ["en", "de", "fr"]);
    let recording = Recording::from_samples(samples_of("en-short.flac"), 16_000).unwrap();
    let mut options = TranscribeOptions::default();
    let mut transcription = transcriber.start(&recording, &options).unwrap();
    let (mut segments, mut positions) = (Vec::new(), vec![transcription.position()]);
    while let Some(more) = transcription.advance().unwrap() {
        segments.extend_from_slice(more);
        positions.push(transcription.position());
    }
    assert_segments(&json!(segments), &cases("tiny.json", "whisper")[0]);
    let transcript = transcription.finish().unwrap();
    assert!(
        positions.is_sorted_by(|a, b| a < b)
            && transcript.duration - positions.last().unwrap() < 0.02
    );

    options.word_timestamps = true;
    let timed = transcriber.transcribe(&recording, &options).unwrap();
    assert_eq!(timed.text, transcript.text);
    for segment in timed.segments {
        let [word] = &segment.words.unwrap()[..] else { panic!("the tiny model writes no spaces") };
        let window = segment.seek as f64 / 100.0..=segment.seek as f64 / 100.0 + 2.0;
        assert!(word.word == segment.text && word.start <= word.end);
        assert!(window.contains(&word.start) && window.contains(&word.end), "{word:?}");
    }

    options.language = Some("Klingon".into());
    assert_eq!(transcriber.check(&options).unwrap_err().kind(), ErrorKind::InvalidInput);
}
