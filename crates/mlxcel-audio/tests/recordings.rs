//! Recordings as people save them, held against the tones that they were made from.

use std::f64::consts::TAU;
use std::fs;
use std::path::{Path, PathBuf};

use mlxcel_audio::{Recording, SAMPLE_RATE, Spectrogram, SpectrogramWriter};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const LIMIT: f64 = 3600.0;

/// Each holds half a second of 440 Hz and then half a second of 1,500 Hz, at a level of 0.4.
fn tones() -> Vec<PathBuf> {
    let mut files =
        Vec::from_iter(fs::read_dir(tone_file("")).unwrap().map(|entry| entry.unwrap().path()));
    files.retain(|file| !file.ends_with("mute.mp4"));
    files.sort();
    files
}

fn tone_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/speech/tones").join(name)
}

fn sine(hertz: f64, rate: usize, count: usize) -> Vec<f32> {
    (0..count).map(|at| (0.4 * (TAU * hertz * at as f64 / rate as f64).sin()) as f32).collect()
}

/// The amplitude of `hertz` in `samples`.
fn level(samples: &[f32], hertz: f64) -> f64 {
    let sum = |wave: fn(f64) -> f64| -> f64 {
        let term = |(at, &sample): (usize, &f32)| {
            f64::from(sample) * wave(TAU * hertz * at as f64 / SAMPLE_RATE as f64)
        };
        samples.iter().enumerate().map(term).sum()
    };
    2.0 * sum(f64::sin).hypot(sum(f64::cos)) / samples.len() as f64
}

/// A WAV file of floats, whose header states `stated` bytes of them.
fn wav(rate: u32, channels: u16, interleaved: &[f32], stated: Option<u32>) -> Vec<u8> {
    let stated = stated.unwrap_or(4 * interleaved.len() as u32);
    let frame = 4 * channels;
    let mut file = b"RIFF".to_vec();
    file.extend(stated.saturating_add(36).to_le_bytes());
    file.extend(b"WAVEfmt \x10\0\0\0\x03\0");
    file.extend(channels.to_le_bytes());
    file.extend([rate, rate * u32::from(frame)].into_iter().flat_map(u32::to_le_bytes));
    file.extend([frame, 32].into_iter().flat_map(u16::to_le_bytes));
    file.extend(b"data".iter().chain(&stated.to_le_bytes()));
    file.extend(interleaved.iter().flat_map(|sample| sample.to_le_bytes()));
    file
}

fn decode(bytes: &[u8], limit: f64) -> Result<Vec<f32>, String> {
    Recording::from_bytes(bytes)
        .and_then(|recording| recording.samples(limit))
        .map_err(|error| error.to_string())
}

#[test]
fn every_format_gives_its_tones_at_their_times() {
    assert_eq!(tones().len(), 16);
    for file in tones() {
        let samples =
            Recording::open(&file).and_then(|recording| recording.samples(LIMIT)).unwrap();
        // AAC's encoders add up to a twentieth of a second.
        assert!((15_900..17_000).contains(&samples.len()), "{file:?}: {} samples", samples.len());
        let (first, second) = (&samples[1600..7200], &samples[9600..15_200]);
        let levels = [
            level(first, 440.0),
            level(second, 1500.0),
            0.4 - level(first, 1500.0),
            0.4 - level(second, 440.0),
        ];
        // Opus keeps only the bass of one of six channels.
        let least = if file.ends_with("surround.opus") { 0.3 } else { 0.37 };
        assert!(levels.iter().all(|level| (least..0.42).contains(level)), "{file:?}: {levels:?}");
    }
}

#[test]
fn any_rate_gives_the_same_wave_with_no_delay() {
    let expected = sine(1000.0, SAMPLE_RATE, SAMPLE_RATE);
    for rate in [4000, 8000, 11_025, 16_000, 22_051, 44_100, 48_000, 384_000] {
        let samples = decode(&wav(rate as u32, 1, &sine(1000.0, rate, rate), None), LIMIT).unwrap();
        assert_eq!(samples.len(), SAMPLE_RATE, "{rate}");
        let errors = samples.iter().zip(&expected).map(|(got, want)| (got - want).abs());
        let worst = errors.skip(800).take(14_400).fold(0.0, f32::max);
        assert!(worst < 2e-3, "{rate}: {worst}");
    }
}

#[test]
fn sound_above_8_khz_is_not_folded_into_speech() {
    let recording = Recording::from_samples(sine(9000.0, 48_000, 48_000), 48_000).unwrap();
    assert!(level(&recording.samples(LIMIT).unwrap(), 7000.0) < 1e-4);
}

#[test]
fn channels_are_averaged() {
    assert_eq!(
        decode(&wav(16_000, 2, &[0.5, 0.25, -1.0, 0.0], None), LIMIT).unwrap(),
        [0.375, -0.5]
    );
}

#[test]
fn a_wav_from_a_pipe_is_whole_although_its_header_cannot_say_so() {
    let samples = sine(440.0, SAMPLE_RATE, 20_001);
    for stated in [0x7fff_f000, 0x7fff_ffff, u32::MAX] {
        assert_eq!(
            decode(&wav(16_000, 1, &samples, Some(stated)), LIMIT).as_ref(),
            Ok(&samples),
            "{stated:x}"
        );
    }
}

#[test]
fn files_that_were_joined_are_heard_to_their_end() {
    for name in ["browser.ogg", "stereo.mp3"] {
        let samples = decode(&fs::read(tone_file(name)).unwrap().repeat(2), LIMIT).unwrap();
        assert!((31_000..34_500).contains(&samples.len()), "{name}: {}", samples.len());
    }
}

#[test]
fn an_mp3_that_states_no_length_is_not_cut_where_its_first_bit_rate_suggests() {
    let mut bytes = fs::read(tone_file("stereo.mp3")).unwrap();
    let header = bytes.windows(4).position(|tag| tag == b"Info").unwrap();
    bytes[header..header + 4].fill(0);
    // Frames at 8 kbit/s and 16 kHz follow, each with 36 ms of silence.
    bytes.extend([&b"\xff\xf3\x18\x04"[..], &[0; 32]].concat().repeat(100));
    let seconds = decode(&bytes, LIMIT).unwrap().len() as f64 / SAMPLE_RATE as f64;
    assert!((4.6..4.8).contains(&seconds), "{seconds}");
}

#[test]
fn he_aac_is_heard_by_its_core_however_it_is_announced() {
    let plain = fs::read(tone_file("memo.m4a")).unwrap();
    let at = plain.windows(5).position(|bytes| bytes == b"\x11\x88\x56\xe5\x00").unwrap();
    // The same core of 48 kHz, with an extension to 96 kHz named after it, and named before it.
    for config in [b"\x11\x88\x56\xe5\x80", b"\x29\x88\x08\x00\x00"] {
        let announced = [&plain[..at], config, &plain[at + 5..]].concat();
        assert_eq!(decode(&announced, LIMIT).unwrap(), decode(&plain, LIMIT).unwrap());
    }
}

#[test]
fn what_is_wrong_with_a_file_is_named() {
    let second = sine(440.0, SAMPLE_RATE, SAMPLE_RATE);
    let start_of = |name: &str, share: usize| {
        let bytes = fs::read(tone_file(name)).unwrap();
        bytes[..bytes.len() / share].to_vec()
    };
    for (bytes, complaint) in [
        (Vec::new(), "is empty"),
        (
            b"Dear diary, this is no sound at all.".to_vec(),
            "is not a WAV, MP3, M4A, FLAC, Ogg or WebM recording",
        ),
        (start_of("mute.mp4", 1), "has no sound track"),
        (start_of("memo.m4a", 2), "is damaged"),
        (start_of("surround.flac", 4), "is damaged"),
        (
            wav(16_000, 1, &second, Some(640_000)),
            "is damaged: it should last 10.0 seconds, but holds only 1.0",
        ),
        (wav(16_000, 1, &[], None), "holds no sound"),
        (wav(16_000, 1, &[0.1, f32::NAN], None), "is damaged"),
        (wav(1, 1, &[0.1], None), "has 1 samples a second; the rate must be from 4000 to 384000"),
        // The header alone refuses this one.
        (wav(16_000, 1, &second, Some(6_400_000)), "is longer than the limit of 30 seconds"),
        (
            wav(16_000, 1, &second.repeat(31), Some(u32::MAX)),
            "is longer than the limit of 30 seconds",
        ),
    ] {
        let error = decode(&bytes, 30.0).unwrap_err();
        assert!(error.starts_with(&format!("the recording {complaint}")), "{complaint}: {error}");
    }
    assert!(decode(&wav(16_000, 1, &second.repeat(30), None), 30.0).is_ok());
}

fn spectrogram(samples: &[f32], piece: usize) -> Spectrogram {
    let mut writer = SpectrogramWriter::new(80);
    samples.chunks(piece).for_each(|piece| writer.push(piece).unwrap());
    writer.finish(0).unwrap()
}

/// White noise from a fixed sequence.
fn hiss(level: f32, count: usize) -> Vec<f32> {
    let states = std::iter::successors(Some(1_u32), |state| {
        Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
    });
    states.take(count).map(|state| level * state.cast_signed() as f32 / i32::MAX as f32).collect()
}

#[test]
fn silence_and_noise_are_steady_and_speech_is_not_however_quiet() {
    let is_steady =
        |samples: &[f32]| spectrogram(samples, 4096).is_steady(0..samples.len() / 160).unwrap();
    let speech = Recording::open(tone_file("../en-short.flac")).unwrap().samples(LIMIT).unwrap();
    let mixed = |gain: f32, noise: f32| {
        Vec::from_iter(
            speech.iter().zip(hiss(noise, speech.len())).map(|(speech, hiss)| gain * speech + hiss),
        )
    };
    let mut click = hiss(1e-3, 160_000);
    click[80_000..80_100].fill(0.5);
    for steady in [vec![0.0; 80_000], hiss(0.3, 480_000), sine(50.0, SAMPLE_RATE, 80_000), click] {
        assert!(is_steady(&steady));
    }
    assert!(!is_steady(&speech) && !is_steady(&mixed(1e-3, 0.0)) && !is_steady(&mixed(1.0, 0.3)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_gives_sound_or_an_error_that_names_it(
        file in select(tones()),
        changes in prop::collection::vec((any::<Index>(), any::<bool>(), any::<u8>()), 1..6),
        kept in prop::option::of(any::<Index>()),
    ) {
        let mut bytes = fs::read(file).unwrap();
        for (place, is_in_header, byte) in changes {
            let at = place.index(if is_in_header { 200 } else { bytes.len() });
            bytes[at] = byte;
        }
        bytes.truncate(kept.map_or(usize::MAX, |kept| kept.index(bytes.len())));
        match decode(&bytes, 30.0) {
            Ok(samples) => prop_assert!(samples.iter().all(|sample| sample.is_finite())),
            Err(error) => prop_assert!(error.starts_with("the recording "), "{error}"),
        }
    }

    #[test]
    fn frames_do_not_depend_on_how_the_samples_arrive(count in 1..70_000_usize, piece in 1..40_000_usize) {
        let samples = hiss(0.1, count);
        let [mut whole, mut pieces] = [count, piece].map(|piece| spectrogram(&samples, piece));
        prop_assert_eq!([whole.frames(), pieces.frames()], [count.max(400) / 160; 2]);
        prop_assert!(whole.read(0..whole.frames()).unwrap() == pieces.read(0..whole.frames()).unwrap());
    }
}
